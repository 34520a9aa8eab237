//! Which nodes a run gets.
//!
//! A placed run starts only when enough of its nodes are ready, and no other node stands in for
//! them. Strategies size their sample from one listing, so a new run also waits for nodes that are
//! about to be free.

use std::{collections::BTreeSet, ops::RangeInclusive, time::Duration};

use super::{Nodes, record::RECENTLY};
use crate::{
    Course, Node, NodeId, NodeRecord, NodeState, Participation, Phase, Placement, Presence, RunId,
    RunRecord, Supervision, Time, context::Context,
};

/// How long after a server start new runs wait for nodes that were connected before. Clients retry
/// at least every 20 s.
const REJOIN_WAIT: Duration = Duration::from_secs(30);
/// How long new runs wait for a node that its supervisor is restarting.
pub(super) const RESTART_WAIT: Duration = Duration::from_mins(2);
/// An HTTP client closes an old connection just before it opens the next.
const RECONNECT: Duration = Duration::from_secs(1);

fn of_node(node: NodeId) -> RangeInclusive<(NodeId, RunId)> {
    (node, RunId(0))..=(node, RunId(u64::MAX))
}

impl Placement {
    fn names(&self, node: &NodeRecord) -> bool {
        self.nodes.as_ref().is_none_or(|names| {
            node.name.as_ref().is_some_and(|name| names.contains(name))
                || names.contains(&node.id.to_string())
        })
    }

    pub(crate) fn missing_label(&self, node: &NodeRecord) -> Option<String> {
        let missing = self.labels.iter().find(|&(key, value)| node.labels.get(key) != Some(value));
        missing.map(|(key, value)| format!("{key}={value}"))
    }
}

/// Placement.
impl Nodes {
    pub(crate) fn suits(&self, placement: &Placement, node: &NodeRecord) -> bool {
        !node.is_group() && self.meets(placement, node)
    }

    /// A virtual node has its group's labels, and is named and federated along with it.
    pub(crate) fn meets(&self, placement: &Placement, node: &NodeRecord) -> bool {
        let whole = node.group().map_or(node, |group| self.record(group));
        let has_either =
            |members: &BTreeSet<_>| members.contains(&node.id) || members.contains(&whole.id);
        (placement.names(node) || placement.names(whole))
            && placement.missing_label(whole).is_none()
            && self.members(placement).is_none_or(has_either)
    }

    fn suits_run(&self, run: &RunRecord, node: &NodeRecord) -> bool {
        !run.is_simulation()
            && !run.recovery.left_out.contains(&node.id)
            && self.suits(&run.options.placement, node)
    }

    /// The nodes that the run would be shown if they were ready.
    pub(crate) fn suitable_for(&self, run: &RunRecord) -> impl Iterator<Item = NodeId> {
        let known = self.iter().map(|node| &node.record);
        let registered = known.filter(|node| node.state != NodeState::Unregistered);
        registered.filter(|node| self.suits_run(run, node)).map(|node| node.id)
    }

    /// The nodes of its checkpoint that a pending attempt still waits for.
    pub(crate) fn awaited_by(&self, run: &RunRecord, now: Time) -> Vec<&Node> {
        let ids = run.options.attempt.iter().flat_map(|attempt| &attempt.awaited);
        let is_away = |node: &&Node| {
            node.record.state != NodeState::Unregistered
                && self.suits_run(run, &node.record)
                && !self.can_join(node, run.id, now)
        };
        ids.filter_map(|&id| self.get(id)).filter(is_away).collect()
    }

    /// How many nodes one that is named stands for.
    fn weight(&self, id: Option<NodeId>) -> usize {
        id.map_or(1, |id| self.virtual_nodes(id).count().max(1))
    }

    /// The nodes of the placement's federation, if it names one.
    pub(crate) fn members(&self, placement: &Placement) -> Option<&BTreeSet<NodeId>> {
        static NOBODY: BTreeSet<NodeId> = BTreeSet::new();
        let federation = self.federations.named(placement.federation.as_deref()?);
        Some(federation.map_or(&NOBODY, |federation| &federation.nodes))
    }

    /// How many nodes it asks for, if it says.
    pub(crate) fn minimum(&self, placement: &Placement) -> Option<usize> {
        let named = |names: &BTreeSet<String>| {
            names.iter().map(|name| self.weight(self.find(name).ok())).sum()
        };
        let federated = |members: &BTreeSet<NodeId>| {
            members.iter().map(|&id| self.weight(Some(id))).sum::<usize>().max(1)
        };
        (placement.min_nodes.map(|least| least.get() as usize))
            .or_else(|| placement.nodes.as_ref().map(named))
            .or_else(|| self.members(placement).map(federated))
    }

