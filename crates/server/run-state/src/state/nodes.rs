//! Nodes join, leave and change state, with what follows for their messages and runs.

use std::collections::BTreeSet;

use super::State;
use crate::{
    Actor, Attachment, ErrorCode, FederationChange, FederationId, Grant, Incident, KeyId, Labels,
    NewNode, NodeId, NodeKind, NodeOutage, Parting, Placement, Presence, Refusal, Simulation, Site,
    Supervision, Time, TokenHash, Topic, event::Cause, node::NodeStep,
};
use crate::{MessageId, RunId, message::MessageStep, state::messages::MOST_OFFERS};

/// What Umbel's own node is to end.
#[derive(Debug, Default, PartialEq)]
pub struct Orders {
    pub ended_runs: Vec<RunId>,
    /// It is too late to answer these.
    pub overdue: Vec<MessageId>,
}

/// What nodes and their supervisors do.
impl State {
    /// Gives a key the same id however often it asks.
    pub fn register(&mut self, new: &NewNode, now: Time) -> Result<NodeId, Refusal> {
        self.make_room_for(new.key, 1, now);
        self.nodes.require_room_for(new.key, &self.cx)?;
        let cause = format!("it registered from {}", new.address);
        Ok(self.nodes.register(new, NodeKind::Real, Actor::Node.because(&cause), &mut self.cx, now))
    }

    /// A SuperNode process has started under a registered key.
    pub fn activate(&mut self, new: &NewNode, now: Time) -> Result<NodeId, Refusal> {
        let id = self.nodes.of_key(new.key, None)?;
        self.set_members(id, new, None, now);
        if self.nodes.record(id).presence == Presence::Registered {
            self.nodes.note_predecessor_of(new);
        }
        self.nodes.set_site(id, Site::default(), Time::default());
        self.begin_process(id, new, Supervision::None, now);
        Ok(id)
    }

    /// A supervisor has started a SuperNode process. With node authentication, a node keeps the
    /// name that it has and cannot set its own labels.
    pub fn attach(
        &mut self,
        new: &NewNode,
        with: Attachment,
        now: Time,
    ) -> Result<NodeId, Refusal> {
        let virtual_count = with.partitions.as_ref().map_or(0, |partitions| partitions.len());
        self.make_room_for(new.key, 1 + virtual_count, now);
        self.nodes.require_room_for(new.key, &self.cx)?;
        if let Some(partitions) = &with.partitions {
            self.nodes.require_room_for_group(new.key, &with.name, partitions, &self.cx)?;
        }
        let node_auth = self.settings().node_auth;
        let has_name =
            self.nodes.of_key(new.key, None).is_ok_and(|id| self.nodes.record(id).name.is_some());
        let name = Some(with.name).filter(|_| !(node_auth && has_name));
        name.iter().try_for_each(|name| self.free_name(name, new.key, Actor::Supervisor, now))?;
        let id = self.register(new, now)?;
        name.into_iter().for_each(|name| self.nodes.rename(id, name));
        if !node_auth {
            self.nodes.set_labels(id, with.labels);
        }
        self.set_members(id, new, with.partitions, now);
        self.nodes.set_site(id, with.site, with.signed_at);
        self.begin_process(id, new, with.supervision, now);
        Ok(id)
    }

    /// A node enrols itself. One that is enrolled already spends nothing, and needs no valid token.
    pub fn join(
        &mut self,
        new: &NewNode,
        name: &str,
        token: TokenHash,
        now: Time,
    ) -> Result<(), Refusal> {
        if self.nodes.is_enrolled(new.key) {
            return Ok(());
        }
        let record = self.credentials.get(token, now).ok_or(Refusal::BadJoinToken)?;
        let Grant::Join { labels, .. } = &record.grant else { return Err(Refusal::BadJoinToken) };
        let (cause, labels) =
            (format!("it enrolled with join token {}", record.id()), labels.clone());
        self.enrol_because(
            new,
            Some(name.to_owned()),
            labels,
            Actor::Supervisor.because(&cause),
            now,
        )?;
        self.credentials.spend(token);
        Ok(())
    }

    /// Any authenticated call counts as a sign of life.
    pub fn touch(&mut self, key: KeyId, now: Time) {
        if let Some(id) = self.nodes.note_call(key, now) {
            self.advance_node(id, NodeStep::Call, Actor::Node.because("it called again"), now);
        }
    }

    /// `skew` is how many seconds the node's clock is ahead.
    pub fn heartbeat(&mut self, id: NodeId, skew: f64, now: Time) {
        self.nodes.note_heartbeat(id, now);
        self.note_skew(id, skew, now);
    }

    pub fn note_skew(&mut self, id: NodeId, skew: f64, now: Time) {
        self.nodes.note_skew(id, skew, &mut self.cx, now);
    }

