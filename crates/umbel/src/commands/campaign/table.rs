//! `umbel campaign results`.

use std::path::PathBuf;

use umbel_client::{ApiClient, Status, Target, answer, campaign::Located};
use umbel_results::{Readers, direction::Directions, means::is_count, rows, summary::Summary};
use umbel_run_state::Objective;
use umbel_wire::umbel::{Campaign, CampaignRequest, CampaignRun, PointStatus};

use super::{
    figures::{FigureFlags, require_known},
    results,
};
use crate::{
    output::one_line,
    sheet::{SheetFormat, SheetOutput},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("pooled").multiple(true))]
pub struct Args {
    /// The campaign's file or name. Several share the table, which then has the key `campaign`
    #[arg(required = true, value_name = "CAMPAIGN")]
    campaigns: Vec<PathBuf>,
    /// Pool the completed runs that differ only in this config key; may be repeated
    #[arg(long, group = "pooled", value_name = "KEY", value_delimiter = ',')]
    over: Vec<String>,
    /// Of the rows that differ only in the keys of --among, keep the one with the best mean of this metric
    #[arg(long, group = "pooled", value_name = "max:METRIC|min:METRIC")]
    select: Option<Objective>,
    /// The keys that --select chooses; may be repeated [default: those of the campaign's search]
    #[arg(long, requires = "select", value_name = "KEY", value_delimiter = ',')]
    among: Vec<String>,
    /// Spread this config key across the table, with the best of each column in bold
    #[arg(long, group = "pooled", value_name = "KEY")]
    columns: Option<String>,
    #[command(flatten)]
    figures: FigureFlags,
    /// Leave out the runs that the campaign's file no longer lists
    #[arg(long)]
    listed: bool,
    /// The decimals in `0.912 ± 0.004` [default: 3, or an exponent for very small means]
    #[arg(long, requires = "pooled", value_name = "N", value_parser = clap::value_parser!(u8).range(..=17))]
    digits: Option<u8>,
    #[command(flatten)]
    output: SheetOutput,
    #[command(flatten)]
    target: Target,
}

fn refusal(text: String) -> anyhow::Error {
    Status::Usage.because(one_line(&text))
}

pub async fn run(mut args: Args) -> anyhow::Result<Status> {
    let mut directions = args.figures.directions();
    directions.0.extend(args.select.clone());
    let mut all = Vec::new();
    for campaign in &args.campaigns {
        let Located { name, target, .. } = Located::by_file_or_name(campaign, &args.target)?;
        all.push(target.read_with(async |api| args.fetch(api, name, &mut directions).await).await?);
    }
    let mut campaign = rows::joined(all).map_err(refusal)?;
    let columns = args.figures.columns(&campaign);
    if args.over.is_empty() && args.select.is_none() && args.columns.is_none() {
        let completed = campaign.runs.iter().filter(|run| run.status() == PointStatus::Completed);
        args.figures.warn_of_unreached(&Vec::from_iter(completed));
        for run in campaign.runs.iter_mut().filter(|_| !columns.is_empty()) {
            run.metrics.retain(|name, _| columns.contains(name));
            run.rounds.retain(|name, _| columns.contains(name));
            run.umbel_means.retain(|name| columns.contains(name));
        }
        results::print(&campaign, &columns, args.output)?;
    } else {
        args.print_means(&campaign, &columns, &directions)?;
    }
    Ok(Status::Completed)
}

impl Args {
    async fn fetch(
        &self,
        api: &mut ApiClient,
        name: String,
        directions: &mut Directions,
    ) -> anyhow::Result<Campaign> {
        let request = CampaignRequest { name, after: 0, metrics: true };
        let mut campaign = answer(api.get_campaign(request).await)?;
        campaign.runs.retain(|run| run.listed || !self.listed);
        directions.0.extend(campaign.search.iter().flat_map(|search| search.objective.parse()));
        let known = rows::figure_names(campaign.runs.iter(), &[]);
        self.figures.apply(api, &mut campaign, directions).await?;
        let known = [known, rows::figure_names(campaign.runs.iter(), &[])].concat();
        let known = Vec::from_iter(std::collections::BTreeSet::from_iter(known));
        require_known(&known, self.select.iter().map(|it| &it.figure)).map(|()| campaign)
    }

    fn print_means(
        &self,
        campaign: &Campaign,
        columns: &[String],
        directions: &Directions,
    ) -> anyhow::Result<()> {
        let (readers, digits) = (self.output.readers(), self.digits.map(Into::into));
        let mut summary = Summary::new(campaign, &self.over, columns).map_err(refusal)?;
        // Nobody wants the mean number of examples in a paper's table.
        summary
            .figures
            .retain(|name| !(is_count(name) && columns.is_empty() && readers == Readers::People));
        let mut warnings = Vec::new();
        if let Some(objective) = &self.select {
            let drawn = campaign.search.as_ref().map(|search| &search.keys);
            let among = Some(&self.among).filter(|keys| !keys.is_empty()).or(drawn);
            let among = among
                .ok_or_else(|| refusal("--select needs --among, with the keys to choose".into()))?;
            warnings = summary.select(objective, among).map_err(refusal)?;
        }
        summary.drop_pruned();
        self.output.print_sheet(match (&self.columns, readers) {
            (Some(key), _) => summary.spread(key, readers, digits, directions).map_err(refusal)?,
            (None, Readers::People) => summary.for_people(digits),
            (None, Readers::Programs) => summary.for_programs(),
        })?;

        let has_bold = matches!(self.output.format, SheetFormat::Markdown | SheetFormat::Latex);
        let unknown = summary.figures.iter().find(|name| directions.of(name).is_none());
        warnings.extend(unknown.filter(|_| has_bold && self.columns.is_some()).map(|name| {
            format!("no value of {name} is in bold; say which is the best with --metric max:{name} or min:{name}")
        }));
        let uneven = summary.of_uneven_rounds().join(", ");
        if !uneven.is_empty() && self.figures.best.is_none() {
            warnings
                .push(format!("the runs of a row have their last {uneven} from different rounds"));
        }
        results::print_footnotes(campaign, &summary.figures, self.output);
        warnings.iter().for_each(|text| umbel_client::warning!("{}", one_line(text)));
        results::completed(campaign);
        let pooled =
            Vec::from_iter(summary.groups.iter().flat_map(|group| group.runs.iter().copied()));
        self.figures.warn_of_unreached(&pooled);
        warn_of_pooled(&pooled);
        Ok(())
    }
}

/// A mean has no room for what each run's own row would say.
fn warn_of_pooled(runs: &[&CampaignRun]) {
    let unlisted = runs.iter().filter(|run| !run.listed).count();
    if unlisted > 0 {
        umbel_client::warning!(
            "this counts {unlisted} of the runs that the campaign no longer lists; --listed leaves them out"
        );
    }
    let with_caveats: Vec<_> = runs.iter().filter(|run| !run.details.is_empty()).collect();
    if let Some(first) = with_caveats.first() {
        let (count, number, details) = (with_caveats.len(), first.number, one_line(&first.details));
        umbel_client::warning!(
            "{count} of the runs completed with a caveat, such as run {number}: {details}"
        );
    }
}
