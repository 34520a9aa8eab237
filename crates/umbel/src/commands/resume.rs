//! `umbel resume`.

use umbel_client::{Status, Target, job::LocalRun, run::Submission};
use umbel_wire::umbel::ResumeRunRequest;

use super::waiting::Waiting;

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
    let (mut target, run) = target.find_run(&run).await?;
    let local = LocalRun::of(&target.dir).filter(|_| target.server.is_none());
    if let Some(local) = &local {
        target = target.at(std::path::absolute(&target.dir)?);
        local.enter()?;
    }
    let request = ResumeRunRequest { run, with_other_nodes, start_over };
    waiting.submit(&target, local, Submission::Resume(request)).await
}
