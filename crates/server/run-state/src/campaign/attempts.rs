//! A campaign starts its runs, judges how each ended, and tries again where that can help.

use std::num::NonZeroU32;

use super::{CampaignStep, Campaigns, PointKey, PointStep};
use crate::{
    Attempt, Blame, CampaignId, Course, Execution, Hosting, HumanDuration, NewRun, Nodes, Outcome,
    Phase, PointRecord, PointStatus, RunId, RunOptions, RunRecord, Time, Usage, WorkingFolder,
    context::Context,
};

/// Spreads consecutive numbers over all ids (the finaliser of SplitMix64).
fn run_id(campaign: CampaignId, attempt: u64) -> RunId {
    let mut id = campaign.0.wrapping_add(attempt.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    id = (id ^ (id >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    id = (id ^ (id >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    RunId((id ^ (id >> 31)).max(2))
}

fn is_due(point: &PointRecord) -> bool {
    point.listed && point.status == PointStatus::Queued
}

impl Campaigns {
    pub(crate) fn attempts_in_progress(&self, id: CampaignId) -> Vec<(PointKey, RunId)> {
        let running = self.points(id).filter(|point| point.status == PointStatus::Running);
        running.filter_map(|point| Some(((id, point.number), *point.attempts.last()?))).collect()
    }

    /// Ends or suspends the campaign if it is time for that. Otherwise returns the points to start.
    pub(crate) fn next_points(
        &mut self,
        id: CampaignId,
        cx: &mut Context,
        now: Time,
    ) -> Vec<PointKey> {
        let campaign = self.record(id);
        if !campaign.status.is_active() {
            return Vec::new();
        }
        let may_start = campaign.status == crate::CampaignStatus::Running
            && self.hosting != Some(Hosting::Gathering);
        let busy = self.attempts_in_progress(id).len();
        let room = (campaign.policy.concurrency.get() as usize).saturating_sub(busy);
        let (step, reason) = match (self.ending(id), self.reason_to_halt(id, now)) {
            (Some(ending), _) => ending,
            (None, Some(halt)) if may_start && busy == 0 => halt,
            (None, None) if may_start => {
                return self
                    .numbers(id, is_due)
                    .into_iter()
                    .take(room)
                    .map(|number| (id, number))
                    .collect();
            }
            (None, _) => return Vec::new(),
        };
        self.advance(id, step, &reason, cx, now);
        Vec::new()
    }

    /// How the campaign has ended, once it has nothing left to do.
    pub(crate) fn ending(&self, id: CampaignId) -> Option<(CampaignStep, String)> {
        let waits = |point: &PointRecord| point.listed && point.status == PointStatus::Paused;
        if self.points(id).any(|it| is_due(it) || waits(it) || it.status == PointStatus::Running) {
            return None;
        }
        let listed = || self.points(id).filter(|point| point.listed);
        let is_done = |status| matches!(status, PointStatus::Completed | PointStatus::Pruned);
        Some(match listed().filter(|point| !is_done(point.status)).count() {
            0 => (CampaignStep::Complete, String::new()),
            count => (
                CampaignStep::Fail,
                format!("{count} of {} runs did not complete", listed().count()),
            ),
        })
    }

    fn reason_to_halt(&self, id: CampaignId, now: Time) -> Option<(CampaignStep, String)> {
        let campaign = &self.campaigns[&id];
        if let Some(most) = campaign.policy.max_failures
            && campaign.failures >= most.get()
        {
            let reason = format!("it has reached max-failures = {most}");
            return Some((CampaignStep::Fail, reason));
        }
        let Some(Hosting::Ready { ends_at: Some(end) }) = self.hosting else { return None };
        let left = end.since(now);
        let completed = || self.points(id).filter(|point| point.status == PointStatus::Completed);
        let longest = self.durations(id).max()?;
        // What a run with checkpoints gets done in the rest of the job is not lost.
        let keeps_its_work = campaign.policy.resume && completed().any(|point| point.progress > 0);
        (left.is_zero() || !keeps_its_work && left < longest + longest / 10).then(|| {
            let (left, longest) = (HumanDuration(left), HumanDuration(longest));
            let reason =
                format!("the job has {left} left for runs, and one has taken up to {longest}");
            (CampaignStep::Suspend, reason)
        })
    }

    /// Begins the point's next attempt. Returns the run to submit, and the first line of its log.
    pub(crate) fn attempt(
        &mut self,
        key @ (id, number): PointKey,
        nodes: &Nodes,
        now: Time,
    ) -> Option<(NewRun, String)> {
        self.advance_point(key, PointStep::BeginAttempt, now)?;
        let campaign = self.campaigns.edit(id);
        campaign.attempts += 1;
        let campaign = campaign.clone();
        let mut placement = campaign.placement.clone();
        let current = campaign.fingerprints.last();
        let awaits_known_nodes =
            campaign.policy.require_all_nodes && nodes.minimum(&placement).is_none();
        // Or the retry of a run that lost a node would go ahead without it.
        if awaits_known_nodes {
            placement.min_nodes = NonZeroU32::new(campaign.most_nodes);
        }
        let run = run_id(id, campaign.attempts);
        let point = self.edit_point(key, now);
        point.attempts.push(run);
        let resolved = Some(campaign.resolve(&point.config));
        let is_current = |id: &String| current.is_some_and(|current| current.has_id(id));
        let is_unchanged = point.ran_with == resolved
            && point.fingerprint.iter().chain(&point.usage.strayed_from).any(is_current);
        let attempt = campaign.policy.resume.then(|| match point.next_attempt.take() {
            Some(next) if is_unchanged => next,
            Some(Attempt { earlier_checkpoint, .. }) => {
                let course = Course::StartOver("its fingerprint or config has changed".to_owned());
                Attempt { course, earlier_checkpoint, ..Attempt::first(run) }
            }
            None => Attempt::first(run),
        });
        if attempt.as_ref().is_none_or(|attempt| attempt.previous.is_none()) {
            (point.progress, point.usage) = (0, Usage::default());
            point.fingerprint = current.map(|current| current.id.clone());
        }
        // This stands until the attempt is judged, and keeps the lineage's checkpoints meanwhile.
        point.next_attempt = attempt.clone();
        point.ran_with = resolved;
        (point.fab, point.took) = (Some(campaign.app.fab), None);
        let line =
            format!("run {number} of campaign {}, attempt {}", campaign.name, point.attempts.len());
        let (fingerprint, pause_after) = (point.fingerprint.clone(), point.standing.goal);
        // The submission has checked each config.
        let (execution, config) =
            campaign.execution.for_run(&point.config, &campaign.defaults).ok()?;
        let options = RunOptions {
            placement,
            execution: Execution { pause_after, ..execution },
            campaign: Some(campaign.name),
            needs_all_nodes: campaign.policy.require_all_nodes,
            awaits_known_nodes,
            fingerprint,
            working_folder: match campaign.policy.chdir {
                None => WorkingFolder::Mirror,
                Some(true) => WorkingFolder::Outputs,
                Some(false) => WorkingFolder::Server,
            },
            confined: campaign.confined,
            attempt,
            checkout: campaign.source.checkout,
        };
        Some((NewRun { id: run, app: campaign.app, config, options }, line))
    }

    /// Queues the point again, whatever became of its attempt.
    pub(crate) fn put_back(&mut self, key: PointKey, run: Option<&RunRecord>, now: Time) {
        self.end_attempt(key, PointStep::PutBack, run, now);
    }

    /// Makes the move, and copies what became of the attempt to its point.
    fn end_attempt(&mut self, key: PointKey, step: PointStep, run: Option<&RunRecord>, now: Time) {
        if let Some(point) = self.advance_point(key, step, now)
            && let Some(record) = run
            && let Phase::Finished { outcome, details, .. } = &record.phase
        {
            point.reason = match outcome {
                Outcome::Completed => record.caveats(),
                Outcome::Failed | Outcome::Stopped => details.clone(),
            };
            point.took =
                Some(record.time_worked()).filter(|took| record.claim.is_some() || !took.is_zero());
            // The app's own failure would come again from the same checkpoint.
            point.next_attempt = record.next_attempt().filter(|_| record.blame != Some(Blame::App));
            point.progress = point.progress.max(record.recovery.progress);
            point.nodes = record.nodes;
        }
    }

    /// Decides from a finished attempt whether its point is done, has failed, or is tried again.
    pub(crate) fn judge(
        &mut self,
        key @ (id, _): PointKey,
        record: &RunRecord,
        cx: &mut Context,
        now: Time,
    ) {
        let (campaign, point) = (self.campaigns.edit(id), self.points.edit(key));
        campaign.most_nodes = campaign.most_nodes.max(record.nodes);
        let may_retry = point.faults < campaign.policy.retries.into();
        let is_completed = record.outcome() == Some(Outcome::Completed);
        let dependence = point.usage.dependence(&campaign.policy).filter(|_| is_completed);
        let step = match (record.outcome(), record.blame) {
            _ if is_completed && dependence.is_none() => PointStep::Complete,
            _ if is_completed => {
                campaign.failures += 1;
                PointStep::Fail
            }
            (Some(Outcome::Stopped), _) if let Some(round) = record.recovery.paused_after => {
                point.standing.reached = point.standing.reached.max(round);
                PointStep::Pause
            }
            (Some(Outcome::Stopped), _) => PointStep::Stop,
            (_, Some(Blame::Interruption)) => PointStep::PutBack,
            (_, Some(Blame::Infrastructure | Blame::Placement)) if may_retry => {
                point.faults += 1;
                PointStep::PutBack
            }
            // Every other run would wait for the same nodes.
            (_, Some(Blame::Placement)) => {
                point.faults = 0;
                self.put_back(key, Some(record), now);
                let reason = self.points[&key].reason.clone();
                return self.suspend(id, &reason, cx, now);
            }
            _ => {
                campaign.failures += 1;
                PointStep::Fail
            }
        };
        self.end_attempt(key, step, Some(record), now);
        if let Some(reason) = dependence {
            self.edit_point(key, now).reason = reason;
        }
        if matches!(step, PointStep::Fail | PointStep::Stop) {
            self.halve(id, cx, now);
        }
    }

    /// Shows a late warning of a completed run in its campaign's results.
    pub(crate) fn update_caveats(&mut self, run: &RunRecord, now: Time) {
        let Some(campaign) = self.of_run(run) else {
            return;
        };
        let point = self.points(campaign.id).find(|point| point.attempts.last() == Some(&run.id));
        let completed = point.filter(|point| point.status == PointStatus::Completed);
        if let Some(key) = completed.map(|point| (point.campaign, point.number)) {
            self.edit_point(key, now).reason = run.caveats();
        }
    }
}
