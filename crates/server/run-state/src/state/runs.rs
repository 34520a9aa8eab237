//! Runs are submitted, claimed, started and ended.

use std::{ops::Range, time::Duration};

use super::State;
use crate::{
    Actor, AppProof, Blame, Claimant, Environment, HumanDuration, NewRun, Node, NodeId, NodeState,
    Outcome, Phase, Refusal, RunId, RunRecord, Runs, Showing, Supervision, Time, TokenHash, Topic,
    run::RunStep,
};

/// How long a placed run waits for its nodes, unless its placement says otherwise.
const USUAL_WAIT: Duration = Duration::from_hours(1);
/// How long a finished run still takes its ServerApp's last log lines.
const RETIRE_AFTER: Duration = Duration::from_secs(30);
/// A pending run says this soon what it waits for.
const FIRST_REPORT: Duration = Duration::from_secs(2);
const RAREST_REPORT: Duration = Duration::from_mins(30);

impl State {
    pub fn submit(&mut self, mut new: NewRun, now: Time) -> Result<(), Refusal> {
        let options = &mut new.options;
        let asked = std::mem::take(&mut options.execution);
        options.execution = self.nodes.federations().admit(&options.placement, asked, &self.cx)?;
        self.runs.add(new, self.cx.acting.clone(), &mut self.cx, now);
        Ok(())
    }

    /// The runs that may be claimed now, oldest first.
    pub fn claimable(&self, now: Time) -> Vec<&RunRecord> {
        let mut awaits_any = None;
        let mut runs: Vec<_> = (self.runs.iter())
            .filter(|run| match run.phase {
                Phase::Pending => !self.nodes.hold_back(run, &mut awaits_any, &self.cx, now),
                _ => Runs::is_offered_again(run, &self.cx, now),
            })
            .collect();
        runs.sort_by_key(|run| run.submitted_at);
        runs
    }

    /// Claims the named run, or else the oldest. Returns `None` if it cannot be claimed now.
    pub fn claim(
        &mut self,
        wanted: Option<RunId>,
        by: Claimant,
        token: TokenHash,
        now: Time,
    ) -> Option<RunId> {
        let run = self.claimable(now).into_iter().find(|run| {
            (by == Claimant::Executor || run.claim.is_none())
                && wanted.is_none_or(|id| id == run.id)
        })?;
        let (id, uses_nodes) = (run.id, !run.is_simulation());
        if self.runs.claim(id, by, token, &mut self.cx, now) && uses_nodes {
            self.add_participants(id, now);
            let absentees = self.nodes.absentees(self.runs.get(id)?, now);
            if !absentees.is_empty() {
                let run = self.runs.get(id)?;
                let line = format!("starting without {}", self.explain().name_all(&absentees, run));
                let objects = |node: &&Node| {
                    node.record.state != NodeState::Drained
                        && self.explain().objection(node, run).is_some()
                };
                let missed = self.nodes.missed(run, run.submitted_at, now);
                let missed = missed.chain(absentees.iter().copied().filter(objects));
                let missed = self.nodes.in_groups(missed).into_iter();
                let names = missed.filter_map(|node| node.record.name.clone()).collect();
                self.runs.set_absent(id, names);
                self.remark(id, &line, now);
            }
        }
        Some(id)
    }

    /// Puts back a run whose ServerApp the launcher never started.
    pub fn unclaim(&mut self, id: RunId, now: Time) {
        if self.runs.unclaim(id, &mut self.cx, now) {
            self.release_nodes(id, now);
        }
    }

    /// Finds the run of a calling ServerApp, which may have ended a moment ago, and renews its lease.
    pub fn admit_app(&mut self, proof: AppProof, now: Time) -> Result<RunId, Refusal> {
        self.runs.admit_app(proof, now)
    }

    /// The ServerApp fetches its input.
    pub fn start(&mut self, id: RunId, showing: Showing, now: Time) -> Result<&RunRecord, Refusal> {
        self.runs.start(id, showing, &mut self.cx, now);
        let simulation = self
            .runs
            .get(id)
            .filter(|run| !run.is_on_ray())
            .and_then(|run| run.options.execution.simulation.as_ref());
        if let Some(count) = simulation.and_then(|settings| settings.num_supernodes) {
            self.runs.note_node_count(id, count.get() as usize);
        }
        self.begin_attempt(id, now)?;
        self.runs.running(id)
    }

    /// `umbel executor` will supply the run's log and outputs, and say when it has ended. Returns
    /// whether that is news.
    pub fn adopt(&mut self, id: RunId) -> Result<bool, Refusal> {
        let run = self.runs.unfinished(id)?;
        if !run.claimed_by(Claimant::Executor) {
            return Err(Refusal::NotYourRun(id));
        }
        let is_new = run.output_offset.is_none();
        if is_new {
            self.runs.expect_output(id);
        }
        Ok(is_new)
    }

