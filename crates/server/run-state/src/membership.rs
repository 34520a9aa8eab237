//! Nodes come, go and change state.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    Actor, Hold, KeyId, Node, NodeId, NodeRecord, NodeState, Presence, Pulse, Refusal, State,
    Supervision, Time, Topic,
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

/// What a supervisor adds to that.
#[derive(Clone, Debug)]
pub struct Attachment {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub recycle: bool,
}

impl State {
    /// Gives a key the same id however often it asks.
    pub fn register(&mut self, new: &NewNode, now: Time) -> NodeId {
        if let Some(&id) = self.keys.get(&new.key) {
            return id;
        }
        self.add_node(new, &format!("it registered from {}", new.address), Actor::Node, now)
    }

    pub(crate) fn add_node(
        &mut self,
        new: &NewNode,
        cause: &str,
        actor: Actor,
        now: Time,
    ) -> NodeId {
        let record = NodeRecord {
            id: new.fresh_id,
            enrolled: false,
            key: new.key,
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
            reason: cause.to_owned(),
        };
        let id = record.id;
        self.keys.insert(new.key, id);
        self.nodes.insert(id, Node { record, pulse: Pulse::default() });
        self.node_event(id, NodeState::Registered.word(), cause, actor, now);
        id
    }

    /// A SuperNode process has started under a registered key.
    pub fn activate(&mut self, new: &NewNode, now: Time) -> Result<NodeId, Refusal> {
        let id = self.node_of(new.key, None)?;
        if self.nodes[&id].record.presence == Presence::Registered {
            self.hide_ghost_of(new, now);
        }
        self.begin_process(id, new, Supervision::None, now);
        Ok(id)
    }

    /// A supervisor has started a SuperNode process.
    pub fn attach(
        &mut self,
        new: &NewNode,
        with: Attachment,
        now: Time,
    ) -> Result<NodeId, Refusal> {
        self.require_room_for(new.key)?;
        let known = self.keys.get(&new.key).map(|id| &self.nodes[id].record);
        let keeps_name =
            self.settings.node_auth && known.is_some_and(|record| record.name.is_some());
        if !keeps_name {
            self.require_name_free(&with.name, new.key)?;
        }
        let id = self.register(new, now);
        if !keeps_name {
            self.rename(id, with.name, Actor::Supervisor, now);
        }
        if !self.settings.node_auth {
            self.nodes.edit(id).record.labels = with.labels;
        }
        let supervision =
            if with.recycle { Supervision::Recycling } else { Supervision::Supervised };
        self.begin_process(id, new, supervision, now);
        Ok(id)
    }

    fn begin_process(&mut self, id: NodeId, new: &NewNode, supervision: Supervision, now: Time) {
        let actor = if supervision == Supervision::None { Actor::Node } else { Actor::Supervisor };
        if self.nodes[&id].record.used {
            self.node_event(id, "restarted", "a new SuperNode process connected", actor, now);
        }
        self.end_process(id, "restarted", now);
        self.cut.remove(&id);
        let Node { record, pulse } = self.nodes.edit(id);
        record.presence = Presence::Connected;
        record.supervision = supervision;
        record.address = new.address.clone();
        record.release = new.release.clone();
        record.heartbeat_interval = new.heartbeat_interval;
        pulse.last_call = Some(now);
        pulse.idle_since = now;
        self.refresh(id, &format!("it connected from {}", new.address), actor, now);
    }

    /// The node's process is gone, and with it its message and its `context.state`.
    fn end_process(&mut self, id: NodeId, how: &str, now: Time) {
        let cause = format!("{} {how}", self.nodes[&id].record);
        self.fail_held(id, &cause, now);
        self.drop_hold(id, now);
        self.forget_work(id, &cause, now);
        let Node { record, pulse } = self.nodes.edit(id);
        record.used = false;
        pulse.held_pull = None;
        self.wake(Topic::Inbox(id));
    }

    /// The node says goodbye and keeps its id.
    pub fn deactivate(&mut self, id: NodeId, cause: &str, actor: Actor, now: Time) {
        self.end_process(id, &format!("left ({cause})"), now);
        self.set_presence(id, Presence::Offline, cause, actor, now);
    }

    pub fn unregister(&mut self, id: NodeId, cause: &str, actor: Actor, now: Time) {
        self.end_process(id, &format!("left ({cause})"), now);
        self.set_presence(id, Presence::Unregistered, cause, actor, now);
        if let Some(Node { record, .. }) = self.nodes.remove(id) {
            self.keys.remove(&record.key);
            record.name.iter().for_each(|name| _ = self.names.remove(name));
            self.journal.nodes.push(record);
        }
    }

    /// The supervisor found its SuperNode broken, and is restarting it.
    pub fn report_fault(&mut self, id: NodeId, cause: &str, now: Time) {
        self.end_process(id, &format!("broke ({cause})"), now);
        let cause = format!("{cause}; its supervisor is restarting it");
        self.set_presence(id, Presence::Restarting, &cause, Actor::Supervisor, now);
    }

