//! Nodes: who they are, what state they are in, and which message each holds.

pub(crate) mod federation;
pub(crate) mod groups;
mod liveness;
mod participants;
pub(crate) mod record;

use std::{collections::BTreeMap, fmt::Debug, mem, time::Duration};

use self::groups::Groups;
pub(crate) use self::liveness::{SHARED_KEY, describe_skew};
use crate::{
    Actor, Changes, EventKind, Federations, Hold, HoldPhase, Incident, KeyId, Labels, Liveness,
    Node, NodeId, NodeKind, NodeRecord, NodeState, ParticipantRecord, Participation, Presence,
    Refusal, RunId, Runs, Snapshot, Subject, Supervision, Time, Topic,
    context::{About, Context},
    event::Cause,
    table::Table,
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
}

/// What can happen to a node.
#[derive(Clone, Copy)]
pub(crate) enum NodeStep {
    /// A new SuperNode process has connected.
    Connect,
    /// The node has made a call of any kind.
    Call,
    Pull,
    /// The node is alive, and has missed a deadline for pulling or answering.
    Stall,
    /// Its supervisor has found the SuperNode broken.
    Break,
    /// The node has said goodbye, or stopped calling.
    Leave,
    Unregister,
}

impl Presence {
    /// The legal moves of a node. Returns `None` if the step changes nothing.
    fn after(self, step: NodeStep) -> Option<Self> {
        use NodeStep::*;
        use Presence::*;
        match (self, step) {
            (Registered | Connected | Stalled | Restarting | Offline, Connect) => Some(Connected),
            (Offline, Call) | (Registered | Stalled | Offline, Pull) => Some(Connected),
            (Registered | Connected | Stalled | Restarting, Call) => None,
            // The old process of a restarting node may pull once more before it is ended.
            (Connected | Restarting, Pull) => None,
            (Connected, Stall) => Some(Stalled),
            (Registered | Stalled | Restarting | Offline, Stall) => None,
            (Registered | Connected | Stalled | Restarting | Offline, Break) => Some(Restarting),
            (Registered | Connected | Stalled | Restarting | Offline, Leave) => Some(Offline),
            (Registered | Connected | Stalled | Restarting | Offline, Unregister) => {
                Some(Unregistered)
            }
            (Unregistered, Connect | Call | Pull | Stall | Break | Leave | Unregister) => None,
        }
    }
}

#[derive(Default)]
pub struct Nodes {
    nodes: Table<NodeId, Node>,
    participants: Table<(NodeId, RunId), Participation>,
    federations: Federations,
    keys: BTreeMap<KeyId, NodeId>,
    names: BTreeMap<String, NodeId>,
    groups: Groups,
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

    /// Makes the move if it is legal, and returns the new presence. [`Self::refresh`] must follow.
    pub(crate) fn advance(
        &mut self,
        id: NodeId,
        step: NodeStep,
        cx: &mut Context,
    ) -> Option<Presence> {
        let presence = self.record(id).presence.after(step)?;
        self.edit(id).presence = presence;
        if matches!(presence, Presence::Offline | Presence::Unregistered) {
            self.disconnected.remove(&id);
        }
        cx.wake(Topic::Orders(self.record(id).group().unwrap_or(id)));
        Some(presence)
    }

    /// Derives the state that operators see from the node's presence, hold and drain. If the node
    /// has entered a state in which it takes no messages, returns that as a sentence.
    pub(crate) fn refresh(
        &mut self,
        id: NodeId,
        cause: Cause,
        runs: &Runs,
        cx: &mut Context,
        now: Time,
    ) -> Option<String> {
        let record = self.record(id);
        let state = match (record.presence, &record.holding) {
            (Presence::Unregistered, _) => NodeState::Unregistered,
            _ if record.drained.is_some() => NodeState::Drained,
            (Presence::Registered, _) => NodeState::Registered,
            (Presence::Offline, _) => NodeState::Offline,
            (Presence::Stalled | Presence::Restarting, _) => NodeState::Stalled,
            (Presence::Connected, Some(hold)) if runs.is_running(hold.run) => NodeState::Busy,
            (Presence::Connected, Some(_)) => NodeState::Lingering,
            (Presence::Connected, None) if self.is_due_for_recycling(record) => {
                NodeState::Lingering
            }
            (Presence::Connected, None) => NodeState::Ready,
        };
        if state == record.state {
            return None;
        }
        // A node lingers because of what it holds, not because of the call that brought that to light.
        let lingering = (state == NodeState::Lingering).then(|| why_it_lingers(record));
        let cause = lingering.as_deref().map_or(cause, |text| cause.actor.because(text));
        self.event(id, EventKind::Node(state), cause, cx, now);
        cx.wake(Topic::Inbox(id));
        let Node { record, liveness } = self.nodes.edit(id);
        (record.state, record.since, record.reason) = (state, now, cause.text.to_owned());
        liveness.free_since = now;
        (!record.takes_messages()).then(|| format!("{record} is {state}: {}", cause.text))
    }

    /// Why the node's supervisor should restart it, if it should.
    pub fn restart_order(&self, id: NodeId, runs: &Runs) -> Option<String> {
        let record = &self.nodes.get(&id)?.record;
        match &record.holding {
            _ if matches!(record.presence, Presence::Stalled | Presence::Restarting) => {
                Some(format!("it stalled: {}", record.reason))
            }
            // A restart would cost another run the state that it keeps on the node.
            _ if self.works_for_a_run(id) => None,
            Some(hold) if !runs.is_running(hold.run) => {
                Some(format!("it is still working for run {}, which has ended", hold.run))
            }
            _ => self.is_due_for_recycling(record).then(|| "recycling between runs".to_owned()),
        }
    }

    fn is_due_for_recycling(&self, node: &NodeRecord) -> bool {
        node.supervision == Supervision::Recycling
            && node.used
            && node.holding.is_none()
            && !self.works_for_a_run(node.id)
    }
}

/// Joining and leaving.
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
        if holder.presence == Presence::Offline && !holder.enrolled && !cx.settings.node_auth {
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
        (liveness.process, liveness.farewell) = (None, None);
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
            self.unregistered.insert(id, record);
        }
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
        (&self.keys, &self.names, &self.groups)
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

fn why_it_lingers(node: &NodeRecord) -> String {
    match &node.holding {
        Some(Hold { kind, run, .. }) => {
            format!("it still holds the {kind} message of run {run}, which has ended")
        }
        None => "it is due for recycling between runs".to_owned(),
    }
}

/// A node's last connection was seen to close, and it has not called since.
#[derive(Clone, Copy, Debug)]
struct Disconnection {
    at: Time,
    /// The new node that has since connected from the same host.
    successor: Option<KeyId>,
}
