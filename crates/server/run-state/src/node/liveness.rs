//! Which nodes are alive: their calls, pulls and connections, and their deadlines.

use std::{collections::btree_map::Entry, time::Duration};

use super::{Disconnection, NodeStep, Nodes};
use crate::{
    Actor, ClockStep, HumanDuration, Incident, KeyId, Lane, NewNode, Node, NodeId, NodeKind,
    NodeOutage, NodeState, Parting, Presence, PullId, Runs, Supervision, Time, Topic,
    context::Context,
};

/// The heartbeat interval that stock nodes declare, for which the node timeout is meant.
pub(super) const USUAL_HEARTBEAT: Duration = Duration::from_secs(30);
/// Stock Flower refuses a node whose clock is this far ahead.
const NOTABLE_SKEW_SECONDS: f64 = 5.0;
/// How much longer leases last while most nodes are quiet together.
const CROWD_FACTOR: u32 = 3;
/// So many displaced pulls in a row, each within the gap, show that two processes share a key.
const DISPLACED_PULLS: u32 = 3;
const DISPLACED_GAP: Duration = Duration::from_secs(10);
pub(crate) const SHARED_KEY: &str =
    "two live processes are pulling with its key; stop one, or give it a key of its own";
/// A call that seems older than this comes from a clock that was set back.
pub(super) const LONGEST_DELAY: Duration = Duration::from_mins(2);

impl Nodes {
    /// Any authenticated call counts as a sign of life. Returns the node if it was offline.
    pub(crate) fn note_call(&mut self, key: KeyId, now: Time) -> Option<NodeId> {
        let id = *self.keys.get(&key)?;
        self.disconnected.remove(&id);
        if self.nodes.volatile(id).liveness.outage.take().is_some() {
            self.restart_deadlines(id, now);
        }
        let Node { record, liveness } = self.nodes.volatile(id);
        let was_offline = record.presence == Presence::Offline;
        let heartbeat = record.heartbeat_interval.max(USUAL_HEARTBEAT);
        // Where no heartbeat got through, neither could a pull.
        if liveness.last_call.replace(now).is_none_or(|at| now.since(at) > heartbeat) || was_offline
        {
            liveness.idle_since = now;
        }
        was_offline.then_some(id)
    }

    pub(crate) fn note_heartbeat(&mut self, id: NodeId, now: Time) {
        self.nodes.volatile(id).liveness.last_heartbeat = Some(now);
    }

    /// `skew` is how many seconds the node's clock is ahead.
    pub(crate) fn note_skew(&mut self, id: NodeId, skew: f64, cx: &mut Context, now: Time) {
        let liveness = &mut self.nodes.volatile(id).liveness;
        liveness.skew = skew;
        // A drifting clock is reported each time that its error doubles.
        if (skew - liveness.reported_skew).abs()
            >= NOTABLE_SKEW_SECONDS.max(liveness.reported_skew.abs())
        {
            liveness.reported_skew = skew;
            self.incident(
                id,
                Incident::ClockSkew,
                Actor::Server.because(&describe_skew(skew)),
                cx,
                now,
            );
        }
    }

    /// Whether a pull was held up in the network until after its own retry took a message. Taken
    /// for a new one, it would cost the node that message. `signed_at` is by the node's clock.
    pub(crate) fn is_overtaken(&mut self, lane: Lane, signed_at: Time) -> bool {
        let holds_one = self.holders_in(lane).next().is_some();
        let latest =
            self.nodes.volatile(lane.caller).liveness.pulls.entry(lane.number).or_default();
        let lag = latest.signed_at.since(signed_at);
        let is_overtaken = holds_one && !lag.is_zero() && lag < LONGEST_DELAY;
        if !is_overtaken {
            latest.signed_at = signed_at;
        }
        is_overtaken
    }

    /// The new pull displaces one that is still held.
    pub(crate) fn begin_pull(&mut self, lane: Lane, cx: &mut Context, now: Time) -> PullId {
        self.pulls += 1;
        let (id, pull) = (lane.caller, PullId(self.pulls));
        let Node { record, liveness } = self.nodes.volatile(id);
        (liveness.last_pull, liveness.idle_since) = (Some(now), now);
        if liveness.pulls.entry(lane.number).or_default().held.replace(pull).is_none() {
            return pull;
        }
        cx.wake(Topic::Inbox(id));
        // All of a group's lanes pull anew when its connection breaks.
        if !record.is_group() {
            let displaced = &mut liveness.displaced_pulls;
            let is_in_a_row = now.since(displaced.last) < DISPLACED_GAP;
            displaced.in_a_row = if is_in_a_row { displaced.in_a_row.saturating_add(1) } else { 1 };
            displaced.last = now;
            if displaced.in_a_row == DISPLACED_PULLS {
                self.incident(
                    id,
                    Incident::DuplicateKey,
                    Actor::Server.because(SHARED_KEY),
                    cx,
                    now,
                );
            }
        }
        pull
    }

    /// Whether this is still the lane's latest pull, and unanswered.
    pub(crate) fn is_pulling(&self, lane: Lane, pull: PullId) -> bool {
        let latest = self.get(lane.caller).and_then(|node| node.liveness.pulls.get(&lane.number));
        latest.is_some_and(|latest| latest.held == Some(pull))
    }

