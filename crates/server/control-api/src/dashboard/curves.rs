//! A run's figures as curves.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};
use umbel_coordinator::Coordinator;
use umbel_results::{
    costs::{BYTES, SECONDS},
    series::Series,
    summary::{Statistics, mean_curve},
};
use umbel_wire::Fault;

use crate::{
    figures::{
        Figures, {self},
    },
    runs::run_id,
};

const MOST_RUNS: usize = 1000;
const MOST_KEYS: usize = 64;
const MOST_POINTS: usize = 400;

/// The curves that the page shows. Earlier trainings get names of their own.
pub fn named(Figures { last, earlier, .. }: Figures) -> BTreeMap<String, Series> {
    let earlier = earlier.into_iter().rev().flat_map(|(number, training)| {
        training
            .into_iter()
            .map(move |(name, series)| (format!("{name} (training {number})"), series))
    });
    let mut all: Vec<_> = last.into_iter().collect();
    all.sort_by_key(|(_, series)| series.is_umbel_mean);
    all.into_iter().chain(earlier).take(MOST_KEYS).collect()
}

/// A long curve loses points, but never its last.
pub fn thinned<T>(points: impl ExactSizeIterator<Item = T>) -> impl Iterator<Item = T> {
    let count = points.len();
    let is_kept =
        move |at: usize| at.is_multiple_of(count.div_ceil(MOST_POINTS)) || at + 1 == count;
    points.enumerate().filter_map(move |(at, point)| is_kept(at).then_some(point))
}

/// A point is a round, a value, and whether Umbel has computed that.
fn curves(figures: Figures) -> Value {
    let totals = Totals::of(&[&figures]);
    let points = |series: Series| -> Value {
        let point = |(round, value)| json!([round, value, series.is_umbel_mean]);
        thinned(series.values.iter()).map(point).collect()
    };
    totals.add_to(named(figures).into_iter().map(|(name, it)| (name, points(it))).collect())
}

/// The seconds and bytes up to each round of the last training, as the mean over some runs. The page
/// can draw curves over them, and finds them among the curves under names that no figure can have.
pub struct Totals([(&'static str, Vec<(u32, Statistics)>); 2]);

impl Totals {
    pub fn of(runs: &[&Figures]) -> Self {
        let mean = |costs: &[&str]| {
            let totals = Vec::from_iter(runs.iter().map(|figures| figures.total(costs)));
            mean_curve(&Vec::from_iter(&totals))
        };
        Self([("#seconds", mean(&[SECONDS])), ("#bytes", mean(&BYTES))])
    }

    /// Keeps the rounds that the thinned curves have, so that the page never has to interpolate.
    pub fn add_to(self, mut curves: Map<String, Value>) -> Value {
        let points = curves.values().filter_map(Value::as_array).flatten();
        let rounds = BTreeSet::from_iter(points.filter_map(|point| point[0].as_u64()));
        for (name, totals) in self.0 {
            let kept = totals.into_iter().filter(|&(round, _)| rounds.contains(&round.into()));
            let kept = Vec::from_iter(kept.map(|(round, it)| json!([round, it.mean])));
            if !kept.is_empty() {
                curves.insert(name.to_owned(), kept.into());
            }
        }
        curves.into()
    }
}

/// By run, and then by figure.
pub async fn view(coordinator: &Coordinator, runs: Vec<&str>) -> Result<Value, Fault> {
    let mut all = Map::new();
    for run in runs.into_iter().take(MOST_RUNS) {
        all.insert(
            run.to_owned(),
            curves(figures::read(coordinator, run_id(run)?, figures::Extent::Bounded).await?),
        );
    }
    Ok(all.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_round_of_a_thinned_curve_has_its_total() {
        let values = (0..=1000_u32).map(|round| (round, f64::from(round).powi(2))).collect();
        let seconds = mean_curve(&[&Series { is_umbel_mean: false, values }]);
        let rounds = Vec::from_iter(thinned(1..1001_u32));
        let curve: Value = rounds.iter().map(|round| json!([round, 0.5])).collect();
        let all = Totals([("#seconds", seconds), ("#bytes", Vec::new())])
            .add_to(Map::from_iter([("train.loss".to_owned(), curve)]));
        let expected = rounds.iter().map(|&round| json!([round, f64::from(round).powi(2)]));
        assert_eq!(all["#seconds"], Value::from_iter(expected));
        assert_eq!(all.get("#bytes"), None);
    }
}
