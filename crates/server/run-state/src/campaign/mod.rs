//! Campaigns: durable queues of runs of one app. Each configuration in a campaign is a *point*.

mod attempts;
pub(crate) mod fingerprint;
pub(crate) mod plan;
mod real_files;
pub(crate) mod record;
pub(crate) mod search;
pub(crate) mod sightings;
pub(crate) mod usage;

use std::{mem, time::Duration};

use crate::{
    Actor, CampaignId, CampaignRecord, CampaignStatus, Changes, EventKind, Fingerprint, Incident,
    Placement, PointRecord, PointStatus, Refusal, RunRecord, Snapshot, Standing, Time,
    context::Context, table::Table,
};

/// This server was started for a campaign, together with its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosting {
    /// The nodes are starting.
    Gathering,
    /// `ends_at` is when the job will be ended.
    Ready { ends_at: Option<Time> },
}

/// What can happen to a campaign.
#[derive(Clone, Copy)]
pub(crate) enum CampaignStep {
    /// It is submitted, resumed or retried.
    Start,
    Pause,
    /// It lacks time or nodes, or its job has ended.
    Suspend,
    Cancel,
    Complete,
    Fail,
}

impl CampaignStatus {
    /// The legal moves of a campaign. No status is final, since a campaign can always be given more
    /// runs. Returns `None` if the step does not apply.
    fn after(self, step: CampaignStep) -> Option<Self> {
        match step {
            CampaignStep::Start => Some(Self::Running),
            CampaignStep::Pause => (self == Self::Running).then_some(Self::Paused),
            CampaignStep::Suspend => Some(Self::Suspended),
            CampaignStep::Cancel => Some(Self::Cancelled),
            CampaignStep::Complete => Some(Self::Completed),
            CampaignStep::Fail => Some(Self::Failed),
        }
    }

    /// Whether the campaign may still start runs without being submitted again.
    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }
}

/// What can happen to one of a campaign's runs.
#[derive(Clone, Copy)]
enum PointStep {
    BeginAttempt,
    /// Its attempt has ended without deciding it, so there will be another.
    PutBack,
    Complete,
    Fail,
    Stop,
    /// An operator asks for it again, or it is redone with a changed app.
    Requeue,
    /// Its attempt has stopped at the round that its search asked for.
    Pause,
    /// Its search lets it go on.
    Promote,
    Prune,
}

impl PointStatus {
    /// The legal moves of a campaign's run. Only the end of its attempt takes it out of `Running`, so
    /// it never has two attempts at once. Returns `None` if the step does not apply.
    fn after(self, step: PointStep) -> Option<Self> {
        let is_running = self == Self::Running;
        match step {
            PointStep::BeginAttempt => (self == Self::Queued).then_some(Self::Running),
            PointStep::PutBack => is_running.then_some(Self::Queued),
            PointStep::Complete => is_running.then_some(Self::Completed),
            PointStep::Fail => is_running.then_some(Self::Failed),
            PointStep::Stop => is_running.then_some(Self::Stopped),
            PointStep::Requeue => (!is_running).then_some(Self::Queued),
            PointStep::Pause => is_running.then_some(Self::Paused),
            // With more trials, one that had lost may be among the best.
            PointStep::Promote => {
                matches!(self, Self::Paused | Self::Pruned).then_some(Self::Queued)
            }
            PointStep::Prune => matches!(self, Self::Paused | Self::Queued).then_some(Self::Pruned),
        }
    }
}

pub(crate) type PointKey = (CampaignId, u32);

#[derive(Default)]
pub struct Campaigns {
    campaigns: Table<CampaignId, CampaignRecord>,
    points: Table<PointKey, PointRecord>,
    hosting: Option<Hosting>,
}

impl Campaigns {
    pub fn iter(&self) -> impl Iterator<Item = &CampaignRecord> {
        self.campaigns.values()
    }

    pub fn named(&self, name: &str) -> Result<&CampaignRecord, Refusal> {
        (self.iter().find(|campaign| campaign.name == name))
            .ok_or_else(|| Refusal::UnknownCampaign(name.to_owned()))
    }

    pub fn of_run(&self, run: &RunRecord) -> Option<&CampaignRecord> {
        self.named(run.options.campaign.as_ref()?).ok()
    }

    pub fn points(&self, id: CampaignId) -> impl Iterator<Item = &PointRecord> {
        self.points.range((id, 0)..=(id, u32::MAX)).map(|(_, point)| point)
    }

    pub fn fingerprint_of(&self, run: &RunRecord) -> Option<&Fingerprint> {
        let known = &self.of_run(run)?.fingerprints;
        let own = run.options.fingerprint.as_ref()?;
        known.iter().find(|each| each.has_id(own))
    }

    /// How long each completed run took.
    pub fn durations(&self, id: CampaignId) -> impl Iterator<Item = Duration> {
        let completed = self.points(id).filter(|point| point.status == PointStatus::Completed);
        completed.filter_map(|point| point.took)
    }

    pub fn mean_duration(&self, id: CampaignId) -> Option<Duration> {
        self.durations(id).sum::<Duration>().checked_div(self.durations(id).count() as u32)
    }

    fn numbers(&self, id: CampaignId, wanted: impl Fn(&PointRecord) -> bool) -> Vec<u32> {
        self.points(id).filter(|point| wanted(point)).map(|point| point.number).collect()
    }

    fn edit_point(&mut self, key: PointKey, now: Time) -> &mut PointRecord {
        let point = self.points.edit(key);
        point.changed_at = now;
        point
    }

