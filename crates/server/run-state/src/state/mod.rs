//! The whole state, and the operations on it.
//!
//! What one part does often has consequences for another: a node that goes offline fails its
//! message, and that makes the run short. Those consequences are drawn here, and nowhere else.

pub(crate) mod campaigns;
mod clock;
mod collecting;
mod forgetting;
mod groups;
pub(crate) mod ledger;
pub(crate) mod messages;
pub(crate) mod nodes;
mod objects;
pub(crate) mod recovery;
pub(crate) mod reports;
mod runs;
pub(crate) mod sharing;
pub(crate) mod sites;
mod usage;

use std::{collections::BTreeSet, fmt::Debug, mem, time::Duration};

use crate::{
    Actor, Campaigns, Changes, Claimant, CredentialRecord, Credentials, EventKind, Explainer,
    Incident, Messages, Nodes, Refusal, RunId, Runs, Settings, Snapshot, Time, Topic, UsedClaim,
    access::claims::UsedClaims, context::Context, outage::LONGEST_GAP,
};

/// A longer gap between ticks means that the server itself was frozen.
const FROZEN: Duration = Duration::from_secs(10);

pub struct State {
    credentials: Credentials,
    used_claims: UsedClaims,
    runs: Runs,
    nodes: Nodes,
    messages: Messages,
    campaigns: Campaigns,
    cx: Context,
    last_tick: Time,
}

impl State {
    pub fn settings(&self) -> &Settings {
        &self.cx.settings
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    pub fn runs(&self) -> &Runs {
        &self.runs
    }

    pub fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    pub fn messages(&self) -> &Messages {
        &self.messages
    }

    pub fn campaigns(&self) -> &Campaigns {
        &self.campaigns
    }

    pub fn explain(&self) -> Explainer<'_> {
        Explainer { runs: &self.runs, nodes: &self.nodes, messages: &self.messages, cx: &self.cx }
    }

    /// Applies every deadline. To be called several times a second.
    pub fn tick(&mut self, now: Time) {
        let elapsed = now.since(self.last_tick);
        if elapsed > FROZEN {
            self.cx.resumed_at = now;
        } else {
            self.count_time_held_up(elapsed);
        }
        let minute = |Time(micros)| micros / 60_000_000;
        if minute(mem::replace(&mut self.last_tick, now)) != minute(now) {
            self.forget_old_nodes(now);
        }

        for (id, step, cause) in self.nodes.overdue(&self.cx, now) {
            self.miss_deadline(id, step, &cause, now);
        }
        for (key, (code, cause)) in self.messages.overdue(&self.nodes, &self.runs, &self.cx, now) {
            self.fail_message(key, code, &cause, now);
        }
        self.messages.free_expired_replies(&self.cx, now);
        // This comes before finished runs are retired, since a campaign has to see how each ended.
        self.advance_campaigns(now);
        self.check_runs(now);
    }

    /// The run has stood at a breakpoint for `elapsed`. This is for a job's server, since the
    /// deadlines of all nodes start again.
    pub fn hold_deadlines(&mut self, run: RunId, elapsed: Duration, now: Time) {
        self.messages.extend_ttls(run, elapsed);
        self.cx.resumed_at = now;
    }

    /// Carries out an operator's command. Its events, and a run that it submits, bear the account.
    pub fn acting_as<T>(
        &mut self,
        account: Option<&str>,
        command: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.cx.acting = account.map(str::to_owned);
        let output = command(self);
        self.cx.acting = None;
        output
    }

    /// Records something that happened to neither a run nor a node.
    pub fn record(&mut self, incident: Incident, actor: Actor, what: &str, now: Time) {
        self.cx.server_event(EventKind::Incident(incident), actor.because(what), now);
    }

    pub fn add_credential(&mut self, record: CredentialRecord, now: Time) -> Result<(), Refusal> {
        self.credentials.add(record, &mut self.cx, now)
    }

    pub fn revoke_credential(&mut self, id: &str, now: Time) -> Result<CredentialRecord, Refusal> {
        self.credentials.revoke(id, &mut self.cx, now)
    }

