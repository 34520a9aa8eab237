//! Runs are submitted, claimed, started and ended.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    Actor, App, Blame, Claim, Claimant, Config, Outcome, Phase, Refusal, RunId, RunRecord, State,
    Terms, Time, TokenHash, Topic,
    run::{Run, RunPulse},
};

/// A SuperExec's claim is offered again after this long without a call from its ServerApp.
const CLAIM_AGAIN: Duration = Duration::from_secs(30);
const MOST_CLAIMS: usize = 3;

#[derive(Clone, Debug)]
pub struct NewRun {
    pub id: RunId,
    pub app: App,
    pub config: Config,
}

/// How a ServerApp's call shows which run it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppProof {
    Token(TokenHash),
    /// It only names the run, on a shared listener.
    Named(RunId),
    /// It names the run on the private listener of that run.
    Private(RunId),
}

impl State {
    pub fn submit(&mut self, new: NewRun, now: Time) {
        self.enqueue_run(new, Terms::default(), self.acting.clone(), now);
    }

    pub fn submit_on(&mut self, new: NewRun, mut terms: Terms, now: Time) -> Result<(), Refusal> {
        self.require_open_federation(&terms.placement)?;
        terms.execution = self.complete(terms.execution, terms.placement.federation.as_deref());
        self.enqueue_run(new, terms, self.acting.clone(), now);
        Ok(())
    }

    pub(crate) fn enqueue_run(
        &mut self,
        new: NewRun,
        terms: Terms,
        owner: Option<String>,
        now: Time,
    ) {
        let NewRun { id, app, config } = new;
        let cause = format!("{} {} was submitted", app.name, app.version);
        let record = RunRecord {
            id,
            app,
            config,
            terms,
            job: self.settings.job.clone(),
            environment: None,
            phase: Phase::Pending,
            claim: None,
            owner,
            log_bytes: 0,
            output_offset: None,
            warning: None,
            submitted_at: now,
            started_at: None,
            short: None,
            client_error: None,
            blame: None,
            nodes: 0,
            messages: 0,
            batches: BTreeMap::new(),
            logged_at: Time::default(),
            retired: false,
        };
        let pulse = RunPulse { last_progress: now, report_at: now, ..RunPulse::default() };
        self.runs.insert(id, Run { record, pulse });
        self.run_event(id, "pending", &cause, Actor::Operator, now);
        self.wake(Topic::Queue);
    }

    /// The runs that may be claimed now, oldest first.
    pub fn claimable(&self, now: Time) -> Vec<RunId> {
        let mut awaits_nodes = None;
        let mut runs: Vec<_> = (self.runs())
            .filter(|run| match (&run.phase, &run.claim) {
                (Phase::Pending, _) => !self.is_held_back(run, &mut awaits_nodes, now),
                (Phase::Starting, Some(claim)) => {
                    claim.by == Claimant::Executor
                        && !claim.called_in
                        && claim.tokens.len() < MOST_CLAIMS
                        && self.charged(claim.at, now) > CLAIM_AGAIN * claim.tokens.len() as u32
                }
                _ => false,
            })
            .collect();
        runs.sort_by_key(|run| run.submitted_at);
        runs.into_iter().map(|run| run.id).collect()
    }

    /// Whether the run is pending and waits for nodes. `awaits_nodes` keeps the look at all nodes
    /// from one run to the next.
    pub(crate) fn is_held_back(
        &self,
        run: &RunRecord,
        awaits_nodes: &mut Option<bool>,
        now: Time,
    ) -> bool {
        let placement = &run.terms.placement;
        let is_patient = self.charged(run.submitted_at, now) <= self.settings.linger_timeout;
        let awaits = || self.awaited(placement, now).next().is_some();
        match run.phase {
            _ if run.is_simulation() => false,
            Phase::Pending if placement.is_anywhere() => {
                is_patient && *awaits_nodes.get_or_insert_with(awaits)
            }
            Phase::Pending if self.shortfall(placement, now).is_some() => true,
            Phase::Pending => self.minimum(placement).is_none() && is_patient && awaits(),
            _ => false,
        }
    }

