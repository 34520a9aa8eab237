//! `umbel resume`.

use umbel_wire::umbel::ResumeRunRequest;

use super::local_run::{LocalRun, Waiting};
use crate::{
    client::{Target, answer},
    exit::Status,
};

#[derive(clap::Args)]
pub struct Args {
    /// The id of any of the run's attempts. One of --local gets its server and nodes again, which
    /// implies --wait
    run: String,
    /// Go on with the nodes that are there now, even if the checkpoint has others
    #[arg(long)]
    with_other_nodes: bool,
    /// Delete the run's checkpoints, and begin again with round 1
    #[arg(long, conflicts_with = "with_other_nodes")]
    start_over: bool,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    target: Target,
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let Args { run, with_other_nodes, start_over, waiting, target } = args;
    let (target, run) = target.find_run(&run).await?;
    let request = ResumeRunRequest { run, with_other_nodes, start_over };
    let submit =
        async |target: &Target| answer(target.connect().await?.api.resume_run(request).await);
    let Some(local) = LocalRun::of(&target.dir).filter(|_| target.server.is_none()) else {
        return waiting.attend(&target, submit(&target).await?).await;
    };
    let target = target.at(std::path::absolute(&target.dir)?);
    local.enter()?;
    local.run(&target, submit, &waiting).await
}
