//! `umbel resume`.

use umbel_run_state::{Refusal, RunId};
use umbel_wire::umbel::{ResumeRunRequest, RunRequest};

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
    let request = ResumeRunRequest { run: run.clone(), with_other_nodes, start_over };
    let submit =
        async |target: &Target| answer(target.connect().await?.api.resume_run(request).await);
    let Some(local) = LocalRun::of(&target.dir).filter(|_| target.server.is_none()) else {
        return match submit(&target).await {
            Ok(next) => waiting.attend(&target, next).await,
            Err(absent) if target.may_read_instead(&absent) => {
                Err(refusal_for_campaign(&target, run).await.unwrap_or(absent))
            }
            Err(error) => Err(error),
        };
    };
    let target = target.at(std::path::absolute(&target.dir)?);
    local.enter()?;
    local.run(&target, submit, &waiting).await
}

/// Between two jobs a campaign has no server, and starting one would not help.
async fn refusal_for_campaign(target: &Target, run: String) -> Option<anyhow::Error> {
    let id: RunId = run.parse().ok()?;
    let mut session = target.connect_or_read().await.ok()?;
    let stored = answer(session.api.get_run(RunRequest { run }).await);
    session.close().await;
    Some(Status::Usage.because(Refusal::ResumedByCampaign(id, stored.ok()?.campaign?)))
}