    /// Refuses a claim that was used before. Its expiry is compared with `wall`, the wall clock.
    pub fn use_claim(&mut self, claim: UsedClaim, wall: Time) -> Result<(), Refusal> {
        self.used_claims.add(claim, wall)
    }
}

/// From the store and back to it.
impl State {
    /// The state of a server that starts now.
    pub fn restore(mut snapshot: Snapshot, settings: Settings, now: Time) -> Self {
        let cx = Context { settings, started_at: now, resumed_at: now, ..Context::default() };
        let runs = Runs::restore(mem::take(&mut snapshot.runs), &cx, now);
        let nodes = Nodes::restore(&mut snapshot);
        let messages = Messages::restore(&mut snapshot, &nodes, &runs);
        let campaigns = Campaigns::restore(&mut snapshot);
        let credentials = Credentials::restore(snapshot.credentials);
        let used_claims = UsedClaims::restore(snapshot.used_claims);
        Self { credentials, used_claims, runs, nodes, messages, campaigns, cx, last_tick: now }
    }

    /// `at` is when an earlier server last found [`Self::are_outside_apps_in_touch`] to hold.
    pub fn note_last_contact(&mut self, at: Time) {
        self.cx.outage.began_at = Some(at);
    }

    /// A SuperExec or an executor asks for work.
    pub fn note_executor(&mut self, now: Time) {
        self.cx.outage.ended_at.get_or_insert(now);
    }

    /// Whether there are running ServerApps that Umbel did not launch, and all have called lately.
    pub fn are_outside_apps_in_touch(&self, now: Time) -> bool {
        let mut outside = (self.runs.iter())
            .filter(|run| run.is_running() && run.claimed_by(Claimant::Executor))
            .map(|run| self.runs.activity(run.id).last_call)
            .peekable();
        outside.peek().is_some()
            && outside.all(|call| call.is_some_and(|at| now.since(at) <= LONGEST_GAP))
    }

    /// Replaces the records after a failed commit, and keeps what is known about who is alive.
    pub fn reload(&mut self, snapshot: Snapshot, now: Time) {
        let old = mem::replace(self, Self::restore(snapshot, self.settings().clone(), now));
        self.cx.started_at = old.cx.started_at;
        // Callers were turned away meanwhile, so their outage has gone on.
        self.cx.outage.began_at = old.cx.outage.began_at;
        self.runs.keep_activity_of(&old.runs);
        self.nodes.keep_liveness_of(old.nodes);
        self.campaigns.set_hosting(old.campaigns.hosting());
    }

    /// What [`Self::restore`] would be given if all changes were committed.
    pub fn snapshot(&self) -> Snapshot {
        let (runs, credentials) = (self.runs.iter().cloned().collect(), self.credentials.records());
        let used_claims = self.used_claims.records();
        let mut snapshot = Snapshot { runs, credentials, used_claims, ..Snapshot::default() };
        self.nodes.add_to(&mut snapshot);
        self.messages.add_to(&mut snapshot);
        self.campaigns.add_to(&mut snapshot);
        snapshot.sort();
        snapshot
    }

    /// What is derived from the records, so that a test can compare a live state with a restored one.
    pub fn indexes(&self) -> impl Debug + PartialEq {
        (self.runs.indexes(), self.nodes.indexes(), self.messages.indexes())
    }

    pub fn has_changes(&self) -> bool {
        self.credentials.has_changes()
            || self.used_claims.has_changes()
            || self.runs.has_changes()
            || self.nodes.has_changes()
            || self.messages.has_changes()
            || self.campaigns.has_changes()
            || !self.cx.events.is_empty()
    }

    pub fn take_changes(&mut self) -> Changes {
        let mut changes = Changes { events: mem::take(&mut self.cx.events), ..Changes::default() };
        self.credentials.take_changes(&mut changes.credentials, &mut changes.removed_credentials);
        self.used_claims.take_changes(&mut changes);
        self.runs.take_changes(&mut changes);
        self.nodes.take_changes(&mut changes);
        self.messages.take_changes(&mut changes);
        self.campaigns.take_changes(&mut changes);
        changes
    }

    /// These may be acted on before the commit, since a woken call's answer waits for it.
    pub fn take_wakes(&mut self) -> BTreeSet<Topic> {
        mem::take(&mut self.cx.wakes)
    }
}
