//! Groups, and the virtual nodes in them.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{Nodes, SHARED_KEY};
use crate::{
    Actor, Incident, KeyId, Node, NodeId, NodeKind, NodeRecord, Refusal, SIMULATED, Time,
    context::Context,
};

/// With node authentication, this label says how many virtual nodes a key may be. Otherwise one
/// admitted host could outvote all others.
pub const ALLOWANCE_LABEL: &str = "virtual-nodes";

/// The nodes that one worker serves. They take one message at a time, and pull it together.
#[derive(Clone, Copy, Debug)]
pub struct Lane {
    /// A real node, or a group.
    pub caller: NodeId,
    /// In a group, it has the partitions that leave this remainder when divided by `of`.
    pub number: u32,
    pub of: u32,
}

/// A real node is its own lane.
impl From<NodeId> for Lane {
    fn from(caller: NodeId) -> Self {
        Self { caller, number: 0, of: 1 }
    }
}

impl Lane {
    pub(crate) fn serves(self, node: &NodeRecord) -> bool {
        match node.kind {
            NodeKind::Real => node.id == self.caller,
            NodeKind::Group => false,
            NodeKind::Virtual { group, partition } => {
                group == self.caller && partition.checked_rem(self.of) == Some(self.number)
            }
        }
    }
}

/// These are not hashes, so no key that signs a call has such a fingerprint.
impl KeyId {
    pub(crate) fn of_member(group: NodeId, partition: u32) -> Self {
        let mut bytes = [0; 32];
        bytes[16..24].copy_from_slice(&group.0.to_be_bytes());
        bytes[24..].copy_from_slice(&u64::from(partition).to_be_bytes());
        Self(bytes)
    }
}

/// What follows from the records.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Groups {
    /// By group and partition.
    members: BTreeMap<(NodeId, u32), NodeId>,
    /// The virtual nodes that hold a message, each after its group.
    holders: BTreeSet<(NodeId, NodeId)>,
}

impl Groups {
    pub fn add(&mut self, record: &NodeRecord) {
        if let NodeKind::Virtual { group, partition } = record.kind {
            self.members.insert((group, partition), record.id);
            self.note_hold(record);
        }
    }

    pub fn remove(&mut self, record: &NodeRecord) {
        if let NodeKind::Virtual { group, partition } = record.kind {
            self.members.remove(&(group, partition));
        }
    }

    pub fn note_hold(&mut self, record: &NodeRecord) {
        match (record.group(), &record.holding) {
            (Some(group), Some(_)) => _ = self.holders.insert((group, record.id)),
            (Some(group), None) => _ = self.holders.remove(&(group, record.id)),
            (None, _) => {}
        }
    }
}

impl Nodes {
    /// Real nodes and groups, which is what lists show.
    pub fn listed(&self) -> impl Iterator<Item = &Node> {
        self.iter().filter(|node| node.record.group().is_none())
    }

    pub(crate) fn member(&self, group: NodeId, partition: u32) -> Option<NodeId> {
        self.groups.members.get(&(group, partition)).copied()
    }

    /// The node whose calls show that this one is alive: its group, or itself.
    pub fn caller<'a>(&'a self, node: &'a Node) -> &'a Node {
        node.record.group().and_then(|group| self.get(group)).unwrap_or(node)
    }

    /// In the order of their partitions. There are none unless `group` is one.
    pub fn virtual_nodes(&self, group: NodeId) -> impl Iterator<Item = &NodeRecord> {
        let members = self.groups.members.range((group, 0)..=(group, u32::MAX));
        members.map(|(_, &id)| self.record(id))
    }

    pub(crate) fn virtual_ids(&self, group: NodeId) -> Vec<NodeId> {
        self.virtual_nodes(group).map(|record| record.id).collect()
    }

    /// Like [`Self::of_key`], and a group may name one of its virtual nodes.
    pub fn answerer(&self, key: KeyId, named: Option<NodeId>) -> Result<NodeId, Refusal> {
        let caller = self.of_key(key, None)?;
        let member = named.and_then(|id| self.get(id)).map(|node| &node.record);
        match member {
            Some(member) if member.group() == Some(caller) => Ok(member.id),
            _ => self.of_key(key, named),
        }
    }

    /// The caller if it holds a message, or those of its virtual nodes that do.
    pub(crate) fn holders(&self, caller: NodeId) -> impl Iterator<Item = &NodeRecord> {
        let members = self.groups.holders.range((caller, NodeId(0))..=(caller, NodeId(u64::MAX)));
        let itself = self.hold(caller).map(|_| caller);
        members.map(|&(_, id)| id).chain(itself).map(|id| self.record(id))
    }

    /// Those of the lane's nodes that hold a message.
    pub fn holders_in(&self, lane: Lane) -> impl Iterator<Item = &NodeRecord> {
        self.holders(lane.caller).filter(move |node| lane.serves(node))
    }

    pub(crate) fn require_sole_process(
        &mut self,
        group: NodeId,
        process: u64,
        cx: &mut Context,
        now: Time,
    ) -> Result<(), Refusal> {
        let Node { record, liveness } = self.nodes.volatile(group);
        if !record.is_group() || *liveness.process.get_or_insert(process) == process {
            return Ok(());
        }
        self.incident(group, Incident::DuplicateKey, Actor::Server.because(SHARED_KEY), cx, now);
        Err(Refusal::SharedKey)
    }

    /// By how many nodes the server would pass its limit, if the key came to be `count` nodes.
    pub(crate) fn room_lacking(&self, key: KeyId, count: usize, cx: &Context) -> usize {
        let present = self.keys.get(&key).map_or(0, |&id| 1 + self.virtual_nodes(id).count());
        (self.keys.len() + count).saturating_sub(present).saturating_sub(cx.settings.limits.nodes)
    }

    /// Refuses a group that may not be so many nodes, or whose nodes would have others' names.
    pub(crate) fn require_room_for_group(
        &self,
        key: KeyId,
        name: &str,
        partitions: &Range<u32>,
        cx: &Context,
    ) -> Result<(), Refusal> {
        let (known, count) = (self.keys.get(&key).copied(), partitions.len());
        if self.room_lacking(key, 1 + count, cx) > 0 {
            return Err(Refusal::TooManyNodes(cx.settings.limits.nodes));
        }
        let record = known.map(|id| self.record(id));
        let name = (record.filter(|_| cx.settings.node_auth))
            .and_then(|record| record.name.as_deref())
            .unwrap_or(name);
        if name == SIMULATED {
            return Err(Refusal::ReservedName(SIMULATED));
        }
        let allowed = record.and_then(|record| record.labels.get(ALLOWANCE_LABEL)?.parse().ok());
        match cx.settings.node_auth && allowed.unwrap_or(0) < count {
            true => Err(Refusal::NoAllowance { name: name.to_owned(), count }),
            false => Ok(()),
        }
    }

    pub(crate) fn set_kind(&mut self, id: NodeId, kind: NodeKind) {
        if self.record(id).kind != kind {
            self.edit(id).kind = kind;
        }
    }
}