    pub fn connection_opened(&mut self, key: KeyId) {
        self.nodes.connection_opened(key);
    }

    pub fn connection_closed(&mut self, key: KeyId, how: Parting, now: Time) {
        self.nodes.connection_closed(key, how, now);
    }

    /// The supervisor found its SuperNode broken, and is restarting it.
    pub fn report_fault(&mut self, id: NodeId, cause: &str, now: Time) {
        self.end_process(id, &format!("broke ({cause})"), now);
        let cause = format!("{cause}; its supervisor is restarting it");
        self.advance_node(id, NodeStep::Break, Actor::Supervisor.because(&cause), now);
    }

    /// Why the node's supervisor should restart it, if it should.
    pub fn restart_order(&self, id: NodeId) -> Option<String> {
        self.nodes.restart_order(id, &self.runs)
    }

    /// `known` are the runs that the node or group works for.
    pub fn orders(&self, caller: NodeId, known: &[RunId]) -> Orders {
        let stalled = self.nodes.holders(caller).filter(|node| node.presence == Presence::Stalled);
        Orders {
            ended_runs: known.iter().copied().filter(|&run| !self.runs.is_running(run)).collect(),
            overdue: stalled.filter_map(|node| Some(node.holding.as_ref()?.message)).collect(),
        }
    }

    /// `umbel node` has been told to stop. If a run would lose nothing by its restart, it has as long
    /// to come back as a node that has lost its connection.
    pub fn detach(&mut self, id: NodeId, cause: &str, now: Time) {
        self.interrupt_attempts_on(id, now);
        let is_awaited = self.nodes.record(id).supervision == Supervision::Native
            && (self.runs.iter())
                .any(|run| self.runs.names_states(run.id) && self.nodes.has_part_in(id, run.id));
        match is_awaited {
            true => self.nodes.await_return(id, cause, now),
            false => self.deactivate(id, cause, Actor::Supervisor, now),
        }
    }

    /// The node says goodbye and keeps its id.
    pub fn deactivate(&mut self, id: NodeId, cause: &str, actor: Actor, now: Time) {
        self.end_process(id, &format!("left ({cause})"), now);
        self.advance_node(id, NodeStep::Leave, actor.because(cause), now);
    }

    pub fn unregister(&mut self, id: NodeId, cause: &str, actor: Actor, now: Time) {
        self.end_process(id, &format!("left ({cause})"), now);
        self.advance_node(id, NodeStep::Unregister, actor.because(cause), now);
        self.nodes.virtual_ids(id).into_iter().for_each(|member| self.nodes.remove(member));
        self.nodes.remove(id);
    }
}

/// What operators do.
impl State {
    /// An operator vouches for a key.
    pub fn enrol(
        &mut self,
        new: &NewNode,
        name: Option<String>,
        labels: Labels,
        now: Time,
    ) -> Result<NodeId, Refusal> {
        if self.nodes.is_enrolled(new.key) {
            return Err(Refusal::KeyInUse(self.nodes.of_key(new.key, None)?));
        }
        self.enrol_because(
            new,
            name,
            labels,
            Actor::Operator.because("an operator registered its key"),
            now,
        )
    }

    /// Sets some labels and keeps the rest. An empty value removes its key.
    pub fn label(&mut self, id: NodeId, changes: Labels, now: Time) {
        self.nodes.change_labels(id, changes, &mut self.cx, now);
        self.cx.wake(Topic::Proposals);
    }

    /// A drained node finishes the message that it holds, and is given no other.
    pub fn drain(&mut self, id: NodeId, reason: &str, now: Time) {
        self.set_drained(id, Some(reason), Actor::Operator.because(reason), now);
    }

    /// The node is gone for good, so campaigns stop expecting as many nodes as they had with it.
    pub fn remove_node(&mut self, id: NodeId, now: Time) {
        self.unregister(id, "an operator removed it", Actor::Operator, now);
        let count = |placement: &Placement| {
            self.nodes.iter().filter(|node| self.nodes.suits(placement, &node.record)).count()
                as u32
        };
        self.campaigns.expect_at_most(count);
        self.runs.expect_at_most(count);
    }

    pub fn resume(&mut self, id: NodeId, now: Time) {
        self.set_drained(id, None, Actor::Operator.because("an operator resumed it"), now);
    }

    fn set_drained(&mut self, id: NodeId, reason: Option<&str>, cause: Cause, now: Time) {
        self.nodes.set_drained(id, reason);
        self.refresh_node(id, cause, now);
        for member in self.nodes.virtual_ids(id) {
            self.nodes.set_drained(member, reason);
            self.refresh_node(member, cause.routine(), now);
        }
    }

