//! What a node's site has decided: which runs may use the node, and whether it is paused.
//!
//! The node enforces its site's rules itself. The server follows them, so that a run waits for a
//! decision or goes on without the site, and does not run into errors.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Nodes, liveness::LONGEST_DELAY, participants::RESTART_WAIT};
use crate::{
    Course, Node, NodeId, NodeState, Phase, Placement, RunId, RunRecord, Time, context::Context,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Decision {
    /// A person at the site has yet to look at the app.
    Undecided,
    Accepted,
    /// The text is the site's reason.
    Refused(String),
}

/// What `umbel node` says of its site. A virtual node has its group's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    /// No run may use the node before the site has accepted it.
    pub reviews_runs: bool,
    /// On unfinished runs, as the node's present process has told them.
    pub decisions: BTreeMap<RunId, Decision>,
    /// The site's reason, which may be empty.
    pub pause: Option<String>,
    pub umbel_version: Option<String>,
    pub python_version: Option<String>,
}

/// One call, in which a node tells all that its site has decided.
#[derive(Clone, Debug, Default)]
pub struct Review {
    /// Rises with each call since the node attached.
    pub sequence: u64,
    /// By the node's own clock.
    pub signed_at: Time,
    pub decisions: BTreeMap<RunId, Decision>,
    pub pause: Option<String>,
}

/// What tells a review that was held up in the network. The times are by the node's own clock.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReviewOrder {
    attached_at: Time,
    latest: Option<(u64, Time)>,
}

impl Nodes {
    /// A new process has decided nothing yet, since the site's rules may have changed.
    pub(crate) fn set_site(&mut self, id: NodeId, site: Site, attached_at: Time) {
        match site.reviews_runs {
            true => self.reviewers.insert(id),
            false => self.reviewers.remove(&id),
        };
        let Node { record, liveness } = self.nodes.edit(id);
        record.site = Site { decisions: BTreeMap::new(), ..site };
        liveness.reviews = ReviewOrder { attached_at, latest: None };
    }

    /// Returns false for a call that comes after a newer one, or from the node's previous process.
    pub(crate) fn note_review(&mut self, id: NodeId, review: &Review) -> bool {
        let order = &mut self.nodes.volatile(id).liveness.reviews;
        let lag = order.attached_at.since(review.signed_at);
        // The time counts too, or one stray call with a high number would silence all later ones.
        let is_overtaken =
            |(sequence, signed_at)| review.sequence < sequence && review.signed_at <= signed_at;
        if (!lag.is_zero() && lag < LONGEST_DELAY) || order.latest.is_some_and(is_overtaken) {
            return false;
        }
        order.latest = Some((review.sequence, review.signed_at));
        true
    }

    /// Whether the node has told its site's decisions since it last attached.
    pub fn has_reviewed(&self, id: NodeId) -> bool {
        self.get(id).is_some_and(|node| node.liveness.reviews.latest.is_some())
    }

    /// The time that its nodes were held up does not count against their deadlines.
    pub(crate) fn restart_deadlines(&mut self, id: NodeId, now: Time) {
        for each in self.virtual_ids(id).into_iter().chain([id]) {
            self.nodes.volatile(each).liveness.free_since = now;
        }
    }

    pub(crate) fn set_pause(&mut self, id: NodeId, pause: Option<String>, now: Time) {
        let Node { record, liveness } = self.nodes.edit(id);
        (record.site.pause, liveness.idle_since) = (pause, now);
    }

    pub(crate) fn set_decision(&mut self, id: NodeId, run: RunId, decision: Option<Decision>) {
        let decisions = &mut self.edit(id).site.decisions;
        match decision {
            Some(decision) => decisions.insert(run, decision),
            None => decisions.remove(&run),
        };
    }

    pub(crate) fn forget_decisions_on(&mut self, run: RunId) {
        let decided = self.reviewers().filter(|node| self.decision(node, run).is_some());
        for id in decided.map(|node| node.record.id).collect::<Vec<_>>() {
            self.set_decision(id, run, None);
        }
    }

    pub fn site<'a>(&'a self, node: &'a Node) -> &'a Site {
        &self.caller(node).record.site
    }

    /// `None` while the site has not answered. One that reviews no runs accepts them all.
    pub fn decision<'a>(&'a self, node: &'a Node, run: RunId) -> Option<&'a Decision> {
        let site = self.site(node);
        if site.reviews_runs { site.decisions.get(&run) } else { Some(&Decision::Accepted) }
    }

