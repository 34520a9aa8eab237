//! Nodes: who they are, what state they are in, and which message each holds.

pub(crate) mod federation;
pub(crate) mod groups;
mod liveness;
pub(crate) mod membership;
mod participants;
pub(crate) mod record;
pub(crate) mod sites;
mod steps;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    mem,
};

use self::groups::Groups;
pub(crate) use self::{
    liveness::{SHARED_KEY, describe_skew},
    steps::{NodeStep, describe_pause},
};
use crate::{
    Changes, EventKind, Federations, Hold, HoldPhase, Incident, KeyId, Liveness, Node, NodeId,
    NodeRecord, ParticipantRecord, Participation, Refusal, RunId, Snapshot, Subject, Time,
    context::{About, Context},
    event::Cause,
    table::Table,
};

#[derive(Default)]
pub struct Nodes {
    nodes: Table<NodeId, Node>,
    participants: Table<(NodeId, RunId), Participation>,
    federations: Federations,
    keys: BTreeMap<KeyId, NodeId>,
    names: BTreeMap<String, NodeId>,
    groups: Groups,
    /// The nodes whose sites review runs.
    reviewers: BTreeSet<NodeId>,
    /// These wait for the next commit.
    unregistered: BTreeMap<NodeId, NodeRecord>,

    // The rest is not stored.
    /// How many connections each key has open.
    connections: BTreeMap<KeyId, u32>,
    disconnected: BTreeMap<NodeId, Disconnection>,
    /// When most nodes were last seen to be quiet together.
    crowd_quiet_at: Time,
    pulls: u64,
}

impl Nodes {
    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn federations(&self) -> &Federations {
        &self.federations
    }

    pub(crate) fn federations_mut(&mut self) -> &mut Federations {
        &mut self.federations
    }

    /// The node that a key belongs to, which must be the one that the call names, if it names one.
    pub fn of_key(&self, key: KeyId, named: Option<NodeId>) -> Result<NodeId, Refusal> {
        match (self.keys.get(&key), named) {
            (Some(&id), None) => Ok(id),
            (Some(&id), Some(named)) if id == named => Ok(id),
            (Some(_), Some(named)) => Err(Refusal::WrongNode(named)),
            (None, _) => Err(Refusal::UnknownKey),
        }
    }

    pub fn find(&self, id_or_name: &str) -> Result<NodeId, Refusal> {
        let by_id = id_or_name.parse().ok().filter(|id| self.nodes.contains_key(id));
        (by_id.or_else(|| self.names.get(id_or_name).copied()))
            .ok_or_else(|| Refusal::UnknownNode(id_or_name.to_owned()))
    }

    pub fn is_enrolled(&self, key: KeyId) -> bool {
        self.keys.get(&key).is_some_and(|id| self.nodes[id].record.enrolled)
    }

    /// The node as a sentence names it, even if it is unknown.
    pub fn name(&self, id: NodeId) -> String {
        self.get(id).map_or_else(|| format!("node {id}"), |node| node.record.to_string())
    }

    /// For a node that is known to exist.
    pub(crate) fn record(&self, id: NodeId) -> &NodeRecord {
        &self.nodes[&id].record
    }

    pub(crate) fn hold(&self, id: NodeId) -> Option<&Hold> {
        self.get(id)?.record.holding.as_ref()
    }

    fn edit(&mut self, id: NodeId) -> &mut NodeRecord {
        &mut self.nodes.edit(id).record
    }

    fn event(&self, id: NodeId, kind: EventKind, cause: Cause, cx: &mut Context, now: Time) {
        // Thousands of virtual nodes would each repeat what their group and their messages show.
        if cause.is_routine && self.record(id).group().is_some() {
            return;
        }
        let run = self.hold(id).map(|hold| hold.run);
        cx.event(About { subject: Subject::Node, run, node: Some(id) }, kind, cause, now);
    }

    pub(crate) fn incident(
        &self,
        id: NodeId,
        incident: Incident,
        cause: Cause,
        cx: &mut Context,
        now: Time,
    ) {
        self.event(id, EventKind::Incident(incident), cause, cx, now);
    }
}