    /// How many suitable nodes are ready and how many are needed, while those are too few.
    pub(crate) fn shortfall(&self, run: &RunRecord, now: Time) -> Option<(usize, usize)> {
        let placement = &run.options.placement;
        let needed = self.minimum(placement).unwrap_or(usize::from(!placement.is_anywhere()));
        let is_ready =
            |node: &&Node| self.can_join(node, run.id, now) && self.suits(placement, &node.record);
        let ready = self.iter().filter(is_ready).take(needed).count();
        (ready < needed).then_some((ready, needed))
    }

    pub(crate) fn can_join(&self, node: &Node, run: RunId, now: Time) -> bool {
        self.can_offer(node, now) && self.has_accepted(node, run)
    }

    pub(crate) fn can_offer(&self, node: &Node, now: Time) -> bool {
        let caller = self.caller(node);
        let closed = self.disconnected.get(&caller.record.id);
        matches!(node.record.state, NodeState::Ready | NodeState::Busy)
            && caller.liveness.last_call.is_some()
            && caller.liveness.outage.is_none()
            && closed
                .is_none_or(|closed| closed.successor.is_none() && now.since(closed.at) < RECONNECT)
    }

    /// The nodes that a new run waits for, because each should soon be either free or gone.
    pub(crate) fn awaited<'a>(
        &'a self,
        placement: &'a Placement,
        cx: &'a Context,
        now: Time,
    ) -> impl Iterator<Item = &'a Node> {
        let suitable = self.iter().filter(|node| self.suits(placement, &node.record));
        suitable.filter(move |node| {
            let (record, Node { record: caller, liveness }) = (&node.record, self.caller(node));
            let closed = self.disconnected.get(&caller.id);
            match record.state {
                _ if liveness.outage.is_some() => false,
                NodeState::Ready | NodeState::Busy | NodeState::Lingering
                    if liveness.last_call.is_none() =>
                {
                    now.since(cx.started_at) < REJOIN_WAIT
                }
                NodeState::Lingering => true,
                NodeState::Ready => closed.is_some(),
                NodeState::Stalled => {
                    let will_restart = record.presence == Presence::Restarting
                        || record.supervision != Supervision::None;
                    will_restart && cx.uptime_since(record.since, now) < RESTART_WAIT
                }
                NodeState::Busy | NodeState::Registered | NodeState::Offline => false,
                NodeState::Drained | NodeState::Paused | NodeState::Unregistered => false,
            }
        })
    }

    /// The named nodes that suit the placement and cannot take part now, although they could shortly
    /// before `since`. Those that an operator has drained are not missed, and waiting would not bring
    /// those whose sites have refused the run.
    pub(crate) fn missed<'a>(
        &'a self,
        run: &'a RunRecord,
        since: Time,
        now: Time,
    ) -> impl Iterator<Item = &'a Node> {
        let named = self.iter().filter(|node| {
            node.record.name.is_some() && self.suits(&run.options.placement, &node.record)
        });
        named.filter(move |node| match node.record.state {
            _ if self.has_refused(node, run.id) => false,
            NodeState::Paused => true,
            NodeState::Ready | NodeState::Busy => !self.can_offer(node, now),
            NodeState::Lingering | NodeState::Stalled | NodeState::Offline => {
                node.record.drained.is_none() && since.since(node.record.since) < RECENTLY
            }
            NodeState::Registered | NodeState::Drained | NodeState::Unregistered => false,
        })
    }

    /// Whether the run is pending and waits for nodes. `awaits_any` caches the look at all nodes
    /// from one run to the next.
    pub(crate) fn hold_back(
        &self,
        run: &RunRecord,
        awaits_any: &mut Option<bool>,
        cx: &Context,
        now: Time,
    ) -> bool {
        let placement = &run.options.placement;
        let is_patient =
            cx.uptime_since(run.awaits_nodes_since(now), now) <= cx.settings.linger_timeout;
        let awaits = || self.awaited(placement, cx, now).next().is_some();
        match run.phase {
            _ if run.is_simulation() => false,
            Phase::Pending if !self.sites_awaited(run, cx, now).is_empty() => true,
            Phase::Pending
                if run.options.awaits_known_nodes
                    && self.missed(run, now, now).next().is_some() =>
            {
                true
            }
            Phase::Pending if !self.awaited_by(run, now).is_empty() => true,
            Phase::Pending if run.course() == Some(&Course::GoOnWithOtherNodes) => {
                is_patient && awaits()
            }
            Phase::Pending if placement.is_anywhere() => {
                is_patient && *awaits_any.get_or_insert_with(awaits)
            }
            Phase::Pending if self.shortfall(run, now).is_some() => true,
            // A checkpoint may have more nodes than the placement asks for.
            Phase::Pending => {
                (self.minimum(placement).is_none() || run.course().is_some())
                    && is_patient
                    && awaits()
            }
            _ => false,
        }
    }
}

