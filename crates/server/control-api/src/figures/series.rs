//! Each figure's values over the rounds of each training.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::LazyLock,
};

use parking_lot::Mutex;
use umbel_coordinator::{Coordinator, StoredReply, store_fault};
use umbel_run_state::{FiguresRecord, Metric, RunId, TrainingRecord};
use umbel_wire::Fault;

use super::{
    attempts::{Position, Stretch, stretches},
    means::{MetricSum, sums},
    rounds::Rounds,
};

pub(super) const ROWS_AT_ONCE: u64 = 5000;
/// If the replies have more keys than this, only the first so many keep their curves.
const MOST_CURVES: usize = 64;
const MOST_KEYS: usize = 4000;
const MOST_TRAININGS: u32 = 8;
/// Past so many sums, all are dropped and read anew.
const MOST_KEPT: usize = 200_000;

/// How much of a run's figures is read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Extent {
    /// Within the limits above, for pages and tables that ask again and again.
    #[default]
    Bounded,
    /// Every round of every figure and training.
    Whole,
}

impl Extent {
    fn limit<T>(self, bound: T, most: T) -> T {
        if self == Self::Bounded { bound } else { most }
    }
}

pub struct Series {
    pub is_umbel_mean: bool,
    /// By round.
    pub values: BTreeMap<u32, f64>,
}

/// By names such as `train.loss`.
pub type Training = BTreeMap<String, Series>;

pub struct Figures {
    /// The run's results come from this one.
    pub last: Training,
    pub last_number: u32,
    /// How many trainings in a row, up to the last, went on with the model of the one before.
    pub continuations: u32,
    /// Those before it, by their numbers.
    pub earlier: BTreeMap<u32, Training>,
    /// The round after which this attempt was resumed.
    pub resumed_after: Option<u32>,
}

#[derive(Clone, Default)]
struct Means {
    extent: Extent,
    /// The replies to all messages before this one are in.
    next_seq: u64,
    /// As they were known when the first reply was placed.
    trainings: Vec<TrainingRecord>,
    rounds: Rounds,
    /// As it was known when the first reply was placed.
    resumed: Option<Position>,
    /// By training, name and round.
    sums: BTreeMap<u32, BTreeMap<String, BTreeMap<u32, MetricSum>>>,
    /// The names of which only the last round is kept.
    without_curve: HashSet<String>,
}

impl Means {
    fn add(&mut self, reply: &StoredReply) {
        let (training, round) = self.rounds.place(reply);
        self.next_seq = reply.metrics.seq + 1;
        let most_trainings = self.extent.limit(MOST_TRAININGS, u32::MAX);
        let (most_keys, most_curves) =
            self.extent.limit((MOST_KEYS, MOST_CURVES), (usize::MAX, usize::MAX));
        self.sums.retain(|&number, _| training - number < most_trainings);
        let own = self.sums.entry(training).or_default();
        for (name, sum) in sums(&reply.metrics).filter(|_| reply.collected) {
            let count = own.len();
            if count < most_keys || own.contains_key(&name) {
                if !own.contains_key(&name) && count >= most_curves {
                    self.without_curve.insert(name.clone());
                }
                let has_curve = !self.without_curve.contains(&name);
                let by_round = own.entry(name).or_default();
                by_round.entry(round).or_default().merge(sum);
                if !has_curve {
                    by_round.retain(|&each, _| each == round);
                }
            }
        }
    }

    /// Takes the rounds of an earlier attempt in the place of its own.
    fn splice(&mut self, earlier: Self, stretch: &Stretch) {
        for (training, by_name) in earlier.sums {
            for (name, mut by_round) in by_name {
                by_round.retain(|&round, _| stretch.has((training, round)));
                if !by_round.is_empty() {
                    let own = self.sums.entry(training).or_default();
                    own.entry(name).or_default().extend(by_round);
                }
            }
        }
    }

    fn size(&self) -> usize {
        1 + self.sums.values().flat_map(BTreeMap::values).map(BTreeMap::len).sum::<usize>()
    }

