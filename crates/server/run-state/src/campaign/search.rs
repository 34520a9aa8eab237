//! Successive halving: a search's runs pause at certain rounds, the *rungs*, and only the best go on.
//!
//! A *trial* is the runs that differ only in their seed, and a search compares the trials that differ
//! only in the keys that it draws. Who goes on is worked out anew from the scores each time. So it
//! does not depend on the order in which runs end, or on when trials were added.

use std::{cmp::Ordering, collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{CampaignStep, Campaigns, PointKey, PointStep};
use crate::{
    CampaignId, CampaignStatus, PointRecord, PointStatus, RunId, SEED_KEY, Time, context::Context,
};

/// Which values of a figure are the better ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Direction {
    Max,
    Min,
}

impl Direction {
    /// The better value is the lesser. NaN comes last.
    pub fn rank(self, one: f64, other: f64) -> Ordering {
        let by_size = one.partial_cmp(&other);
        let by_size = if self == Self::Max { by_size.map(Ordering::reverse) } else { by_size };
        by_size.unwrap_or_else(|| one.is_nan().cmp(&other.is_nan()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("{direction}:{figure}")]
#[serde(try_from = "String", into = "String")]
pub struct Objective {
    pub direction: Direction,
    pub figure: String,
}

impl FromStr for Objective {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once(':').filter(|(_, figure)| !figure.is_empty());
        let parsed = parts.and_then(|(word, figure)| Some((word.parse().ok()?, figure.to_owned())));
        let (direction, figure) =
            parsed.ok_or("give max:METRIC or min:METRIC, such as max:server.accuracy")?;
        Ok(Self { direction, figure })
    }
}

impl TryFrom<String> for Objective {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Objective> for String {
    fn from(objective: Objective) -> Self {
        objective.to_string()
    }
}

/// This is also its form in TOML.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Halving {
    /// The first rung.
    pub first: u32,
    /// Each rung is so many times the one before, and one trial in so many goes on from it.
    pub factor: u32,
}

impl Halving {
    pub fn check(self) -> Result<Self, &'static str> {
        let is_sound = self.first >= 1 && self.factor >= 2;
        is_sound.then_some(self).ok_or("`first` must be 1 or more, and `factor` 2 or more")
    }

    fn rungs(self) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(self.first), move |rung| rung.checked_mul(self.factor))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Search {
    pub objective: Objective,
    /// The config keys that it draws.
    pub keys: Vec<String>,
    pub halving: Option<Halving>,
}

/// How a run has fared in its search.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
    /// The round after which its next attempt pauses.
    pub(super) goal: Option<u32>,
    /// The last round after which it has paused.
    pub(super) reached: u32,
    /// The attempt whose figures were read last.
    scored: Option<RunId>,
    /// By rung, the bits of the objective's latest value, since JSON cannot hold NaN. `None` if the
    /// run had no such figure by then.
    scores: BTreeMap<u32, Option<u64>>,
}

/// What is known of a run at a rung.
enum Score {
    Value(f64),
    /// It has got there without the figure.
    Lacking,
    /// It has failed or was stopped before.
    Lost,
    /// It has yet to get there.
    Due,
    /// Its attempt goes on, or its figures are being read.
    Awaited,
}

impl PointRecord {
    fn is_unscored(&self) -> bool {
        let has_figures = [PointStatus::Completed, PointStatus::Paused, PointStatus::Pruned];
        has_figures.contains(&self.status) && self.standing.scored != self.attempts.last().copied()
    }

    fn score(&self, rung: u32) -> Score {
        let scores = &self.standing.scores;
        // A run that has ended keeps its last value.
        let is_final = self.status == PointStatus::Completed && !self.is_unscored();
        match scores.get(&rung).or(scores.values().next_back().filter(|_| is_final)) {
            Some(bits) => bits.map_or(Score::Lacking, |bits| Score::Value(f64::from_bits(bits))),
            None if self.is_unscored() => Score::Awaited,
            None => match self.status {
                PointStatus::Failed | PointStatus::Stopped => Score::Lost,
                PointStatus::Running | PointStatus::Completed => Score::Awaited,
                PointStatus::Queued | PointStatus::Paused | PointStatus::Pruned => Score::Due,
            },
        }
    }
}

/// The runs of one config, with its different seeds.
type Trial = Vec<PointKey>;

impl Campaigns {
    /// The attempts whose figures a search waits for, each with the figure.
    pub fn unscored(&self) -> impl Iterator<Item = (RunId, &str)> {
        let active = self.iter().filter(|campaign| campaign.status.is_active());
        let halved = active.filter_map(|it| Some((it.id, it.search.as_ref()?)));
        halved.filter(|(_, search)| search.halving.is_some()).flat_map(|(id, search)| {
            let points = self.points(id).filter(|point| point.listed && point.is_unscored());
            points.filter_map(|point| Some((*point.attempts.last()?, &*search.objective.figure)))
        })
    }

