//! Runs, from their submission to their end.

pub(crate) mod evidence;
mod log;
pub(crate) mod options;
pub(crate) mod record;
pub(crate) mod recovery;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    mem,
    num::NonZeroU32,
    time::Duration,
};

use crate::{
    Actor, App, Blame, Changes, Claim, Claimant, ClockStep, Environment, EventKind, HumanDuration,
    Incident, LogEntry, NodeId, Outcome, Phase, Placement, Refusal, RunConfig, RunId, RunOptions,
    RunRecord, Showing, Subject, Time, TokenHash, Topic,
    context::{About, Context},
    table::Table,
};

/// A SuperExec's claim is offered again after this long without a call from its ServerApp.
const CLAIM_AGAIN: Duration = Duration::from_secs(30);
/// A `server_fn` app asks for the first before it trains, and the runner for the second before it
/// resumes. Their replies are no work of the run's.
const PRELIMINARIES: [&str; 2] = ["get_parameters", "resume"];
const MOST_CLAIMS: usize = 3;
/// How long a launched ServerApp gets to exit after it has reported a failure.
const EXIT_WAIT: Duration = Duration::from_secs(10);
/// How long `umbel executor` may be silent while it stores the results of a completed run.
const STORING_WAIT: Duration = Duration::from_mins(10);

#[derive(Clone, Debug)]
pub struct NewRun {
    pub id: RunId,
    pub app: App,
    pub config: RunConfig,
    pub options: RunOptions,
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

/// What can happen to a run.
pub(crate) enum RunStep {
    Claim(Claimant),
    /// The launcher claimed the run and never started its ServerApp.
    Unclaim,
    /// The ServerApp fetches its input.
    Start,
    /// The ServerApp reports how it ended.
    Report(Outcome, String),
    /// The server has seen the run end. What the ServerApp has reported stands.
    Conclude(Outcome, String),
    /// A deadline has passed.
    TimeOut(String),
    Stop(String),
}

impl RunRecord {
    /// The legal moves of a run. Returns its next phase and who brings that about, or `None` if the
    /// step does not apply in the present phase.
    fn after(&self, step: RunStep, at: Time) -> Option<(Phase, Actor)> {
        use Outcome::*;
        use Phase::*;
        use RunStep::*;
        let end = |outcome, details| Finished { outcome, details, at };
        // The launcher or `umbel executor` still has to see the process exit and to store its results.
        let is_launched = self.claimed_by(Claimant::Launcher) || self.output_offset.is_some();
        Some(match (&self.phase, step) {
            (Pending, Claim(Claimant::Launcher)) => (Starting, Actor::Server),
            (Pending, Claim(Claimant::Executor)) => (Starting, Actor::Executor),
            (Pending, Unclaim | Start | Report(..)) => return None,

            (Starting, Start) => (Running, Actor::App),
            (Starting, Unclaim) => (Pending, Actor::Server),
            (Starting, Report(_, details)) => {
                let details =
                    format!("the ServerApp ended before it had fetched its input. {details}");
                (end(Failed, details), Actor::App)
            }
            (Starting, Claim(_)) => return None,

            (Running, Report(Failed, details)) if is_launched => {
                (Failing { details, at }, Actor::App)
            }
            (Running, Report(Completed, details)) if is_launched => {
                (Completing { details }, Actor::App)
            }
            (Running, Report(outcome, details)) => (end(outcome, details), Actor::App),
            (Running, Claim(_) | Unclaim | Start) => return None,

            (Pending | Starting | Running, Conclude(outcome, details)) => {
                (end(outcome, details), Actor::Server)
            }
            (Pending | Starting | Running | Failing { .. }, TimeOut(details)) => {
                (end(Failed, details), Actor::Server)
            }
            (Pending | Starting | Running | Failing { .. } | Completing { .. }, Stop(details)) => {
                (end(Stopped, details), Actor::Operator)
            }

            (Failing { details: reported, .. }, Conclude(_, details)) => {
                let details = format!("{}; {details}", reported.trim_end_matches(['.', '\n']));
                (end(Failed, details), Actor::Server)
            }
            (Failing { .. }, Claim(_) | Unclaim | Start | Report(..)) => return None,

            (Completing { details }, Conclude(..)) => (end(Completed, details.clone()), Actor::App),
            (Completing { .. }, Claim(_) | Unclaim | Start | Report(..) | TimeOut(_)) => {
                return None;
            }

            (
                Finished { .. },
                Claim(_) | Unclaim | Start | Report(..) | Conclude(..) | TimeOut(_) | Stop(_),
            ) => return None,
        })
    }
}

/// What this server process has seen of a run's ServerApp.
#[derive(Clone, Debug, Default)]
pub(crate) struct AppActivity {
    pub last_call: Option<Time>,
    /// When the ServerApp last asked for nodes, and how many it was shown.
    pub last_listing: Option<(Time, usize)>,
    /// When it last sent, uploaded or collected something.
    pub last_progress: Time,
    /// When it last showed that it polls for replies rather than waits for all of them.
    pub last_poll: Option<Time>,
    /// When it was last kept pending by nodes that were not free.
    pub last_held_back: Time,
    /// When to look next whether its wait is worth a line in its log.
    pub report_at: Time,
    pub shared: evidence::SharedBytes,
    /// The real nodes and groups that have sent a usable reply.
    pub repliers: BTreeSet<NodeId>,
    /// Of a simulation, after the time at which it told them.
    pub pool_waits: Option<(Time, crate::PoolWaits)>,
}

struct LiveRun {
    record: RunRecord,
    activity: AppActivity,
}

/// The runs that have not ended, or have ended a moment ago.
#[derive(Default)]
pub struct Runs {
    runs: Table<RunId, LiveRun>,
    tokens: BTreeMap<TokenHash, RunId>,
    // These wait for the next commit.
    new_logs: Vec<LogEntry>,
    new_node_logs: Vec<evidence::NodeLogRecord>,
    new_platforms: BTreeMap<(RunId, Option<String>, u32), evidence::PlatformRecord>,
    retired: Vec<RunRecord>,
}

impl Runs {
    pub fn get(&self, id: RunId) -> Option<&RunRecord> {
        self.runs.get(&id).map(|run| &run.record)
    }

