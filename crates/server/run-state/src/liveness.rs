//! Who is alive: calls, connections and the deadlines of nodes.

use std::{collections::btree_map::Entry, time::Duration};

use crate::{Actor, KeyId, NewNode, Node, NodeId, NodeState, Presence, Span, State, Time};

/// The heartbeat interval that stock nodes declare, for which the node timeout is meant.
const USUAL_HEARTBEAT: Duration = Duration::from_secs(30);
/// Stock Flower refuses a node whose clock is this far ahead.
const NOTABLE_SKEW_SECONDS: f64 = 5.0;
/// How much longer leases last while most nodes are quiet together.
const CROWD_FACTOR: u32 = 3;
pub(crate) const RIVAL_GAP: Duration = Duration::from_secs(10);
pub(crate) const RIVAL_PULLS: u32 = 3;
pub(crate) const RIVALRY: &str =
    "two live processes are pulling with its key; stop one, or give it a key of its own";

/// A node's last connection was seen to close, and it has not called since.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    pub at: Time,
    /// The new node that has since connected from the same host.
    pub successor: Option<KeyId>,
}

impl State {
    /// Any authenticated call counts as life.
    pub fn touch(&mut self, key: KeyId, now: Time) {
        let Some(&id) = self.keys.get(&key) else { return };
        self.cut.remove(&id);
        let Node { record, pulse } = self.nodes.volatile(id);
        let was_offline = record.presence == Presence::Offline;
        let heartbeat = record.heartbeat_interval.max(USUAL_HEARTBEAT);
        // Where no heartbeat got through, neither could a pull.
        if pulse.last_call.replace(now).is_none_or(|at| now.since(at) > heartbeat) || was_offline {
            pulse.idle_since = now;
        }
        if was_offline {
            self.set_presence(id, Presence::Connected, "it called again", Actor::Node, now);
        }
    }

    /// `skew` is how many seconds the node's clock is ahead.
    pub fn heartbeat(&mut self, id: NodeId, skew: f64, now: Time) {
        self.nodes.volatile(id).pulse.last_heartbeat = Some(now);
        self.note_skew(id, skew, now);
    }

    pub fn note_skew(&mut self, id: NodeId, skew: f64, now: Time) {
        let pulse = &mut self.nodes.volatile(id).pulse;
        pulse.skew = skew;
        // A drifting clock is reported each time that its error doubles.
        if (skew - pulse.reported_skew).abs() >= NOTABLE_SKEW_SECONDS.max(pulse.reported_skew.abs())
        {
            pulse.reported_skew = skew;
            self.node_event(id, "clock-skew", &describe_skew(skew), Actor::Server, now);
        }
    }

    pub(crate) fn note_displaced_pull(&mut self, id: NodeId, now: Time) {
        let rivalry = &mut self.nodes.volatile(id).pulse.rivalry;
        rivalry.in_a_row = if now.since(rivalry.last) < RIVAL_GAP {
            rivalry.in_a_row.saturating_add(1)
        } else {
            1
        };
        rivalry.last = now;
        if rivalry.in_a_row == RIVAL_PULLS {
            self.node_event(id, "duplicate-key", RIVALRY, Actor::Server, now);
        }
    }

    pub fn connection_opened(&mut self, key: KeyId) {
        *self.connections.entry(key).or_default() += 1;
    }

    /// `telling` is false where the close says nothing about the node, as when a proxy closes its
    /// connection after each call.
    pub fn connection_closed(&mut self, key: KeyId, telling: bool, now: Time) {
        let Entry::Occupied(mut open) = self.connections.entry(key) else { return };
        *open.get_mut() -= 1;
        if *open.get() == 0 {
            open.remove();
            if let Some(&id) = self.keys.get(&key).filter(|_| telling) {
                self.mark_cut(id, now);
            }
        }
    }

    pub(crate) fn mark_cut(&mut self, id: NodeId, now: Time) {
        if is_leased(self.nodes[&id].record.presence) {
            self.cut.entry(id).or_insert(Cut { at: now, successor: None });
        }
    }

    /// A killed SuperNode comes back under a new key, and no run may sample both. The old node
    /// keeps its messages until its grace ends, since it may only share a host with the new one.
    pub(crate) fn hide_ghost_of(&mut self, new: &NewNode, now: Time) {
        let candidates = self.cut.iter_mut().filter(|(id, cut)| {
            let record = &self.nodes[*id].record;
            let is_free = cut.successor.is_none_or(|key| key == new.key);
            is_free && record.name.is_none() && record.address == new.address
        });
        // After a failed commit the successor connects again, and must find the same ghost.
        if let Some((&id, cut)) = candidates.min_by_key(|(_, cut)| cut.successor.is_none()) {
            cut.successor = Some(new.key);
            let record = &self.nodes[&id].record;
            let loss =
                format!("{record} lost its connection, and a new node connected from its host");
            self.unseat(id, &loss, now);
        }
    }