    /// Returns the run's campaign, unless the figures are no longer wanted.
    pub(crate) fn score(
        &mut self,
        run: RunId,
        figure: &str,
        curve: &BTreeMap<u32, f64>,
        now: Time,
    ) -> Option<CampaignId> {
        let is_wanted = |it: &&PointRecord| it.attempts.last() == Some(&run) && it.is_unscored();
        let point = self.points.values().find(is_wanted)?;
        let key = (point.campaign, point.number);
        let search = self.record(key.0).search.as_ref().filter(|it| it.objective.figure == figure);
        let halving = search?.halving?;
        let end = match point.status {
            PointStatus::Completed => curve.keys().next_back().copied().unwrap_or_default(),
            _ => point.standing.reached,
        };
        let standing = &mut self.edit_point(key, now).standing;
        standing.scored = Some(run);
        for rung in halving.rungs() {
            // Round 0 has the same model for every trial.
            let value = curve.range(1..=rung).next_back().map(|(_, value)| value.to_bits());
            // A run that takes no checkpoints comes to its rungs again, perhaps with other values.
            standing.scores.entry(rung).or_insert(value);
            if rung >= end {
                break;
            }
        }
        Some(key.0)
    }

    /// The objective or the rungs have changed.
    pub(super) fn forget_scores(&mut self, id: CampaignId, now: Time) {
        for number in self.numbers(id, |point| point.standing != Standing::default()) {
            self.edit_point((id, number), now).standing = Standing::default();
            // It may be past the new rungs, or between two of them.
            if let Some(point) = self.advance_point((id, number), PointStep::Promote, now) {
                point.next_attempt = None;
            }
        }
    }

    /// Promotes and prunes as far as the scores allow.
    pub(crate) fn halve(&mut self, id: CampaignId, cx: &mut Context, now: Time) {
        let Some(search) = self.record(id).search.clone() else { return };
        let Some(halving) = search.halving else { return };
        for trials in self.searches(id, &search) {
            if let Err(rung) = self.climb(trials, &search.objective, halving, now)
                && self.record(id).status == CampaignStatus::Running
            {
                let figure = &search.objective.figure;
                let reason = format!(
                    "no run of its search has {figure} by round {rung}; `umbel campaign results` shows the metrics that they have"
                );
                self.advance(id, CampaignStep::Fail, &reason, cx, now);
            }
        }
    }

    /// The trials of each search, in the order of their configs, which no history changes.
    fn searches(&self, id: CampaignId, search: &Search) -> Vec<Vec<Trial>> {
        let mut all = BTreeMap::<_, BTreeMap<_, Trial>>::new();
        for point in self.points(id).filter(|point| point.listed) {
            let settings = point.config.iter().filter(|(key, _)| *key != SEED_KEY);
            let (drawn, fixed): (Vec<_>, Vec<_>) =
                settings.partition(|(key, _)| search.keys.contains(key));
            let trials = all.entry(format!("{fixed:?}")).or_default();
            trials.entry(format!("{drawn:?}")).or_default().push((id, point.number));
        }
        all.into_values().map(|trials| trials.into_values().collect()).collect()
    }

    /// Fails with the rung at which the trials cannot be compared.
    fn climb(
        &mut self,
        mut trials: Vec<Trial>,
        objective: &Objective,
        halving: Halving,
        now: Time,
    ) -> Result<(), u32> {
        for rung in halving.rungs() {
            if trials.len() == 1 {
                break;
            }
            let scores = trials.iter().flatten().map(|key| (*key, self.points[key].score(rung)));
            let scores: BTreeMap<_, _> = scores.collect();
            let any = |is_such: fn(&Score) -> bool| scores.values().any(is_such);
            if any(|score| matches!(score, Score::Due | Score::Awaited)) {
                let due = scores.iter().filter(|(_, score)| matches!(score, Score::Due));
                due.for_each(|(&key, _)| self.send_on(key, Some(rung), now));
                return Ok(());
            }
            if !any(|score| matches!(score, Score::Value(_)))
                && any(|it| matches!(it, Score::Lacking))
            {
                return Err(rung);
            }
            let mean = |trial: &Trial| {
                let value = |key| if let Score::Value(it) = scores[key] { it } else { f64::NAN };
                let mut values = Vec::from_iter(trial.iter().map(value));
                // The sum must not depend on the order in which the seeds were added.
                values.sort_by(f64::total_cmp);
                values.iter().sum::<f64>() / values.len() as f64
            };
            trials.sort_by(|one, other| objective.direction.rank(mean(one), mean(other)));
            let count = trials.len();
            // A round that cannot tell two trials apart must not choose between them.
            let least = mean(&trials[(count / halving.factor as usize).max(1) - 1]);
            let kept =
                trials.partition_point(|it| objective.direction.rank(mean(it), least).is_le());
            let kept =
                if least.is_finite() { kept } else { (count / halving.factor as usize).max(1) };
            let losers = trials.split_off(kept);
            for (trial, place) in losers.iter().zip(trials.len() + 1..) {
                let reason = format!("it came {place} of {count} after round {rung}");
                for &key in trial {
                    if let Some(point) = self.advance_point(key, PointStep::Prune, now) {
                        (point.reason, point.next_attempt) = (reason.clone(), None);
                    }
                }
            }
        }
        trials.iter().flatten().for_each(|&key| self.send_on(key, None, now));
        Ok(())
    }

    fn send_on(&mut self, key: PointKey, goal: Option<u32>, now: Time) {
        if let Some(point) = self.advance_point(key, PointStep::Promote, now) {
            point.reason.clear();
        }
        if self.points[&key].standing.goal != goal {
            self.edit_point(key, now).standing.goal = goal;
        }
    }
}