    /// Why the node's supervisor should restart it, if it should.
    pub fn restart_order(&self, id: NodeId) -> Option<String> {
        let record = &self.nodes.get(&id)?.record;
        match &record.holding {
            _ if matches!(record.presence, Presence::Stalled | Presence::Restarting) => {
                Some(format!("it stalled: {}", record.reason))
            }
            // A restart would cost another run the state that it keeps on the node.
            _ if self.works_for_a_run(id) => None,
            Some(hold) if !self.is_running(hold.run) => {
                Some(format!("it is still working for run {}, which has ended", hold.run))
            }
            _ => self.is_due_for_recycling(record).then(|| "recycling between runs".to_owned()),
        }
    }

    pub(crate) fn is_due_for_recycling(&self, node: &NodeRecord) -> bool {
        node.supervision == Supervision::Recycling
            && node.used
            && node.holding.is_none()
            && !self.works_for_a_run(node.id)
    }

    /// A drained node finishes the message that it holds, and is given no other.
    pub fn drain(&mut self, id: NodeId, reason: &str, now: Time) {
        let record = &mut self.nodes.edit(id).record;
        record.drained = Some(reason.to_owned());
        record.reason = reason.to_owned();
        self.refresh(id, reason, Actor::Operator, now);
    }

    pub fn resume(&mut self, id: NodeId, now: Time) {
        self.nodes.edit(id).record.drained = None;
        self.refresh(id, "an operator resumed it", Actor::Operator, now);
    }

    /// The node that a key belongs to, which must be the one that the call names, if it names one.
    pub fn node_of(&self, key: KeyId, named: Option<NodeId>) -> Result<NodeId, Refusal> {
        match (self.keys.get(&key), named) {
            (Some(&id), None) => Ok(id),
            (Some(&id), Some(named)) if id == named => Ok(id),
            (Some(_), Some(named)) => Err(Refusal::WrongNode(named)),
            (None, _) => Err(Refusal::UnknownKey),
        }
    }

    pub fn find_node(&self, id_or_name: &str) -> Result<NodeId, Refusal> {
        let by_id = id_or_name.parse().ok().filter(|id| self.nodes.contains_key(id));
        (by_id.or_else(|| self.names.get(id_or_name).copied()))
            .ok_or_else(|| Refusal::UnknownNode(id_or_name.to_owned()))
    }

    pub(crate) fn set_presence(
        &mut self,
        id: NodeId,
        to: Presence,
        cause: &str,
        actor: Actor,
        now: Time,
    ) {
        self.nodes.edit(id).record.presence = to;
        if to != Presence::Connected {
            self.fail_held(id, &format!("{} is {to}: {cause}", self.nodes[&id].record), now);
        }
        if matches!(to, Presence::Offline | Presence::Unregistered) {
            self.cut.remove(&id);
        }
        self.wake(Topic::Orders(id));
        self.refresh(id, cause, actor, now);
    }

    /// Brings the node's state in line with its presence, hold and drain.
    pub(crate) fn refresh(&mut self, id: NodeId, cause: &str, actor: Actor, now: Time) {
        let record = &self.nodes[&id].record;
        let state = match (record.presence, &record.holding) {
            (Presence::Unregistered, _) => NodeState::Unregistered,
            _ if record.drained.is_some() => NodeState::Drained,
            (Presence::Registered, _) => NodeState::Registered,
            (Presence::Offline, _) => NodeState::Offline,
            (Presence::Stalled | Presence::Restarting, _) => NodeState::Stalled,
            (Presence::Connected, Some(hold)) if self.is_running(hold.run) => NodeState::Busy,
            (Presence::Connected, Some(_)) => NodeState::Lingering,
            (Presence::Connected, None) if self.is_due_for_recycling(record) => {
                NodeState::Lingering
            }
            (Presence::Connected, None) => NodeState::Ready,
        };
        if state != record.state {
            // What made it linger is what it holds, not the call that brought that to light.
            let lingers = (state == NodeState::Lingering).then(|| why_it_lingers(record));
            self.enter_state(id, state, lingers.as_deref().unwrap_or(cause), actor, now);
        }
        if self.restart_order(id).is_some() {
            self.wake(Topic::Orders(id));
        }
    }

    fn enter_state(&mut self, id: NodeId, state: NodeState, cause: &str, actor: Actor, now: Time) {
        let Node { record, pulse } = self.nodes.edit(id);
        (record.state, record.since, record.reason) = (state, now, cause.to_owned());
        pulse.free_since = now;
        if !record.takes_messages() {
            let loss = format!("{record} is {state}: {cause}");
            self.unseat(id, &loss, now);
            self.fail_queued(id, &loss, now);
        }
        self.node_event(id, state.word(), cause, actor, now);
        self.wake(Topic::Inbox(id));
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
