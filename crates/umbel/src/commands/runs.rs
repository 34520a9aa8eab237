//! `umbel runs`, `wait`, `logs` and `stop`.

use std::io;

use umbel_client::{
    Status, Target, answer,
    follow::{Follower, WaitLimits, outcome},
};
use umbel_wire::umbel::{Run, RunRequest};

use super::run_report::{beginning, caveats, report, verdict};
use crate::output::{Output, elapsed, local_time, table_of};

#[derive(clap::Args)]
pub struct ListArgs {
    /// How many runs to list; 0 for all
    #[arg(long, default_value_t = 100)]
    limit: u32,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub async fn list(ListArgs { limit, output, target }: ListArgs) -> anyhow::Result<Status> {
    let runs = umbel_client::run::list(&target, limit).await?;
    output.print(&runs, |runs| {
        let has_campaigns = runs.iter().any(|run| run.campaign.is_some());
        let with_campaign = |cells: [String; 6], campaign: &str| {
            let mut cells = Vec::from(cells);
            cells.splice(5..5, has_campaigns.then(|| campaign.to_owned()));
            cells
        };
        let header = ["RUN", "APP", "STATUS", "SUBMITTED", "TIME", "DETAILS"].map(String::from);
        let rows =
            runs.iter().map(|run| with_campaign(row(run), run.campaign.as_deref().unwrap_or("-")));
        table_of(with_campaign(header, "CAMPAIGN"), rows)
    })?;
    if limit > 0 && runs.len() == limit as usize {
        eprintln!("these are the newest {limit}; --limit 0 lists all");
    }
    Ok(Status::Completed)
}

fn row(run: &Run) -> [String; 6] {
    let remarks: Vec<_> = caveats(run).into_iter().chain(beginning(run)).collect();
    let marks: Vec<_> = remarks.iter().map(|remark| &*remark.mark).collect();
    let status = match marks.join(", ").as_str() {
        "" => run.status().to_string(),
        marks => format!("{} ({marks})", run.status()),
    };
    let details = Some(run.details.clone())
        .filter(|text| !text.is_empty())
        .or(remarks.into_iter().next().map(|remark| remark.sentence))
        .unwrap_or_default();
    let time = elapsed(run.started_at.as_deref(), run.finished_at.as_deref());
    [run.id.clone(), run.app.clone(), status, local_time(&run.submitted_at), time, details]
}

#[derive(clap::Args)]
pub struct WaitArgs {
    /// The run's id, or its first digits
    run: String,
    #[command(flatten)]
    limits: WaitLimits,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub async fn wait(WaitArgs { run, limits, output, target }: WaitArgs) -> anyhow::Result<Status> {
    let (target, run) = target.find_run(&run).await?;
    let run = Follower::new(&target, &run, None).follow(limits).await?;
    output.print(&run, report)?;
    Ok(outcome(&run).unwrap_or(Status::TimedOut))
}

#[derive(clap::Args)]
pub struct LogsArgs {
    /// The run's id, or its first digits
    pub run: String,
    /// Print what this node's ClientApp printed: its name, or a virtual node's partition
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Keep printing until the run ends
    #[arg(long, short)]
    pub follow: bool,
    #[command(flatten)]
    pub limits: WaitLimits,
    #[command(flatten)]
    pub target: Target,
}

pub async fn logs(
    LogsArgs { run, node, follow, limits, target }: LogsArgs,
) -> anyhow::Result<Status> {
    let (target, run) = target.find_run(&run).await?;
    let follower = Follower::new(&target, &run, Some(Box::new(io::stdout()))).of_node(node);
    if follow {
        let run = follower.follow(limits).await?;
        return Ok(outcome(&run).map_or(Status::TimedOut, |_| Status::Completed));
    }
    follower.copy_log_so_far().await.map(|()| Status::Completed)
}

#[derive(clap::Args)]
pub struct StopArgs {
    /// The run's id, or its first digits
    run: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub async fn stop(StopArgs { run, output, target }: StopArgs) -> anyhow::Result<Status> {
    let (target, run) = target.find_run(&run).await?;
    let run = answer(target.connect().await?.api.stop_run(RunRequest { run }).await)?;
    output.print(&run, verdict).map(|()| Status::Completed)
}
