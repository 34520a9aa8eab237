//! Messages, from their announcement until nothing needs them any more.

mod broken_uploads;
pub(crate) mod collecting;
mod deadlines;
pub(crate) mod metrics;
pub(crate) mod objects;
mod pool;
pub(crate) mod record;
mod steps;

use std::{collections::BTreeMap, fmt::Debug, mem, ops::RangeInclusive, sync::Arc};

pub(crate) use self::steps::MessageStep;
use self::{broken_uploads::BrokenUploads, pool::ObjectPool};
use crate::{
    Changes, Envelope, EnvelopeRecord, ErrorReplyRecord, FiguresRecord, HoldPhase, Instruction,
    MessageId, MessageRecord, MetricsRecord, NodeId, Nodes, ObjectId, Role, RunId, Runs, Snapshot,
    Stage, Time, TrainingRecord, context::Context, table::Table,
};

pub(crate) type MessageKey = (RunId, MessageId);
/// A message's run and `seq`, and whether it is the envelope of the message or of its reply.
type EnvelopeKey = (RunId, u64, Role);
/// Orders a node's queued messages, oldest first.
type InboxKey = (NodeId, Time, RunId, u64);

/// Every key of one run, in a map keyed by run and object.
fn of_run(run: RunId) -> RangeInclusive<(RunId, ObjectId)> {
    (run, ObjectId::MIN)..=(run, ObjectId::MAX)
}

fn inbox_key(record: &MessageRecord) -> InboxKey {
    (record.node, record.sent_at, record.run, record.seq)
}

pub(crate) struct Numbering {
    pub seq: u64,
    /// The `seq` of the first message of the call.
    pub batch: u64,
    /// Counts the run's batches of this message type, and serves as the round if the message names none.
    pub ordinal: u32,
}

struct LiveMessage {
    record: MessageRecord,
    /// Whether it holds references to the objects of its instruction.
    pinned: bool,
    /// How many objects its upload in progress lacks.
    missing: usize,
    queued_at: Time,
    /// When the ServerApp was last told that it has no answer yet.
    last_unanswered: Option<Time>,
    /// When the ServerApp was last given its answer, which it may still be downloading.
    last_answered: Option<Time>,
    broken_uploads: BTreeMap<ObjectId, BrokenUploads>,
}

impl LiveMessage {
    fn new(record: MessageRecord) -> Self {
        Self {
            record,
            pinned: false,
            missing: 0,
            queued_at: Time::default(),
            last_unanswered: None,
            last_answered: None,
            broken_uploads: BTreeMap::new(),
        }
    }
}

#[derive(Default)]
pub struct Messages {
    messages: Table<MessageKey, LiveMessage>,
    envelopes: Table<EnvelopeKey, Arc<Envelope>>,
    error_replies: Table<(RunId, ObjectId), ErrorReplyRecord>,
    objects: ObjectPool,
    inboxes: BTreeMap<InboxKey, MessageId>,
    /// The same messages, by their run and `seq`.
    queues: BTreeMap<(RunId, u64), (NodeId, MessageId)>,
    /// From the id of a reply to the message that it answers.
    replies: BTreeMap<(RunId, ObjectId), MessageId>,
    // These wait for the next commit.
    closed: Vec<MessageRecord>,
    new_metrics: Vec<MetricsRecord>,
    new_figures: Vec<FiguresRecord>,
    new_trainings: Vec<TrainingRecord>,
}

impl Messages {
    pub(crate) fn get(&self, key: MessageKey) -> Option<&MessageRecord> {
        self.messages.get(&key).map(|message| &message.record)
    }

    /// For a message that is known to exist.
    pub(crate) fn record(&self, key: MessageKey) -> &MessageRecord {
        &self.messages[&key].record
    }

    pub(crate) fn of_run(&self, run: RunId) -> impl Iterator<Item = &MessageRecord> {
        self.messages.range(of_run(run)).map(|(_, message)| &message.record)
    }

    pub(crate) fn envelope(&self, key: MessageKey, role: Role) -> Option<&Arc<Envelope>> {
        self.envelopes.get(&(key.0, self.get(key)?.seq, role))
    }

    /// The node's queued messages, oldest first.
    pub(crate) fn inbox(&self, node: NodeId) -> impl Iterator<Item = MessageKey> {
        let all =
            (node, Time(i64::MIN), RunId(0), 0)..=(node, Time(i64::MAX), RunId(u64::MAX), u64::MAX);
        self.inboxes.range(all).map(|(&(_, _, run, _), &id)| (run, id))
    }

    /// The run's queued messages, oldest first, each after its node.
    pub(crate) fn queue(&self, run: RunId) -> impl Iterator<Item = (NodeId, MessageId)> {
        self.queues.range((run, 0)..=(run, u64::MAX)).map(|(_, &entry)| entry)
    }

