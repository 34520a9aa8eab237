//! `umbel campaign status`, `report` and `logs`. They also work after the job has ended.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::Context;
use umbel_client::{Status, Target, campaign::Located, follow::WaitLimits, usage};
use umbel_results::{Readers, rows};
use umbel_run_state::HumanDuration;
use umbel_wire::umbel::{Campaign, CampaignRequest};

use super::results;
use crate::{
    commands::runs,
    output::{Output, local_time, table},
    sheet,
};

#[derive(clap::Args)]
pub struct StatusArgs {
    /// A campaign's file or name [default: list them all]
    campaign: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub async fn status(StatusArgs { campaign, output, target }: StatusArgs) -> anyhow::Result<Status> {
    let Some(campaign) = campaign else { return list(&target, output).await };
    let located = Located::by_file_or_name(&campaign, &target)?;
    output.print(&located.overview().await?, |campaign| {
        let left =
            campaign.seconds_left.map(|left| HumanDuration(Duration::from_secs(left as u64)));
        let left = left.map(|left| format!("; about {left} left")).unwrap_or_default();
        format!(
            "{}{left}\n{}",
            results::verdict(campaign),
            sheet::table(&rows::sheet(campaign, Readers::People, &[]))
        )
    })?;
    Ok(Status::Completed)
}

async fn list(target: &Target, output: Output) -> anyhow::Result<Status> {
    let campaigns = umbel_client::campaign::list(target).await?;
    let row = |c: &Campaign| {
        let (completed, began) =
            (format!("{} of {}", c.completed, c.total), local_time(&c.created_at));
        [c.name.clone(), c.app.clone(), c.status().to_string(), completed, began, c.reason.clone()]
    };
    let header = ["CAMPAIGN", "APP", "STATUS", "COMPLETED", "BEGAN", "DETAILS"];
    output.print(&campaigns, |all| table(header, all.iter().map(row))).map(|()| Status::Completed)
}

#[derive(clap::Args)]
pub struct ReportArgs {
    /// The campaign's file or name
    campaign: PathBuf,

    /// Where to write it [default: NAME.html]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    target: Target,
}

pub async fn report(args: ReportArgs) -> anyhow::Result<Status> {
    let Located { name, target, .. } = Located::by_file_or_name(&args.campaign, &args.target)?;
    let path = args.output.unwrap_or_else(|| format!("{name}.html").into());
    let request = CampaignRequest { name, ..CampaignRequest::default() };
    let report = target.read(async |api| api.report_campaign(request).await).await?;
    fs::write(&path, report.html).with_context(|| format!("cannot write {}", path.display()))?;
    eprintln!("wrote {}", path.display());
    Ok(Status::Completed)
}

#[derive(clap::Args)]
pub struct CampaignLogsArgs {
    /// The campaign's file or name
    campaign: PathBuf,
    /// The run's number in the campaign
    number: u32,
    /// Which attempt, from 1 [default: the latest]
    #[arg(long, value_name = "N")]
    attempt: Option<usize>,
    /// Print what this node's ClientApp printed: its name, or a virtual node's partition
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Keep printing until the attempt ends
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    limits: WaitLimits,
    #[command(flatten)]
    target: Target,
}

pub async fn logs(args: CampaignLogsArgs) -> anyhow::Result<Status> {
    let CampaignLogsArgs { campaign, number, attempt, node, follow, limits, target } = args;
    let located = Located::by_file_or_name(&campaign, &target)?;
    let campaign = located.overview().await?;
    let run = campaign.runs.into_iter().find(|run| run.number == number);
    let run = run.ok_or_else(|| usage(format!("the campaign has no run {number}")))?;
    let count = run.attempts.len();
    let id = attempt.unwrap_or(count).checked_sub(1).and_then(|index| run.attempts.get(index));
    let run = id.cloned().ok_or_else(|| usage(format!("run {number} has had {count} attempts")))?;
    runs::logs(runs::LogsArgs { run, node, follow, limits, target: located.target }).await
}