    pub fn iter(&self) -> impl Iterator<Item = &RunRecord> {
        self.runs.values().map(|run| &run.record)
    }

    pub fn running(&self, id: RunId) -> Result<&RunRecord, Refusal> {
        self.get(id).filter(|run| run.is_running()).ok_or(Refusal::NotRunning(id))
    }

    pub fn unfinished(&self, id: RunId) -> Result<&RunRecord, Refusal> {
        self.get(id).filter(|run| run.outcome().is_none()).ok_or(Refusal::NotRunning(id))
    }

    /// The run that a ServerApp's token belongs to.
    pub fn of_token(&self, token: TokenHash) -> Option<RunId> {
        self.tokens.get(&token).copied()
    }

    pub(crate) fn is_running(&self, id: RunId) -> bool {
        self.running(id).is_ok()
    }

    pub(crate) fn activity(&self, id: RunId) -> &AppActivity {
        &self.runs[&id].activity
    }

    pub(crate) fn activity_mut(&mut self, id: RunId) -> &mut AppActivity {
        &mut self.runs.volatile(id).activity
    }

    fn edit(&mut self, id: RunId) -> &mut RunRecord {
        &mut self.runs.edit(id).record
    }

    pub(crate) fn add(&mut self, new: NewRun, owner: Option<String>, cx: &mut Context, now: Time) {
        let NewRun { id, app, config, options } = new;
        let cause = format!("{} {} was submitted", app.name, app.version);
        let record = RunRecord {
            id,
            app,
            config,
            options,
            job: cx.settings.job.clone(),
            owner,
            submitted_at: now,
            ..RunRecord::default()
        };
        let activity = AppActivity { last_progress: now, report_at: now, ..AppActivity::default() };
        self.runs.insert(id, LiveRun { record, activity });
        self.record_status(id, Actor::Operator, &cause, cx, now);
        cx.wake(Topic::Queue);
    }

    /// Makes the move if it is legal, and returns whether it was.
    pub(crate) fn advance(
        &mut self,
        id: RunId,
        step: RunStep,
        cx: &mut Context,
        now: Time,
    ) -> bool {
        let Some((phase, actor)) = self.get(id).and_then(|run| run.after(step, now)) else {
            return false;
        };
        let cause = match phase {
            Phase::Finished { outcome, details, .. } => {
                self.finish(id, outcome, details, actor, cx, now);
                return true;
            }
            // Users see these two as running, so there is no event.
            Phase::Failing { .. } | Phase::Completing { .. } => None,
            Phase::Pending => {
                Some("the server was interrupted before it had started the ServerApp")
            }
            Phase::Starting if actor == Actor::Executor => Some("a SuperExec claimed it"),
            Phase::Starting => Some("Umbel is starting its ServerApp"),
            Phase::Running => Some("its ServerApp called in"),
        };
        self.enter(id, phase, cx, now);
        cause.inspect(|cause| self.record_status(id, actor, cause, cx, now));
        true
    }

