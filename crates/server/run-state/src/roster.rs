//! Which nodes a run sees. A run never shrinks in silence: strategies size their sample from one
//! listing, so a new run waits for nodes that are about to be free, and every loss is told.

use std::{ops::RangeInclusive, time::Duration};

use crate::{
    Actor, Node, NodeId, NodeState, Placement, Presence, Refusal, RunId, State, Subject,
    Supervision, Time, ids::worded,
};

/// How long after a server start new runs wait for nodes that were connected before. Clients retry
/// at least every 20 s.
const REJOIN_WAIT: Duration = Duration::from_secs(30);
/// How long new runs wait for a node that its supervisor is restarting.
const RESTART_WAIT: Duration = Duration::from_mins(2);
/// An HTTP client closes an old connection just before it opens the next.
const RECONNECT: Duration = Duration::from_secs(1);
/// A node offline for longer than this is not worth naming in every new run's log.
const RECENTLY: Duration = Duration::from_hours(1);
const MOST_NAMED: usize = 10;

worded! {
    /// A node's place in a run.
    Seat {
        Shown = "shown",
        /// Its present process has taken a message of the run, and may keep state for it.
        Worked = "worked",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeatRecord {
    pub run: RunId,
    pub node: NodeId,
    pub seat: Seat,
}

fn of_node(node: NodeId) -> RangeInclusive<(NodeId, RunId)> {
    (node, RunId(0))..=(node, RunId(u64::MAX))
}

/// Lists the first few of `count` items.
pub(crate) fn abridge(items: impl Iterator<Item = String>, count: usize) -> String {
    let rest = (count > MOST_NAMED).then(|| format!("and {} more", count - MOST_NAMED));
    items.take(MOST_NAMED).chain(rest).collect::<Vec<_>>().join(", ")
}

impl State {
    /// The nodes that a running ServerApp is shown.
    pub fn list_nodes(&mut self, run: RunId, now: Time) -> Result<Vec<NodeId>, Refusal> {
        self.require_running(run)?;
        let shown = self.seat_available(run, now);
        self.runs.volatile(run).pulse.last_listing = Some((now, shown.len()));
        Ok(shown)
    }

    /// Seats the nodes that can be offered, and returns all who have a seat.
    pub(crate) fn seat_available(&mut self, run: RunId, now: Time) -> Vec<NodeId> {
        let placement = &self.runs[&run].record.terms.placement;
        let is_free =
            |node: &Node| self.can_offer(node, now) && self.suits(placement, &node.record);
        let is_seated = |node: &Node| self.seats.contains_key(&(node.record.id, run));
        let shown: Vec<_> = (self.nodes())
            .filter(|node| is_seated(node) || is_free(node))
            .map(|node| node.record.id)
            .collect();
        for &node in &shown {
            if !self.seats.contains_key(&(node, run)) {
                self.seats.insert((node, run), Seat::Shown);
            }
        }
        if shown.len() > self.runs[&run].record.nodes as usize {
            self.runs.edit(run).record.nodes = shown.len() as u32;
        }
        shown
    }

    /// Whether the run may send to the node.
    pub(crate) fn reaches(&self, run: RunId, node: &Node) -> bool {
        self.seats.contains_key(&(node.record.id, run))
            || self.suits(&self.runs[&run].record.terms.placement, &node.record)
    }

    pub(crate) fn can_offer(&self, node: &Node, now: Time) -> bool {
        let cut = self.cut.get(&node.record.id);
        matches!(node.record.state, NodeState::Ready | NodeState::Busy)
            && node.pulse.last_call.is_some()
            && cut.is_none_or(|cut| cut.successor.is_none() && now.since(cut.at) < RECONNECT)
    }

    /// The nodes that a new run waits for, because each should soon be either free or gone.
    pub(crate) fn awaited<'a>(
        &'a self,
        placement: &'a Placement,
        now: Time,
    ) -> impl Iterator<Item = &'a Node> {
        let suitable = self.nodes().filter(|node| self.suits(placement, &node.record));
        suitable.filter(move |Node { record, pulse }| {
            let cut = self.cut.get(&record.id);
            match record.state {
                _ if cut.is_some_and(|cut| cut.successor.is_some()) => false,
                NodeState::Ready | NodeState::Busy | NodeState::Lingering
                    if pulse.last_call.is_none() =>
                {
                    now.since(self.started_at) < REJOIN_WAIT
                }
                NodeState::Lingering => true,
                NodeState::Ready => cut.is_some(),
                NodeState::Stalled => {
                    let will_restart = record.presence == Presence::Restarting
                        || record.supervision != Supervision::None;
                    will_restart && self.charged(record.since, now) < RESTART_WAIT
                }
                NodeState::Busy | NodeState::Registered | NodeState::Offline => false,
                NodeState::Drained | NodeState::Unregistered => false,
            }
        })
    }

    /// The nodes that someone might expect in the run, and that are not in it.
    pub(crate) fn absentees(&self, run: RunId, now: Time) -> Vec<&Node> {
        let is_expected = |node: &&Node| match node.record.state {
            NodeState::Offline | NodeState::Registered => {
                node.record.name.is_some() || now.since(node.record.since) < RECENTLY
            }
            _ => true,
        };
        let is_absent = |node: &&Node| {
            !self.seats.contains_key(&(node.record.id, run)) && self.reaches(run, node)
        };
        self.nodes().filter(is_absent).filter(is_expected).collect()
    }

    /// Names nodes with what is the matter with each.
    pub(crate) fn name_all(&self, nodes: &[&Node]) -> String {
        let named = nodes.iter().map(|node| format!("{} ({})", node.record, self.condition(node)));
        abridge(named, nodes.len())
    }

    pub(crate) fn works_for_a_run(&self, node: NodeId) -> bool {
        self.seats.range(of_node(node)).any(|(_, &seat)| seat == Seat::Worked)
    }

    pub(crate) fn unseat(&mut self, node: NodeId, loss: &str, now: Time) {
        let runs: Vec<_> = self.seats.range(of_node(node)).map(|(&(_, run), _)| run).collect();
        for run in runs {
            self.seats.remove((node, run));
            self.mark_short(run, node, loss, now);
        }
    }

    /// The node's process has ended: runs that it worked for have lost their state on it.
    pub(crate) fn forget_work(&mut self, node: NodeId, cause: &str, now: Time) {
        let worked = self.seats.range(of_node(node)).filter(|(_, seat)| **seat == Seat::Worked);
        for run in worked.map(|(&(_, run), _)| run).collect::<Vec<_>>() {
            self.seats.insert((node, run), Seat::Shown);
            self.mark_short(run, node, &format!("{cause} and lost its context.state"), now);
        }
    }

    pub(crate) fn mark_short(&mut self, run: RunId, node: NodeId, loss: &str, now: Time) {
        self.runs.edit(run).record.short.get_or_insert_with(|| loss.to_owned());
        self.event(Subject::Run, (Some(run), Some(node)), "short", loss, Actor::Server, now);
        self.tell(run, loss, now);
    }

    /// Ends all seats of a finished run, and sees which nodes are not yet free of it.
    pub(crate) fn dismiss(&mut self, run: RunId, now: Time) {
        for id in self.nodes.keys().copied().collect::<Vec<_>>() {
            let was_seated = self.seats.remove((id, run)).is_some();
            let holding = self.nodes[&id].record.holding.as_ref();
            if was_seated || holding.is_some_and(|hold| hold.run == run) {
                self.refresh(id, "its run has ended", Actor::Server, now);
            }
        }
    }
}