    /// Makes the move if it is legal, and then returns the point.
    fn advance_point(
        &mut self,
        key: PointKey,
        step: PointStep,
        now: Time,
    ) -> Option<&mut PointRecord> {
        let status = self.points[&key].status.after(step)?;
        let point = self.edit_point(key, now);
        point.status = status;
        Some(point)
    }

    /// For a campaign that is known to exist.
    pub(crate) fn record(&self, id: CampaignId) -> &CampaignRecord {
        &self.campaigns[&id]
    }

    pub(crate) fn hosting(&self) -> Option<Hosting> {
        self.hosting
    }

    pub(crate) fn set_hosting(&mut self, hosting: Option<Hosting>) {
        self.hosting = hosting;
    }

    /// Makes the move if it is legal.
    pub(crate) fn advance(
        &mut self,
        id: CampaignId,
        step: CampaignStep,
        reason: &str,
        cx: &mut Context,
        now: Time,
    ) {
        let Some(status) = self.record(id).status.after(step) else { return };
        let campaign = self.campaigns.edit(id);
        (campaign.status, campaign.reason) = (status, reason.to_owned());
        let colon = if reason.is_empty() { "" } else { ": " };
        let cause = format!("{}{colon}{reason}", campaign.name);
        let actor = if cx.acting.is_some() { Actor::Operator } else { Actor::Server };
        cx.server_event(EventKind::Campaign(status), actor.because(&cause), now);
    }

    /// Sets the campaign running, unless it needs a job and this server is not one.
    pub(crate) fn start(&mut self, id: CampaignId, cx: &mut Context, now: Time) {
        let campaign = self.campaigns.edit(id);
        (campaign.failures, campaign.most_nodes) = (0, 0);
        match campaign.hosted && self.hosting.is_none() {
            true => self.suspend(id, "it waits for its next job", cx, now),
            false => self.advance(id, CampaignStep::Start, "", cx, now),
        }
        self.halve(id, cx, now);
    }

    /// A campaign with nothing left to do ends instead.
    pub(crate) fn suspend(&mut self, id: CampaignId, reason: &str, cx: &mut Context, now: Time) {
        let (step, reason) =
            self.ending(id).unwrap_or_else(|| (CampaignStep::Suspend, reason.to_owned()));
        self.advance(id, step, &reason, cx, now);
    }

    /// Queues the given runs again whatever became of them, or else all that failed or were stopped.
    pub(crate) fn retry(
        &mut self,
        id: CampaignId,
        numbers: &[u32],
        now: Time,
    ) -> Result<(), Refusal> {
        let is_listed = |&&number: &&u32| self.points.get(&(id, number)).is_some_and(|p| p.listed);
        if let Some(&number) = numbers.iter().find(|number| !is_listed(number)) {
            return Err(Refusal::UnknownPoint(number));
        }
        let is_wanted = |point: &PointRecord| match point.status {
            PointStatus::Queued | PointStatus::Running => false,
            PointStatus::Failed | PointStatus::Stopped if numbers.is_empty() => point.listed,
            _ => numbers.contains(&point.number),
        };
        self.requeue(id, is_wanted, now);
        Ok(())
    }

    pub(crate) fn requeue(
        &mut self,
        id: CampaignId,
        wanted: impl Fn(&PointRecord) -> bool,
        now: Time,
    ) {
        for number in self.numbers(id, wanted) {
            let was_paused = self.points[&(id, number)].status == PointStatus::Paused;
            if let Some(point) = self.advance_point((id, number), PointStep::Requeue, now) {
                (point.faults, point.standing) = (0, Standing::default());
                if was_paused {
                    point.next_attempt = None;
                }
            }
        }
    }

    /// Lowers the number of nodes that each campaign has come to expect, to the number that is left.
    pub(crate) fn expect_at_most(&mut self, left: impl Fn(&Placement) -> u32) {
        let excessive =
            self.iter().filter(|campaign| campaign.most_nodes > left(&campaign.placement));
        for id in excessive.map(|campaign| campaign.id).collect::<Vec<_>>() {
            let campaign = self.campaigns.edit(id);
            campaign.most_nodes = left(&campaign.placement).max(1);
        }
    }

    pub(crate) fn forget(&mut self, id: CampaignId, cx: &mut Context, now: Time) {
        for number in self.numbers(id, |_| true) {
            self.points.remove((id, number));
        }
        if let Some(campaign) = self.campaigns.remove(id) {
            cx.audit(Incident::CampaignForgotten, &campaign.name, now);
        }
    }
}

/// From the store and back to it.
impl Campaigns {
    pub(crate) fn restore(snapshot: &mut Snapshot) -> Self {
        let (campaigns, points) =
            (mem::take(&mut snapshot.campaigns), mem::take(&mut snapshot.points));
        Self {
            campaigns: campaigns.into_iter().map(|row| (row.id, row)).collect(),
            points: points.into_iter().map(|row| ((row.campaign, row.number), row)).collect(),
            hosting: None,
        }
    }

    pub(crate) fn add_to(&self, snapshot: &mut Snapshot) {
        snapshot.campaigns = self.iter().cloned().collect();
        snapshot.points = self.points.values().cloned().collect();
    }

    pub(crate) fn has_changes(&self) -> bool {
        self.campaigns.is_dirty() || self.points.is_dirty()
    }

    pub(crate) fn take_changes(&mut self, changes: &mut Changes) {
        self.campaigns.take_changes(&mut changes.campaigns, &mut changes.removed_campaigns);
        self.points.take_changes(&mut changes.points, &mut changes.removed_points);
    }
}
