//! Joins the curves of trainings that continue one another, as in a loop of `start(num_rounds=1)`.
//!
//! Flower counts each training's rounds from 1. In its `metrics.jsonl`, the app may count on.

use std::collections::{BTreeMap, BTreeSet};

use umbel_wire::umbel::CurveList;

use crate::curves::points;

/// A figure's values, by training and then by round.
type Pieces = BTreeMap<u32, BTreeMap<u32, f64>>;

/// One figure, with the rounds of all trainings counted through.
#[derive(Default)]
pub(crate) struct Joined {
    pub is_umbel_mean: bool,
    pub values: BTreeMap<u32, f64>,
    /// The number that the app itself gave to a round.
    pub app_rounds: BTreeMap<u32, u32>,
}

fn last_round(piece: &BTreeMap<u32, f64>) -> u32 {
    piece.keys().next_back().copied().unwrap_or(0)
}

/// Whether the rounds rise from each training to the next.
fn rises(pieces: &Pieces) -> bool {
    pieces.values().zip(pieces.values().skip(1)).all(|(earlier, later)| {
        let end = last_round(earlier);
        later.keys().next() >= Some(&end) && last_round(later) > end
    })
}

/// Takes out the points that the app has numbered through. `lengths` has each training's last round
/// of messages.
fn take_counted_on(pieces: &mut Pieces, lengths: &BTreeMap<u32, u32>) -> Pieces {
    let length = |training: &u32| lengths.get(training).copied().unwrap_or(0);
    let mut beyond = pieces.clone();
    beyond.retain(|training, piece| {
        piece.retain(|&round, _| round > length(training));
        !piece.is_empty()
    });
    if rises(pieces) && (pieces.len() > 1 || !beyond.is_empty()) {
        return std::mem::take(pieces);
    }
    if !rises(&beyond) {
        return Pieces::new();
    }
    // `evaluate_fn` gives a figure of the same name.
    for (training, piece) in pieces {
        piece.retain(|&round, _| round <= length(training));
    }
    beyond
}

fn lengths_of<'a>(all: impl Iterator<Item = &'a Pieces>) -> BTreeMap<u32, u32> {
    let mut lengths = BTreeMap::new();
    for (&training, piece) in all.flatten() {
        let length = lengths.entry(training).or_insert(0);
        *length = last_round(piece).max(*length);
    }
    lengths
}

/// One figure's values in the last training and in those that it continues.
pub fn through_trainings(all: &CurveList, figure: &str) -> BTreeMap<u32, f64> {
    let own = join(all).into_iter().find(|(name, _)| *name == figure);
    own.map(|(_, curve)| curve.values).unwrap_or_default()
}

/// The earliest of the trainings that continue one another up to the last.
pub(crate) fn first_training(all: &CurveList) -> u32 {
    all.last_training.saturating_sub(all.continuations)
}

/// The curves of those trainings, and their costs.
pub(crate) fn join(all: &CurveList) -> BTreeMap<&String, Joined> {
    let first = first_training(all);
    let (mut local, mut joined) = (BTreeMap::<_, Pieces>::new(), BTreeMap::<_, Joined>::new());
    let mut trainings = BTreeSet::new();
    for curve in all
        .curves
        .iter()
        .chain(&all.costs)
        .filter(|c| (first..=all.last_training).contains(&c.training))
    {
        trainings.insert(curve.training);
        local
            .entry(&curve.name)
            .or_default()
            .entry(curve.training)
            .or_default()
            .extend(points(curve));
        joined.entry(&curve.name).or_default().is_umbel_mean |= curve.is_umbel_mean;
    }
    let is_apps = |name: &str| name.starts_with("server.") && trainings.len() > 1;
    let of_messages = lengths_of(local.iter().filter(|(name, _)| !is_apps(name)).map(|it| it.1));
    let counted_on: Vec<_> = (local.iter_mut().filter(|(name, _)| is_apps(name)))
        .map(|(&name, pieces)| (name, take_counted_on(pieces, &of_messages)))
        .collect();

    // For each training, the joined round before its first, and its last.
    let (lengths, mut spans, mut before) = (lengths_of(local.values()), BTreeMap::new(), 0_u32);
    for training in trainings {
        // Without a figure of Flower's, only the app's own numbers tell where a training ends.
        let own = counted_on.iter().filter_map(|(_, pieces)| pieces.get(&training));
        let end = match lengths.get(&training) {
            Some(&length) => before.saturating_add(length),
            None => own.map(last_round).fold(before.saturating_add(1), u32::max),
        };
        spans.insert(training, (before, end));
        before = end;
    }
    for (name, pieces) in local {
        let values = &mut joined.entry(name).or_default().values;
        for (training, piece) in pieces {
            // Round 0 evaluates the model of the round before once more.
            for (round, value) in piece {
                values.entry(spans[&training].0.saturating_add(round)).or_insert(value);
            }
        }
    }
    for (name, pieces) in counted_on {
        let own = joined.entry(name).or_default();
        let is_in_step = pieces.iter().all(|(training, piece)| {
            let (before, end) = spans[training];
            before < last_round(piece) && last_round(piece) <= end
        });
        for (training, piece) in &pieces {
            // If the app counts in another way, its last line describes the training's last model.
            let (last, end) = (last_round(piece), spans[training].1);
            let end = if is_in_step { last } else { end };
            for (&round, &value) in piece {
                let place = end.saturating_sub(last - round);
                own.values.insert(place, value);
                own.app_rounds.insert(place, round);
            }
        }
    }
    joined
}