/// The participants of a run are the nodes that its ServerApp has been shown.
impl Nodes {
    fn takes_part(&self, node: &Node, run: RunId) -> bool {
        self.participants.contains_key(&(node.record.id, run))
    }

    /// Whether the node takes part, or any of its virtual nodes does.
    pub fn has_part_in(&self, id: NodeId, run: RunId) -> bool {
        let mut all = self.virtual_nodes(id).map(|record| record.id).chain([id]);
        all.any(|id| self.participants.contains_key(&(id, run)))
    }

    /// Adds the available nodes to the run, and returns all of its participants.
    pub(crate) fn add_participants(&mut self, run: &RunRecord, now: Time) -> Vec<NodeId> {
        let successors: BTreeSet<_> = (self.disconnected.iter())
            .filter(|&(&id, _)| self.participants.contains_key(&(id, run.id)))
            .filter_map(|(_, closed)| closed.successor)
            .collect();
        let is_available = |node: &Node| {
            self.can_join(node, run.id, now)
                && self.suits_run(run, &node.record)
                && !successors.contains(&node.record.key)
        };
        let all: Vec<_> = (self.iter())
            .filter(|node| self.takes_part(node, run.id) || is_available(node))
            .map(|node| node.record.id)
            .collect();
        for &node in &all {
            if !self.participants.contains_key(&(node, run.id)) {
                self.participants.insert((node, run.id), Participation::Shown);
            }
        }
        all
    }

    /// The caller says why the run has lost them.
    pub(crate) fn remove_participants(&mut self, run: RunId, nodes: &BTreeSet<NodeId>) {
        nodes.iter().for_each(|&node| _ = self.participants.remove((node, run)));
    }

    /// Whether the run may send to the node.
    pub(crate) fn is_reachable(&self, node: &Node, run: &RunRecord) -> bool {
        self.takes_part(node, run.id) || self.suits_run(run, &node.record)
    }

    /// The virtual nodes among these give way to their groups, which say the same in one line.
    pub fn in_groups<'a>(&'a self, nodes: impl Iterator<Item = &'a Node>) -> Vec<&'a Node> {
        let mut seen = BTreeSet::new();
        let shown = nodes.map(|node| {
            Some(self.caller(node))
                .filter(|group| group.record.state == node.record.state)
                .unwrap_or(node)
        });
        shown.filter(|node| seen.insert(node.record.id)).collect()
    }

    /// The nodes that someone might expect in the run, and that are not in it.
    pub(crate) fn absentees(&self, run: &RunRecord, now: Time) -> Vec<&Node> {
        let is_expected = |node: &&Node| match node.record.state {
            NodeState::Offline | NodeState::Registered => {
                node.record.name.is_some() || now.since(node.record.since) < RECENTLY
            }
            _ => true,
        };
        let is_absent =
            |node: &&Node| !self.takes_part(node, run.id) && self.is_reachable(node, run);
        self.in_groups(self.iter().filter(is_absent).filter(is_expected))
    }

    pub(crate) fn has_worked_for(&self, node: NodeId, run: RunId) -> bool {
        self.participants.get(&(node, run)) == Some(&Participation::Worked)
    }

    pub(super) fn works_for_a_run(&self, node: NodeId) -> bool {
        self.participants.range(of_node(node)).any(|(_, &part)| part == Participation::Worked)
    }

    /// Takes the node out of all its runs, and returns those.
    pub(crate) fn leave_runs(&mut self, node: NodeId) -> Vec<RunId> {
        let runs: Vec<_> =
            self.participants.range(of_node(node)).map(|(&(_, run), _)| run).collect();
        runs.iter().for_each(|&run| _ = self.participants.remove((node, run)));
        runs
    }

    /// Spares the run from [`Self::forget_work`]. Returns whether the node has worked for it.
    pub(crate) fn keep_work(&mut self, node: NodeId, run: RunId) -> bool {
        let has_worked = self.has_worked_for(node, run);
        if has_worked {
            self.participants.insert((node, run), Participation::Shown);
        }
        has_worked
    }

    /// The node's process has ended. Returns the runs that have lost their state on it.
    pub(crate) fn forget_work(&mut self, node: NodeId) -> Vec<RunId> {
        let worked = self
            .participants
            .range(of_node(node))
            .filter(|(_, part)| **part == Participation::Worked);
        let runs: Vec<_> = worked.map(|(&(_, run), _)| run).collect();
        runs.iter().for_each(|&run| self.participants.insert((node, run), Participation::Shown));
        runs
    }

    /// Removes all participants of a run, and returns the nodes whose state may change with that.
    pub(crate) fn release_from(&mut self, run: RunId) -> Vec<NodeId> {
        let mut nodes: Vec<_> = self.nodes.keys().copied().collect();
        nodes.retain(|&id| {
            self.participants.remove((id, run)).is_some()
                || self.hold(id).is_some_and(|hold| hold.run == run)
        });
        nodes
    }
}