    pub(crate) fn end_pull(&mut self, lane: Lane, pull: PullId, how: Parting, now: Time) {
        if self.is_pulling(lane, pull) {
            let Node { record, liveness } = self.nodes.volatile(lane.caller);
            (liveness.pulls.entry(lane.number).or_default().held, liveness.idle_since) =
                (None, now);
            // A node that is paused withdraws its pull.
            if how == Parting::HungUp && record.site.pause.is_none() {
                self.mark_disconnected(lane.caller, now);
            }
        }
    }

    pub(crate) fn connection_opened(&mut self, key: KeyId) {
        *self.connections.entry(key).or_default() += 1;
    }

    pub(crate) fn connection_closed(&mut self, key: KeyId, how: Parting, now: Time) {
        let Entry::Occupied(mut open) = self.connections.entry(key) else { return };
        *open.get_mut() -= 1;
        if *open.get() == 0 {
            open.remove();
            if let Some(&id) = self.keys.get(&key).filter(|_| how == Parting::HungUp) {
                self.mark_disconnected(id, now);
            }
        }
    }

    pub(crate) fn await_return(&mut self, id: NodeId, cause: &str, now: Time) {
        self.nodes.volatile(id).liveness.farewell = Some(cause.to_owned());
        self.mark_disconnected(id, now);
    }

    fn mark_disconnected(&mut self, id: NodeId, now: Time) {
        if is_leased(self.nodes[&id].record.presence) {
            self.disconnected.entry(id).or_insert(Disconnection { at: now, successor: None });
        }
    }

    /// When the node's last connection closed, if it has not called since.
    pub(crate) fn disconnected_at(&self, id: NodeId) -> Option<Time> {
        self.disconnected.get(&id).map(|closed| closed.at)
    }

    /// A killed SuperNode comes back under a new key, and no run may sample both. This finds the
    /// disconnected node that the new one may replace. Behind a NAT that may be a live neighbour, so
    /// it loses nothing: the new node is kept out of its runs until it calls again or goes offline.
    pub(crate) fn note_predecessor_of(&mut self, new: &NewNode) {
        let candidates = self.disconnected.iter_mut().filter(|(id, closed)| {
            let record = &self.nodes[*id].record;
            let is_free = closed.successor.is_none_or(|key| key == new.key);
            is_free && record.name.is_none() && record.address == new.address
        });
        // After a failed commit the new node connects again, and must find the same predecessor.
        if let Some((_, closed)) = candidates.min_by_key(|(_, closed)| closed.successor.is_none()) {
            closed.successor = Some(new.key);
        }
    }

    pub(crate) fn follow_clock(&mut self, step: ClockStep) {
        step.apply([&mut self.crowd_quiet_at]);
        step.apply(self.disconnected.values_mut().map(|closed| &mut closed.at));
        for id in self.nodes.keys().copied().collect::<Vec<_>>() {
            let Node { record, liveness: live } = self.nodes.edit(id);
            step.apply(record.holding.iter_mut().map(|hold| &mut hold.since));
            step.apply([&mut record.since, &mut live.idle_since, &mut live.free_since]);
            step.apply([&mut live.displaced_pulls.last]);
            let calls = [&mut live.last_call, &mut live.last_heartbeat, &mut live.last_pull];
            step.apply(calls.into_iter().flatten());
        }
    }

    /// The nodes that have missed a deadline, each with what follows from that and why.
    pub(crate) fn overdue(&mut self, cx: &Context, now: Time) -> Vec<(NodeId, NodeStep, String)> {
        let leased = || self.nodes.values().filter(|node| is_leased(node.record.presence));
        // When most nodes go quiet together, our own network is the likelier cause.
        let is_caller = |node: &&Node| node.record.group().is_none();
        let (all, quiet) = leased().filter(is_caller).fold((0, 0), |(all, quiet), node| {
            (all + 1, quiet + usize::from(self.is_quiet(node, cx, now)))
        });
        if all >= 3 && 2 * quiet > all {
            self.crowd_quiet_at = now;
        }
        let overdue = leased().filter_map(|node| {
            let offline = is_caller(&node).then(|| self.offline_cause(node, cx, now)).flatten();
            let farewell = node.liveness.farewell.as_ref();
            let offline = offline.map(|cause| match farewell {
                Some(said) => (NodeStep::Leave, format!("{said}, and it has not come back")),
                None => (NodeStep::Leave, cause),
            });
            let stalled = || self.stall_cause(node, cx, now).map(|cause| (NodeStep::Stall, cause));
            offline.or_else(stalled).map(|(step, cause)| (node.record.id, step, cause))
        });
        overdue.collect()
    }