    pub fn create_federation(
        &mut self,
        id: FederationId,
        name: &str,
        description: String,
        simulation: Option<Simulation>,
        now: Time,
    ) -> Result<(), Refusal> {
        self.nodes.federations_mut().create(id, name, description, simulation, &mut self.cx, now)
    }

    pub fn change_federation(
        &mut self,
        name: &str,
        change: FederationChange,
        now: Time,
    ) -> Result<(), Refusal> {
        self.nodes.federations().named(name)?;
        let (incident, what) = match change {
            FederationChange::Add(node) => {
                self.nodes.get(node).ok_or_else(|| Refusal::UnknownNode(node.to_string()))?;
                (Incident::FederationJoined, format!("{} is in {name}", self.nodes.name(node)))
            }
            FederationChange::Remove(node) => {
                (Incident::FederationLeft, format!("{} is out of {name}", self.nodes.name(node)))
            }
            FederationChange::Archive => (Incident::FederationArchived, name.to_owned()),
        };
        if self.nodes.federations_mut().change(name, change)? {
            self.cx.audit(incident, &what, now);
            self.cx.wake(Topic::Proposals);
        }
        Ok(())
    }

    /// `None` names the default federation.
    pub fn configure_simulation(
        &mut self,
        name: Option<&str>,
        changes: Simulation,
        now: Time,
    ) -> Result<(), Refusal> {
        self.nodes.federations_mut().configure_simulation(name, changes, &mut self.cx, now)
    }
}

/// Consequences.
impl State {
    fn enrol_because(
        &mut self,
        new: &NewNode,
        name: Option<String>,
        labels: Labels,
        cause: Cause,
        now: Time,
    ) -> Result<NodeId, Refusal> {
        self.make_room_for(new.key, 1, now);
        self.nodes.require_room_for(new.key, &self.cx)?;
        name.iter().try_for_each(|name| self.free_name(name, new.key, cause.actor, now))?;
        let id = self.nodes.enrol(new, cause, &mut self.cx, now);
        self.nodes.set_labels(id, labels);
        name.into_iter().for_each(|name| self.nodes.rename(id, name));
        Ok(id)
    }

    /// Makes the name available to this key, or refuses.
    fn free_name(
        &mut self,
        name: &str,
        key: KeyId,
        actor: Actor,
        now: Time,
    ) -> Result<(), Refusal> {
        if let Some(holder) = self.nodes.require_name_free(name, key, &self.cx)? {
            self.unregister(holder, "a node with another key took its name", actor, now);
        }
        Ok(())
    }

    pub(super) fn begin_process(
        &mut self,
        id: NodeId,
        new: &NewNode,
        supervision: Supervision,
        now: Time,
    ) {
        let actor = if supervision == Supervision::None { Actor::Node } else { Actor::Supervisor };
        if self.nodes.record(id).used || self.nodes.virtual_nodes(id).any(|member| member.used) {
            let cause = actor.because("a new SuperNode process connected");
            self.nodes.incident(id, Incident::Restarted, cause, &mut self.cx, now);
        }
        if [self.nodes.record(id).supervision, supervision] == [Supervision::Native; 2] {
            self.hand_over(id, now);
        }
        self.end_process(id, "restarted", now);
        self.cx.wake(Topic::Proposals);
        for each in self.with_members(id) {
            self.nodes.begin_process(each, new, supervision, now);
        }
        let cause = format!("it connected from {}", new.address);
        self.advance_node(id, NodeStep::Connect, actor.because(&cause), now);
    }

    /// A new process of Umbel's own node takes over the runs whose messages name their state. If it
    /// does not find that state, its error reply makes the run short.
    fn hand_over(&mut self, id: NodeId, now: Time) {
        let runs = self.runs.iter().map(|run| run.id).filter(|&run| self.runs.names_states(run));
        let runs: Vec<_> = runs.collect();
        let mut spared = BTreeSet::new();
        for each in self.with_members(id) {
            if let Some(key) = self.messages.held_by(each, &self.nodes)
                && runs.contains(&key.0)
                // A drained node would never be offered it again.
                && self.nodes.record(each).drained.is_none()
                // The message itself may be what ends the node's process.
                && self.messages.record(key).offers < MOST_OFFERS
            {
                self.messages.advance(key, MessageStep::Redeliver, &mut self.cx, now);
                self.drop_hold(each, now);
            }
            spared.extend(runs.iter().copied().filter(|&run| self.nodes.keep_work(each, run)));
        }
        let line = format!("{} has restarted, and goes on", self.nodes.name(id));
        spared.into_iter().for_each(|run| self.remark(run, &line, now));
    }

