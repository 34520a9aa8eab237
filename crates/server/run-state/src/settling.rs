//! Messages end, and their objects are let go.

use crate::{
    ErrorCode, HoldPhase, NodeId, Role, RunId, Stage, State, Time, Topic, delivery::inbox,
    message::MessageKey, state::of_run,
};

impl State {
    pub(crate) fn pin(&mut self, key: MessageKey, role: Role) {
        let Some(parcel) = self.parcel(key, role).cloned() else { return };
        let message = self.messages.volatile(key);
        message.missing = self.objects.pin(key.0, key.1, &parcel.tree);
        match role {
            Role::Instruction => message.pinned = true,
            Role::Reply => drop(self.replies.insert((key.0, parcel.tree.root()), key.1)),
        }
    }

    /// Whether its node may yet download the message. One that was given up for offline may come
    /// back and carry on, and an announced object is never reported missing.
    pub(crate) fn needs_instruction(&self, key: MessageKey) -> bool {
        let record = &self.messages[&key].record;
        match record.stage {
            Stage::Uploading | Stage::Queued | Stage::Offered => true,
            Stage::Failed { .. } => {
                let phase = self.nodes.get(&record.node).and_then(|n| n.record.holds(key.0, key.1));
                phase == Some(HoldPhase::Downloading) && self.is_running(key.0)
            }
            Stage::Confirmed | Stage::Replying { .. } => false,
            Stage::Answered { .. } | Stage::Abandoned => false,
        }
    }

    /// Lets go of whatever the message no longer needs, and in the end of the message itself.
    pub(crate) fn tidy(&mut self, key @ (run, id): MessageKey) {
        let Some(message) = self.messages.get(&key) else { return };
        let (record, pinned) = (&message.record, message.pinned);
        let (seq, is_done) = (record.seq, record.collected || !self.is_running(run));
        let needs_reply =
            !is_done && matches!(record.stage, Stage::Replying { .. } | Stage::Answered { .. });
        let needs_instruction = self.needs_instruction(key);

        if pinned && !needs_instruction {
            self.messages.volatile(key).pinned = false;
            let instruction = &self.parcels[&(run, seq, Role::Instruction)];
            self.objects.release(run, id, &instruction.tree);
        }
        if !needs_reply {
            self.release_reply(key);
        }
        if is_done
            && !needs_instruction
            && let Some(mut message) = self.messages.remove(key)
        {
            self.parcels.remove((run, seq, Role::Instruction));
            message.record.closed = true;
            self.journal.messages.push(message.record);
        }
    }

    pub(crate) fn release_reply(&mut self, key @ (run, id): MessageKey) {
        let seq = self.messages[&key].record.seq;
        if let Some(reply) = self.parcels.remove((run, seq, Role::Reply)) {
            self.replies.remove(&(run, reply.tree.root()));
            self.objects.release(run, id, &reply.tree);
        }
    }

    pub(crate) fn settle(&mut self, key: MessageKey, stage: Stage, now: Time) {
        let record = &mut self.messages.edit(key).record;
        self.inboxes.remove(&record.inbox_key());
        (record.stage, record.settled_at) = (stage, Some(now));
        let batch = record.batch;
        self.wake(Topic::Batch(key.0, batch));
        self.tidy(key);
    }

    /// Answers in the node's place. `cause` names the node.
    pub(crate) fn fail(&mut self, key: MessageKey, code: ErrorCode, cause: &str, now: Time) {
        let record = &self.messages[&key].record;
        let loss =
            format!("no reply to the {} message of round {}: {cause}", record.kind, record.round);
        self.mark_short(key.0, record.node, &loss, now);
        self.settle(key, Stage::Failed { code, reason: cause.to_owned() }, now);
    }

    pub(crate) fn fail_held(&mut self, node: NodeId, cause: &str, now: Time) {
        if let Some(key) = self.held_message(node) {
            self.fail(key, ErrorCode::NodeUnavailable, cause, now);
        }
    }

    pub(crate) fn fail_queued(&mut self, node: NodeId, cause: &str, now: Time) {
        let queued = self.inboxes.range(inbox(node)).map(|(&(_, _, run, _), &id)| (run, id));
        for key in queued.collect::<Vec<_>>() {
            self.fail(key, ErrorCode::NodeUnavailable, cause, now);
        }
    }

    /// The run has ended: nothing of it stays in memory but the holds of its nodes.
    pub(crate) fn abandon_messages(&mut self, run: RunId, now: Time) {
        let messages =
            self.messages.range(of_run(run)).map(|(&key, m)| (key, m.record.stage.is_open()));
        for (key, is_open) in messages.collect::<Vec<_>>() {
            if is_open { self.settle(key, Stage::Abandoned, now) } else { self.tidy(key) }
        }
        for key in self.notices.range(of_run(run)).map(|(&key, _)| key).collect::<Vec<_>>() {
            self.notices.remove(key);
        }
    }
}