    fn finish(
        &mut self,
        id: RunId,
        outcome: Outcome,
        details: String,
        actor: Actor,
        cx: &mut Context,
        now: Time,
    ) {
        self.note_end_of_work(id, outcome, cx, now);
        let record = self.edit(id);
        let (outcome, details) =
            match record.hidden_failure().filter(|_| outcome == Outcome::Completed) {
                Some(details) => (Outcome::Failed, details),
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
                self.tell(id, &format!("run completed, but short: {loss}"), cx, now);
            }
            _ => self.tell(id, &format!("run {outcome}: {cause}"), cx, now),
        }
        self.enter(id, Phase::Finished { outcome, details, at: now }, cx, now);
        self.record_status(id, actor, &cause, cx, now);
        cx.wake(Topic::Log(id));
    }

    fn enter(&mut self, id: RunId, phase: Phase, cx: &mut Context, now: Time) {
        self.edit(id).phase = phase;
        self.note_progress(id, cx, now);
        cx.wake(Topic::Run(id));
    }

    fn record_status(&self, id: RunId, actor: Actor, cause: &str, cx: &mut Context, now: Time) {
        let kind = EventKind::Run(self.runs[&id].record.status());
        let about = About { subject: Subject::Run, run: Some(id), node: None };
        cx.event(about, kind, actor.because(cause), now);
    }

    /// Whatever the run waits for next counts as a new wait.
    pub(crate) fn note_progress(&mut self, id: RunId, cx: &Context, now: Time) {
        let activity = self.activity_mut(id);
        activity.last_progress = now;
        activity.report_at = activity.report_at.min(now + cx.settings.report_after);
    }

    /// Whether a SuperExec claimed the run so long ago, with no call since, that the answer to its
    /// claim has probably been lost.
    pub(crate) fn is_offered_again(run: &RunRecord, cx: &Context, now: Time) -> bool {
        run.phase == Phase::Starting
            && run.claim.as_ref().is_some_and(|claim| {
                claim.by == Claimant::Executor
                    && !claim.called_in
                    && claim.tokens.len() < MOST_CLAIMS
                    && cx.uptime_since(claim.at, now) > CLAIM_AGAIN * claim.tokens.len() as u32
            })
    }

    /// Returns whether this is the run's first claim.
    pub(crate) fn claim(
        &mut self,
        id: RunId,
        by: Claimant,
        token: TokenHash,
        cx: &mut Context,
        now: Time,
    ) -> bool {
        self.tokens.insert(token, id);
        let record = self.edit(id);
        if let Some(claim) = &mut record.claim {
            claim.tokens.push(token);
            let cause = "a SuperExec claimed it again, since no ServerApp had called in";
            self.record_status(id, Actor::Executor, cause, cx, now);
            return false;
        }
        record.claim =
            Some(Claim { by, at: now, tokens: vec![token], called_in: false, tokenless: false });
        if by == Claimant::Launcher {
            record.output_offset.get_or_insert(0);
        }
        self.advance(id, RunStep::Claim(by), cx, now)
    }

    /// Puts a starting run back in the queue, and returns whether it did.
    pub(crate) fn unclaim(&mut self, id: RunId, cx: &mut Context, now: Time) -> bool {
        let is_pending = self.advance(id, RunStep::Unclaim, cx, now);
        if is_pending {
            self.revoke_tokens(id);
            self.edit(id).claim = None;
            cx.wake(Topic::Queue);
        }
        is_pending
    }

    fn revoke_tokens(&mut self, id: RunId) {
        for token in self.runs[&id].record.claim.iter().flat_map(|claim| &claim.tokens) {
            self.tokens.remove(token);
        }
    }