    /// The node's process is gone, and with it the node's message and its `context.state`.
    fn end_process(&mut self, id: NodeId, how: &str, now: Time) {
        let cause = format!("{} {how}", self.nodes.name(id));
        let mut runs = BTreeSet::new();
        for each in self.with_members(id) {
            self.fail_held(each, &cause, now);
            self.drop_hold(each, now);
            runs.extend(self.nodes.forget_work(each));
            self.nodes.end_process(each, &mut self.cx);
        }
        for run in runs {
            let loss = format!("{cause} and lost its context.state");
            self.runs.mark_short(run, Some(id), &loss, &mut self.cx, now);
        }
    }

    /// The node, and its virtual nodes if it is a group.
    pub(super) fn with_members(&self, id: NodeId) -> Vec<NodeId> {
        [vec![id], self.nodes.virtual_ids(id)].concat()
    }

    /// A node that a run needs may be given longer to call again.
    pub(super) fn miss_deadline(&mut self, id: NodeId, step: NodeStep, cause: &str, now: Time) {
        let patience = match step {
            NodeStep::Leave => self.nodes.patience_with(id, &self.runs, &self.cx, now),
            _ => None,
        };
        let outage = patience.map(|patience| NodeOutage { cause: cause.to_owned(), patience });
        let is_news = self.nodes.set_outage(id, outage.clone());
        let Some(outage) = outage else {
            return self.advance_node(id, step, Actor::Server.because(cause), now);
        };
        if is_news {
            let text = outage.to_string();
            let cause = Actor::Server.because(&text);
            self.nodes.incident(id, Incident::OutOfTouch, cause, &mut self.cx, now);
            let line = format!("{} is out of touch: {text}", self.nodes.name(id));
            self.runs_with(id).into_iter().for_each(|run| self.remark(run, &line, now));
        }
        // A deadline for answers holds all the same.
        let node = self.nodes.get(id).filter(|node| node.record.holding.is_some());
        if let Some(cause) = node.and_then(|node| self.nodes.stall_cause(node, &self.cx, now)) {
            self.advance_node(id, NodeStep::Stall, Actor::Server.because(&cause), now);
        }
    }

    /// A node that is no longer connected after this step cannot answer the message that it holds.
    /// The nodes of a group take the step with it.
    pub(super) fn advance_node(&mut self, id: NodeId, step: NodeStep, cause: Cause, now: Time) {
        self.advance_one(id, step, cause, now);
        let members = self.nodes.virtual_ids(id);
        if !members.is_empty() {
            let text = format!("in {}, {}", self.nodes.name(id), cause.text);
            let cause = cause.actor.because(&text).routine();
            members.into_iter().for_each(|member| self.advance_one(member, step, cause, now));
        }
    }

    fn advance_one(&mut self, id: NodeId, step: NodeStep, cause: Cause, now: Time) {
        if let Some(presence) = self.nodes.advance(id, step, &mut self.cx)
            && presence != Presence::Connected
        {
            self.fail_held(
                id,
                &format!("{} is {presence}: {}", self.nodes.name(id), cause.text),
                now,
            );
        }
        self.refresh_node(id, cause, now);
    }

    /// A node that stops taking messages leaves its runs, and its queued messages fail.
    pub(super) fn refresh_node(&mut self, id: NodeId, cause: Cause, now: Time) {
        if let Some(loss) = self.nodes.refresh(id, cause, &self.runs, &mut self.cx, now) {
            self.remove_from_runs(id, &loss, now);
            self.fail_queued(id, &loss, now);
        }
        match self.nodes.record(id).group() {
            Some(group) if self.messages.inbox(id).next().is_some() => {
                self.cx.wake(Topic::Inbox(group))
            }
            None if self.restart_order(id).is_some() => self.cx.wake(Topic::Orders(id)),
            _ => {}
        }
    }

    fn remove_from_runs(&mut self, id: NodeId, loss: &str, now: Time) {
        let all = self.with_members(id).into_iter();
        for run in all.flat_map(|each| self.nodes.leave_runs(each)).collect::<BTreeSet<_>>() {
            self.runs.mark_short(run, Some(id), loss, &mut self.cx, now);
        }
    }

    fn fail_held(&mut self, id: NodeId, cause: &str, now: Time) {
        if let Some(key) = self.messages.held_by(id, &self.nodes) {
            self.fail_message(key, ErrorCode::NodeUnavailable, cause, now);
        }
    }

    pub(super) fn fail_queued(&mut self, id: NodeId, cause: &str, now: Time) {
        for key in self.messages.inbox(id).collect::<Vec<_>>() {
            self.fail_message(key, ErrorCode::NodeUnavailable, cause, now);
        }
    }

    pub(super) fn drop_hold(&mut self, id: NodeId, now: Time) {
        if let Some(hold) = self.nodes.drop_hold(id, now) {
            self.tidy((hold.run, hold.message));
        }
    }
}
