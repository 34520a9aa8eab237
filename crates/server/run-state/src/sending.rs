//! A ServerApp sends messages.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    ErrorCode, MessageRecord, NodeId, ObjectId, Parcel, Refusal, Role, RunId, Stage, State, Time,
    Topic,
    message::{Message, MessageKey},
};

#[derive(Clone, Debug)]
pub struct Instruction {
    pub node: NodeId,
    pub kind: String,
    pub group: String,
    pub ttl: Duration,
    pub parcel: Parcel,
}

impl State {
    /// Announces a batch, and returns the objects to upload. A message that is known already is
    /// left as it is. One that cannot be delivered is accepted and answered with an error.
    pub fn send(
        &mut self,
        run: RunId,
        batch: Vec<Instruction>,
        now: Time,
    ) -> Result<Vec<ObjectId>, Refusal> {
        let first_seq = self.require_running(run)?.messages;
        let ids: Vec<_> = batch.iter().map(|new| new.parcel.tree.root()).collect();
        let is_new = |id| !self.messages.contains_key(&(run, id));
        // A root that is stored already would escape the comparison with its envelope.
        if let Some(&id) = ids.iter().find(|&&id| is_new(id) && self.objects.is_announced(run, id))
        {
            return Err(Refusal::IdInUse(id));
        }
        self.note_progress(run, now);

        let mut ordinals = BTreeMap::new();
        for Instruction { node, kind, group, ttl, parcel } in batch {
            let key = (run, parcel.tree.root());
            if self.messages.contains_key(&key) {
                continue;
            }
            let counters = &mut self.runs.edit(run).record;
            let seq = counters.messages;
            counters.messages += 1;
            let ordinal = *ordinals.entry(kind.clone()).or_insert_with(|| {
                let batches = counters.batches.entry(kind.clone()).or_default();
                *batches = batches.saturating_add(1);
                *batches
            });
            let record = MessageRecord {
                run,
                seq,
                id: key.1,
                node,
                kind,
                round: group.parse().unwrap_or(ordinal),
                group,
                batch: first_seq,
                stage: Stage::Uploading,
                offers: 0,
                sent_at: now,
                expires_at: now + ttl,
                offered_at: None,
                confirmed_at: None,
                replied_at: None,
                settled_at: None,
                collected: false,
                closed: false,
            };
            self.messages.insert(key, Message::new(record));
            self.parcels.insert((run, seq, Role::Instruction), Arc::new(parcel));
            self.pin(key, Role::Instruction);
        }

        let uploading = ids
            .into_iter()
            .filter(|&id| self.messages[&(run, id)].record.stage == Stage::Uploading);
        let mut missing: Vec<_> = uploading
            .filter_map(|id| self.parcel((run, id), Role::Instruction))
            .flat_map(|parcel| self.objects.missing(run, &parcel.tree))
            .collect();
        missing.sort_unstable();
        missing.dedup();
        Ok(missing)
    }

    /// All objects of the message are stored.
    pub(crate) fn enqueue(&mut self, key: MessageKey, now: Time) {
        let addressee = self.nodes.get(&self.messages[&key].record.node);
        let is_placed = addressee.is_some_and(|node| self.reaches(key.0, node));
        let objects =
            self.parcel(key, Role::Instruction).into_iter().flat_map(|p| p.tree.objects());
        let named_round = { objects }.find_map(|&id| self.objects.stored.get(&(key.0, id))?.round);
        let Message { record, queued_at, .. } = self.messages.edit(key);
        *queued_at = now;
        record.round = record.group.parse().ok().or(named_round).unwrap_or(record.round);
        let id = record.node;
        let cause = match self.nodes.get(&id).map(|node| &node.record) {
            Some(node) if !is_placed => format!("{node} is outside the run's placement"),
            Some(node) if node.takes_messages() => {
                record.stage = Stage::Queued;
                self.inboxes.insert(record.inbox_key(), key.1);
                return self.wake(Topic::Inbox(id));
            }
            Some(node) => format!("{node} is {}: {}", node.state, node.reason),
            None => format!("node {id} is not registered"),
        };
        self.fail(key, ErrorCode::NodeUnavailable, &cause, now);
    }
}
