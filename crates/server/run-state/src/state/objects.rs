//! ServerApps and nodes upload and download the objects of messages.

use super::State;
use crate::{
    Actor, ErrorCode, HoldPhase, MessageRecord, Need, NodeId, ObjectId, ObjectLocation,
    ObjectRecord, ObjectSource, Party, Refusal, RunId, Stage, Time, Upload, node::NodeStep,
};

/// `umbel node` may need six tries to learn how slow its line is.
const MOST_BROKEN_UPLOADS: u32 = 8;

impl State {
    pub fn need(&self, party: Party, run: RunId, id: ObjectId) -> Result<Need, Refusal> {
        self.runs.running(run)?;
        Ok(self.messages.need(party, run, id, &self.nodes))
    }

    /// Whether a wanted object fits, when `incoming` bytes are on their way with it. If it does not,
    /// the messages that wait for it end in an error reply. `disk_room` is what the disk can spare.
    pub fn require_space(
        &mut self,
        run: RunId,
        id: ObjectId,
        incoming: u64,
        disk_room: u64,
        now: Time,
    ) -> Result<(), Refusal> {
        let limit = self.cx.settings.limits.object_bytes;
        let refusal = if self.messages.object_bytes().saturating_add(incoming) > limit {
            Refusal::StorageFull(limit)
        } else if incoming > disk_room {
            Refusal::DiskFull
        } else {
            return Ok(());
        };
        for key in self.messages.waiting_for(run, id).collect::<Vec<_>>() {
            let node = self.nodes.name(self.messages.record(key).node);
            let cause = format!("an object for or from {node} was refused: {refusal}");
            self.fail_message(key, ErrorCode::MessageUnavailable, &cause, now);
        }
        Err(refusal)
    }

    /// Keeps the object if the answer is [`Need::Wanted`]; otherwise the caller discards its bytes.
    pub fn store_object(
        &mut self,
        party: Party,
        upload: Upload,
        now: Time,
    ) -> Result<Need, Refusal> {
        let ObjectRecord { run, id, .. } = upload.record;
        let need = self.need(party, run, id)?;
        if need != Need::Wanted {
            return Ok(need);
        }
        let mismatches: Vec<_> = (self.messages.waiting_for(run, id))
            .filter_map(|key| Some((key, self.messages.mismatch(key, &upload)?)))
            .collect();
        for &(key, cause) in &mismatches {
            let node = self.nodes.name(self.messages.record(key).node);
            let cause = format!("an object of the exchange with {node} was refused: {cause}");
            self.fail_message(key, ErrorCode::ReplyUnavailable, &cause, now);
        }
        if let Some(&(_, cause)) =
            mismatches.first().filter(|_| self.need(party, run, id) != Ok(Need::Wanted))
        {
            return Err(Refusal::Mismatch { object: id, cause });
        }

        if party == Party::App {
            self.runs.note_progress(run, &self.cx, now);
        }
        for key in self.messages.store(upload.record) {
            match self.messages.record(key).stage {
                Stage::Uploading => self.enqueue(key, now),
                _ => self.accept_reply(key, now),
            }
        }
        Ok(Need::Wanted)
    }

    /// A node repeats an upload without end, so one that can never arrive must be given up here.
    pub fn upload_broke_off(&mut self, node: NodeId, run: RunId, id: ObjectId, now: Time) {
        for key in self.messages.waiting_for(run, id).collect::<Vec<_>>() {
            let is_its_reply = |record: &MessageRecord| {
                record.node == node && matches!(record.stage, Stage::Replying { .. })
            };
            if !self.messages.get(key).is_some_and(is_its_reply) {
                continue;
            }
            let broken = self.messages.note_broken_upload(key, id, now);
            let overdue = self.cx.exceeded(broken.first_at, self.settings().take_timeout, now);
            if let Some(limit) = overdue.filter(|_| broken.count >= MOST_BROKEN_UPLOADS) {
                let cause = format!(
                    "the upload of its reply broke off {} times and got no further in {limit}; \
                     its line may be too slow, or a proxy may cut long requests",
                    broken.count
                );
                self.advance_node(node, NodeStep::Stall, Actor::Server.because(&cause), now);
            }
        }
    }

    pub fn locate(
        &mut self,
        party: Party,
        run: RunId,
        id: ObjectId,
    ) -> Result<ObjectSource, Refusal> {
        let Party::Node(node) = party else {
            return self.runs.running(run).map(|_| self.messages.source(run, id));
        };
        let record = &self.nodes.get(node).ok_or(Refusal::WrongNode(node))?.record;
        let downloading = record
            .holding
            .as_ref()
            .filter(|hold| hold.run == run && hold.phase != HoldPhase::Working);
        let Some(hold) = downloading else {
            return self.runs.running(run).map(|_| ObjectSource::NotFound);
        };
        if let Some(source) = self.messages.source_within((run, hold.message), id) {
            return Ok(source);
        }
        self.nodes.set_hold_phase(node, HoldPhase::Denied);
        self.runs.running(run)?;
        Err(Refusal::Withdrawn)
    }

    /// The stored bytes are gone or wrong. Every message that needs them ends in an error reply.
    pub fn object_damaged(
        &mut self,
        run: RunId,
        id: ObjectId,
        place: ObjectLocation,
        how: &str,
        now: Time,
    ) {
        if self.messages.object(run, id).is_none_or(|object| object.place != place) {
            return;
        }
        for key in self.messages.needing(run, id) {
            let node = self.messages.record(key).node;
            let phase = self.nodes.get(node).and_then(|node| node.record.holds(run, key.1));
            if phase == Some(HoldPhase::Downloading) {
                self.nodes.set_hold_phase(node, HoldPhase::Withdrawn);
            }
            let node = self.nodes.name(node);
            let cause =
                format!("the server's copy of an object for or from {node} is damaged: {how}");
            self.fail_message(key, ErrorCode::MessageUnavailable, &cause, now);
        }
    }
}
