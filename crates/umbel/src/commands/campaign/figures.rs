//! Which figures a table of results has of each run, and from which round.

use std::collections::BTreeMap;

use umbel_client::{ApiClient, Status, answer};
use umbel_results::{
    best::{self, Best, Caveat},
    costs::is_cost,
    direction::Directions,
    per_node,
    reach::{self, Reach},
    rows::figure_names,
};
use umbel_run_state::Objective;
use umbel_wire::umbel::{Campaign, CampaignRun, PointStatus};

use super::results::attempt_of;
use crate::output::one_line;

#[derive(clap::Args)]
pub struct FigureFlags {
    /// Give only this metric, such as server.accuracy or round.seconds; may be repeated. With max: or
    /// min: in front, it also says which values are better
    #[arg(long = "metric", value_name = "METRIC")]
    pub metrics: Vec<String>,
    /// Take each run's figures from the round in which this metric was highest or lowest, among
    /// those that have each --metric
    /// [default: the last round]
    #[arg(long, value_name = "max:METRIC|min:METRIC")]
    pub best: Option<Objective>,
    /// Take each run's figures from this round
    #[arg(long, value_name = "N", conflicts_with = "best")]
    at_round: Option<u32>,
    /// Add the rounds, seconds and bytes that each run took to get a metric to a value
    #[arg(long, value_name = "METRIC=VALUE")]
    reach: Option<String>,
    /// Add the worst, the tenth percentile and the spread of the clients' own figures
    #[arg(long)]
    per_node: bool,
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

impl FigureFlags {
    /// Takes `max:` and `min:` off the metrics, and returns all that the flags say of directions.
    pub fn directions(&mut self) -> Directions {
        let mut said = Vec::new();
        for name in &mut self.metrics {
            if let Ok(objective) = name.parse::<Objective>() {
                name.clone_from(&objective.figure);
                said.push(objective);
            }
        }
        let mut seen = std::collections::HashSet::new();
        self.metrics.retain(|name| seen.insert(name.clone()));
        Directions(said.into_iter().chain(self.best.clone()).collect())
    }

    /// The chosen metrics with those that the other flags add, among those that some run has.
    pub fn columns(&self, campaign: &Campaign) -> Vec<String> {
        let known = figure_names(campaign.runs.iter(), &[]);
        let own = self.metrics.iter().flat_map(|name| {
            let added = per_node::ENDINGS.map(|ending| format!("{name}{ending}"));
            [name.clone()]
                .into_iter()
                .chain(added.into_iter().filter(|it| self.per_node && known.contains(it)))
        });
        let reached =
            reach::FIGURES.into_iter().filter(|_| self.reach.is_some() && !self.metrics.is_empty());
        own.chain(reached.map(String::from)).collect()
    }

    /// Gives each run the figures that the flags ask for, beside those that it has.
    pub async fn apply(
        &self,
        api: &mut ApiClient,
        campaign: &mut Campaign,
        directions: &Directions,
    ) -> anyhow::Result<()> {
        let reach = self.reach.as_deref().map(|text| Reach::parse(text, directions));
        let reach = reach.transpose().map_err(|text| Status::Usage.because(one_line(&text)))?;
        let needed = self.best.iter().map(|it| &it.figure).chain(reach.iter().map(|it| &it.figure));
        let needed = self.metrics.iter().chain(needed).filter(|name| !is_cost(name));
        require_known(&figure_names(campaign.runs.iter(), &[]), needed)?;
        let has_costs = self.metrics.iter().any(|name| is_cost(name));
        let needs_curves =
            has_costs || reach.is_some() || self.best.is_some() || self.at_round.is_some();

        let mut caveats = BTreeMap::<_, Vec<_>>::new();
        let has_figures = |run: &&mut CampaignRun| {
            !run.metrics.is_empty() || run.status() == PointStatus::Completed
        };
        for run in campaign.runs.iter_mut().filter(has_figures) {
            if needs_curves {
                let curves = answer(api.list_curves(attempt_of(run)).await)?;
                let own = match (&self.best, self.at_round) {
                    (Some(best), _) => Best(best.clone()).apply(run, &curves, &self.metrics),
                    (None, Some(round)) => best::take_round(run, &curves, round, &self.metrics),
                    (None, None) => {
                        best::add_costs(run, &curves, &self.metrics);
                        Vec::new()
                    }
                };
                // A pruned run is meant to lack later rounds.
                for caveat in own.into_iter().filter(|_| run.status() != PointStatus::Pruned) {
                    caveats.entry(caveat).or_default().push(run.number);
                }
                reach.iter().for_each(|reach| reach.apply(run, &curves));
            }
            if self.per_node {
                per_node::add(run, &answer(api.list_metrics(attempt_of(run)).await)?, directions);
            }
        }
        caveats.iter().for_each(|(caveat, runs)| warn_of_round(self.best.as_ref(), caveat, runs));
        Ok(())
    }

    /// Says how many of these completed runs never got to the target.
    pub fn warn_of_unreached(&self, runs: &[&CampaignRun]) {
        let never = runs.iter().filter(|run| !run.metrics.contains_key(reach::FIGURES[0]));
        let never = Vec::from_iter(never.map(|run| run.number));
        if let Some(target) = self.reach.as_deref().filter(|_| !never.is_empty()) {
            let (count, all, target) = (never.len(), runs.len(), one_line(target));
            umbel_client::warning!(
                "{count} of {all} completed runs never reached {target}, and are in no mean of that: {}",
                first_few(&never)
            );
        }
    }
}

fn first_few(all: &[impl ToString]) -> String {
    let shown: Vec<_> = all.iter().take(5).map(ToString::to_string).collect();
    match all.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

fn warn_of_round(best: Option<&Objective>, caveat: &Caveat, runs: &[u32]) {
    let (figure, round, advice) = match best {
        Some(best) => {
            (&*best.figure, "the best round", "; with --metric, only the rounds that have it count")
        }
        None => ("", "that round", ""),
    };
    let text = match caveat {
        Caveat::NeverANumber => format!("{figure} is never a number, so the row has no figures"),
        Caveat::Narrowed => format!(
            "a round with a better {figure} is passed over, since it lacks a metric that you asked for"
        ),
        Caveat::Lacks(names) => format!(
            "{round} has no {}{advice}",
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
    umbel_client::warning!("in {noun} {}, {}", first_few(runs), one_line(&text));
}