    /// The run of a calling ServerApp, which may have ended a moment ago. Renews its lease.
    pub(crate) fn admit_app(&mut self, proof: AppProof, now: Time) -> Result<RunId, Refusal> {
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
                let claim = self.get(id).ok_or(Refusal::NotRunning(id))?.claim.as_ref();
                let is_private = matches!(proof, AppProof::Private(_));
                if !claim.is_some_and(|c| c.tokenless && (is_private || c.by == Claimant::Executor))
                {
                    return Err(Refusal::NotYourRun(id));
                }
                id
            }
        };
        self.activity_mut(id).last_call = Some(now);
        Ok(id)
    }

    pub(crate) fn start(&mut self, id: RunId, showing: Showing, cx: &mut Context, now: Time) {
        if self.advance(id, RunStep::Start, cx, now) {
            let record = self.edit(id);
            record.started_at = Some(now);
            record.claim.iter_mut().for_each(|claim| claim.tokenless = showing == Showing::RunOnly);
        }
    }

    pub(crate) fn set_blame(&mut self, id: RunId, blame: Blame) {
        self.edit(id).blame = Some(blame);
    }

    pub(crate) fn set_environment(&mut self, id: RunId, environment: Environment) {
        self.edit(id).environment = Some(environment);
    }

    /// Keeps the largest number of nodes that the run has had.
    pub(crate) fn note_node_count(&mut self, id: RunId, count: usize) {
        if count > self.runs[&id].record.nodes as usize {
            self.edit(id).nodes = count as u32;
        }
    }

    /// Gives the run's next message its number.
    pub(crate) fn count_message(&mut self, id: RunId) -> u64 {
        let record = self.edit(id);
        record.messages += 1;
        record.messages - 1
    }

    /// For a simulation, which numbers its messages itself.
    pub(crate) fn note_message(&mut self, id: RunId, seq: u64) {
        let record = self.edit(id);
        record.messages = record.messages.max(seq.saturating_add(1));
    }

    /// Returns how many batches of this message type the run has sent, with this one.
    pub(crate) fn count_batch(&mut self, id: RunId, message_type: &str) -> u32 {
        let batches = self.edit(id).batches.entry(message_type.to_owned()).or_default();
        *batches = batches.saturating_add(1);
        *batches
    }

    /// The run has lost a node, a reply, or the state that it kept on a node.
    pub(crate) fn mark_short(
        &mut self,
        id: RunId,
        node: Option<NodeId>,
        loss: &str,
        cx: &mut Context,
        now: Time,
    ) {
        self.edit(id).short.get_or_insert_with(|| loss.to_owned());
        let kind = EventKind::Incident(Incident::Short);
        let about = About { subject: Subject::Run, run: Some(id), node };
        cx.event(about, kind, Actor::Server.because(loss), now);
        self.tell(id, loss, cx, now);
    }

    /// Counts an error that a ClientApp answers with, and keeps the first.
    pub(crate) fn note_client_error(&mut self, id: RunId, text: String) {
        let record = self.edit(id);
        record.error_replies += 1;
        record.client_error.get_or_insert(text);
    }

    pub(crate) fn note_usable_reply(&mut self, id: RunId, message_type: &str) {
        if !PRELIMINARIES.contains(&message_type) && !self.runs[&id].record.has_usable_reply {
            self.edit(id).has_usable_reply = true;
        }
    }

    pub(crate) fn set_fingerprint(&mut self, id: RunId, fingerprint: String) {
        if self.runs[&id].record.options.fingerprint.as_ref() != Some(&fingerprint) {
            self.edit(id).options.fingerprint = Some(fingerprint);
        }
    }

    pub(crate) fn set_absent(&mut self, id: RunId, names: Vec<String>) {
        self.edit(id).absent = names;
    }

    pub(crate) fn expect_output(&mut self, id: RunId) {
        self.edit(id).output_offset = Some(0);
    }

    pub(crate) fn set_report_offset(&mut self, id: RunId, offset: u64) {
        self.edit(id).report_offset = Some(offset);
    }

    /// Lowers the number of nodes that pending attempts wait for unasked, to the number that is left.
    pub(crate) fn expect_at_most(&mut self, left: impl Fn(&Placement) -> u32) {
        let waiting =
            self.iter().filter(|run| run.phase == Phase::Pending && run.options.awaits_known_nodes);
        for id in waiting.map(|run| run.id).collect::<Vec<_>>() {
            let placement = &mut self.edit(id).options.placement;
            let left = NonZeroU32::new(left(placement)).unwrap_or(NonZeroU32::MIN);
            placement.min_nodes = placement.min_nodes.map(|least| least.min(left));
        }
    }

    /// Whether its ServerApp has reported success, and the executor that was to store its results
    /// seems to be gone.
    pub(crate) fn is_left_incomplete(&self, id: RunId, cx: &Context, now: Time) -> bool {
        let LiveRun { record, activity } = &self.runs[&id];
        matches!(record.phase, Phase::Completing { .. })
            && record.claimed_by(Claimant::Executor)
            && cx.uptime_since(activity.last_call.unwrap_or_default(), now) > STORING_WAIT
    }

    /// Says which deadline the run has missed, if any.
    pub(crate) fn overdue(&self, id: RunId, cx: &Context, now: Time) -> Option<String> {
        let LiveRun { record, activity } = &self.runs[&id];
        match &record.phase {
            Phase::Pending => {
                let limit = cx.exceeded(record.submitted_at, cx.settings.claim_timeout, now)?;
                // Time spent waiting for nodes is not the SuperExec's fault.
                cx.exceeded(activity.last_held_back, cx.settings.claim_timeout, now)?;
                Some(format!("no SuperExec claimed it within {limit}"))
            }
            Phase::Starting => {
                let limit =
                    cx.exceeded(record.claim.as_ref()?.at, cx.settings.start_timeout, now)?;
                Some(format!("its ServerApp did not call in within {limit} of being started"))
            }
            Phase::Running => match activity.last_call {
                Some(last_call) => {
                    let limit = cx.exceeded(last_call, cx.settings.app_timeout, now)?;
                    Some(format!(
                        "its ServerApp has not called for {limit}: it died, froze or was cut off"
                    ))
                }
                None => {
                    let limit = cx.settings.app_timeout.map(|t| t.max(cx.settings.restart_grace));
                    let is_outside = record.claimed_by(Claimant::Executor);
                    let short = cx.outage.short_wait(&cx.settings).filter(|_| is_outside);
                    short
                        .and_then(|(since, wait)| cx.exceeded(since, Some(wait), now))
                        .or_else(|| cx.exceeded(cx.started_at, limit, now))?;
                    let limit = HumanDuration(now.since(cx.started_at));
                    let silence = format!(
                        "its ServerApp has not called in the {limit} since the server restarted"
                    );
                    Some(match is_outside {
                        true => format!("result lost: {silence}; it may have ended meanwhile"),
                        false => silence,
                    })
                }
            },
            Phase::Failing { details, at } => {
                cx.exceeded(*at, Some(EXIT_WAIT), now).map(|_| details.clone())
            }
            Phase::Completing { .. } | Phase::Finished { .. } => None,
        }
    }

    pub(crate) fn follow_clock(&mut self, step: ClockStep) {
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            let LiveRun { record, activity: app } = self.runs.edit(id);
            if let Phase::Failing { at, .. } | Phase::Finished { at, .. } = &mut record.phase {
                step.apply([at]);
            }
            step.apply(record.claim.iter_mut().map(|claim| &mut claim.at));
            step.apply([&mut record.submitted_at].into_iter().chain(&mut record.started_at));
            step.apply([&mut app.last_progress, &mut app.last_held_back, &mut app.report_at]);
            step.apply([&mut app.last_call, &mut app.last_poll].into_iter().flatten());
            step.apply(app.last_listing.iter_mut().map(|(at, _)| at));
        }
    }

    /// Drops a finished run from memory.
    pub(crate) fn retire(&mut self, id: RunId) {
        self.revoke_tokens(id);
        if let Some(LiveRun { record, .. }) = self.runs.remove(id) {
            self.retired.push(RunRecord { retired: true, ..record });
        }
    }
}