    /// For a node that has missed its deadline for calling: how long it may be silent in all, if that
    /// is not over yet. Only Umbel's own node keeps its reply and its state through an outage.
    pub(crate) fn patience_with(
        &self,
        id: NodeId,
        runs: &Runs,
        cx: &Context,
        now: Time,
    ) -> Option<Duration> {
        let node @ Node { record, liveness } = &self.nodes[&id];
        let grace = cx.settings.outage_grace.filter(|_| cx.settings.job_nodes.is_none())?;
        let is_worth_it = record.supervision == Supervision::Native
            && record.presence == Presence::Connected
            && liveness.farewell.is_none()
            && runs.iter().any(|run| self.has_part_in(id, run.id));
        let holds = self.holders(id).filter_map(|holder| holder.holding.as_ref());
        let began = holds.filter(|hold| runs.is_running(hold.run)).map(|hold| hold.since).min();
        let last_heard = liveness.last_call.unwrap_or(cx.started_at);
        let patience = grace + began.map_or(Duration::ZERO, |began| last_heard.since(began));
        (is_worth_it && silence(node, cx, now) <= patience).then_some(patience)
    }

    /// Returns whether the outage is news.
    pub(crate) fn set_outage(&mut self, id: NodeId, outage: Option<NodeOutage>) -> bool {
        std::mem::replace(&mut self.nodes.volatile(id).liveness.outage, outage).is_none()
    }

    /// It has missed a heartbeat, or lost its connection.
    fn is_quiet(&self, node: &Node, cx: &Context, now: Time) -> bool {
        self.disconnected.contains_key(&node.record.id)
            || silence(node, cx, now) > lease(node, cx) / 2
    }

    fn offline_cause(&self, node: &Node, cx: &Context, now: Time) -> Option<String> {
        let (silence, lease) = (silence(node, cx, now), lease(node, cx));
        let Some(last_call) = node.liveness.last_call else {
            return (silence > lease.max(cx.settings.restart_grace)).then(|| {
                format!(
                    "it has not called in the {} since the server started",
                    HumanDuration(silence)
                )
            });
        };
        // A crowd comes back one by one, each node with its next retry.
        let is_in_crowd =
            last_call <= self.crowd_quiet_at && now.since(self.crowd_quiet_at) <= lease / 2;
        let factor = if is_in_crowd { CROWD_FACTOR } else { 1 };
        if let Some(closed) = self.disconnected.get(&node.record.id) {
            // An idle node calls again at once. Any other calls only with its next heartbeat.
            let overdue = node.record.state == NodeState::Ready || silence > lease / 2;
            let grace = cx.settings.disconnect_grace.saturating_mul(factor);
            if overdue && cx.uptime_since(closed.at, now) > grace {
                return Some(format!(
                    "its connection closed at {} and it has not called since",
                    closed.at
                ));
            }
        }
        (silence > lease.saturating_mul(factor))
            .then(|| format!("it has not called for {}", HumanDuration(silence)))
    }

    pub(crate) fn stall_cause(&self, node: &Node, cx: &Context, now: Time) -> Option<String> {
        let Node { record, liveness } = node;
        // A group need not pull while all its workers are busy, and its nodes never do.
        let is_idle_member = record.kind != NodeKind::Real && record.holding.is_none();
        if record.presence != Presence::Connected || is_idle_member {
            return None;
        }
        self.caller(node).liveness.last_call?;
        let past = |since, limit| cx.exceeded(since, limit, now);
        match &record.holding {
            _ if record.state == NodeState::Lingering => {
                let limit = past(record.since, Some(cx.settings.linger_timeout))?;
                Some(format!("{}, and it has not come free within {limit}", record.reason))
            }
            Some(hold) => {
                let limit = past(hold.since, cx.settings.answer_timeout)?;
                let (kind, since) = (&hold.kind, hold.since);
                Some(format!(
                    "it took the {kind} message at {since} and did not answer within {limit}"
                ))
            }
            None if record.site.pause.is_some() => None,
            // Only a call after the deadline tells a stuck node from a dead one.
            None if liveness.pulls.values().all(|pull| pull.held.is_none()) => {
                let limit = cx.settings.pull_timeout?;
                (cx.uptime_since(liveness.idle_since, liveness.last_call?) > limit).then(|| {
                    format!("it sends heartbeats but has not pulled for {}", HumanDuration(limit))
                })
            }
            None => None,
        }
    }
}

fn silence(node: &Node, cx: &Context, now: Time) -> Duration {
    cx.uptime_since(node.liveness.last_call.unwrap_or_default(), now)
}

fn lease(node: &Node, cx: &Context) -> Duration {
    let declared = node.record.heartbeat_interval.div_duration_f64(USUAL_HEARTBEAT);
    let seconds = cx.settings.node_timeout.as_secs_f64() * declared.max(1.0);
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

impl Node {
    pub(crate) fn shares_its_key(&self, now: Time) -> bool {
        let displaced = &self.liveness.displaced_pulls;
        displaced.in_a_row >= DISPLACED_PULLS && now.since(displaced.last) < DISPLACED_GAP
    }
}

fn is_leased(presence: Presence) -> bool {
    matches!(presence, Presence::Connected | Presence::Stalled | Presence::Restarting)
}

pub(crate) fn describe_skew(seconds: f64) -> String {
    let side = if seconds > 0.0 { "ahead of" } else { "behind" };
    format!("its clock is {:.0} s {side} the server's", seconds.abs())
}
