//! Sites decide on runs and pause themselves, with what follows for those runs.

use std::{collections::BTreeSet, time::Duration};

use super::State;
use crate::{
    Actor, Blame, Decision, ErrorCode, EventKind, Incident, NodeId, Phase, Review, RunId,
    RunRecord, Subject, Time, Topic, context::About, node::describe_pause,
};

/// Each proposal carries a run's whole config. The others follow once these are answered.
const MOST_PROPOSED: usize = 16;

/// What a node has yet to hear.
#[derive(Debug, Default, PartialEq)]
pub struct Proposals {
    /// The runs that its site is to decide on, oldest first.
    pub runs: Vec<RunRecord>,
    /// Its site can forget what it has decided on these.
    pub ended_runs: Vec<RunId>,
}

impl State {
    /// Takes down all that a site has decided. Returns false for a late call, which changes nothing.
    pub fn review(&mut self, id: NodeId, review: &Review, now: Time) -> bool {
        if !self.nodes.note_review(id, review) {
            return false;
        }
        self.set_pause(id, review.pause.as_deref(), now);
        let site = &self.nodes.record(id).site;
        let runs = site.decisions.keys().chain(review.decisions.keys()).copied();
        for run in runs.filter(|_| site.reviews_runs).collect::<BTreeSet<_>>() {
            self.decide(id, run, review.decisions.get(&run), now);
        }
        true
    }

    pub fn proposals(&self, id: NodeId, review: &Review) -> Proposals {
        let is_new = |run: &&RunRecord| {
            !review.decisions.contains_key(&run.id)
                && self.nodes.get(id).is_some_and(|node| self.nodes.is_asked_about(node, run))
        };
        let mut runs: Vec<_> = self.runs.iter().filter(is_new).collect();
        runs.sort_by_key(|run| run.submitted_at);
        let decided = review.decisions.keys().copied();
        Proposals {
            runs: runs.into_iter().take(MOST_PROPOSED).cloned().collect(),
            ended_runs: decided.filter(|&run| self.runs.unfinished(run).is_err()).collect(),
        }
    }

    fn set_pause(&mut self, id: NodeId, pause: Option<&str>, now: Time) {
        let record = self.nodes.record(id);
        if record.site.pause.as_deref() == pause {
            return;
        }
        let before = record.state;
        let text = pause.map_or("its site has resumed it".to_owned(), describe_pause);
        let cause = Actor::Supervisor.because(&text);
        self.nodes.set_pause(id, pause.map(str::to_owned), now);
        self.refresh_node(id, cause, now);
        for member in self.nodes.virtual_ids(id) {
            self.refresh_node(member, cause.routine(), now);
        }
        // It is drained, say, or only the reason is new.
        if self.nodes.record(id).state == before {
            self.nodes.incident(id, Incident::PauseChanged, cause, &mut self.cx, now);
        }
        let line = format!("{}: {text}", self.nodes.name(id));
        for run in self.runs_with(id) {
            self.remark(run, &line, now);
        }
    }

    fn decide(&mut self, id: NodeId, run: RunId, decision: Option<&Decision>, now: Time) {
        let (Some(node), Ok(record)) = (self.nodes.get(id), self.runs.unfinished(run)) else {
            return;
        };
        let before = self.nodes.decision(node, run);
        if before == decision {
            return;
        }
        let incident = match decision.filter(|_| self.nodes.is_asked_about(node, record)) {
            Some(Decision::Undecided) => Some(Incident::Undecided),
            // An acceptance that comes at once is no news.
            Some(Decision::Accepted) => before.map(|_| Incident::Accepted),
            Some(Decision::Refused(_)) => Some(Incident::Refused),
            None => None,
        };
        let text = format!("{} {}", node.record, self.explain().stance(decision, record));
        self.nodes.set_decision(id, run, decision.cloned());
        self.cx.wake(Topic::Queue);
        if decision == Some(&Decision::Accepted) {
            self.nodes.restart_deadlines(id, now);
            self.cx.wake(Topic::Inbox(id));
        }
        let Some(incident) = incident else { return };
        let about = About { subject: Subject::Run, run: Some(run), node: Some(id) };
        self.cx.event(about, EventKind::Incident(incident), Actor::Supervisor.because(&text), now);
        match incident {
            Incident::Refused => self.leave_out_site(id, run, &text, now),
            _ => self.remark(run, &text, now),
        }
    }

    /// The node answers the message that it holds by itself.
    fn leave_out_site(&mut self, id: NodeId, run: RunId, refusal: &str, now: Time) {
        let members = self.with_members(id);
        let is_pending = self.runs.get(run).is_some_and(|run| run.phase == Phase::Pending);
        if self.nodes.has_part_in(id, run) {
            self.nodes.remove_participants(run, &members.iter().copied().collect());
            self.runs.mark_short(run, Some(id), refusal, &mut self.cx, now);
        } else {
            self.remark(run, refusal, now);
            // A pending run learns who is absent when it starts.
            if let Some(name) = self.nodes.record(id).name.clone().filter(|_| !is_pending) {
                self.runs.add_absent(run, name);
            }
        }
        for each in members {
            for key in self.messages.inbox(each).filter(|key| key.0 == run).collect::<Vec<_>>() {
                self.fail_message(key, ErrorCode::NodeUnavailable, refusal, now);
            }
            self.refresh_node(each, Actor::Supervisor.because("its site refused a run"), now);
        }
        self.fail_if_refused(run, now);
    }

    /// Fails a run that cannot have its nodes, because of the sites that have refused it.
    pub(super) fn fail_if_refused(&mut self, id: RunId, now: Time) {
        let needs_nodes = |run: &&RunRecord| {
            matches!(run.phase, Phase::Pending | Phase::Starting | Phase::Running)
        };
        if let Some(run) = self.runs.get(id).filter(needs_nodes)
            && let Some(sites) =
                self.nodes.fatal_refusals(run, self.runs.activity(id).wanted_nodes, now)
        {
            let refusals = self.explain().name_stances(&sites, run);
            self.blame(id, Blame::Placement, format!("it cannot have its nodes: {refusals}"), now);
        }
    }

    /// A sentence that names the node, if its site has refused the run.
    pub(super) fn refusal_of(&self, id: NodeId, run: RunId) -> Option<String> {
        let node = self.nodes.get(id).filter(|node| self.nodes.has_refused(node, run))?;
        Some(self.explain().name_stances(&[node], self.runs.get(run)?))
    }

    pub(super) fn count_time_held_up(&mut self, elapsed: Duration) {
        let runs = self.runs.iter().map(|run| run.id).filter(|&run| self.is_held_up_by_a_site(run));
        for run in runs.collect::<Vec<_>>() {
            self.runs.activity_mut(run).held_up += elapsed;
        }
    }

    /// Whether a message of the run waits for a site to accept the run, or to end its pause.
    fn is_held_up_by_a_site(&self, run: RunId) -> bool {
        let mut addressees = self.messages.queue(run).filter_map(|(id, _)| self.nodes.get(id));
        addressees.any(|node| {
            !self.nodes.has_accepted(node, run) || self.nodes.site(node).pause.is_some()
        })
    }

    /// The runs in which the node takes part, or any of its virtual nodes.
    pub(super) fn runs_with(&self, id: NodeId) -> Vec<RunId> {
        self.runs.iter().map(|run| run.id).filter(|&run| self.nodes.has_part_in(id, run)).collect()
    }
}