    /// Claims the named run, or else the oldest. `None` if it cannot be claimed now.
    pub fn claim(
        &mut self,
        wanted: Option<RunId>,
        by: Claimant,
        token: TokenHash,
        now: Time,
    ) -> Option<RunId> {
        let id = self.claimable(now).into_iter().find(|&id| {
            let is_free = by == Claimant::Executor || self.runs[&id].record.claim.is_none();
            is_free && wanted.is_none_or(|wanted| wanted == id)
        })?;
        self.tokens.insert(token, id);
        let record = &mut self.runs.edit(id).record;
        if let Some(claim) = &mut record.claim {
            claim.tokens.push(token);
            let cause = "a SuperExec claimed it again, since no ServerApp had called in";
            self.run_event(id, "starting", cause, Actor::Executor, now);
            return Some(id);
        }
        record.claim =
            Some(Claim { by, at: now, tokens: vec![token], called_in: false, tokenless: false });
        match by {
            Claimant::Launcher => {
                record.output_offset.get_or_insert(0);
                self.enter(
                    id,
                    Phase::Starting,
                    "Umbel is starting its ServerApp",
                    Actor::Server,
                    now,
                );
            }
            Claimant::Executor => {
                self.enter(id, Phase::Starting, "a SuperExec claimed it", Actor::Executor, now);
            }
        }
        if !self.runs[&id].record.is_simulation() {
            self.call_the_roll(id, now);
        }
        Some(id)
    }

    fn call_the_roll(&mut self, id: RunId, now: Time) {
        self.seat_available(id, now);
        let absentees = self.absentees(id, now);
        if !absentees.is_empty() {
            let line = format!("starting without {}", self.name_all(&absentees));
            self.tell(id, &line, now);
        }
    }

    /// Puts back a run whose ServerApp the launcher never started.
    pub fn unclaim(&mut self, id: RunId, now: Time) {
        if self.run(id).is_some_and(|run| run.phase == Phase::Starting) {
            self.revoke_tokens(id);
            self.runs.edit(id).record.claim = None;
            self.dismiss(id, now);
            let cause = "the server was interrupted before it had started the ServerApp";
            self.enter(id, Phase::Pending, cause, Actor::Server, now);
            self.wake(Topic::Queue);
        }
    }

    pub(crate) fn revoke_tokens(&mut self, id: RunId) {
        for token in self.runs[&id].record.claim.iter().flat_map(|claim| &claim.tokens) {
            self.tokens.remove(token);
        }
    }

    /// The run of a calling ServerApp, which may have ended a moment ago. Renews its lease.
    pub fn admit_app(&mut self, proof: AppProof, now: Time) -> Result<RunId, Refusal> {
        let id = match proof {
            AppProof::Token(token) => {
                let id = *self.tokens.get(&token).ok_or(Refusal::UnknownToken)?;
                if self.runs[&id].record.claim.as_ref().is_some_and(|claim| !claim.called_in) {
                    self.revoke_tokens(id);
                    self.tokens.insert(token, id);
                    if let Some(claim) = &mut self.runs.edit(id).record.claim {
                        (claim.tokens, claim.called_in) = (vec![token], true);
                    }
                }
                id
            }
            AppProof::Named(id) | AppProof::Private(id) => {
                let claim = self.run(id).ok_or(Refusal::NotRunning(id))?.claim.as_ref();
                let is_private = matches!(proof, AppProof::Private(_));
                if !claim.is_some_and(|c| c.tokenless && (is_private || c.by == Claimant::Executor))
                {
                    return Err(Refusal::NotYourRun(id));
                }
                id
            }
        };
        self.runs.volatile(id).pulse.last_call = Some(now);
        Ok(id)
    }

    pub fn require_running(&self, id: RunId) -> Result<&RunRecord, Refusal> {
        self.run(id).filter(|run| run.is_running()).ok_or(Refusal::NotRunning(id))
    }

    pub fn require_unfinished(&self, id: RunId) -> Result<&RunRecord, Refusal> {
        self.run(id).filter(|run| run.outcome().is_none()).ok_or(Refusal::NotRunning(id))
    }

    /// The ServerApp fetches its input. `tokenless` says that its later calls will only name the run.
    pub fn start(&mut self, id: RunId, tokenless: bool, now: Time) -> Result<&RunRecord, Refusal> {
        if self.require_unfinished(id)?.phase == Phase::Starting {
            let record = &mut self.runs.edit(id).record;
            record.started_at = Some(now);
            record.claim.iter_mut().for_each(|claim| claim.tokenless = tokenless);
            self.enter(id, Phase::Running, "its ServerApp called in", Actor::App, now);
        }
        self.require_running(id)
    }

