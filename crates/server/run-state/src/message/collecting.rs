//! A ServerApp collects its replies.
//!
//! Umbel's runner says how long it will wait. Flower's `send_and_receive` does not, and sleeps 3 s
//! after any incomplete answer, so an operator may have its pull held until all replies are in. An
//! asynchronous app sends the very same request and wants an answer now. It gives itself away by
//! asking again sooner than that sleep allows, or about several batches.

use std::{sync::Arc, time::Duration};

use super::{
    MessageKey, Messages,
    metrics::{LEGACY_RECORDS, loss_warning, reply_metrics},
};
use crate::{
    Envelope, ErrorCode, ErrorReplyRecord, FiguresRecord, MessageId, MessageRecord, MetricsRecord,
    ObjectId, ObjectSummary, Role, RunId, Stage, Time, Topic, TrainingRecord, context::Context,
};

/// A little under the client's own sleep.
const CLIENT_SLEEP: Duration = Duration::from_millis(2900);
/// How long a run counts as polling after it last showed it.
pub(crate) const POLLING_MEMORY: Duration = Duration::from_secs(60);
/// How long the first reply waits for the others. An incomplete answer costs about as much.
const AFTER_FIRST_REPLY: Duration = Duration::from_secs(3);

/// What an error reply says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ErrorReply {
    pub code: ErrorCode,
    pub reason: String,
    pub kind: String,
    pub group: String,
    pub at: Time,
    pub ttl: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Reply(Arc<Envelope>),
    /// To be encoded, and then kept with `State::keep_error_reply`.
    Error(ErrorReply),
    /// No such message: it was never sent, or its answer was collected.
    Unknown,
}

/// How long a ServerApp's pull waits for replies.
#[derive(Clone, Copy, Debug)]
pub enum Patience {
    /// Flower's own ServerApps do not say.
    Unknown,
    /// Until one message has an answer, and at most this long.
    UpTo(Duration),
}

/// How a ServerApp asks for its replies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    /// For all of them, as `send_and_receive` does.
    Waiting,
    Polling,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Replies {
    /// Each answer with the position of the id that it belongs to.
    Ready(Vec<(usize, Answer)>),
    Hold {
        topic: Topic,
        until: Time,
    },
}

impl Messages {
    /// The messages whose answer has not been collected.
    pub fn answered(&self, run: RunId) -> Vec<MessageId> {
        self.of_run(run).filter(|m| !m.stage.is_open() && !m.collected).map(|m| m.id).collect()
    }

    /// The messages that the ServerApp waited for as `send_and_receive` does, and never collected.
    pub(crate) fn given_up(&self, run: RunId) -> Vec<MessageId> {
        self.of_run(run).filter(|m| m.awaited && !m.collected).map(|m| m.id).collect()
    }

    /// The lowest `seq` among the run's messages whose answer may yet be collected.
    pub fn first_uncollected(&self, run: RunId) -> Option<u64> {
        self.of_run(run).filter(|m| !m.collected).map(|m| m.seq).min()
    }

    /// Whether the message was answered, and its reply freed at the TTL before it was collected.
    pub(crate) fn has_expired_reply(&self, key: MessageKey) -> bool {
        self.get(key).is_some_and(|m| matches!(m.stage, Stage::Answered { .. }) && !m.collected)
            && self.envelope(key, Role::Reply).is_none()
    }

    /// Whether the ServerApp asks for one of these sooner than `send_and_receive` would have.
    pub(crate) fn is_asked_again(
        &self,
        run: RunId,
        ids: &[Option<MessageId>],
        asked_at: Time,
    ) -> bool {
        let mut asked = ids.iter().flatten().filter_map(|&id| self.messages.get(&(run, id)));
        asked.any(|m| {
            m.record.stage.is_open()
                && m.last_unanswered.is_some_and(|at| asked_at.since(at) < CLIENT_SLEEP)
        })
    }

    fn uncollected(&self, run: RunId, id: Option<MessageId>) -> Option<&MessageRecord> {
        self.get((run, id?)).filter(|record| !record.collected)
    }

    /// Holds a pull that asks for one batch, while replies to that batch are still missing.
    pub(crate) fn hold(
        &self,
        run: RunId,
        ids: &[Option<MessageId>],
        asked_at: Time,
        cx: &Context,
        now: Time,
    ) -> Option<Replies> {
        let asked: Vec<_> =
            ids.iter().map(|&id| self.uncollected(run, id)).collect::<Option<_>>()?;
        let batch = asked.iter().find(|record| record.stage.is_open())?.batch;
        let first_reply = asked.iter().filter_map(|record| record.settled_at).min();
        let cap = asked_at + cx.settings.reply_hold;
        let until = first_reply.map_or(cap, |at| cap.min(at.max(asked_at) + AFTER_FIRST_REPLY));
        (now < until && asked.iter().all(|record| record.batch == batch))
            .then_some(Replies::Hold { topic: Topic::Batch(run, batch), until })
    }

