//! `umbel campaign metrics`.

use std::{collections::BTreeSet, path::PathBuf};

use umbel_client::{ApiClient, Status, Target, answer, campaign::Located};
use umbel_results::{
    costs::SECONDS,
    curves::{LongForm, with_costs},
};
use umbel_wire::umbel::{CampaignRequest, PointStatus};

use super::{figures::require_known, results};
use crate::sheet::SheetOutput;

#[derive(clap::Args)]
pub struct Args {
    /// The campaign's file or name
    campaign: PathBuf,
    /// Give only this metric, such as server.accuracy; may be repeated
    #[arg(long = "metric", value_name = "METRIC")]
    metrics: Vec<String>,
    #[command(flatten)]
    output: SheetOutput,
    #[command(flatten)]
    target: Target,
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let Located { name, target, .. } = Located::by_file_or_name(&args.campaign, &args.target)?;
    target.read_with(async |api| args.print(api, name).await).await.map(|()| Status::Completed)
}

impl Args {
    async fn print(&self, api: &mut ApiClient, name: String) -> anyhow::Result<()> {
        let request = CampaignRequest { name, ..CampaignRequest::default() };
        let campaign = answer(api.get_campaign(request).await)?;
        let mut known = BTreeSet::new();
        let form = LongForm::new(&campaign, self.output.readers());
        let (mut printer, mut unfinished) = (self.output.printer(form.header())?, 0);
        // A queued run has the config of its next attempt, which need not be that of its last.
        for run in campaign.runs.iter().filter(|run| run.status() != PointStatus::Queued) {
            let all = answer(api.list_curves(results::attempt_of(run)).await)?;
            let mut curves = with_costs(all, &self.metrics);
            known.extend(curves.iter().map(|curve| curve.name.clone()));
            curves.retain(|curve| self.metrics.is_empty() || self.metrics.contains(&curve.name));
            unfinished += usize::from(run.status() != PointStatus::Completed && !curves.is_empty());
            curves.iter().try_for_each(|curve| printer.add(form.rows(run, curve)))?;
        }
        require_known(&Vec::from_iter(known), self.metrics.iter())?;
        printer.finish()?;
        if unfinished > 0 {
            umbel_client::warning!(
                "{unfinished} of these runs have not completed; `status` tells which"
            );
        }
        results::warn_if_mixed(&campaign);
        results::say_if_simulated(&campaign, self.metrics.iter().any(|name| name == SECONDS));
        Ok(())
    }
}
