//! Campaigns are submitted and steered, and they start and end runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::State;
use crate::{
    CampaignId, CampaignStatus, ChangedApp, Forecast, Hosting, NodeId, Outcome, Phase, Plan,
    PointRecord, PointStatus, Refusal, RunId, Simulation, Time,
    campaign::{CampaignStep, PointKey, plan::CheckedPlan},
    run::RunStep,
};

/// When a job ends, all its processes get the signal at once. A failure is judged only after this
/// long, so that one which the signal caused counts as an interruption.
const JUDGE_FAILURE_AFTER: Duration = Duration::from_secs(2);

/// What an operator can do to a campaign.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CampaignCommand {
    /// The runs in progress go on, and no other is started.
    Pause,
    Resume,
    /// The runs in progress are stopped, and go back into the queue.
    Cancel,
    /// Queues these runs again whatever became of them, or else all that failed or were stopped.
    Retry(Vec<u32>),
    /// Its runs stay, as runs of no campaign.
    Forget,
}

impl State {
    /// Creates the campaign, or brings it in line with the plan and resumes it. `fresh_id` is used
    /// only if the name is new.
    pub fn plan_campaign(
        &mut self,
        fresh_id: CampaignId,
        plan: Plan,
        on_change: ChangedApp,
        now: Time,
    ) -> Result<CampaignId, Refusal> {
        let accepted = self.accept_plan(fresh_id, plan, on_change)?;
        let (id, fingerprint) = self.campaigns.adopt(accepted, &self.cx, now);
        let is_outdated =
            |point: &PointRecord| point.fingerprint.as_ref().is_some_and(|own| *own != fingerprint);
        if on_change == ChangedApp::Redo {
            if self
                .campaigns
                .points(id)
                .any(|point| point.status == PointStatus::Running && is_outdated(point))
            {
                self.stop_attempts(id, "its campaign starts again with a changed app", now);
            }
            // A run that the file no longer lists would not be done again, so it keeps its result.
            self.campaigns.requeue(id, |point| point.listed && is_outdated(point), now);
        }
        self.start_campaign(id, now);
        Ok(id)
    }

    /// Refuses whatever [`Self::plan_campaign`] would.
    pub fn check_plan(&self, plan: Plan, on_change: ChangedApp) -> Result<Forecast, Refusal> {
        let accepted = self.accept_plan(CampaignId(0), plan, on_change)?;
        Ok(self.campaigns.forecast(&accepted, on_change))
    }

    fn accept_plan(
        &self,
        fresh_id: CampaignId,
        mut plan: Plan,
        on_change: ChangedApp,
    ) -> Result<CheckedPlan, Refusal> {
        plan.execution =
            self.nodes.federations().admit(&plan.placement, plan.execution, &self.cx)?;
        // Only now is the number of simulated nodes known, since it may be the federation's.
        let (fingerprint, simulation) = (&mut plan.fingerprint, plan.execution.simulation.as_ref());
        fingerprint.is_simulation = Some(simulation.is_some());
        fingerprint.engine = simulation.map(Simulation::engine);
        fingerprint.has_seeds = plan.execution.has_seeds;
        let devices = simulation.and_then(|settings| settings.devices.as_ref());
        fingerprint.devices = devices.and_then(|devices| serde_json::to_string(devices).ok());
        if let Some(settings) = simulation {
            fingerprint.is_warm = Some(settings.warm.unwrap_or(true));
        }
        if let Some(count) = simulation.and_then(|settings| settings.num_supernodes) {
            fingerprint.nodes = Some(count.get());
        }
        self.campaigns.accept(fresh_id, plan, on_change)
    }

    pub fn steer_campaign(
        &mut self,
        id: CampaignId,
        command: CampaignCommand,
        now: Time,
    ) -> Result<(), Refusal> {
        let campaign = self.campaigns.record(id);
        let status = campaign.status;
        match command {
            CampaignCommand::Pause => self.campaigns.advance(
                id,
                CampaignStep::Pause,
                "an operator paused it",
                &mut self.cx,
                now,
            ),
            CampaignCommand::Resume if status == CampaignStatus::Running => {}
            CampaignCommand::Resume => self.start_campaign(id, now),
            CampaignCommand::Cancel => {
                self.stop_attempts(id, "its campaign was cancelled", now);
                if self.campaigns.ending(id).is_none() {
                    self.campaigns.advance(
                        id,
                        CampaignStep::Cancel,
                        "an operator cancelled it",
                        &mut self.cx,
                        now,
                    );
                }
            }
            CampaignCommand::Retry(numbers) => {
                self.campaigns.retry(id, &numbers, now)?;
                if status != CampaignStatus::Paused {
                    self.start_campaign(id, now);
                }
            }
            CampaignCommand::Forget if status.is_active() => {
                return Err(Refusal::CampaignUnfinished(campaign.name.clone()));
            }
            CampaignCommand::Forget => {
                self.stop_attempts(id, "its campaign was forgotten", now);
                self.campaigns.forget(id, &mut self.cx, now);
            }
        }
        Ok(())
    }

    /// Gives a run under halving the values of its search's objective, by round. `run` is one that
    /// [`Campaigns::unscored`](crate::Campaigns::unscored) has named.
    pub fn score(&mut self, run: RunId, figure: &str, curve: &BTreeMap<u32, f64>, now: Time) {
        if let Some(id) = self.campaigns.score(run, figure, curve, now) {
            self.campaigns.halve(id, &mut self.cx, now);
            self.advance_campaign(id, now);
        }
    }