    /// Holds a pull while none of its messages has an answer.
    pub(crate) fn hold_for_any(
        &self,
        run: RunId,
        ids: &[Option<MessageId>],
        until: Time,
        now: Time,
    ) -> Option<Replies> {
        let is_open = |&id: &_| self.uncollected(run, id).is_some_and(|m| m.stage.is_open());
        let batch = self.uncollected(run, *ids.first()?)?.batch;
        (now < until && ids.iter().all(is_open) && !self.spans_batches(run, ids))
            .then_some(Replies::Hold { topic: Topic::Batch(run, batch), until })
    }

    /// Whether these messages were sent in several calls, which `send_and_receive` never asks about at once.
    pub(crate) fn spans_batches(&self, run: RunId, ids: &[Option<MessageId>]) -> bool {
        let mut batches = ids.iter().filter_map(|&id| self.uncollected(run, id)).map(|m| m.batch);
        batches.next().is_some_and(|first| batches.any(|batch| batch != first))
    }

    /// The answers that there are now.
    pub(crate) fn collect(
        &mut self,
        run: RunId,
        ids: &[Option<MessageId>],
        manner: Manner,
        now: Time,
    ) -> Replies {
        let mut answers = Vec::new();
        for (position, &id) in ids.iter().enumerate() {
            let Some(record) = self.uncollected(run, id) else {
                answers.push((position, Answer::Unknown));
                continue;
            };
            answers.extend(self.answer(record).map(|answer| (position, answer)));
            let (key, awaited) =
                ((run, record.id), record.stage.is_open() && manner == Manner::Waiting);
            if record.awaited != awaited {
                self.messages.edit(key).record.awaited = awaited;
            }
            let message = self.messages.volatile(key);
            match message.record.stage.is_open() {
                true => message.last_unanswered = Some(now),
                false => message.last_answered = Some(now),
            }
        }
        Replies::Ready(answers)
    }

    fn answer(&self, record: &MessageRecord) -> Option<Answer> {
        let at = record.settled_at?;
        Some(match &record.stage {
            Stage::Failed { code, reason } => Answer::Error(ErrorReply {
                code: *code,
                reason: reason.clone(),
                kind: record.kind.clone(),
                group: record.group.clone(),
                at,
                ttl: record.expires_at.since(at),
            }),
            _ => Answer::Reply(self.envelopes.get(&(record.run, record.seq, Role::Reply))?.clone()),
        })
    }

    pub(crate) fn keep_error_reply(&mut self, record: ErrorReplyRecord) {
        let key = (record.run, record.id);
        if !self.error_replies.contains_key(&key) {
            self.error_replies.insert(key, record);
        }
    }

    /// The ServerApp has all objects of this reply. Returns the message that is thereby collected.
    pub(crate) fn mark_collected(&mut self, run: RunId, reply: ObjectId) -> Option<MessageKey> {
        let answered = match self.error_replies.remove((run, reply)) {
            Some(error) => error.answers,
            None => self.replies.get(&(run, reply)).copied(),
        };
        let key = (run, answered?);
        self.get(key).filter(|record| !record.stage.is_open())?;
        self.messages.edit(key).record.collected = true;
        Some(key)
    }
}

impl Messages {
    pub(crate) fn keep_figures(&mut self, record: FiguresRecord) {
        self.new_figures.push(record);
    }

    pub(crate) fn keep_training(&mut self, record: TrainingRecord) {
        self.new_trainings.push(record);
    }

    /// For a reply whose objects are all stored. Returns a warning if a metric is left out.
    pub(crate) fn keep_metrics(&mut self, key @ (run, _): MessageKey) -> Option<String> {
        let reply = self.envelope(key, Role::Reply)?;
        let summary = |id: ObjectId| self.object(run, id)?.summary.as_deref();
        // A message's one child is its record dict.
        let dict = reply.tree.preorder().get(1).and_then(|&(id, _)| summary(id));
        let names = match dict? {
            ObjectSummary::Names(names) => names,
            ObjectSummary::Partial { lost, .. } => return Some(loss_warning(lost)),
            ObjectSummary::Metrics(_) | ObjectSummary::Config(_) => return None,
        };
        let (mut records, mut lost_earlier) = (Vec::new(), None);
        for (name, id) in names {
            let own = id.parse().ok().filter(|id| reply.tree.contains(id)).and_then(summary);
            let (own, lost) = match own {
                Some(ObjectSummary::Partial { kept, lost }) => (Some(&**kept), Some(lost.clone())),
                whole => (whole, None),
            };
            match own {
                Some(ObjectSummary::Metrics(values)) => records.push((name, values)),
                Some(ObjectSummary::Config(values)) if LEGACY_RECORDS.contains(&&**name) => {
                    records.push((name, values))
                }
                _ => continue,
            }
            lost_earlier = lost_earlier.or(lost);
        }
        let (values, warning) = reply_metrics(&records);
        if !values.is_empty() {
            let message = &self.messages[&key].record;
            let (seq, node, kind, round) =
                (message.seq, message.node, message.kind.clone(), message.round);
            self.new_metrics.push(MetricsRecord { run, seq, node, kind, round, values });
        }
        lost_earlier.as_deref().map(loss_warning).or(warning)
    }
}