/// From the store and back to it.
impl Runs {
    pub(crate) fn restore(records: Vec<RunRecord>, cx: &Context, now: Time) -> Self {
        let mut tokens = BTreeMap::new();
        let runs = records.into_iter().map(|record| {
            let own = record.claim.iter().flat_map(|claim| &claim.tokens);
            tokens.extend(own.map(|&token| (token, record.id)));
            let report_at = now + cx.settings.report_after;
            let activity = AppActivity { last_progress: now, report_at, ..AppActivity::default() };
            (record.id, LiveRun { record, activity })
        });
        Self { runs: runs.collect(), tokens, ..Self::default() }
    }

    pub(crate) fn keep_activity_of(&mut self, old: &Self) {
        for (&id, run) in old.runs.iter() {
            if self.runs.contains_key(&id) {
                *self.activity_mut(id) = run.activity.clone();
            }
        }
    }

    pub(crate) fn indexes(&self) -> impl Debug + PartialEq {
        &self.tokens
    }

    pub(crate) fn has_changes(&self) -> bool {
        self.runs.is_dirty() || !self.new_node_logs.is_empty() || !self.new_platforms.is_empty()
    }

    pub(crate) fn take_changes(&mut self, changes: &mut Changes) {
        changes.logs = mem::take(&mut self.new_logs);
        changes.node_logs = mem::take(&mut self.new_node_logs);
        changes.platforms = mem::take(&mut self.new_platforms).into_values().collect();
        changes.runs = mem::take(&mut self.retired);
        changes
            .runs
            .extend(self.runs.take_dirty().filter_map(|(_, run)| Some(run?.record.clone())));
    }
}