    pub(crate) fn has_accepted(&self, node: &Node, run: RunId) -> bool {
        self.decision(node, run) == Some(&Decision::Accepted)
    }

    pub(crate) fn has_refused(&self, node: &Node, run: RunId) -> bool {
        matches!(self.decision(node, run), Some(Decision::Refused(_)))
    }

    fn reviewers(&self) -> impl Iterator<Item = &Node> {
        self.reviewers.iter().map(|id| &self.nodes[id])
    }

    /// Whether the site of a real node or a group is to decide on the run.
    pub fn is_asked_about(&self, node: &Node, run: &RunRecord) -> bool {
        let members = self.virtual_nodes(node.record.id).map(|member| &self.nodes[&member.id]);
        node.record.site.reviews_runs
            && run.outcome().is_none()
            && [node].into_iter().chain(members).any(|each| self.is_reachable(each, run))
    }

    /// The sites whose decisions keep a run pending.
    pub(crate) fn sites_awaited(&self, run: &RunRecord, cx: &Context, now: Time) -> Vec<&Node> {
        if run.phase != Phase::Pending || self.reviewers.is_empty() {
            return Vec::new();
        }
        let has_own_minimum =
            run.options.placement.min_nodes.is_some() && !run.options.awaits_known_nodes;
        let has_enough = has_own_minimum
            && self.shortfall(run, now).is_none()
            && self.awaited_by(run, now).is_empty();
        let patience = RESTART_WAIT.max(cx.settings.outage_grace.unwrap_or_default());
        let is_awaited = |node: &&Node| match (self.decision(node, run.id), node.record.state) {
            (Some(Decision::Accepted | Decision::Refused(_)), _) => false,
            (Some(Decision::Undecided), _) if has_enough => false,
            (_, NodeState::Ready | NodeState::Busy | NodeState::Lingering) => {
                node.liveness.outage.is_none()
            }
            // A site may restart its node to change the rules, or be cut off for a while.
            (Some(Decision::Undecided), NodeState::Offline | NodeState::Stalled) => {
                cx.uptime_since(node.record.since, now) < patience
            }
            _ => false,
        };
        self.reviewers().filter(is_awaited).filter(|node| self.is_asked_about(node, run)).collect()
    }

    /// The sites that have refused the run, if it cannot have its nodes without them. `wanted` is how
    /// many nodes its strategy is known to wait for.
    pub(crate) fn fatal_refusals(
        &self,
        run: &RunRecord,
        wanted: Option<usize>,
        now: Time,
    ) -> Option<Vec<&Node>> {
        let refusers = self.reviewers().filter(|node| self.has_refused(node, run.id));
        let refusers: Vec<_> = refusers.filter(|node| self.is_asked_about(node, run)).collect();
        if refusers.is_empty() {
            return None;
        }
        let (refused, others): (Vec<_>, Vec<_>) = (self.suitable_for(run))
            .map(|id| &self.nodes[&id])
            .partition(|node| self.has_refused(node, run.id));
        let is_there = |node: &&Node| {
            node.record.takes_messages()
                || node.record.state == NodeState::Stalled
                // A run that is under way would be given a node that comes back.
                || run.phase != Phase::Pending && node.record.has_left_lately(now)
        };
        let placement = &run.options.placement;
        let takes_any = run.course() == Some(&Course::GoOnWithOtherNodes);
        let all_named = self.minimum(&Placement { min_nodes: None, ..placement.clone() });
        let needed = self.minimum(placement).filter(|_| !takes_any).max(wanted);
        let lacks_nodes = match (needed, all_named) {
            (Some(needed), Some(all)) => all.saturating_sub(refused.len()) < needed,
            (Some(needed), None) => {
                let may_come = |node: &&&Node| {
                    node.record.state != NodeState::Offline || node.record.has_left_lately(now)
                };
                let left = others.iter().filter(may_come).count();
                // A run that needs more nodes than have ever joined is waiting for new ones.
                left < needed && (left == 0 || left + refused.len() >= needed)
            }
            (None, _) => !others.iter().any(is_there),
        };
        let lacks_its_checkpoints = run.phase == Phase::Pending
            && self.awaited_by(run, now).iter().any(|node| self.has_refused(node, run.id));
        (lacks_nodes || lacks_its_checkpoints).then_some(refusers)
    }
}
