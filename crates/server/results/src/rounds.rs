//! Works out which training and round each reply belongs to.

use std::collections::HashMap;

use umbel_run_state::{NodeId, RunId, StoredReply, TrainingRecord};

/// A training and a round in it.
pub type Position = (u32, u32);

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

/// It is shown the replies in the order in which their messages were sent.
#[derive(Clone, Default)]
pub struct Rounds {
    /// Where the runner says that trainings began, latest first.
    ahead: Vec<TrainingRecord>,
    /// The runner has reported trainings, so none is inferred.
    is_reported: bool,
    /// 0 before the first.
    training: u32,
    cursors: HashMap<String, Cursor>,
    /// The training and round after which the run was resumed.
    resumed: Option<(u32, u32)>,
}

impl Rounds {
    pub fn new(trainings: &[TrainingRecord]) -> Self {
        Self {
            ahead: trainings.iter().rev().copied().collect(),
            is_reported: !trainings.is_empty(),
            ..Self::default()
        }
    }

    pub fn after(self, resumed: Option<(u32, u32)>) -> Self {
        Self { resumed, ..self }
    }

    fn begin(&mut self, training: u32) {
        self.training = training;
        self.cursors.clear();
    }

    /// The reply's training and round. Where the runner does not say so, a training begins when a
    /// type's round falls, or when a later batch asks a node for the same round again.
    pub fn place(&mut self, reply: &StoredReply) -> (u32, u32) {
        let (metrics, batch) = (&reply.metrics, reply.batch);
        while let Some(begun) = self.ahead.pop_if(|next| next.first_message <= metrics.seq) {
            self.begin(begun.number.max(self.training));
        }
        let cursor = self.cursors.get(&metrics.kind);
        let is_asked_again = cursor.is_some_and(|cursor| {
            cursor.asked.get(&metrics.node).is_some_and(|&first| first != batch)
        });
        let (round, starts_over) = match cursor {
            // The server has counted the batches of this attempt alone.
            None => match self.resumed.filter(|from| from.0 == self.training && !reply.names_round)
            {
                Some((_, round)) => (round.saturating_add(1), false),
                None => (metrics.round, false),
            },
            Some(cursor) if reply.names_round => (
                metrics.round,
                metrics.round < cursor.round || (metrics.round == cursor.round && is_asked_again),
            ),
            // Nodes that are asked one after another make one round, until one is asked again.
            Some(cursor) => {
                let is_one_by_one = cursor.is_one_by_one && reply.is_alone;
                let goes_on = cursor.last_batch == batch || (is_one_by_one && !is_asked_again);
                let batches_since = metrics.round.saturating_sub(cursor.last_ordinal);
                (
                    if goes_on { cursor.round } else { cursor.round.saturating_add(batches_since) },
                    false,
                )
            }
        };
        if !self.is_reported && (starts_over || self.training == 0) {
            self.begin(self.training.saturating_add(1));
        }
        let fresh = || Cursor {
            round,
            asked: HashMap::new(),
            is_one_by_one: reply.is_alone,
            last_batch: batch,
            last_ordinal: metrics.round,
        };
        let cursor = self.cursors.entry(metrics.kind.clone()).or_insert_with(fresh);
        if cursor.round != round {
            *cursor = fresh();
        }
        cursor.asked.insert(metrics.node, batch);
        (cursor.last_batch, cursor.last_ordinal) = (batch, metrics.round);
        (self.training, round)
    }
}

#[cfg(test)]
mod tests {
    use umbel_run_state::{Metrics, MetricsRecord};

    use super::*;

    #[test]
    fn replies_take_the_training_numbers_that_the_runner_reports() {
        let run = RunId(2);
        let mut rounds =
            Rounds::new(&[TrainingRecord { run, number: 1, first_message: 1, continues: false }]);
        // A query comes before the training, whose first round asks one node twice.
        let sent = [("query", 1), ("train", 1), ("train", 1), ("train", 2)];
        let places = (0..).zip(sent).map(|(seq, (kind, round))| {
            let (node, kind, values) = (NodeId(2), kind.to_owned(), Metrics::new());
            let metrics = MetricsRecord { run, seq, node, kind, round, values };
            rounds.place(&StoredReply {
                metrics,
                batch: seq,
                names_round: true,
                is_alone: true,
                collected: true,
            })
        });
        assert_eq!(places.collect::<Vec<_>>(), [(0, 1), (1, 1), (1, 1), (1, 2)]);
    }
}