    /// The ServerApp reports how it ended. The first report counts.
    pub fn report(&mut self, id: RunId, outcome: Outcome, details: String, now: Time) {
        let Some(run) = self.run(id) else { return };
        match run.phase {
            Phase::Running if outcome == Outcome::Failed && run.claimed_by(Claimant::Launcher) => {
                self.runs.edit(id).record.phase = Phase::Failing { details, at: now };
            }
            Phase::Running
                if outcome == Outcome::Completed && run.claimed_by(Claimant::Launcher) =>
            {
                self.runs.edit(id).record.phase = Phase::Completing { details };
                self.note_progress(id, now);
                self.wake(Topic::Run(id));
            }
            Phase::Running => self.finish(id, outcome, details, Actor::App, now),
            Phase::Starting => {
                let details =
                    format!("the ServerApp ended before it had fetched its input. {details}");
                self.finish(id, Outcome::Failed, details, Actor::App, now);
            }
            Phase::Pending
            | Phase::Failing { .. }
            | Phase::Completing { .. }
            | Phase::Finished { .. } => {}
        }
    }

    /// The server ends a run, unless it has ended. What its app has reported stands.
    pub fn conclude(&mut self, id: RunId, outcome: Outcome, details: String, now: Time) {
        match self.run(id).map(|run| &run.phase) {
            None | Some(Phase::Finished { .. }) => {}
            Some(Phase::Failing { details: reported, .. }) => {
                let details = format!("{}; {details}", reported.trim_end_matches(['.', '\n']));
                self.finish(id, Outcome::Failed, details, Actor::Server, now);
            }
            Some(Phase::Completing { details }) => {
                self.finish(id, Outcome::Completed, details.clone(), Actor::App, now);
            }
            Some(_) => self.finish(id, outcome, details, Actor::Server, now),
        }
    }

    /// Fails a run as [`Self::conclude`] does, and says what that is put down to.
    pub fn blame(&mut self, id: RunId, blame: Blame, details: String, now: Time) {
        if self.require_unfinished(id).is_ok() {
            self.runs.edit(id).record.blame = Some(blame);
            self.conclude(id, Outcome::Failed, details, now);
        }
    }

    pub fn stop(&mut self, id: RunId, now: Time) -> Result<(), Refusal> {
        if let Some(outcome) = self.run(id).ok_or(Refusal::NotRunning(id))?.outcome() {
            return Err(Refusal::AlreadyFinished(id, outcome));
        }
        self.finish(
            id,
            Outcome::Stopped,
            "an operator stopped it".to_owned(),
            Actor::Operator,
            now,
        );
        Ok(())
    }

    pub(crate) fn finish(
        &mut self,
        id: RunId,
        outcome: Outcome,
        details: String,
        actor: Actor,
        now: Time,
    ) {
        let record = &mut self.runs.edit(id).record;
        let (outcome, details) = match record.spoiled().filter(|_| outcome == Outcome::Completed) {
            Some((_, details)) => (Outcome::Failed, details),
            None => (outcome, details),
        };
        let is_own = actor == Actor::App || matches!(record.phase, Phase::Failing { .. });
        let blame = record.blame.unwrap_or(if is_own { Blame::App } else { Blame::Infrastructure });
        record.blame = (outcome == Outcome::Failed).then_some(match blame {
            // Apps raise when replies are missing.
            Blame::App if record.short.is_some() => Blame::Infrastructure,
            other => other,
        });
        let cause = if details.is_empty() { "its ServerApp ended" } else { &details }.to_owned();
        match (outcome, &self.runs[&id].record.short) {
            (Outcome::Completed, None) if details.is_empty() => {}
            (Outcome::Completed, Some(loss)) => {
                self.tell(id, &format!("run completed, but short: {loss}"), now);
            }
            _ => self.tell(id, &format!("run {outcome}: {cause}"), now),
        }
        self.enter(id, Phase::Finished { outcome, details, at: now }, &cause, actor, now);
        self.abandon_messages(id, now);
        self.dismiss(id, now);
        self.wake(Topic::Log(id));
    }

    fn enter(&mut self, id: RunId, phase: Phase, cause: &str, actor: Actor, now: Time) {
        self.runs.edit(id).record.phase = phase;
        self.note_progress(id, now);
        self.run_event(id, self.runs[&id].record.status(), cause, actor, now);
        self.wake(Topic::Run(id));
    }

    /// Whatever the run waits for next is a new wait.
    pub(crate) fn note_progress(&mut self, id: RunId, now: Time) {
        let pulse = &mut self.runs.volatile(id).pulse;
        pulse.last_progress = now;
        pulse.report_at = pulse.report_at.min(now + self.settings.report_after);
    }
}
