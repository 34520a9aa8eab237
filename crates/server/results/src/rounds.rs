//! Works out which training and round each message belongs to. Every view of rounds asks here.
//!
//! A message's row cannot hold the answer, because the runner may notice a training only after
//! its first messages have been stored.

use std::collections::HashMap;

use umbel_run_state::{NodeId, Resumed, RunId, StoredMessage, TrainingRecord};

/// A training and a round in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    pub training: u32,
    pub round: u32,
}

impl From<Resumed> for Position {
    fn from(Resumed { training, round, .. }: Resumed) -> Self {
        Self { training, round }
    }
}

/// The part of a run's rounds that one attempt has done.
pub struct Stretch {
    pub run: RunId,
    /// The checkpoint that it went on from.
    pub after: Option<Position>,
    /// The checkpoint that the next went on from. Its later rounds were done again.
    pub until: Option<Position>,
}

impl Stretch {
    /// Messages that come before a training are sent again by each attempt, and count in the first.
    pub fn has(&self, position: Position) -> bool {
        self.after.is_none_or(|after| position > after)
            && self.until.is_none_or(|until| position <= until)
    }
}

/// The latest round of one message type.
#[derive(Clone)]
struct Cursor {
    round: u32,
    /// Its nodes, each with the batch that asked it.
    asked: HashMap<NodeId, u64>,
    is_one_by_one: bool,
    /// The `seq` that its last batch starts at, and the round that the server gave that batch.
    last_batch: u64,
    last_ordinal: u32,
}

impl Cursor {
    /// Whether an earlier batch of this round has asked the message's node.
    fn repeats(&self, message: &StoredMessage) -> bool {
        self.asked.get(&message.metrics.node).is_some_and(|&batch| batch != message.batch)
    }
}

/// A run's rounds. It is given the messages in the order in which they were sent.
#[derive(Clone, Default)]
pub struct Rounds {
    /// Where the runner says that trainings began, latest first.
    ahead: Vec<TrainingRecord>,
    /// The runner has reported trainings, so none is inferred.
    is_reported: bool,
    /// 0 before the first.
    training: u32,
    /// By message type, and by whether the replies had numbers.
    cursors: HashMap<(String, bool), Cursor>,
    /// The checkpoint from which the run was resumed.
    resumed: Option<Position>,
    /// The `seq` of each message whose position differs from that of the message before it.
    changes: Vec<(u64, Position)>,
}

impl Rounds {
    pub fn new(trainings: &[TrainingRecord], resumed: Option<Position>) -> Self {
        Self {
            ahead: trainings.iter().rev().copied().collect(),
            is_reported: !trainings.is_empty(),
            resumed,
            ..Self::default()
        }
    }

    /// The position of a message that has been added.
    pub fn of(&self, seq: u64) -> Position {
        let earlier = &self.changes[..self.changes.partition_point(|change| change.0 <= seq)];
        earlier.last().map_or(Position::default(), |change| change.1)
    }

    pub(crate) fn size(&self) -> usize {
        self.changes.len()
    }

    fn begin(&mut self, training: u32) {
        self.training = training;
        self.cursors.clear();
    }

    /// Where the runner does not report trainings, one begins when a type's round falls, or when a
    /// later batch asks a node for the same round again. Only replies with numbers count for that,
    /// since secure aggregation asks each node several times in every round.
    pub fn add(&mut self, message: &StoredMessage) -> Position {
        let metrics = &message.metrics;
        while let Some(begun) = self.ahead.pop_if(|next| next.first_message <= metrics.seq) {
            self.begin(begun.number.max(self.training));
        }
        let has_numbers = !metrics.values.is_empty();
        let key = |has_numbers| (metrics.kind.clone(), has_numbers);
        let leading = self.cursors.get(&key(true));
        let round = self.round(message, leading.or(self.cursors.get(&key(has_numbers))));
        let starts_over = leading.filter(|_| message.names_round).is_some_and(|cursor| {
            round < cursor.round
                || (round == cursor.round && has_numbers && cursor.repeats(message))
        });
        let begins = !self.is_reported && (starts_over || self.training == 0);
        let position = Position { training: self.training.saturating_add(begins.into()), round };
        if begins && has_numbers {
            self.begin(position.training);
        }
        let fresh = || Cursor {
            round,
            asked: HashMap::new(),
            is_one_by_one: message.is_alone,
            last_batch: message.batch,
            last_ordinal: metrics.round,
        };
        let cursor = self.cursors.entry(key(has_numbers)).or_insert_with(fresh);
        if cursor.round != round {
            *cursor = fresh();
        }
        cursor.asked.insert(metrics.node, message.batch);
        (cursor.last_batch, cursor.last_ordinal) = (message.batch, metrics.round);
        if self.changes.last().is_none_or(|change| change.1 != position) {
            self.changes.push((metrics.seq, position));
        }
        position
    }

    fn round(&self, message: &StoredMessage, cursor: Option<&Cursor>) -> u32 {
        let stored = message.metrics.round;
        match (cursor, self.resumed) {
            _ if message.names_round => stored,
            // Nodes that are asked one after another make one round, until one is asked again.
            (Some(cursor), _) => {
                let is_one_by_one = cursor.is_one_by_one && message.is_alone;
                let goes_on = cursor.last_batch == message.batch
                    || (is_one_by_one && !cursor.repeats(message));
                let batches_since = stored.saturating_sub(cursor.last_ordinal);
                cursor.round.saturating_add(if goes_on { 0 } else { batches_since })
            }
            // The server has counted the batches of this attempt alone.
            (None, Some(from)) if from.training == self.training => from.round.saturating_add(1),
            (None, _) => stored,
        }
    }
}

#[cfg(test)]
mod tests {
    use umbel_run_state::{Metric, MetricsRecord};

    use super::*;

    /// Each message goes to one node, names its round, and may get numbers in reply.
    fn positions(trainings: &[TrainingRecord], sent: &[(&str, u32, bool)]) -> Vec<(u32, u32)> {
        let mut rounds = Rounds::new(trainings, None);
        for (seq, &(kind, round, has_numbers)) in (0..).zip(sent) {
            let values = has_numbers.then(|| ("x".into(), Metric::One(1.0))).into_iter().collect();
            let (run, node, kind) = (RunId(2), NodeId(2), kind.to_owned());
            rounds.add(&StoredMessage {
                metrics: MetricsRecord { run, seq, node, kind, round, values },
                batch: seq,
                names_round: true,
                is_alone: true,
                collected: true,
                trip: Default::default(),
            });
        }
        (0..sent.len() as u64).map(|seq| rounds.of(seq)).map(|it| (it.training, it.round)).collect()
    }

    #[test]
    fn messages_take_the_training_numbers_that_the_runner_reports() {
        let begun = TrainingRecord { run: RunId(2), number: 1, first_message: 1, continues: false };
        // A query comes before the training, whose first round asks one node twice.
        let sent = [("query", 1, true), ("train", 1, true), ("train", 1, true), ("train", 2, true)];
        assert_eq!(positions(&[begun], &sent), [(0, 1), (1, 1), (1, 1), (1, 2)]);
    }

    #[test]
    fn the_stages_of_secure_aggregation_are_one_round() {
        let sent = [1, 2, 1].map(|round| [false, true, false].map(|has| ("train", round, has)));
        let expected = [(1, 1), (1, 2), (2, 1)].map(|position| [position; 3]);
        assert_eq!(positions(&[], &sent.concat()), expected.concat());
    }
}
