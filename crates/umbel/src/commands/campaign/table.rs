//! `umbel campaign results`.

use std::{collections::BTreeMap, path::PathBuf};

use umbel_client::{ApiClient, Status, Target, answer, campaign::Located};
use umbel_results::{
    Readers,
    best::{Best, Caveat},
    means::is_count,
    rows::figure_names,
    summary::Summary,
};
use umbel_wire::umbel::{Campaign, CampaignRequest, CampaignRun};

use super::results;
use crate::{output::one_line, sheet::SheetOutput};

#[derive(clap::Args)]
pub struct Args {
    /// The campaign's file or name
    campaign: PathBuf,
    /// Pool the completed runs that differ only in this config key; may be repeated
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    over: Vec<String>,
    /// Give only this metric, such as server.accuracy; may be repeated
    #[arg(long = "metric", value_name = "METRIC")]
    metrics: Vec<String>,
    /// Take each run's figures from the round in which this metric was highest or lowest, among
    /// those that have each --metric
    /// [default: the last round]
    #[arg(long, value_name = "max:METRIC|min:METRIC")]
    best: Option<Best>,
    /// Leave out the runs that the campaign's file no longer lists
    #[arg(long)]
    listed: bool,
    /// The decimals in `0.912 ± 0.004` [default: 3, or an exponent for very small means]
    #[arg(long, requires = "over", value_name = "N", value_parser = clap::value_parser!(u8).range(..=17))]
    digits: Option<u8>,
    #[command(flatten)]
    output: SheetOutput,
    #[command(flatten)]
    target: Target,
}

pub async fn run(mut args: Args) -> anyhow::Result<Status> {
    let Located { name, target, .. } = Located::by_file_or_name(&args.campaign, &args.target)?;
    let mut seen = std::collections::HashSet::new();
    args.metrics.retain(|name| seen.insert(name.clone()));
    let campaign = target.read_with(async |api| args.fetch(api, name).await).await?;
    if args.over.is_empty() {
        return results::print(&campaign, &args.metrics, args.output).map(|()| Status::Completed);
    }
    let summary = Summary::new(&campaign, &args.over, &args.metrics)
        .map_err(|text| Status::Usage.because(one_line(&text)))?;
    args.output.print_sheet(match args.output.readers() {
        Readers::People => summary.for_people(args.digits.map(Into::into)),
        Readers::Programs => summary.for_programs(),
    })?;
    results::print_footnotes(&campaign, args.output);
    let uneven = one_line(&summary.of_uneven_rounds().join(", "));
    if !uneven.is_empty() && args.best.is_none() {
        eprintln!("warning: the runs of a row have their last {uneven} from different rounds");
    }
    warn_of_pooled(&results::completed(&campaign));
    Ok(Status::Completed)
}

/// Refuses a name that no run has, unless no run has any figure yet.
pub fn require_known<'a>(
    known: &[String],
    mut asked: impl Iterator<Item = &'a String>,
) -> anyhow::Result<()> {
    match asked.find(|name| !known.is_empty() && !known.contains(name)) {
        Some(name) => Err(Status::Usage.because(one_line(&format!(
            "no run has a metric `{name}`; they have {}",
            known.join(", ")
        )))),
        None => Ok(()),
    }
}

impl Args {
    fn is_chosen(&self, name: &String) -> bool {
        // Nobody wants the mean number of examples in a paper's table.
        match self.metrics.is_empty() {
            true => {
                !(is_count(name)
                    && !self.over.is_empty()
                    && self.output.readers() == Readers::People)
            }
            false => self.metrics.contains(name),
        }
    }

    async fn fetch(&self, api: &mut ApiClient, name: String) -> anyhow::Result<Campaign> {
        let request = CampaignRequest { name, after: 0, metrics: true };
        let mut campaign = answer(api.get_campaign(request).await)?;
        campaign.runs.retain(|run| run.listed || !self.listed);
        let known = figure_names(campaign.runs.iter(), &[]);
        require_known(&known, self.metrics.iter().chain(self.best.iter().map(|b| &b.figure)))?;
        let mut caveats = BTreeMap::<_, Vec<_>>::new();
        for run in campaign.runs.iter_mut().filter(|run| !run.metrics.is_empty()) {
            if let Some(best) = &self.best {
                let curves = answer(api.list_curves(results::attempt_of(run)).await)?;
                for caveat in best.apply(run, &curves, &self.metrics) {
                    caveats.entry(caveat).or_default().push(run.number);
                }
            }
            let is_chosen = |name: &String| self.is_chosen(name);
            run.metrics.retain(|name, _| is_chosen(name));
            // A mean must tell whether its figure is from the last round, whatever else is shown.
            run.rounds.retain(|name, _| is_chosen(name) || !self.over.is_empty());
            run.umbel_means.retain(is_chosen);
        }
        if let Some(best) = &self.best {
            caveats.iter().for_each(|(caveat, runs)| warn_of_best(&best.figure, caveat, runs));
        }
        Ok(campaign)
    }
}

fn first_few(all: &[impl ToString]) -> String {
    let shown: Vec<_> = all.iter().take(5).map(ToString::to_string).collect();
    match all.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

fn warn_of_best(figure: &str, caveat: &Caveat, runs: &[u32]) {
    let text = match caveat {
        Caveat::NeverANumber => format!("{figure} is never a number, so the row has no figures"),
        Caveat::Narrowed => format!(
            "a round with a better {figure} is passed over, since it lacks a metric that you asked for"
        ),
        Caveat::Lacks(names) => format!(
            "the best round has no {}; with --metric, only the rounds that have it count",
            first_few(names)
        ),
        Caveat::Joined => {
            "rounds are counted on through several trainings, since each went on with the model of the one before".to_owned()
        }
        Caveat::BetterEarlier => format!(
            "an earlier training had a better {figure}, but the last one is not known to go on with its model"
        ),
    };
    let noun = if runs.len() == 1 { "run" } else { "runs" };
    eprintln!("warning: in {noun} {}, {}", first_few(runs), one_line(&text));
}

/// A mean has no room for what each run's own row would say.
fn warn_of_pooled(runs: &[&CampaignRun]) {
    let unlisted = runs.iter().filter(|run| !run.listed).count();
    if unlisted > 0 {
        eprintln!(
            "warning: this counts {unlisted} of the runs that the campaign no longer lists; --listed leaves them out"
        );
    }
    let with_caveats: Vec<_> = runs.iter().filter(|run| !run.details.is_empty()).collect();
    if let Some(first) = with_caveats.first() {
        let (count, number, details) = (with_caveats.len(), first.number, one_line(&first.details));
        eprintln!(
            "warning: {count} of the runs completed with a caveat, such as run {number}: {details}"
        );
    }
}
