//! How the clients' own figures are spread within a round.

use std::collections::BTreeMap;

use umbel_run_state::Direction;
use umbel_wire::umbel::{CampaignRun, MetricList};

use crate::{direction::Directions, means::is_count, summary::Statistics};

/// What follows a figure's name. One of unknown direction has its extremes in the place of the worst.
pub const ENDINGS: [&str; 5] = [".worst", ".min", ".max", ".p10", ".spread"];

/// Between the two nearest values, as NumPy's default has it.
fn tenth_percentile(sorted: &[f64]) -> f64 {
    let place = (sorted.len() - 1) as f64 / 10.0;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    if below == above { below } else { below + (above - below) * place.fract() }
}

/// Adds to each of the run's figures that its clients have sent too. The replies are those of the
/// round that the figure is from, in the last training.
pub fn add(run: &mut CampaignRun, all: &MetricList, known: &Directions) {
    let last = all.rows.iter().map(|row| row.training).max();
    let replies =
        all.rows.iter().filter(|it| Some(it.training) == last && it.collected == Some(true));
    let mut by_figure = BTreeMap::<_, Vec<_>>::new();
    for row in replies {
        for (key, &value) in &row.values {
            let name = format!("{}.{key}", row.r#type);
            if run.rounds.get(&name) == Some(&row.round) && !is_count(&name) {
                by_figure.entry((name, row.round)).or_default().push(value);
            }
        }
    }
    for ((name, round), mut values) in by_figure {
        if values.iter().any(|value| value.is_nan()) {
            values.fill(f64::NAN);
        }
        values.sort_by(f64::total_cmp);
        let (least, most) = (values.first().copied(), values.last().copied());
        let [worst, min, max] = match known.of(&name) {
            Some(Direction::Max) => [least, None, None],
            Some(Direction::Min) => [most, None, None],
            None => [None, least, most],
        };
        let spread = Statistics::of(&values).and_then(|it| it.std);
        let found = [worst, min, max, Some(tenth_percentile(&values)), spread];
        for (ending, value) in ENDINGS.iter().zip(found).filter_map(|(it, own)| Some((it, own?))) {
            run.metrics.insert(format!("{name}{ending}"), value);
            run.rounds.insert(format!("{name}{ending}"), round);
        }
    }
}
