//! A run's figures as curves.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use umbel_coordinator::Coordinator;
use umbel_results::{
    costs::{BYTES, SECONDS},
    series::Series,
    summary::mean_curve,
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
    let axes = axes(&[&figures]);
    let points = |series: Series| -> Value {
        let point = |(round, value)| json!([round, value, series.is_umbel_mean]);
        thinned(series.values.iter()).map(point).collect()
    };
    named(figures).into_iter().map(|(name, series)| (name, points(series))).chain(axes).collect()
}

/// The seconds and bytes up to each round of the last training, as the mean over some runs. They
/// stand among the curves under names that no figure can have, and the page draws the others over them.
pub fn axes(runs: &[&Figures]) -> impl Iterator<Item = (String, Value)> + use<> {
    let axis = |name: &str, costs: &[&str]| {
        let totals = Vec::from_iter(runs.iter().map(|figures| figures.total(costs)));
        let mean = mean_curve(&Vec::from_iter(&totals));
        let points = thinned(mean.into_iter()).map(|(round, it)| json!([round, it.mean]));
        Some((name.to_owned(), Value::from_iter(points))).filter(|(_, all)| all[0].is_array())
    };
    [axis("#seconds", &[SECONDS]), axis("#bytes", &BYTES)].into_iter().flatten()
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