    /// The message that the node holds, while that is still open.
    pub(crate) fn held_by(&self, node: NodeId, nodes: &Nodes) -> Option<MessageKey> {
        let key = nodes.hold(node).map(|hold| (hold.run, hold.message))?;
        matches!(self.get(key)?.stage, Stage::Offered | Stage::Confirmed | Stage::Replying { .. })
            .then_some(key)
    }

    pub(crate) fn add(
        &mut self,
        run: RunId,
        new: Instruction,
        Numbering { seq, batch, ordinal }: Numbering,
        now: Time,
    ) {
        let Instruction { node, kind, group, ttl, envelope } = new;
        let key = (run, envelope.tree.root());
        let record = MessageRecord {
            run,
            seq,
            id: key.1,
            node,
            kind,
            round: group.parse().unwrap_or(ordinal),
            names_round: group.parse::<u32>().is_ok(),
            group,
            batch,
            stage: Stage::Uploading,
            offers: 0,
            sent_at: now,
            expires_at: now + ttl,
            offered_at: None,
            confirmed_at: None,
            replied_at: None,
            settled_at: None,
            given_up_at: None,
            sent_bytes: None,
            reply_bytes: None,
            collected: false,
            awaited: false,
            closed: false,
        };
        self.messages.insert(key, LiveMessage::new(record));
        self.envelopes.insert((run, seq, Role::Instruction), Arc::new(envelope));
        self.pin(key, Role::Instruction);
    }

    /// For a simulation's message, which is never in memory.
    pub(crate) fn keep_entry(&mut self, record: MessageRecord, values: crate::Metrics) {
        let MessageRecord { run, seq, node, round, ref kind, .. } = record;
        if !values.is_empty() {
            self.new_metrics.push(MetricsRecord {
                run,
                seq,
                node,
                kind: kind.clone(),
                round,
                values,
            });
        }
        self.closed.push(record);
    }

    /// Takes the message's round from its config record, unless its group id is a number.
    pub(crate) fn adopt_named_round(&mut self, key: MessageKey) {
        let mut objects =
            self.envelope(key, Role::Instruction).into_iter().flat_map(|sent| sent.tree.objects());
        let named = objects.find_map(|&id| self.objects.get(key.0, id)?.round);
        let record = &mut self.messages.edit(key).record;
        record.round = record.group.parse().ok().or(named).unwrap_or(record.round);
        record.names_round |= named.is_some();
    }

    pub(crate) fn add_reply(&mut self, key: MessageKey, envelope: Envelope) {
        self.envelopes.insert((key.0, self.record(key).seq, Role::Reply), Arc::new(envelope));
        self.pin(key, Role::Reply);
    }

    /// Keeps the objects of the message, or of its reply, until [`Self::tidy`] lets them go.
    fn pin(&mut self, key: MessageKey, role: Role) {
        let Some(envelope) = self.envelope(key, role).cloned() else { return };
        let message = self.messages.volatile(key);
        message.missing = self.objects.pin(key.0, key.1, &envelope.tree);
        match role {
            Role::Instruction => message.pinned = true,
            Role::Reply => drop(self.replies.insert((key.0, envelope.tree.root()), key.1)),
        }
    }

    /// Whether its node may yet download the message. One that was given up for offline may come
    /// back and carry on, and an announced object is never reported missing.
    fn needs_instruction(&self, key: MessageKey, nodes: &Nodes, runs: &Runs) -> bool {
        let record = &self.messages[&key].record;
        match record.stage {
            Stage::Uploading | Stage::Queued | Stage::Offered => true,
            Stage::Failed { .. } => {
                let phase = nodes.get(record.node).and_then(|n| n.record.holds(key.0, key.1));
                phase == Some(HoldPhase::Downloading) && runs.is_running(key.0)
            }
            // A node that restarts is offered it again.
            Stage::Confirmed | Stage::Replying { .. } => runs.names_states(key.0),
            Stage::Answered { .. } | Stage::Abandoned => false,
        }
    }

    /// Lets go of whatever the message no longer needs, and in the end of the message itself.
    pub(crate) fn tidy(&mut self, key @ (run, id): MessageKey, nodes: &Nodes, runs: &Runs) {
        let Some(message) = self.messages.get(&key) else { return };
        let (record, pinned) = (&message.record, message.pinned);
        let (seq, is_done) = (record.seq, record.collected || !runs.is_running(run));
        let needs_reply =
            !is_done && matches!(record.stage, Stage::Replying { .. } | Stage::Answered { .. });
        let needs_instruction = self.needs_instruction(key, nodes, runs);

        if pinned && !needs_instruction {
            self.messages.volatile(key).pinned = false;
            let instruction = &self.envelopes[&(run, seq, Role::Instruction)];
            self.objects.release(run, id, &instruction.tree);
        }
        if !needs_reply {
            self.release_reply(key);
        }
        if is_done
            && !needs_instruction
            && let Some(mut message) = self.messages.remove(key)
        {
            self.envelopes.remove((run, seq, Role::Instruction));
            message.record.closed = true;
            self.closed.push(message.record);
        }
    }

