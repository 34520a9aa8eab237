//! Each figure's values over the rounds of each training.

use std::collections::{BTreeMap, HashSet};

use umbel_run_state::{FiguresRecord, Metric, StoredMessage, TrainingRecord};
use umbel_wire::umbel::{CampaignRun, Curve, CurveList};

use crate::{
    costs::{self, Clock, Cost},
    means::{MetricSum, sums},
    rounds::{Position, Rounds, Stretch},
};

/// If the replies have more keys than this, only the first so many keep their curves.
const MOST_CURVES: usize = 64;
const MOST_KEYS: usize = 4000;
const MOST_TRAININGS: u32 = 8;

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
    /// What the rounds of each training have cost.
    costs: BTreeMap<u32, Training>,
}

/// The rounds of one attempt, and the sums of its replies in them.
#[derive(Clone, Default)]
pub struct Means {
    extent: Extent,
    /// All messages before this one are in.
    pub next_seq: u64,
    /// As they were known when the first message was added.
    trainings: Vec<TrainingRecord>,
    pub rounds: Rounds,
    /// As it was known when the first message was added.
    resumed: Option<Position>,
    /// By training, name and round.
    sums: BTreeMap<u32, BTreeMap<String, BTreeMap<u32, MetricSum>>>,
    /// The names of which only the last round is kept.
    without_curve: HashSet<String>,
    /// By training and round.
    costs: BTreeMap<u32, BTreeMap<u32, Cost>>,
}

impl Means {
    pub fn new(trainings: Vec<TrainingRecord>, resumed: Option<Position>, extent: Extent) -> Self {
        let rounds = Rounds::new(&trainings, resumed);
        Self { rounds, extent, resumed, trainings, ..Self::default() }
    }

    /// Whether both put a message in the same round, and keep as much of its reply.
    pub fn agrees_with(&self, other: &Self) -> bool {
        (&self.trainings, self.resumed, self.extent)
            == (&other.trainings, other.resumed, other.extent)
    }

    pub fn add(&mut self, reply: &StoredMessage) {
        let Position { training, round } = self.rounds.add(reply);
        self.next_seq = reply.metrics.seq + 1;
        // With such a message, a resumed attempt only asks a node for its state.
        if reply.metrics.kind != "resume" {
            let (cost, rounds) = (Cost::of(reply), self.costs.entry(training).or_default());
            rounds.entry(round).and_modify(|known| known.merge(cost)).or_insert(cost);
        }
        if reply.metrics.values.is_empty() {
            return;
        }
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
    pub fn splice(&mut self, earlier: Self, stretch: &Stretch) {
        for (training, mut by_round) in earlier.costs {
            by_round.retain(|&round, _| stretch.has(Position { training, round }));
            self.costs.entry(training).or_default().extend(by_round);
        }
        for (training, by_name) in earlier.sums {
            for (name, mut by_round) in by_name {
                by_round.retain(|&round, _| stretch.has(Position { training, round }));
                if !by_round.is_empty() {
                    let own = self.sums.entry(training).or_default();
                    own.entry(name).or_default().extend(by_round);
                }
            }
        }
    }

    pub fn size(&self) -> usize {
        let sums = self.sums.values().flat_map(BTreeMap::values).map(BTreeMap::len);
        1 + self.rounds.size() + sums.chain(self.costs.values().map(BTreeMap::len)).sum::<usize>()
    }

    /// `own` are the figures that the ServerApp has computed.
    pub fn into_figures(self, own: Vec<FiguresRecord>, clock: Clock) -> Figures {
        let last_training = self.trainings.last().map_or(0, |training| training.number);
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
        let resumed_after = self.resumed.map(|from| from.round);
        let continuations = self.trainings.iter().rev().take_while(|each| each.continues).count();
        let continuations = continuations as u32;
        let mut reached = None;
        let curves = |(&number, all)| (number, costs::curves(all, clock, &mut reached));
        let costs = self.costs.iter().map(curves).collect();
        let mut figures =
            Figures { last, last_number, continuations, earlier, resumed_after, costs };
        figures.prefer(own, last_training, self.extent);
        figures
    }
}

impl Figures {
    /// The sum of these costs up to each round of the last training.
    pub fn total(&self, names: &[&str]) -> Series {
        let own = names.iter().filter_map(|&name| self.costs.get(&self.last_number)?.get(name));
        Series { is_umbel_mean: false, values: costs::total(own.map(|series| &series.values)) }
    }

    pub fn into_curves(self) -> CurveList {
        let curves = |(training, all): (u32, Training)| {
            all.into_iter().map(move |(name, series)| {
                let (rounds, values) = series.values.into_iter().unzip();
                Curve { training, name, is_umbel_mean: series.is_umbel_mean, rounds, values }
            })
        };
        let trainings = self.earlier.into_iter().chain([(self.last_number, self.last)]);
        CurveList {
            curves: trainings.flat_map(curves).collect(),
            costs: self.costs.into_iter().flat_map(curves).collect(),
            last_training: self.last_number,
            continuations: self.continuations,
        }
    }

    /// Gives the run's row the last value of each figure of the last training.
    pub fn fill(&self, run: &mut CampaignRun) {
        run.resumed_after = self.resumed_after;
        run.umbel_means.clear();
        for (name, series) in &self.last {
            let Some((&round, &value)) = series.values.last_key_value() else { continue };
            run.umbel_means.extend(series.is_umbel_mean.then(|| name.clone()));
            run.rounds.insert(name.clone(), round);
            run.metrics.insert(name.clone(), value);
        }
    }

    /// The app's own figures take the place of Umbel's means of the same name.
    fn prefer(&mut self, own: Vec<FiguresRecord>, last_training: u32, extent: Extent) {
        let mut measured = BTreeMap::<_, Training>::new();
        for FiguresRecord { training, source, round, values, .. } in own {
            let target = match last_training.saturating_sub(training) {
                _ if source == costs::SOURCE => measured.entry(training).or_default(),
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
        for (training, own) in measured {
            let figures = if training == last_training {
                Some(&self.last)
            } else {
                self.earlier.get(&training)
            };
            costs::prefer(self.costs.entry(training).or_default(), own, figures);
        }
    }
}
