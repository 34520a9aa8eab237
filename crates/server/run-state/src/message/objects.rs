//! The objects of messages: which are stored, who needs them, and who may upload or download them.
//!
//! ObjectPool are never shared between runs, and a caller reaches only those of messages to or from it.

use std::fmt::Debug;

use bytes::Bytes;

use super::{MessageKey, Messages, of_run};
use crate::{MessageId, NodeId, Nodes, ObjectId, ObjectLocation, ObjectRecord, Role, RunId, Stage};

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
pub enum ObjectSource {
    Stored { size: u64, place: ObjectLocation },
    ErrorReply(Bytes),
    NotFound,
}

impl Messages {
    pub fn objects(&self) -> impl Iterator<Item = &ObjectRecord> {
        self.objects.stored.values()
    }

    /// The size of all stored objects.
    pub fn object_bytes(&self) -> u64 {
        self.objects.bytes
    }

    pub fn object(&self, run: RunId, id: ObjectId) -> Option<&ObjectRecord> {
        self.objects.get(run, id)
    }

    pub(crate) fn is_announced(&self, run: RunId, id: ObjectId) -> bool {
        self.objects.is_announced(run, id)
    }

    /// The objects that the message, or its reply, still lacks.
    pub(crate) fn missing(&self, key: MessageKey, role: Role) -> impl Iterator<Item = ObjectId> {
        self.envelope(key, role)
            .into_iter()
            .flat_map(move |envelope| self.objects.missing(key.0, &envelope.tree))
    }

    /// The messages whose upload lacks the object.
    pub(crate) fn waiting_for(&self, run: RunId, id: ObjectId) -> impl Iterator<Item = MessageKey> {
        self.objects.waiting(run, id).map(move |message| (run, message))
    }

    fn has_object(&self, key: MessageKey, role: Role, id: ObjectId) -> bool {
        self.envelope(key, role).is_some_and(|envelope| envelope.tree.contains(&id))
    }

    pub(crate) fn need(&self, party: Party, run: RunId, id: ObjectId, nodes: &Nodes) -> Need {
        let mut keys = self.of_run(run).map(|record| (run, record.id));
        let is_announced = match party {
            Party::Node(node) => self
                .held_by(node, nodes)
                .is_some_and(|key| key.0 == run && self.has_object(key, Role::Reply, id)),
            // The retry of an upload can come after the node has fetched the object and freed it.
            Party::App => {
                self.is_announced(run, id)
                    || keys.any(|key| self.has_object(key, Role::Instruction, id))
            }
        };
        match party {
            _ if is_announced && self.waiting_for(run, id).next().is_some() => Need::Wanted,
            _ if is_announced => Need::Satisfied,
            Party::Node(node) if self.may_have_delivered(node, run, id, nodes) => Need::Satisfied,
            Party::Node(_) | Party::App => Need::Unannounced,
        }
    }

    /// Whether this may be the retry of the upload that completed a reply. Either the reply is
    /// still here, or the ServerApp has collected it and nothing of it is left to compare with.
    fn may_have_delivered(&self, node: NodeId, run: RunId, id: ObjectId, nodes: &Nodes) -> bool {
        let mut own = self.of_run(run).filter(|record| record.node == node);
        (nodes.has_worked_for(node, run) && nodes.hold(node).is_none())
            || (self.object(run, id).is_some()
                && own.any(|record| self.has_object((run, record.id), Role::Reply, id)))
    }

    /// How the object differs from what this waiting message announced.
    pub(crate) fn mismatch(
        &self,
        key @ (run, id): MessageKey,
        upload: &Upload,
    ) -> Option<&'static str> {
        let record = &self.messages[&key].record;
        let node = Party::Node(record.node);
        let (role, expected) = match record.stage {
            Stage::Replying { .. } => {
                (Role::Reply, Addressing { run, from: node, to: Party::App, answers: Some(id) })
            }
            _ => (Role::Instruction, Addressing { run, from: Party::App, to: node, answers: None }),
        };
        let tree = &self.envelope(key, role)?.tree;
        if tree.root() == upload.record.id && upload.addressing != Some(expected) {
            return Some("its run, source, destination or reply-to differs from its envelope's");
        }
        (!upload.children.iter().all(|child| tree.contains(child)))
            .then_some("it has a child that is not in its message's tree")
    }

    /// Keeps a wanted object, and returns the messages whose upload it completes.
    pub(crate) fn store(&mut self, record: ObjectRecord) -> Vec<MessageKey> {
        let run = record.run;
        let mut waiting: Vec<_> =
            self.objects.store(record).into_iter().map(|id| (run, id)).collect();
        waiting.retain(|&key| {
            let message = self.messages.volatile(key);
            message.missing -= 1;
            message.broken_uploads.clear();
            message.missing == 0
        });
        waiting
    }

    /// Where a ServerApp finds an object of its run.
    pub(crate) fn source(&self, run: RunId, id: ObjectId) -> ObjectSource {
        match (self.object(run, id), self.error_replies.get(&(run, id))) {
            (Some(object), _) => ObjectSource::Stored { size: object.size, place: object.place },
            (None, Some(error)) => ObjectSource::ErrorReply(error.object.clone()),
            (None, None) => ObjectSource::NotFound,
        }
    }

    /// Where a node finds an object of the message that it is downloading. `None` if the server has
    /// let go of that message's objects.
    pub(crate) fn source_within(&self, key: MessageKey, id: ObjectId) -> Option<ObjectSource> {
        self.messages.get(&key).filter(|message| message.pinned)?;
        let object = self.object(key.0, id).filter(|_| self.has_object(key, Role::Instruction, id));
        Some(object.map_or(ObjectSource::NotFound, |_| self.source(key.0, id)))
    }

    /// The messages that someone may still download this object for.
    pub(crate) fn needing(&self, run: RunId, id: ObjectId) -> Vec<MessageKey> {
        let needing = self.messages.range(of_run(run)).filter(|&(&key, message)| {
            (message.pinned && self.has_object(key, Role::Instruction, id))
                || self.has_object(key, Role::Reply, id)
        });
        needing.map(|(&key, _)| key).collect()
    }
}
