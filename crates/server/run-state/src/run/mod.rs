//! Runs, from their submission to their end.

pub(crate) mod claims;
mod deadlines;
pub(crate) mod evidence;
mod log;
pub(crate) mod options;
pub(crate) mod record;
pub(crate) mod recovery;
mod steps;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    mem,
    num::NonZeroU32,
    time::Duration,
};

pub(crate) use self::steps::RunStep;
use crate::{
    Actor, App, Blame, Changes, Environment, EventKind, Incident, LogEntry, NodeId, Phase,
    Placement, Refusal, RunConfig, RunId, RunOptions, RunRecord, SiteWait, Subject, Time,
    TokenHash, Topic,
    context::{About, Context},
    table::Table,
};

/// A `server_fn` app asks for the first before it trains, and the runner for the second before it
/// resumes. Their replies are no work of the run's.
const PRELIMINARIES: [&str; 2] = ["get_parameters", "resume"];

#[derive(Clone, Debug)]
pub struct NewRun {
    pub id: RunId,
    pub app: App,
    pub config: RunConfig,
    pub options: RunOptions,
}

/// What this server process has seen of a run's ServerApp.
#[derive(Clone, Debug, Default)]
pub(crate) struct AppActivity {
    pub last_call: Option<Time>,
    /// When the ServerApp last asked for nodes, and how many it was shown.
    pub last_listing: Option<(Time, usize)>,
    /// How many nodes its strategy has last said that it waits for.
    pub wanted_nodes: Option<usize>,
    /// When it last sent, uploaded or collected something.
    pub last_progress: Time,
    /// When it last showed that it polls for replies rather than waits for all of them.
    pub last_poll: Option<Time>,
    /// When it was last kept pending by nodes that were not free.
    pub last_held_back: Time,
    /// For how long its messages have waited for sites that were paused or had yet to decide.
    pub held_up: Duration,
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
        cx.wake(Topic::Proposals);
    }

    /// Whatever the run waits for next counts as a new wait.
    pub(crate) fn note_progress(&mut self, id: RunId, cx: &Context, now: Time) {
        let activity = self.activity_mut(id);
        activity.last_progress = now;
        activity.report_at = activity.report_at.min(now + cx.settings.report_after);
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

    pub(crate) fn add_absent(&mut self, id: RunId, name: String) {
        if !self.runs[&id].record.absent.contains(&name) {
            self.edit(id).absent.push(name);
        }
    }

    pub(crate) fn note_site_wait(&mut self, id: RunId, is_waiting: bool, now: Time) {
        let was_waiting = self.runs[&id].record.site_wait == Some(SiteWait::Ongoing);
        if is_waiting != was_waiting {
            self.edit(id).site_wait =
                Some(if is_waiting { SiteWait::Ongoing } else { SiteWait::EndedAt(now) });
        }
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

/// What a script tells of itself.
impl Runs {
    /// Its record has the nodes of its latest simulation.
    pub(crate) fn note_simulation(&mut self, id: RunId, nodes: u32) {
        let record = self.edit(id);
        record.nodes = nodes;
        if let Some(settings) = &mut record.options.execution.simulation {
            settings.num_supernodes = nodes.try_into().ok();
        }
    }

    pub(crate) fn note_exit_status(&mut self, id: RunId, status: u8) {
        self.edit(id).exit_status = Some(status.into());
    }
}
