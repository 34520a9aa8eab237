//! Objects are uploaded and downloaded. A caller reaches only those of messages to or from it.

use bytes::Bytes;

use crate::{
    ErrorCode, HoldPhase, MessageId, NodeId, ObjectId, ObjectRecord, Place, Refusal, Role, RunId,
    Seat, Stage, State, Time, message::MessageKey, state::of_run,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Party {
    /// The run's own ServerApp.
    App,
    Node(NodeId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Wanted,
    /// Stored already, or no longer needed: the upload counts as done.
    Satisfied,
    /// Not part of anything that the caller has announced.
    Unannounced,
}

/// What a message's root object says. Apps trust this, not the envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addressing {
    pub run: RunId,
    pub from: Party,
    pub to: Party,
    pub answers: Option<MessageId>,
}

/// An object whose hash has been checked.
#[derive(Clone, Debug)]
pub struct Upload {
    pub record: ObjectRecord,
    pub children: Vec<ObjectId>,
    /// Present for a message's root object.
    pub addressing: Option<Addressing>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Stored { size: u64, place: Place },
    Notice(Bytes),
    NotFound,
}

impl State {
    pub fn need(&self, party: Party, run: RunId, id: ObjectId) -> Result<Need, Refusal> {
        self.require_running(run)?;
        let is_wanted = self.objects.waiting(run, id).next().is_some();
        let has =
            |key, role| self.parcel(key, role).is_some_and(|parcel| parcel.tree.contains(&id));
        let is_announced = match party {
            Party::Node(node) => {
                self.held_message(node).is_some_and(|key| key.0 == run && has(key, Role::Reply))
            }
            // The retry of an upload can come after the node has fetched the object and freed it.
            Party::App => {
                self.objects.is_announced(run, id)
                    || self.messages.range(of_run(run)).any(|(&key, _)| has(key, Role::Instruction))
            }
        };
        Ok(match (is_announced, is_wanted) {
            (true, true) => Need::Wanted,
            (true, false) => Need::Satisfied,
            (false, _) if self.has_delivered(party, run) => Need::Satisfied,
            (false, _) if self.is_in_delivered_reply(party, run, id) => Need::Satisfied,
            (false, _) => Need::Unannounced,
        })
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
        let limit = self.settings.limits.object_bytes;
        let refusal = if self.objects.bytes.saturating_add(incoming) > limit {
            Refusal::StorageFull(limit)
        } else if incoming > disk_room {
            Refusal::DiskFull
        } else {
            return Ok(());
        };
        for message in self.objects.waiting(run, id).collect::<Vec<_>>() {
            let node = self.name_node(self.messages[&(run, message)].record.node);
            let cause = format!("an object for or from {node} was refused: {refusal}");
            self.fail((run, message), ErrorCode::MessageUnavailable, &cause, now);
        }
        Err(refusal)
    }

    /// For the retry of the upload that completed a reply. It can come after the ServerApp has
    /// collected that reply, when nothing of it is left to compare with.
    fn has_delivered(&self, party: Party, run: RunId) -> bool {
        let Party::Node(id) = party else { return false };
        self.seats.get(&(id, run)) == Some(&Seat::Worked)
            && self.nodes[&id].record.holding.is_none()
    }

    /// The same, for a node that has moved on while its reply is still here.
    fn is_in_delivered_reply(&self, party: Party, run: RunId, id: ObjectId) -> bool {
        self.objects.stored.contains_key(&(run, id))
            && self.messages.range(of_run(run)).any(|(&key, message)| {
                party == Party::Node(message.record.node)
                    && self.parcel(key, Role::Reply).is_some_and(|reply| reply.tree.contains(&id))
            })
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
        let mismatches: Vec<_> = (self.objects.waiting(run, id))
            .filter_map(|message| Some(((run, message), self.mismatch((run, message), &upload)?)))
            .collect();
        for &(key, cause) in &mismatches {
            let node = self.name_node(self.messages[&key].record.node);
            let cause = format!("an object of the exchange with {node} was refused: {cause}");
            self.fail(key, ErrorCode::ReplyUnavailable, &cause, now);
        }
        if let Some(&(_, cause)) =
            mismatches.first().filter(|_| self.need(party, run, id) != Ok(Need::Wanted))
        {
            return Err(Refusal::Mismatch { object: id, cause });
        }

        if party == Party::App {
            self.note_progress(run, now);
        }
        for waiter in self.objects.store(upload.record) {
            let key = (run, waiter);
            let message = self.messages.volatile(key);
            message.missing -= 1;
            match &message.record.stage {
                _ if message.missing > 0 => {}
                Stage::Uploading => self.enqueue(key, now),
                Stage::Replying { app_error } => {
                    let app_error = app_error.clone();
                    self.accept_reply(key, app_error, now);
                }
                _ => {}
            }
        }
        Ok(Need::Wanted)
    }

    /// How the object differs from what this waiting message announced.
    fn mismatch(&self, key @ (run, id): MessageKey, upload: &Upload) -> Option<&'static str> {
        let record = &self.messages[&key].record;
        let node = Party::Node(record.node);
        let (role, expected) = match record.stage {
            Stage::Replying { .. } => {
                (Role::Reply, Addressing { run, from: node, to: Party::App, answers: Some(id) })
            }
            _ => (Role::Instruction, Addressing { run, from: Party::App, to: node, answers: None }),
        };
        let tree = &self.parcel(key, role)?.tree;
        if tree.root() == upload.record.id && upload.addressing != Some(expected) {
            return Some("its run, source, destination or reply-to differs from its envelope's");
        }
        (!upload.children.iter().all(|child| tree.contains(child)))
            .then_some("it has a child that is not in its message's tree")
    }

    pub fn locate(&mut self, party: Party, run: RunId, id: ObjectId) -> Result<Source, Refusal> {
        let stored = self.objects.stored.get(&(run, id));
        let source = stored.map(|object| Source::Stored { size: object.size, place: object.place });
        let Party::Node(node) = party else {
            self.require_running(run)?;
            let notice = || self.notices.get(&(run, id)).map(|n| Source::Notice(n.object.clone()));
            return Ok(source.or_else(notice).unwrap_or(Source::NotFound));
        };
        let hold = self.nodes.get(&node).ok_or(Refusal::WrongNode(node))?.record.holding.as_ref();
        let Some(hold) = hold.filter(|hold| hold.run == run && hold.phase != HoldPhase::Working)
        else {
            return self.require_running(run).map(|_| Source::NotFound);
        };
        let key = (run, hold.message);
        let is_pinned = self.messages.get(&key).is_some_and(|message| message.pinned);
        match self.parcel(key, Role::Instruction).filter(|_| is_pinned) {
            Some(parcel) if parcel.tree.contains(&id) => Ok(source.unwrap_or(Source::NotFound)),
            Some(_) => Ok(Source::NotFound),
            None => {
                self.set_hold_phase(node, HoldPhase::Denied);
                self.require_running(run)?;
                Err(Refusal::Withdrawn)
            }
        }
    }

    /// The stored bytes are gone or wrong. Every message that needs them ends in an error reply.
    pub fn object_damaged(&mut self, run: RunId, id: ObjectId, place: Place, how: &str, now: Time) {
        if self.objects.stored.get(&(run, id)).is_none_or(|object| object.place != place) {
            return;
        }
        let has =
            |key, role| self.parcel(key, role).is_some_and(|parcel| parcel.tree.contains(&id));
        let hit: Vec<_> = (self.messages.range(of_run(run)))
            .filter(|(key, m)| {
                (m.pinned && has(**key, Role::Instruction)) || has(**key, Role::Reply)
            })
            .map(|(&key, message)| (key, message.record.node))
            .collect();
        for (key, node) in hit {
            let phase = self.nodes.get(&node).and_then(|node| node.record.holds(run, key.1));
            if phase == Some(HoldPhase::Downloading) {
                self.set_hold_phase(node, HoldPhase::Withdrawn);
            }
            if matches!(self.messages[&key].record.stage, Stage::Failed { .. }) {
                self.tidy(key);
            } else {
                let node = self.name_node(node);
                let cause =
                    format!("the server's copy of an object for or from {node} is damaged: {how}");
                self.fail(key, ErrorCode::MessageUnavailable, &cause, now);
            }
        }
    }
}