    /// `last_training` is 0 if the runner has reported none.
    fn into_figures(self, last_training: u32) -> Figures {
        let series = |by_round: BTreeMap<u32, MetricSum>| Series {
            is_umbel_mean: true,
            values: by_round.into_iter().map(|(round, sum)| (round, sum.figure())).collect(),
        };
        let training = |sums: BTreeMap<_, _>| {
            sums.into_iter().map(|(name, sum)| (name, series(sum))).collect()
        };
        let mut earlier: BTreeMap<_, _> =
            self.sums.into_iter().map(|(number, sums)| (number, training(sums))).collect();
        let (last_number, last) = match last_training {
            0 => earlier.pop_last().unwrap_or_default(),
            number => (number, earlier.remove(&number).unwrap_or_default()),
        };
        let resumed_after = self.resumed.map(|(_, round)| round);
        let continuations = self.trainings.iter().rev().take_while(|each| each.continues).count();
        Figures { last, last_number, continuations: continuations as u32, earlier, resumed_after }
    }
}

impl Figures {
    /// The app's own figures take the place of Umbel's means of the same name.
    fn prefer(&mut self, own: Vec<FiguresRecord>, last_training: u32, extent: Extent) {
        for FiguresRecord { training, source, round, values, .. } in own {
            let target = match last_training.saturating_sub(training) {
                0 => &mut self.last,
                age if age < extent.limit(MOST_TRAININGS, u32::MAX) => {
                    self.earlier.entry(training).or_default()
                }
                _ => continue,
            };
            for (key, metric) in values {
                let Metric::One(value) = metric else { continue };
                let fresh = || Series { is_umbel_mean: false, values: BTreeMap::new() };
                let series = target.entry(format!("{source}.{key}")).or_insert_with(fresh);
                if series.is_umbel_mean {
                    *series = fresh();
                }
                series.values.insert(round, value);
            }
        }
    }
}

/// Keeps what is summed, so that a page that asks again and again costs only the new replies.
static KEPT: LazyLock<Mutex<HashMap<RunId, Means>>> = LazyLock::new(Mutex::default);

pub async fn read(coordinator: &Coordinator, run: RunId, extent: Extent) -> Result<Figures, Fault> {
    let history = coordinator.history();
    // In this order, no figure is of a training that is not yet known.
    let own = history.figures(run).await.map_err(store_fault)?;
    let mut stretches = stretches(coordinator, run).await?;
    let last = stretches.pop().unwrap_or(Stretch { run, after: None, until: None });
    let mut means = means_of(coordinator, &last, extent).await?;
    for stretch in &stretches {
        means.splice(means_of(coordinator, stretch, extent).await?, stretch);
    }
    let last_training = means.trainings.last().map_or(0, |training| training.number);
    let mut figures = means.into_figures(last_training);
    figures.prefer(own, last_training, extent);
    Ok(figures)
}

async fn means_of(
    coordinator: &Coordinator,
    stretch: &Stretch,
    extent: Extent,
) -> Result<Means, Fault> {
    let (history, run, resumed) = (coordinator.history(), stretch.run, stretch.after);
    let unsettled = coordinator.read(|state, _| {
        let next = state.runs().unfinished(run).map_or(u64::MAX, |run| run.messages);
        state.messages().first_uncollected(run).unwrap_or(next)
    });
    let unsettled = unsettled.await?;
    let trainings = history.trainings(run).await.map_err(store_fault)?;

    let is_current = |kept: &&Means| {
        kept.trainings == trainings && kept.resumed == resumed && kept.extent == extent
    };
    let kept = KEPT.lock().get(&run).filter(is_current).cloned();
    let mut means = kept.unwrap_or_else(|| Means {
        rounds: Rounds::new(&trainings).after(resumed),
        extent,
        resumed,
        trainings,
        ..Means::default()
    });
    let (known, mut from, mut pending) = (means.next_seq, means.next_seq, Vec::new());
    loop {
        let replies = history.replies_from(run, from, ROWS_AT_ONCE).await.map_err(store_fault)?;
        let is_last = (replies.len() as u64) < ROWS_AT_ONCE;
        for reply in replies {
            from = reply.metrics.seq + 1;
            if reply.metrics.seq < unsettled { means.add(&reply) } else { pending.push(reply) }
        }
        if is_last {
            break;
        }
    }
    if means.next_seq > known && extent == Extent::Bounded {
        let mut kept = KEPT.lock();
        if kept.values().map(Means::size).sum::<usize>() > MOST_KEPT {
            kept.clear();
        }
        kept.insert(run, means.clone());
    }
    pending.iter().for_each(|reply| means.add(reply));
    Ok(means)
}
