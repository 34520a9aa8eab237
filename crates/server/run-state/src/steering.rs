//! Operators submit, pause, cancel and retry campaigns.

use std::collections::BTreeMap;

use crate::{
    Actor, App, CampaignId, CampaignRecord, CampaignStatus, Config, Execution, Outcome, Placement,
    PointRecord, PointStatus, Policy, Refusal, State, Time, campaign::MOST_POINTS, ids::worded,
};

const MOST_CAMPAIGNS: usize = 10_000;

/// A campaign as its file describes it.
#[derive(Clone, Debug)]
pub struct Plan {
    pub name: String,
    pub app: App,
    /// The app's own run config.
    pub defaults: Config,
    pub configs: Vec<Config>,
    pub placement: Placement,
    pub execution: Execution,
    pub policy: Policy,
    pub confined: bool,
}

worded! {
    /// What to do with a plan whose app is not the one that its campaign began with.
    ChangedApp {
        Refuse = "refuse",
        /// Go on with the old app.
        Keep = "keep",
        /// Use the new app for the runs that are left.
        Mix = "mix",
        /// Do every run again with the new app.
        Redo = "redo",
    }
}

/// Equal for configs that an app cannot tell apart, so that a sweep may gain a key.
fn identity(config: &Config, defaults: &Config) -> String {
    let differing = config.iter().filter(|&(key, value)| defaults.get(key) != Some(value));
    format!("{:?}", differing.collect::<Vec<_>>())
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
    ) -> Result<(), Refusal> {
        let Plan { name, app, defaults, configs, placement, execution, policy, confined } = plan;
        self.require_open_federation(&placement)?;
        let execution = self.complete(execution, placement.federation.as_deref());
        let old = self.campaign(&name).ok().cloned();
        let is_changed = old.as_ref().is_some_and(|old| old.app.fab != app.fab);
        if is_changed && matches!(on_change, ChangedApp::Refuse | ChangedApp::Keep) {
            return Err(Refusal::AppChanged { campaign: name, files: "its files".to_owned() });
        }
        if old.is_none() && self.campaigns.len() >= MOST_CAMPAIGNS {
            return Err(Refusal::TooMany(MOST_CAMPAIGNS, "campaigns"));
        }
        let id = old.as_ref().map_or(fresh_id, |old| old.id);
        let listed = self.number_configs(id, configs, &defaults)?;

        // An admin who changes the sweep does not thereby vouch for the app.
        let confined = confined || old.as_ref().is_some_and(|old| old.confined);
        let (owner, created_at, attempts) = match old {
            Some(old) => (old.owner, old.created_at, old.attempts),
            None => (self.acting.clone(), now, 0),
        };
        let record = CampaignRecord {
            id,
            name,
            owner,
            app,
            placement,
            execution,
            policy,
            hosted: self.hosting.is_some(),
            confined,
            status: CampaignStatus::Running,
            reason: String::new(),
            created_at,
            attempts,
            failures: 0,
            most_nodes: 0,
        };
        self.campaigns.insert(id, record);
        if is_changed && on_change == ChangedApp::Redo {
            self.stop_attempts(id, "its campaign starts again with a changed app", now);
            self.requeue(id, |_| true, now);
        }
        self.list_points(id, listed, now);
        self.set_going(id, now);
        Ok(())
    }

    /// Each config under the number that it has, or the next free one.
    fn number_configs(
        &self,
        id: CampaignId,
        configs: Vec<Config>,
        defaults: &Config,
    ) -> Result<BTreeMap<u32, Config>, Refusal> {
        let mut numbers: BTreeMap<_, _> = self
            .points(id)
            .map(|point| (identity(&point.config, defaults), point.number))
            .collect();
        let mut last = self.points(id).count() as u32;
        let numbered = configs.into_iter().map(|config| {
            let number = numbers.entry(identity(&config, defaults)).or_insert_with(|| {
                last += 1;
                last
            });
            (*number, config)
        });
        let listed = numbered.collect();
        if last as usize > MOST_POINTS {
            return Err(Refusal::TooMany(MOST_POINTS, "runs in one campaign"));
        }
        Ok(listed)
    }

    fn list_points(&mut self, id: CampaignId, listed: BTreeMap<u32, Config>, now: Time) {
        for number in self.numbers(id, |point| point.listed && !listed.contains_key(&point.number))
        {
            self.edit_point((id, number), now).listed = false;
        }
        for (number, config) in listed {
            match self.points.get(&(id, number)) {
                Some(point) if point.listed && point.config == config => {}
                Some(_) => {
                    let point = self.edit_point((id, number), now);
                    (point.listed, point.config) = (true, config);
                }
                None => {
                    let point = PointRecord {
                        campaign: id,
                        number,
                        config,
                        listed: true,
                        status: PointStatus::Queued,
                        attempts: Vec::new(),
                        faults: 0,
                        fab: None,
                        reason: String::new(),
                        took: None,
                        nodes: 0,
                        changed_at: now,
                    };
                    self.points.insert((id, number), point);
                }
            }
        }
    }

    /// The runs in progress go on, and no other is started.
    pub fn pause_campaign(&mut self, id: CampaignId, now: Time) {
        if self.campaigns[&id].status == CampaignStatus::Running {
            self.enter_campaign(id, (CampaignStatus::Paused, "an operator paused it"), now);
        }
    }

    pub fn resume_campaign(&mut self, id: CampaignId, now: Time) {
        if self.campaigns[&id].status != CampaignStatus::Running {
            self.set_going(id, now);
        }
    }

    /// The runs in progress are stopped, and go back into the queue.
    pub fn cancel_campaign(&mut self, id: CampaignId, now: Time) {
        self.stop_attempts(id, "its campaign was cancelled", now);
        if self.verdict(id).is_none() {
            self.enter_campaign(id, (CampaignStatus::Cancelled, "an operator cancelled it"), now);
        }
    }

    /// Queues the given runs again whatever became of them, or else all that failed or were stopped.
    pub fn retry_campaign(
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
        if self.campaigns[&id].status != CampaignStatus::Paused {
            self.set_going(id, now);
        }
        Ok(())
    }

    /// Its runs stay, as runs of no campaign.
    pub fn forget_campaign(&mut self, id: CampaignId, now: Time) -> Result<(), Refusal> {
        let name = self.campaigns[&id].name.clone();
        if matches!(self.campaigns[&id].status, CampaignStatus::Running | CampaignStatus::Paused) {
            return Err(Refusal::CampaignUnfinished(name));
        }
        self.stop_attempts(id, "its campaign was forgotten", now);
        for number in self.numbers(id, |_| true) {
            self.points.remove((id, number));
        }
        self.campaigns.remove(id);
        self.audit("campaign-forgotten", &name, now);
        Ok(())
    }

    fn set_going(&mut self, id: CampaignId, now: Time) {
        let campaign = self.campaigns.edit(id);
        (campaign.failures, campaign.most_nodes) = (0, 0);
        if campaign.hosted && self.hosting.is_none() {
            return self.suspend(id, "it waits for its next job", now);
        }
        self.enter_campaign(id, (CampaignStatus::Running, ""), now);
        self.advance_campaign(id, now);
    }

    fn requeue(&mut self, id: CampaignId, wanted: impl Fn(&PointRecord) -> bool, now: Time) {
        for number in self.numbers(id, wanted) {
            let point = self.edit_point((id, number), now);
            (point.status, point.faults) = (PointStatus::Queued, 0);
        }
    }

    fn stop_attempts(&mut self, id: CampaignId, cause: &str, now: Time) {
        self.withdraw_attempts(id, now, |state, run| {
            state.finish(run, Outcome::Stopped, cause.to_owned(), Actor::Operator, now);
        });
    }
}