    pub(crate) fn check_nodes(&mut self, now: Time) {
        let leased = || self.nodes.values().filter(|node| is_leased(node.record.presence));
        // When most nodes go quiet together, our own network is the likelier cause.
        let (all, quiet) = leased().fold((0, 0), |(all, quiet), node| {
            (all + 1, quiet + usize::from(self.is_quiet(node, now)))
        });
        if all >= 3 && 2 * quiet > all {
            self.crowd_quiet_at = now;
        }
        let verdicts: Vec<_> = leased()
            .filter_map(|node| {
                let offline = self.offline_cause(node, now).map(|c| (Presence::Offline, c));
                let stalled = || self.stall_cause(node, now).map(|c| (Presence::Stalled, c));
                Some((node.record.id, offline.or_else(stalled)?))
            })
            .collect();
        for (id, (presence, cause)) in verdicts {
            self.set_presence(id, presence, &cause, Actor::Server, now);
        }
    }

    fn silence(&self, node: &Node, now: Time) -> Duration {
        self.charged(node.pulse.last_call.unwrap_or_default(), now)
    }

    fn lease(&self, node: &Node) -> Duration {
        let declared = node.record.heartbeat_interval.div_duration_f64(USUAL_HEARTBEAT);
        let seconds = self.settings.node_timeout.as_secs_f64() * declared.max(1.0);
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }

    /// It has missed a heartbeat, or lost its connection.
    fn is_quiet(&self, node: &Node, now: Time) -> bool {
        self.cut.contains_key(&node.record.id) || self.silence(node, now) > self.lease(node) / 2
    }

    fn offline_cause(&self, node: &Node, now: Time) -> Option<String> {
        let (silence, lease) = (self.silence(node, now), self.lease(node));
        let Some(last_call) = node.pulse.last_call else {
            return (silence > lease.max(self.settings.restart_grace)).then(|| {
                format!("it has not called in the {} since the server started", Span(silence))
            });
        };
        // A crowd comes back one by one, each node with its next retry.
        let is_in_crowd =
            last_call <= self.crowd_quiet_at && now.since(self.crowd_quiet_at) <= lease / 2;
        let factor = if is_in_crowd { CROWD_FACTOR } else { 1 };
        if let Some(cut) = self.cut.get(&node.record.id) {
            // An idle node calls again at once. Any other calls only with its next heartbeat.
            let overdue = node.record.state == NodeState::Ready || silence > lease / 2;
            let grace = self.settings.disconnect_grace.saturating_mul(factor);
            if overdue && self.charged(cut.at, now) > grace {
                return Some(format!(
                    "its connection closed at {} and it has not called since",
                    cut.at
                ));
            }
        }
        (silence > lease.saturating_mul(factor))
            .then(|| format!("it has not called for {}", Span(silence)))
    }

    fn stall_cause(&self, node: &Node, now: Time) -> Option<String> {
        let Node { record, pulse } = node;
        if record.presence != Presence::Connected || pulse.last_call.is_none() {
            return None;
        }
        let past = |since, limit| self.past(since, limit, now);
        match &record.holding {
            _ if record.state == NodeState::Lingering => {
                let limit = past(record.since, Some(self.settings.linger_timeout))?;
                Some(format!("{}, and it has not come free within {limit}", record.reason))
            }
            Some(hold) => {
                let limit = past(hold.since, self.settings.answer_timeout)?;
                let (kind, since) = (&hold.kind, hold.since);
                Some(format!(
                    "it took the {kind} message at {since} and did not answer within {limit}"
                ))
            }
            // Only a call after the deadline tells a stuck node from a dead one.
            None if pulse.held_pull.is_none() => {
                let limit = self.settings.pull_timeout?;
                (self.charged(pulse.idle_since, pulse.last_call?) > limit)
                    .then(|| format!("it sends heartbeats but has not pulled for {}", Span(limit)))
            }
            None => None,
        }
    }
}

fn is_leased(presence: Presence) -> bool {
    matches!(presence, Presence::Connected | Presence::Stalled | Presence::Restarting)
}

pub(crate) fn describe_skew(seconds: f64) -> String {
    let side = if seconds > 0.0 { "ahead of" } else { "behind" };
    format!("its clock is {:.0} s {side} the server's", seconds.abs())
}
