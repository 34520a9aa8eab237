//! Nodes join and leave, and operators name, label and drain them.

use std::{collections::BTreeMap, time::Duration};

use super::{Nodes, liveness};
use crate::{
    Actor, EventKind, Incident, KeyId, Labels, Liveness, Node, NodeId, NodeKind, NodeRecord,
    NodeState, Presence, Refusal, Site, Supervision, Time, Topic, context::Context, event::Cause,
};

/// What a node says of itself when it registers or connects.
#[derive(Clone, Debug)]
pub struct NewNode {
    pub key: KeyId,
    /// Used only if the key is new.
    pub fresh_id: NodeId,
    pub address: String,
    pub release: Option<String>,
    pub heartbeat_interval: Duration,
}

impl NewNode {
    /// One that is known only by its key.
    pub fn unseen(key: KeyId, fresh_id: NodeId) -> Self {
        let (address, heartbeat_interval) = ("-".to_owned(), liveness::USUAL_HEARTBEAT);
        Self { key, fresh_id, address, release: None, heartbeat_interval }
    }
}

/// What a supervisor adds to that.
#[derive(Clone, Debug)]
pub struct Attachment {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub supervision: Supervision,
    /// Makes it a group.
    pub partitions: Option<std::ops::Range<u32>>,
    pub site: Site,
    /// By the node's own clock.
    pub signed_at: Time,
}

impl Nodes {
    /// Refuses a new key when the server has all the nodes that it may.
    pub(crate) fn require_room_for(&self, key: KeyId, cx: &Context) -> Result<(), Refusal> {
        let most = cx.settings.limits.nodes;
        let has_room = self.keys.len() < most || self.keys.contains_key(&key);
        if has_room { Ok(()) } else { Err(Refusal::TooManyNodes(most)) }
    }

    /// Refuses a name that belongs to another key. Without node authentication a key proves little,
    /// so the name of a node that is offline and was never enrolled may be taken over. That node is
    /// then returned, and must be unregistered before the name is given away.
    pub(crate) fn require_name_free(
        &self,
        name: &str,
        key: KeyId,
        cx: &Context,
    ) -> Result<Option<NodeId>, Refusal> {
        let holder = self.names.get(name).map(|&id| self.record(id));
        let Some(holder) = holder.filter(|holder| holder.key != key) else { return Ok(None) };
        let is_gone = holder.presence == Presence::Offline
            || self.nodes[&holder.id].liveness.outage.is_some();
        if is_gone && !holder.enrolled && !cx.settings.node_auth {
            return Ok(Some(holder.id));
        }
        Err(Refusal::NameInUse { name: name.to_owned(), address: holder.address.clone() })
    }

    /// Gives a key the same id however often it asks.
    pub(crate) fn register(
        &mut self,
        new: &NewNode,
        kind: NodeKind,
        cause: Cause,
        cx: &mut Context,
        now: Time,
    ) -> NodeId {
        if let Some(&id) = self.keys.get(&new.key) {
            return id;
        }
        // An id that follows from a name is still taken if its node has had another name since.
        let mut ids = (new.fresh_id.0..=u64::MAX).chain(2..).map(NodeId);
        let id =
            ids.find(|id| !self.nodes.contains_key(id)).expect("there are more ids than nodes");
        let record = NodeRecord {
            id,
            enrolled: false,
            key: new.key,
            kind,
            name: None,
            labels: BTreeMap::new(),
            supervision: Supervision::None,
            address: new.address.clone(),
            release: new.release.clone(),
            heartbeat_interval: new.heartbeat_interval,
            registered_at: now,
            presence: Presence::Registered,
            drained: None,
            site: Site::default(),
            holding: None,
            used: false,
            state: NodeState::Registered,
            since: now,
            reason: cause.text.to_owned(),
        };
        self.keys.insert(new.key, id);
        self.groups.add(&record);
        // The row of the node that had this id is replaced.
        self.unregistered.remove(&id);
        self.nodes.insert(id, Node { record, liveness: Liveness::default() });
        self.event(id, EventKind::Node(NodeState::Registered), cause, cx, now);
        id
    }

    /// An operator or a join token vouches for the key, which is registered if it is new.
    pub(crate) fn enrol(
        &mut self,
        new: &NewNode,
        cause: Cause,
        cx: &mut Context,
        now: Time,
    ) -> NodeId {
        if let Some(&known) = self.keys.get(&new.key) {
            self.incident(known, Incident::Enrolled, cause, cx, now);
        }
        let id = self.register(new, NodeKind::Real, cause, cx, now);
        self.edit(id).enrolled = true;
        id
    }

    pub(crate) fn rename(&mut self, id: NodeId, name: String) {
        if let Some(old) = self.edit(id).name.replace(name.clone()) {
            self.names.remove(&old);
        }
        self.names.insert(name, id);
    }

    pub(crate) fn set_labels(&mut self, id: NodeId, labels: Labels) {
        self.edit(id).labels = labels;
    }

    /// Sets some labels and keeps the rest. An empty value removes its key.
    pub(crate) fn change_labels(
        &mut self,
        id: NodeId,
        changes: Labels,
        cx: &mut Context,
        now: Time,
    ) {
        let what: Vec<_> = changes.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let labels = &mut self.edit(id).labels;
        labels.extend(changes);
        labels.retain(|_, value| !value.is_empty());
        self.incident(id, Incident::Labelled, Actor::Operator.because(&what.join(" ")), cx, now);
    }

    /// `None` puts the node back in service.
    pub(crate) fn set_drained(&mut self, id: NodeId, reason: Option<&str>) {
        let record = self.edit(id);
        record.drained = reason.map(str::to_owned);
        record.reason = reason.unwrap_or(&record.reason).to_owned();
    }

    /// Takes down what a new SuperNode process says of itself.
    pub(crate) fn begin_process(
        &mut self,
        id: NodeId,
        new: &NewNode,
        supervision: Supervision,
        now: Time,
    ) {
        self.disconnected.remove(&id);
        let Node { record, liveness } = self.nodes.edit(id);
        record.supervision = supervision;
        record.address = new.address.clone();
        record.release = new.release.clone();
        record.heartbeat_interval = new.heartbeat_interval;
        (liveness.process, liveness.farewell, liveness.outage) = (None, None, None);
        (liveness.last_call, liveness.idle_since) = (record.group().is_none().then_some(now), now);
    }

    pub(crate) fn end_process(&mut self, id: NodeId, cx: &mut Context) {
        let Node { record, liveness } = self.nodes.edit(id);
        record.used = false;
        liveness.pulls.values_mut().for_each(|pull| pull.held = None);
        cx.wake(Topic::Inbox(id));
    }

    /// Drops an unregistered node from memory.
    pub(crate) fn remove(&mut self, id: NodeId) {
        if let Some(Node { record, .. }) = self.nodes.remove(id) {
            self.keys.remove(&record.key);
            record.name.iter().for_each(|name| _ = self.names.remove(name));
            self.groups.remove(&record);
            self.reviewers.remove(&id);
            self.unregistered.insert(id, record);
        }
    }
}
