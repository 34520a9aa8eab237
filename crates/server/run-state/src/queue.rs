//! A campaign starts its runs, judges how each ended, and tries again where that can help.

use std::{collections::BTreeSet, num::NonZeroU32, time::Duration};

use crate::{
    Blame, CampaignId, CampaignStatus, Hosting, NewRun, Outcome, Phase, PointRecord, PointStatus,
    RunId, Span, State, Terms, Time, WorkingFolder,
};

/// When a job ends, all its processes get the signal at once. A failure is judged only after this
/// long, so that one which the signal caused counts as an interruption.
const SECOND_THOUGHTS: Duration = Duration::from_secs(2);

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

impl State {
    pub(crate) fn advance_campaigns(&mut self, now: Time) {
        let with_runs: BTreeSet<_> =
            self.runs().filter_map(|run| run.terms.campaign.as_ref()).collect();
        let live: Vec<_> = (self.campaigns())
            .filter(|c| c.status == CampaignStatus::Running || with_runs.contains(&c.name))
            .map(|campaign| campaign.id)
            .collect();
        live.into_iter().for_each(|id| self.advance_campaign(id, now));
    }

    pub(crate) fn advance_campaign(&mut self, id: CampaignId, now: Time) {
        for (number, run) in self.attempts_in_progress(id) {
            self.look_after((id, number), run, now);
        }
        let status = self.campaigns[&id].status;
        if !matches!(status, CampaignStatus::Running | CampaignStatus::Paused) {
            return;
        }
        if let Some((status, reason)) = self.verdict(id) {
            return self.enter_campaign(id, (status, &reason), now);
        }
        if status == CampaignStatus::Paused || self.hosting == Some(Hosting::Gathering) {
            return;
        }
        let busy = self.attempts_in_progress(id).len();
        match self.reason_to_halt(id, now) {
            Some((status, reason)) if busy == 0 => self.enter_campaign(id, (status, &reason), now),
            Some(_) => {}
            None => {
                let room = self.campaigns[&id].policy.concurrency.get() as usize;
                for number in self.numbers(id, is_due).into_iter().take(room.saturating_sub(busy)) {
                    self.attempt((id, number), now);
                }
            }
        }
    }

    fn attempts_in_progress(&self, id: CampaignId) -> Vec<(u32, RunId)> {
        let running = self.points(id).filter(|point| point.status == PointStatus::Running);
        running.filter_map(|point| Some((point.number, *point.attempts.last()?))).collect()
    }

    /// How the campaign has ended, once it has nothing left to do.
    pub(crate) fn verdict(&self, id: CampaignId) -> Option<(CampaignStatus, String)> {
        if self.points(id).any(|point| is_due(point) || point.status == PointStatus::Running) {
            return None;
        }
        let listed = || self.points(id).filter(|point| point.listed);
        Some(match listed().filter(|point| point.status != PointStatus::Completed).count() {
            0 => (CampaignStatus::Completed, String::new()),
            count => (
                CampaignStatus::Failed,
                format!("{count} of {} runs did not complete", listed().count()),
            ),
        })
    }

    fn reason_to_halt(&self, id: CampaignId, now: Time) -> Option<(CampaignStatus, String)> {
        let campaign = &self.campaigns[&id];
        if let Some(most) = campaign.policy.max_failures
            && campaign.failures >= most.get()
        {
            let reason = format!("it has reached max-failures = {most}");
            return Some((CampaignStatus::Failed, reason));
        }
        let Some(Hosting::Ready { ends_at: Some(end) }) = self.hosting else { return None };
        let left = end.since(now);
        let longest = self.durations(id).max()?;
        (left < longest + longest / 10).then(|| {
            let (left, longest) = (Span(left), Span(longest));
            let reason =
                format!("the job has {left} left for runs, and one has taken up to {longest}");
            (CampaignStatus::Suspended, reason)
        })
    }