    fn release_reply(&mut self, key @ (run, id): MessageKey) {
        let seq = self.messages[&key].record.seq;
        if let Some(reply) = self.envelopes.remove((run, seq, Role::Reply)) {
            self.replies.remove(&(run, reply.tree.root()));
            self.objects.release(run, id, &reply.tree);
        }
    }

    /// The run has ended. Nothing of its messages stays in memory.
    pub(crate) fn abandon(
        &mut self,
        run: RunId,
        nodes: &Nodes,
        runs: &Runs,
        cx: &mut Context,
        now: Time,
    ) {
        for key in self.of_run(run).map(|record| (run, record.id)).collect::<Vec<_>>() {
            self.advance(key, MessageStep::Abandon, cx, now);
            self.tidy(key, nodes, runs);
        }
        for key in self.error_replies.range(of_run(run)).map(|(&key, _)| key).collect::<Vec<_>>() {
            self.error_replies.remove(key);
        }
    }
}

fn envelope_record((run, seq, role): EnvelopeKey, envelope: &Arc<Envelope>) -> EnvelopeRecord {
    EnvelopeRecord { run, seq, role, envelope: envelope.clone() }
}

/// From the store and back to it.
impl Messages {
    pub(crate) fn restore(snapshot: &mut Snapshot, nodes: &Nodes, runs: &Runs) -> Self {
        let keys: Vec<_> = snapshot.messages.iter().map(|record| (record.run, record.id)).collect();
        let queued = snapshot.messages.iter().filter(|record| record.stage == Stage::Queued);
        let mut restored = Self {
            queues: queued
                .clone()
                .map(|record| ((record.run, record.seq), (record.node, record.id)))
                .collect(),
            inboxes: queued.map(|record| (inbox_key(record), record.id)).collect(),
            messages: keys
                .iter()
                .copied()
                .zip(snapshot.messages.drain(..).map(LiveMessage::new))
                .collect(),
            envelopes: snapshot
                .envelopes
                .drain(..)
                .map(|row| ((row.run, row.seq, row.role), row.envelope))
                .collect(),
            error_replies: snapshot
                .error_replies
                .drain(..)
                .map(|row| ((row.run, row.id), row))
                .collect(),
            objects: ObjectPool::restore(mem::take(&mut snapshot.objects)),
            ..Self::default()
        };
        for key in keys {
            if restored.needs_instruction(key, nodes, runs) {
                restored.pin(key, Role::Instruction);
            }
            restored.pin(key, Role::Reply);
        }
        restored
    }

    pub(crate) fn add_to(&self, snapshot: &mut Snapshot) {
        snapshot.messages = self.messages.values().map(|message| message.record.clone()).collect();
        snapshot.envelopes =
            self.envelopes.iter().map(|(&key, envelope)| envelope_record(key, envelope)).collect();
        snapshot.objects = self.objects().cloned().collect();
        snapshot.error_replies = self.error_replies.values().cloned().collect();
    }

    pub(crate) fn indexes(&self) -> impl Debug + PartialEq {
        let messages = self.messages.iter().map(|(&key, message)| {
            (key, message.pinned, message.record.stage.is_open().then_some(message.missing))
        });
        (
            &self.inboxes,
            &self.queues,
            &self.replies,
            self.objects.indexes(),
            messages.collect::<Vec<_>>(),
        )
    }

    pub(crate) fn has_changes(&self) -> bool {
        self.messages.is_dirty()
            || self.envelopes.is_dirty()
            || self.error_replies.is_dirty()
            || self.objects.has_changes()
    }

    pub(crate) fn take_changes(&mut self, changes: &mut Changes) {
        changes.metrics = mem::take(&mut self.new_metrics);
        changes.figures = mem::take(&mut self.new_figures);
        changes.trainings = mem::take(&mut self.new_trainings);
        changes.messages = mem::take(&mut self.closed);
        changes
            .messages
            .extend(self.messages.take_dirty().filter_map(|(_, live)| Some(live?.record.clone())));
        for (key, envelope) in self.envelopes.take_dirty() {
            match envelope {
                Some(envelope) => changes.envelopes.push(envelope_record(key, envelope)),
                None => changes.removed_envelopes.push(key),
            }
        }
        self.error_replies
            .take_changes(&mut changes.error_replies, &mut changes.removed_error_replies);
        self.objects.take_changes(changes);
    }
}