    /// The nodes that a running ServerApp is shown. They are in the order of their names, so that
    /// a seeded sample picks the same nodes from any fleet.
    pub fn list_nodes(&mut self, run: RunId, now: Time) -> Result<Vec<NodeId>, Refusal> {
        self.runs.running(run)?;
        let mut shown = self.add_participants(run, now);
        shown.sort_by_cached_key(|&id| self.nodes.record(id).listing_key());
        self.runs.activity_mut(run).last_listing = Some((now, shown.len()));
        Ok(shown)
    }

    pub(super) fn add_participants(&mut self, id: RunId, now: Time) -> Vec<NodeId> {
        let all =
            self.runs.get(id).map(|run| self.nodes.add_participants(run, now)).unwrap_or_default();
        self.runs.note_node_count(id, all.len());
        all
    }

    /// The ServerApp reports how it ended. The first report counts.
    pub fn report(&mut self, id: RunId, outcome: Outcome, details: String, now: Time) {
        // Without the runner, only the ServerApp's pulls show that it has given up on a reply.
        if self.runs.running(id).is_ok_and(|run| run.report_offset.is_none()) {
            let messages = self.messages.given_up(id);
            self.give_up(id, &messages, messages.len() as u64, now);
        }
        self.advance_run(id, RunStep::Report(outcome, details), now);
    }

    /// The server ends a run, unless it has ended. What its ServerApp has reported stands.
    pub fn conclude(&mut self, id: RunId, outcome: Outcome, details: String, now: Time) {
        self.advance_run(id, RunStep::Conclude(outcome, details), now);
    }

    /// Fails a run as [`Self::conclude`] does, and says what is to blame.
    pub fn blame(&mut self, id: RunId, blame: Blame, details: String, now: Time) {
        if self.runs.unfinished(id).is_ok() {
            self.runs.set_blame(id, blame);
            self.conclude(id, Outcome::Failed, details, now);
        }
    }

    /// Fails a run for a cause outside it, which costs a campaign no retry.
    pub fn interrupt(&mut self, id: RunId, cause: &str, now: Time) {
        self.blame(id, Blame::Interruption, format!("interrupted: {cause}"), now);
    }

    /// The run has done the rounds that its search has asked for so far.
    pub fn pause(&mut self, id: RunId, round: u32, now: Time) {
        let is_asked = |run: &RunRecord| run.options.execution.pause_after == Some(round);
        if self.runs.unfinished(id).is_ok_and(is_asked) {
            let recovery = self.runs.recovery_mut(id);
            recovery.paused_after = Some(round);
            let mut details = format!("it paused after round {round}");
            if recovery.progress < round || recovery.obstacle.is_some() {
                let cause =
                    recovery.obstacle.as_ref().map(|it| format!(" ({it})")).unwrap_or_default();
                details +=
                    &format!("; it takes no checkpoints{cause}, so going on repeats its rounds");
            }
            self.advance_run(id, RunStep::Stop(details), now);
        }
    }

    pub fn stop(&mut self, id: RunId, now: Time) -> Result<(), Refusal> {
        if let Some(outcome) = self.runs.get(id).ok_or(Refusal::NotRunning(id))?.outcome() {
            return Err(Refusal::AlreadyFinished(id, outcome));
        }
        self.advance_run(id, RunStep::Stop("an operator stopped it".to_owned()), now);
        Ok(())
    }

    /// A run that ends with this step lets go of its messages and its nodes.
    pub(super) fn advance_run(&mut self, id: RunId, step: RunStep, now: Time) {
        if self.runs.advance(id, step, &mut self.cx, now) && self.runs.unfinished(id).is_err() {
            self.messages.abandon(id, &self.nodes, &self.runs, &mut self.cx, now);
            self.release_nodes(id, now);
            self.nodes.forget_decisions_on(id);
            self.cx.wake(Topic::Proposals);
        }
    }

    fn release_nodes(&mut self, run: RunId, now: Time) {
        let cause = Actor::Server.because("its run has ended");
        for node in self.nodes.release_from(run) {
            self.refresh_node(node, cause, now);
            self.cx.wake(Topic::Orders(node));
        }
        // One of Umbel's own nodes may have left the run earlier, and still has workers for it.
        for node in
            self.nodes.listed().filter(|node| node.record.supervision == Supervision::Native)
        {
            self.cx.wake(Topic::Orders(node.record.id));
        }
    }
}

/// The log.
impl State {
    /// Adds text that the ServerApp pushed.
    pub fn append_log(&mut self, id: RunId, text: String, now: Time) {
        self.runs.append_pushed(id, text, &mut self.cx, now);
    }

    /// Adds the text at `bytes` of a launched ServerApp's output file. A repeat adds nothing.
    pub fn append_output(&mut self, id: RunId, bytes: Range<u64>, text: String, now: Time) {
        self.runs.append_output(id, bytes, text, &mut self.cx, now);
    }

    /// Where to read on in a launched ServerApp's output file, while its log takes more.
    pub fn output_wanted_from(&self, id: RunId) -> Option<u64> {
        self.runs
            .get(id)
            .filter(|run| run.log_bytes <= self.settings().limits.log_bytes)?
            .output_offset
    }

