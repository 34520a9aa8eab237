//! The legal moves of a node, and the state that operators see.

use super::Nodes;
use crate::{
    EventKind, Hold, Node, NodeId, NodeRecord, NodeState, Presence, Runs, Supervision, Time, Topic,
    context::Context, event::Cause,
};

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

impl Nodes {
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

    /// Derives the state that operators see from the node's presence, hold, drain and pause. If the node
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
        let pause = self.site(&self.nodes[&id]).pause.as_deref();
        let state = match (record.presence, &record.holding) {
            (Presence::Unregistered, _) => NodeState::Unregistered,
            _ if record.drained.is_some() => NodeState::Drained,
            (Presence::Registered, _) => NodeState::Registered,
            (Presence::Offline, _) => NodeState::Offline,
            (Presence::Stalled | Presence::Restarting, _) => NodeState::Stalled,
            (Presence::Connected, _) if pause.is_some() => NodeState::Paused,
            (Presence::Connected, Some(hold)) if runs.is_running(hold.run) => NodeState::Busy,
            (Presence::Connected, Some(_)) => NodeState::Lingering,
            (Presence::Connected, None) if self.is_due_for_recycling(record) => {
                NodeState::Lingering
            }
            (Presence::Connected, None) => NodeState::Ready,
        };
        let paused = pause.filter(|_| state == NodeState::Paused).map(describe_pause);
        if state == record.state {
            if let Some(reason) = paused.filter(|reason| *reason != record.reason) {
                self.edit(id).reason = reason;
            }
            return None;
        }
        // A node lingers because of what it holds, not because of the call that brought that to light.
        let lingering = (state == NodeState::Lingering).then(|| why_it_lingers(record));
        let cause = lingering.as_deref().map_or(cause, |text| cause.actor.because(text));
        let cause = paused.as_deref().map_or(cause, |text| Cause { text, ..cause });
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

pub(crate) fn describe_pause(reason: &str) -> String {
    match reason {
        "" => "its site has paused it".to_owned(),
        _ => format!("its site has paused it: {reason}"),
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
