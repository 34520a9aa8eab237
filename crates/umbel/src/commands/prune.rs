//! `umbel prune`.

use std::time::Duration;

use bytesize::ByteSize;
use umbel_client::{Status, Target, answer};
use umbel_wire::umbel::{PruneReport, PruneRequest};

use crate::{
    durations::duration,
    output::{Output, local_time},
};

#[derive(clap::Args)]
pub struct Args {
    /// Remove what ended longer ago than this, such as 30d [default: the server's --retention]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    older_than: Option<Duration>,
    /// Only say what would be removed
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub async fn run(Args { older_than, dry_run, output, target }: Args) -> anyhow::Result<Status> {
    let older_than_millis = older_than.map(|age| age.as_millis() as u64);
    let request = PruneRequest { older_than_millis, dry_run };
    let report = answer(target.connect().await?.api.prune(request).await)?;
    output.print(&report, summary).map(|()| Status::Completed)
}

fn summary(report: &PruneReport) -> String {
    let PruneReport { runs, fabs, events, .. } = report;
    let verb = if report.dry_run { "would remove" } else { "removed" };
    let [logs, outputs, fab_bytes] =
        [report.log_bytes, report.output_bytes, report.fab_bytes].map(ByteSize);
    let lines: String = runs.iter().map(|run| format!("{verb} run {run}\n")).collect();
    format!(
        "{lines}{verb}, from before {}: {} runs ({logs} of logs, {outputs} of outputs), {fabs} FABs ({fab_bytes}) and {events} events of nodes and the server",
        local_time(&report.before),
        runs.len()
    )
}
