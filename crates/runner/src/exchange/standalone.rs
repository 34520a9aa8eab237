//! `umbel pool`: workers for a Python process that no server has started, such as a notebook's kernel.
//! `umbel/simulation.py` is the other side.

use std::{
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use bytes::Bytes;
use umbel_host::{channel::Channel, process};
use umbel_wire::{
    flower::{Fab, PullTaskInputResponse, Run, object::digest},
    umbel::runner::{RunSetup, SimulationPlan},
};

use super::{
    calls::{Answer, Callee, Request, take_calls},
    pool::{Pool, hosts::Owner},
};
use crate::{attend::shim::GRACE, payload::Payload, transfer::TransferError, workers::RunFolders};

struct Standalone(Arc<Pool>);

impl Callee for Standalone {
    async fn answer(
        self: &Arc<Self>,
        request: Request,
        payload: Option<Payload>,
        answers: &Channel,
    ) -> Result<Answer, TransferError> {
        let pool = &self.0;
        let answer = async {
            match request {
                Request::Send(batch) => {
                    pool.send(batch, payload.context("the frame has no payload")?).await
                }
                Request::Collect(wait) => {
                    let limit = wait.limit();
                    pool.collect(wait.ids, limit, wait.now, answers).await
                }
                Request::Pool(request) => pool.answer(request, payload, answers).await,
                _ => anyhow::bail!("this simulation has no server"),
            }
        };
        tokio::select! {
            answer = answer => Ok(answer?),
            cause = pool.loss.wait() => Ok(Answer::Over(cause.clone())),
        }
    }
}

/// Answers the calls on its standard input until that is closed, and leaves no process behind.
/// `fab` describes a script and has no code. `folder` takes the nodes' files.
pub async fn serve(python: PathBuf, fab: Bytes, run_id: u64, folder: &Path) -> anyhow::Result<()> {
    process::adopt_orphans()?;
    let pool = Pool::start(Owner::Process(python))?;
    let plan = SimulationPlan { is_warm: true, is_for_script: true, ..SimulationPlan::default() };
    pool.set_up(&RunSetup { plan: Some(plan), ..RunSetup::default() });
    let (fab_id, fab_version) = ("script/python".to_owned(), "0".to_owned());
    let run =
        Run { run_id, fab_id, fab_version, fab_hash: hex::encode(digest(&fab)), ..Run::default() };
    let fab = Some(Fab { content: fab, ..Fab::default() });
    let folders = RunFolders {
        run_dir: folder.join("nodes"),
        replaced: folder.join("replaced"),
        ..RunFolders::default()
    };
    let input = PullTaskInputResponse { run: Some(run), fab, ..Default::default() };
    pool.begin((folders, folder.join("states")), &input, false)?;

    let calls = Channel::new(io::stdin().as_fd().try_clone_to_owned()?)?;
    take_calls(Arc::new(Standalone(pool)), calls).await;
    process::end(process::descendants, GRACE);
    Ok(())
}