    fn attempt(&mut self, key @ (id, number): (CampaignId, u32), now: Time) {
        let campaign = self.campaigns.edit(id);
        campaign.attempts += 1;
        let campaign = campaign.clone();
        let mut placement = campaign.placement;
        // Or the retry of a run that lost a node would go ahead without it.
        if campaign.policy.require_all_nodes && self.minimum(&placement).is_none() {
            placement.min_nodes = NonZeroU32::new(campaign.most_nodes);
        }
        let run = run_id(id, campaign.attempts);
        let point = self.edit_point(key, now);
        point.attempts.push(run);
        (point.status, point.fab, point.took) =
            (PointStatus::Running, Some(campaign.app.fab), None);
        let line =
            format!("run {number} of campaign {}, attempt {}", campaign.name, point.attempts.len());
        let new = NewRun { id: run, app: campaign.app, config: point.config.clone() };
        let terms = Terms {
            placement,
            execution: campaign.execution,
            campaign: Some(campaign.name),
            needs_all_nodes: campaign.policy.require_all_nodes,
            working_folder: match campaign.policy.chdir {
                None => WorkingFolder::Mirror,
                Some(true) => WorkingFolder::Outputs,
                Some(false) => WorkingFolder::Server,
            },
            confined: campaign.confined,
        };
        self.enqueue_run(new, terms, campaign.owner, now);
        self.tell(run, &line, now);
    }

    fn look_after(&mut self, key @ (id, _): (CampaignId, u32), run: RunId, now: Time) {
        let Some(record) = self.run(run) else { return self.put_back(key, run, now) };
        match record.phase {
            Phase::Finished { outcome, at, .. } => {
                if outcome != Outcome::Failed || now.since(at) >= SECOND_THOUGHTS {
                    self.judge(key, run, now);
                }
            }
            _ => {
                let limit = self.campaigns[&id].policy.run_timeout.and_then(|limit| limit.0);
                let began = record.claim.as_ref().map(|claim| claim.at);
                if let Some(limit) = began.and_then(|began| self.past(began, limit, now)) {
                    let wait = self.wait(run, now).map(|wait| wait.text).unwrap_or_default();
                    let details = format!("it passed its run-timeout of {limit}, {wait}");
                    self.conclude(run, Outcome::Failed, details, now);
                }
            }
        }
    }

    /// Copies what became of an attempt to its point, and queues that again.
    fn put_back(&mut self, key: (CampaignId, u32), run: RunId, now: Time) {
        let record = self.run(run).cloned();
        let point = self.edit_point(key, now);
        point.status = PointStatus::Queued;
        if let Some(record) = record
            && let Phase::Finished { outcome, details, at } = &record.phase
        {
            point.reason = match outcome {
                Outcome::Completed => record.caveats(),
                Outcome::Failed | Outcome::Stopped => details.clone(),
            };
            point.took = record.claim.map(|claim| at.since(claim.at));
            point.nodes = record.nodes;
        }
    }

    fn judge(&mut self, key @ (id, _): (CampaignId, u32), run: RunId, now: Time) {
        self.put_back(key, run, now);
        let record = &self.runs[&run].record;
        let (campaign, point) = (self.campaigns.edit(id), self.points.edit(key));
        campaign.most_nodes = campaign.most_nodes.max(record.nodes);
        let may_retry = point.faults < campaign.policy.retries.into();
        match (record.outcome(), record.blame) {
            (Some(Outcome::Completed), _) => point.status = PointStatus::Completed,
            (Some(Outcome::Stopped), _) => point.status = PointStatus::Stopped,
            (_, Some(Blame::Interruption)) => {}
            (_, Some(Blame::Infrastructure | Blame::Placement)) if may_retry => point.faults += 1,
            // Every other run would wait for the same nodes.
            (_, Some(Blame::Placement)) => {
                point.faults = 0;
                let reason = point.reason.clone();
                self.suspend(id, &reason, now);
            }
            _ => {
                point.status = PointStatus::Failed;
                campaign.failures += 1;
            }
        }
    }

    /// Ends the attempts in progress through `end`. Only one that had completed counts.
    pub(crate) fn withdraw_attempts(
        &mut self,
        id: CampaignId,
        now: Time,
        end: impl Fn(&mut Self, RunId),
    ) {
        for (number, run) in self.attempts_in_progress(id) {
            match self.run(run).map(|record| record.outcome()) {
                Some(Some(Outcome::Completed)) => self.judge((id, number), run, now),
                Some(None) => {
                    end(self, run);
                    match self.runs[&run].record.outcome() {
                        // Its app had reported success already.
                        Some(Outcome::Completed) => self.judge((id, number), run, now),
                        _ => self.put_back((id, number), run, now),
                    }
                }
                _ => self.put_back((id, number), run, now),
            }
        }
    }

    pub(crate) fn suspend(&mut self, id: CampaignId, reason: &str, now: Time) {
        let (status, reason) =
            self.verdict(id).unwrap_or_else(|| (CampaignStatus::Suspended, reason.to_owned()));
        self.enter_campaign(id, (status, &reason), now);
    }
}