    /// Writes a line of Umbel's own into the log of a run that is still in memory.
    pub fn remark(&mut self, id: RunId, text: &str, now: Time) {
        if self.runs.get(id).is_some() {
            self.runs.tell(id, text, &mut self.cx, now);
        }
    }

    /// Like [`Self::remark`], and shows the text beside the run's result, in its campaign too.
    pub fn warn(&mut self, id: RunId, text: &str, now: Time) {
        if self.runs.warn(id, text, &mut self.cx, now)
            && let Some(run) = self.runs.get(id)
        {
            self.campaigns.update_caveats(run, now);
        }
    }

    /// `reason` says why the launcher chose this environment, where it had a choice.
    pub fn note_environment(
        &mut self,
        id: RunId,
        environment: Environment,
        reason: Option<&str>,
        now: Time,
    ) {
        if self.runs.unfinished(id).is_err() {
            return;
        }
        if let Some(reason) = reason {
            let Environment { name, release } = &environment;
            let release = release.as_deref().unwrap_or("of unknown release");
            self.remark(
                id,
                &format!("using environment {name} with flwr {release}: {reason}"),
                now,
            );
        }
        let expected =
            self.runs.get(id).and_then(|run| self.campaigns.fingerprint_of(run)?.flwr.clone());
        if let (Some(expected), Some(used)) = (expected, &environment.release)
            && expected != *used
        {
            self.warn(
                id,
                &format!("it ran on flwr {used}, and its fingerprint has {expected}"),
                now,
            );
        }
        self.runs.set_environment(id, environment);
    }
}

/// Deadlines.
impl State {
    pub(super) fn check_runs(&mut self, now: Time) {
        let mut awaits_any = None;
        for id in self.runs.iter().map(|run| run.id).collect::<Vec<_>>() {
            if let Some(run) = self.runs.get(id).filter(|run| run.phase == Phase::Pending) {
                let is_waiting = !self.nodes.sites_awaited(run, &self.cx, now).is_empty();
                self.runs.note_site_wait(id, is_waiting, now);
                self.fail_if_refused(id, now);
            }
            if self
                .runs
                .get(id)
                .is_some_and(|run| self.nodes.hold_back(run, &mut awaits_any, &self.cx, now))
            {
                self.runs.activity_mut(id).last_held_back = now;
            }
            self.check_run(id, now);
        }
    }

    fn check_run(&mut self, id: RunId, now: Time) {
        let Some(run) = self.runs.get(id) else { return };
        if let Some(at) = run.finished_at() {
            if now.since(at) > RETIRE_AFTER {
                self.runs.retire(id);
            }
        } else if let Some((blame, details)) = run.disqualification() {
            self.blame(id, blame, details, now);
        } else if run.phase == Phase::Pending
            && let Some(details) = self.placement_overdue(run, now)
        {
            self.blame(id, Blame::Placement, details, now);
        } else if run.phase == Phase::Pending
            && let Some(lack) = self.lack_to_refuse(run, now)
        {
            let _ = self.refuse_to_go_on(id, &lack, now);
        } else if self.runs.is_left_incomplete(id, &self.cx, now) {
            self.warn(id, "its log and outputs may be incomplete: its executor went silent", now);
            self.conclude(id, Outcome::Completed, String::new(), now);
        } else if let Some(details) = self.runs.overdue(id, &self.cx, now) {
            self.advance_run(id, RunStep::TimeOut(details), now);
        } else {
            if !run.is_running() {
                self.cx.wake(Topic::Queue);
            }
            self.report_wait(id, now);
        }
    }

    /// The deadline counts from the submission or the sites' last decision, but nodes get time to
    /// find a restarted server.
    fn placement_overdue(&self, run: &RunRecord, now: Time) -> Option<String> {
        let placement = &run.options.placement;
        let wait = placement.wait.map_or(Some(USUAL_WAIT), |limit| limit.0)?;
        let grace = wait.min(self.cx.settings.restart_grace);
        if run.is_simulation()
            || now.since(run.awaits_nodes_since(now)) <= wait
            || self.cx.uptime_since(run.submitted_at, now) <= grace
        {
            return None;
        }
        let shortfall = self.explain().describe_lack(run, now)?;
        Some(format!("its nodes did not come within {}: {shortfall}", HumanDuration(wait)))
    }

    /// Writes what the run waits for into its log, each time that the wait has doubled.
    fn report_wait(&mut self, id: RunId, now: Time) {
        if now < self.runs.activity(id).report_at {
            return;
        }
        let usual = self.settings().report_after;
        let is_pending = self.runs.get(id).is_some_and(|run| run.phase == Phase::Pending);
        let threshold = if is_pending { usual.min(FIRST_REPORT) } else { usual };
        let Some(wait) = self.explain().wait(id, now) else { return };
        let age = now.since(wait.since);
        self.runs.activity_mut(id).report_at = if age < threshold {
            wait.since + threshold
        } else {
            self.remark(id, &wait.text, now);
            now + age.min(RAREST_REPORT).max(usual).max(FIRST_REPORT)
        };
    }
}