/// The message that a node holds.
impl Nodes {
    /// The node's held pull is answered with a message.
    pub(crate) fn take_hold(&mut self, id: NodeId, hold: Hold) {
        if self.participants.get(&(id, hold.run)) != Some(&Participation::Worked) {
            self.participants.insert((id, hold.run), Participation::Worked);
        }
        let record = &mut self.nodes.edit(id).record;
        (record.holding, record.used) = (Some(hold), true);
        self.groups.note_hold(record);
    }

    pub(crate) fn set_hold_phase(&mut self, id: NodeId, phase: HoldPhase) {
        if self.hold(id).is_some_and(|hold| hold.phase != phase) {
            self.edit(id).holding.iter_mut().for_each(|hold| hold.phase = phase);
        }
    }

    pub(crate) fn drop_hold(&mut self, id: NodeId, now: Time) -> Option<Hold> {
        self.hold(id)?;
        let Node { record, liveness } = self.nodes.edit(id);
        liveness.idle_since = now;
        let hold = record.holding.take();
        self.groups.note_hold(record);
        hold
    }
}

/// From the store and back to it.
impl Nodes {
    pub(crate) fn restore(snapshot: &mut Snapshot) -> Self {
        let records = mem::take(&mut snapshot.nodes);
        let participants = snapshot.participants.iter();
        let mut groups = Groups::default();
        records.iter().for_each(|record| groups.add(record));
        Self {
            groups,
            reviewers: (records.iter().filter(|record| record.site.reviews_runs))
                .map(|record| record.id)
                .collect(),
            keys: records.iter().map(|record| (record.key, record.id)).collect(),
            names: records
                .iter()
                .filter_map(|record| Some((record.name.clone()?, record.id)))
                .collect(),
            nodes: (records.into_iter())
                .map(|record| (record.id, Node { record, liveness: Liveness::default() }))
                .collect(),
            participants: participants
                .map(|row| ((row.node, row.run), row.participation))
                .collect(),
            federations: Federations::restore(mem::take(&mut snapshot.federations)),
            ..Self::default()
        }
    }

    pub(crate) fn keep_liveness_of(&mut self, old: Self) {
        (self.pulls, self.crowd_quiet_at) = (old.pulls, old.crowd_quiet_at);
        (self.connections, self.disconnected) = (old.connections, old.disconnected);
        self.disconnected.retain(|id, _| self.nodes.contains_key(id));
        for (&id, node) in old.nodes.iter() {
            if self.nodes.contains_key(&id) {
                self.nodes.volatile(id).liveness = node.liveness.clone();
            }
        }
    }

    pub(crate) fn add_to(&self, snapshot: &mut Snapshot) {
        snapshot.nodes = self.iter().map(|node| node.record.clone()).collect();
        snapshot.participants = (self.participants.iter())
            .map(|(&(node, run), &participation)| ParticipantRecord { run, node, participation })
            .collect();
        snapshot.federations = self.federations.records();
    }

    pub(crate) fn indexes(&self) -> impl Debug + PartialEq {
        (&self.keys, &self.names, &self.groups, &self.reviewers)
    }

    pub(crate) fn has_changes(&self) -> bool {
        self.nodes.is_dirty() || self.participants.is_dirty() || self.federations.has_changes()
    }

    pub(crate) fn take_changes(&mut self, changes: &mut Changes) {
        changes.nodes = mem::take(&mut self.unregistered).into_values().collect();
        changes
            .nodes
            .extend(self.nodes.take_dirty().filter_map(|(_, node)| Some(node?.record.clone())));
        for ((node, run), participation) in self.participants.take_dirty() {
            match participation {
                Some(&participation) => {
                    changes.participants.push(ParticipantRecord { run, node, participation })
                }
                None => changes.removed_participants.push((run, node)),
            }
        }
        self.federations.take_changes(&mut changes.federations);
    }
}

/// A node's last connection was seen to close, and it has not called since.
#[derive(Clone, Copy, Debug)]
struct Disconnection {
    at: Time,
    /// The new node that has since connected from the same host.
    successor: Option<KeyId>,
}