    fn start_campaign(&mut self, id: CampaignId, now: Time) {
        self.campaigns.start(id, &mut self.cx, now);
        if self.campaigns.record(id).status == CampaignStatus::Running {
            self.advance_campaign(id, now);
        }
    }

    pub fn advance_campaigns(&mut self, now: Time) {
        let with_runs: BTreeSet<_> =
            self.runs.iter().filter_map(|run| run.options.campaign.as_ref()).collect();
        let live: Vec<_> = (self.campaigns.iter())
            .filter(|c| c.status == CampaignStatus::Running || with_runs.contains(&c.name))
            .map(|campaign| campaign.id)
            .collect();
        live.into_iter().for_each(|id| self.advance_campaign(id, now));
    }

    fn advance_campaign(&mut self, id: CampaignId, now: Time) {
        for (point, run) in self.campaigns.attempts_in_progress(id) {
            self.check_attempt(point, run, now);
        }
        for point in self.campaigns.next_points(id, &mut self.cx, now) {
            let Some((new, line)) = self.campaigns.attempt(point, &self.nodes, now) else {
                continue;
            };
            let run = new.id;
            self.runs.add(new, self.campaigns.record(id).owner.clone(), &mut self.cx, now);
            self.remark(run, &line, now);
        }
    }

    fn check_attempt(&mut self, point @ (id, _): PointKey, run: RunId, now: Time) {
        self.close_usage(point, run, now);
        let Some(record) = self.runs.get(run) else {
            return self.campaigns.put_back(point, None, now);
        };
        if let Phase::Finished { outcome, at, .. } = record.phase {
            if outcome != Outcome::Failed || now.since(at) >= JUDGE_FAILURE_AFTER {
                self.campaigns.judge(point, record, &mut self.cx, now);
            }
            return;
        }
        let limit = self.campaigns.record(id).policy.run_timeout.and_then(|limit| limit.0);
        let held_up = self.runs.activity(run).held_up;
        let began = record.claim.as_ref().map(|claim| claim.at.max(self.cx.resumed_at) + held_up);
        if let Some(limit) = began.and_then(|began| self.cx.exceeded(began, limit, now)) {
            let wait = self.explain().wait(run, now).map(|wait| wait.text).unwrap_or_default();
            let details = format!("it passed its run-timeout of {limit}, {wait}");
            self.conclude(run, Outcome::Failed, details, now);
        }
    }

    fn stop_attempts(&mut self, id: CampaignId, cause: &str, now: Time) {
        self.withdraw_attempts(id, now, |state, run| {
            state.advance_run(run, RunStep::Stop(cause.to_owned()), now)
        });
    }

    /// Ends the attempts in progress through `end`. Only those that had completed or paused count, and the
    /// others go back into the queue.
    fn withdraw_attempts(&mut self, id: CampaignId, now: Time, end: impl Fn(&mut Self, RunId)) {
        for (point, run) in self.campaigns.attempts_in_progress(id) {
            end(self, run);
            self.close_usage(point, run, now);
            match self.runs.get(run) {
                Some(record)
                    if record.outcome() == Some(Outcome::Completed)
                        || record.recovery.paused_after.is_some() =>
                {
                    self.campaigns.judge(point, record, &mut self.cx, now)
                }
                record => self.campaigns.put_back(point, record, now),
            }
        }
    }
}

/// A server inside a batch job, whose nodes and ServerApps end when the job does.
impl State {
    /// Ends what an earlier job left unfinished. The script that submitted those runs is gone, and
    /// will submit them again.
    pub fn begin_serving(&mut self, now: Time) {
        self.stop_hosting("its job ended", now);
        let left: Vec<_> = (self.runs.iter())
            .filter(|run| run.job != self.cx.settings.job)
            .filter_map(|run| Some((run.id, run.job.clone()?)))
            .collect();
        for (run, job) in left {
            self.interrupt(run, &format!("{job} ended"), now);
        }
    }

    pub fn host(&mut self, hosting: Hosting) {
        self.campaigns.set_hosting(Some(hosting));
    }

    /// SLURM preempts a job by signalling its steps, long before it signals the job's script. So
    /// a signal to a node costs the attempts that needed it no retry.
    pub fn interrupt_attempts_on(&mut self, node: NodeId, now: Time) {
        if self.campaigns.hosting().is_none() || self.settings().job.is_none() {
            return;
        }
        let cause = format!("{} got a signal", self.nodes.name(node));
        let needing =
            self.runs.iter().filter(|run| run.options.needs_all_nodes && run.is_running());
        for run in needing.map(|run| run.id).collect::<Vec<_>>() {
            if self.nodes.has_part_in(node, run) {
                self.interrupt(run, &cause, now);
            }
        }
    }

    /// The runs in progress are done again in the next job, and that costs them no retry.
    pub fn stop_hosting(&mut self, cause: &str, now: Time) {
        self.campaigns.set_hosting(None);
        let hosted = self.campaigns.iter().filter(|campaign| campaign.hosted);
        for (id, status) in hosted.map(|c| (c.id, c.status)).collect::<Vec<_>>() {
            self.withdraw_attempts(id, now, |state, run| state.interrupt(run, cause, now));
            if status == CampaignStatus::Running {
                self.campaigns.suspend(id, cause, &mut self.cx, now);
            }
        }
    }
}
