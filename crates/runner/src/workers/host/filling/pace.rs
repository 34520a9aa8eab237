//! Doubles the workers on each GPU for as long as that makes messages faster.
//!
//! Nodes differ in size, so a count of messages would be a poor measure. How often a message asks
//! PyTorch for memory grows with its steps, and does not depend on the other workers.

use std::{collections::BTreeMap, mem};

/// More workers stay only if they are so many times as fast.
const LEAST_GAIN: f64 = 1.1;
const LEAST_MESSAGES: usize = 4;
const LEAST_SECONDS: f64 = 0.2;
/// More workers get so many times the usual measurement to show a gain.
const PATIENCE: usize = 3;
/// After so many times that measurement with nothing to compare it to, it begins again.
const MOST_WAIT: usize = 10;

#[derive(Clone, Copy, Default)]
struct Sums {
    messages: usize,
    allocations: f64,
    seconds: f64,
}

/// By message type.
type Samples = BTreeMap<String, Sums>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// It is not known yet whether the last doubling has helped.
    Trying,
    /// More may come, if there is room.
    Open,
    /// So many have been tried, and were no faster.
    NoFasterWith(usize),
}

pub(super) struct Pace {
    gpus: usize,
    /// On each GPU.
    pub workers: usize,
    samples: Samples,
    /// While more are tried: the number before, and how that did.
    fewer: Option<(usize, Samples)>,
    too_many: Option<usize>,
}

impl Pace {
    pub fn new(gpus: usize) -> Self {
        Self { gpus, workers: 1, samples: Samples::new(), fewer: None, too_many: None }
    }

    pub fn stage(&self) -> Stage {
        match (&self.fewer, self.too_many) {
            (Some(_), _) => Stage::Trying,
            (None, Some(count)) => Stage::NoFasterWith(count),
            (None, None) => Stage::Open,
        }
    }

    /// Whether so many messages without a reply can show what the newest workers are good for.
    pub fn has_enough_to_do(&self, messages: usize) -> bool {
        self.fewer.as_ref().is_none_or(|(fewer, _)| messages > fewer * self.gpus)
    }

    /// `seconds` is the message's share of the time in which the host has worked.
    pub fn note(&mut self, message_type: &str, allocations: u64, seconds: f64) {
        let sums = self.samples.entry(message_type.to_owned()).or_default();
        sums.messages += 1;
        sums.allocations += allocations as f64;
        sums.seconds += seconds;
    }

    /// `limit` is the most workers for which each GPU has room.
    pub fn adjust(&mut self, limit: usize) {
        if limit < self.workers {
            (self.workers, self.samples) = (limit, Samples::new());
            self.fewer.take_if(|(fewer, _)| *fewer >= limit);
        }
        if let Some((fewer, before)) = self.fewer.take() {
            let (mut compared, mut expected) = (Sums::default(), 0.0);
            for (now, then) in
                self.samples.iter().flat_map(|(key, it)| Some((it, before.get(key)?)))
            {
                compared.messages += now.messages;
                compared.seconds += now.seconds;
                expected += now.allocations * then.seconds / then.allocations;
            }
            match self.is_enough(compared, 1) && expected >= compared.seconds * LEAST_GAIN {
                true => {}
                false if self.is_enough(compared, PATIENCE) => {
                    self.too_many = Some(mem::replace(&mut self.workers, fewer));
                }
                false if self.is_enough(self.total(), MOST_WAIT) => {
                    (self.workers, self.samples) = (fewer, Samples::new());
                }
                false => self.fewer = Some((fewer, before)),
            }
        }
        if self.stage() == Stage::Open && self.workers < limit && self.is_enough(self.total(), 1) {
            self.fewer = Some((self.workers, mem::take(&mut self.samples)));
            self.workers = limit.min(2 * self.workers);
        }
    }

    fn total(&self) -> Sums {
        self.samples.values().fold(Sums::default(), |all, one| Sums {
            messages: all.messages + one.messages,
            allocations: all.allocations + one.allocations,
            seconds: all.seconds + one.seconds,
        })
    }

    fn is_enough(&self, sums: Sums, times: usize) -> bool {
        let messages = LEAST_MESSAGES.max(2 * self.workers * self.gpus);
        sums.messages >= times * messages && sums.seconds >= times as f64 * LEAST_SECONDS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The GPU is full with `useful` workers, and the nodes differ a hundredfold in size.
    fn settled(useful: usize, limit: usize, type_of: fn(u64) -> &'static str) -> (usize, Stage) {
        let mut pace = Pace::new(1);
        for number in 0..1000 {
            let size = 1 + number * 37 % 100;
            pace.note(type_of(number), size, size as f64 / pace.workers.min(useful) as f64);
            pace.adjust(limit);
        }
        (pace.workers, pace.stage())
    }

    #[test]
    fn workers_double_until_they_are_no_faster_or_have_no_room() {
        assert_eq!(settled(1, 32, |_| "train"), (1, Stage::NoFasterWith(2)));
        assert_eq!(settled(4, 32, |_| "train"), (4, Stage::NoFasterWith(8)));
        assert_eq!(settled(32, 6, |_| "train"), (6, Stage::Open));
    }

    #[test]
    fn a_type_of_message_that_comes_only_at_first_does_not_decide() {
        let type_of = |number| if number < 4 { "query" } else { "train" };
        assert_eq!(settled(4, 32, type_of), (4, Stage::NoFasterWith(8)));
    }
}
