//! What it took a run to get a figure to a target.

use umbel_run_state::Direction;
use umbel_wire::umbel::{CampaignRun, CurveList};

use crate::{
    costs::{BYTES, SECONDS, total},
    direction::Directions,
    steps::join,
};

/// Rounds, seconds and bytes. A run that never gets there has none of them.
pub const FIGURES: [&str; 3] = ["reach.rounds", "reach.seconds", "reach.bytes"];

pub struct Reach {
    pub figure: String,
    target: f64,
    direction: Direction,
}

impl Reach {
    /// From `METRIC=VALUE`, `METRIC>=VALUE` or `METRIC<=VALUE`.
    pub fn parse(text: &str, known: &Directions) -> Result<Self, String> {
        let form = "give METRIC=VALUE, such as server.accuracy=0.9";
        let (left, target) = text.rsplit_once('=').ok_or(form)?;
        let target = target.trim().parse().ok().filter(|it: &f64| it.is_finite()).ok_or(form)?;
        let figure = left.trim_end_matches(['<', '>']).trim().to_owned();
        let direction = match left.chars().next_back() {
            Some('>') => Direction::Max,
            Some('<') => Direction::Min,
            _ => known.of(&figure).ok_or_else(|| {
                format!(
                    "is more {figure} better? Give '{figure}>={target}' or '{figure}<={target}'"
                )
            })?,
        };
        Ok(Self { figure, target, direction })
    }

    /// Adds [`FIGURES`] to the run's, by the first round in which it was at the target or past it.
    pub fn apply(&self, run: &mut CampaignRun, all: &CurveList) {
        let curves = join(all);
        let curve = |wanted: &str| curves.get(&wanted.to_owned()).map(|curve| &curve.values);
        let mut values = curve(&self.figure).into_iter().flatten();
        let first = values.find(|&(_, &value)| self.direction.rank(value, self.target).is_le());
        let Some((&round, _)) = first else { return };
        let first_round =
            curve(&self.figure).and_then(|own| own.keys().copied().find(|&it| it > 0));
        let until_then = |names: &[&str]| {
            // An app that has resumed by its own code has no costs of the rounds before that.
            let is_whole = |name: &&str| {
                curve(name).is_some_and(|own| own.keys().next() <= first_round.as_ref())
            };
            names.iter().all(is_whole).then_some(())?;
            let totals = total(names.iter().filter_map(|name| curve(name)));
            totals.range(..=round).next_back().map(|(_, &total)| total)
        };
        let values = [Some(round.into()), until_then(&[SECONDS]), until_then(&BYTES)];
        let named = FIGURES.into_iter().zip(values);
        run.metrics.extend(named.filter_map(|(name, value)| Some((name.to_owned(), value?))));
    }
}
