//! A campaign is created, or brought in line with its file.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use strum::{Display, EnumString};

use super::Campaigns;
use crate::{
    App, CampaignId, CampaignRecord, CampaignStatus, Execution, Fingerprint, MOST_POINTS,
    Placement, PlanSource, PointRecord, PointStatus, Policy, Refusal, RunConfig, Search, Time,
    abridge, context::Context,
};

const MOST_CAMPAIGNS: usize = 10_000;

/// A campaign as its file describes it.
#[derive(Clone, Debug)]
pub struct Plan {
    pub name: String,
    pub app: App,
    /// The app's own run config.
    pub defaults: RunConfig,
    pub fingerprint: Fingerprint,
    /// The files in which its FAB differs from the campaign's.
    pub changed_files: Vec<String>,
    pub source: PlanSource,
    pub configs: Vec<RunConfig>,
    pub placement: Placement,
    pub execution: Execution,
    pub policy: Policy,
    pub search: Option<Search>,
    pub confined: bool,
}

/// What to do with a plan whose fingerprint is not that of its campaign.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum ChangedApp {
    Refuse,
    /// Go on with the old app.
    Keep,
    /// Use the new app for the runs that are left.
    Mix,
    /// Do the listed runs again with the new app.
    Redo,
}

/// A plan that has been checked against its campaign.
pub(crate) struct CheckedPlan {
    plan: Plan,
    id: CampaignId,
    /// The configs, each under the number that it has or the next free one.
    listed: BTreeMap<u32, RunConfig>,
}

/// What a plan leaves to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Forecast {
    pub runs: u32,
    pub to_do: u32,
    /// By the mean time of the campaign's completed runs, if it has any.
    pub time: Option<Duration>,
}

/// Equal for configs that the app cannot tell apart.
fn identity(config: &RunConfig, defaults: &RunConfig) -> String {
    let differing = config.iter().filter(|&(key, value)| defaults.get(key) != Some(value));
    format!("{:?}", differing.collect::<Vec<_>>())
}

/// A point is known by what it ran with. A key that the app has gained since counts as being at its
/// default, and one that it has lost counts only if the campaign had set it.
fn identity_of(point: &PointRecord, defaults: &RunConfig) -> String {
    let mut config = point.ran_with.as_ref().unwrap_or(&point.config).clone();
    config.retain(|key, _| defaults.contains_key(key) || point.config.contains_key(key));
    identity(&config, defaults)
}

impl Campaigns {
    /// Changes nothing. `fresh_id` is used only if the name is new.
    pub(crate) fn accept(
        &self,
        fresh_id: CampaignId,
        mut plan: Plan,
        on_change: ChangedApp,
    ) -> Result<CheckedPlan, Refusal> {
        let old = self.named(&plan.name).ok();
        if old.is_none() && self.campaigns.len() >= MOST_CAMPAIGNS {
            return Err(Refusal::TooMany(MOST_CAMPAIGNS, "campaigns"));
        }
        let id = old.map_or(fresh_id, |old| old.id);
        let listed = self.number_configs(id, std::mem::take(&mut plan.configs), &plan.defaults)?;
        let Some(current) = old.and_then(|old| old.fingerprints.last()) else {
            return Ok(CheckedPlan { plan, id, listed });
        };

        let differences = current.differences(&plan.fingerprint, &plan.changed_files);
        let campaign = plan.name.clone();
        // A result that the file had left out comes back into the table.
        let returning = self.points(id).find(|point| {
            !point.listed
                && listed.contains_key(&point.number)
                && point.status == PointStatus::Completed
                && point.fingerprint.as_ref() != Some(&current.id)
        });
        match (on_change, differences.is_empty(), returning) {
            (ChangedApp::Refuse, false, _) => {
                Err(Refusal::AppChanged { campaign, what: abridge(differences) })
            }
            (ChangedApp::Keep, false, _) => {
                Err(Refusal::CannotKeep { campaign, what: abridge(differences) })
            }
            (ChangedApp::Refuse | ChangedApp::Keep, true, Some(point)) => {
                Err(Refusal::EarlierResult(point.number))
            }
            (ChangedApp::Refuse | ChangedApp::Keep, true, None)
            | (ChangedApp::Mix | ChangedApp::Redo, ..) => Ok(CheckedPlan { plan, id, listed }),
        }
    }

    pub(crate) fn forecast(
        &self,
        CheckedPlan { plan, id, listed }: &CheckedPlan,
        on_change: ChangedApp,
    ) -> Forecast {
        let mut known = self.campaigns.get(id).into_iter().flat_map(|old| &old.fingerprints);
        let same = known.rfind(|known| known.differences(&plan.fingerprint, &[]).is_empty());
        let has_ended = |point: &&PointRecord| {
            let is_redone = on_change == ChangedApp::Redo
                && point.fingerprint.as_ref() != same.map(|same| &same.id);
            !matches!(
                point.status,
                PointStatus::Queued | PointStatus::Running | PointStatus::Paused
            ) && !is_redone
        };
        let ended = self.points(*id).filter(|point| listed.contains_key(&point.number));
        let runs = listed.len() as u32;
        let to_do = runs - ended.filter(has_ended).count() as u32;
        let turns = to_do.div_ceil(plan.policy.concurrency.get());
        Forecast { runs, to_do, time: self.mean_duration(*id).map(|mean| mean * turns) }
    }

    /// Returns the campaign's id, and the id of the fingerprint that its new attempts get.
    pub(crate) fn adopt(
        &mut self,
        CheckedPlan { plan, id, listed }: CheckedPlan,
        cx: &Context,
        now: Time,
    ) -> (CampaignId, String) {
        let old = self.campaigns.get(&id);
        let mut fingerprints = old.map(|old| old.fingerprints.clone()).unwrap_or_default();
        let same = fingerprints
            .iter()
            .rposition(|known| known.differences(&plan.fingerprint, &[]).is_empty());
        let mut current = match same {
            Some(at) => fingerprints.remove(at),
            None => plan.fingerprint.unused(plan.fingerprint.digest(&fingerprints)),
        };
        current.learn(plan.fingerprint, now);
        let used: BTreeSet<_> =
            self.points(id).filter_map(|point| point.fingerprint.as_ref()).collect();
        fingerprints.retain(|known| used.contains(&known.id));
        let fingerprint = current.id.clone();
        fingerprints.push(current);

        let record = CampaignRecord {
            id,
            name: plan.name,
            owner: old.map_or(&cx.acting, |old| &old.owner).clone(),
            app: plan.app,
            defaults: plan.defaults,
            fingerprints,
            source: plan.source,
            placement: plan.placement,
            execution: plan.execution,
            policy: plan.policy,
            search: plan.search,
            hosted: self.hosting.is_some(),
            // An admin who changes the sweep does not thereby vouch for the app.
            confined: plan.confined || old.is_some_and(|old| old.confined),
            status: CampaignStatus::Running,
            reason: String::new(),
            created_at: old.map_or(now, |old| old.created_at),
            attempts: old.map_or(0, |old| old.attempts),
            failures: 0,
            most_nodes: 0,
        };
        let measure = |it: &CampaignRecord| it.search.clone().map(|it| (it.objective, it.halving));
        if old.is_some_and(|old| measure(old) != measure(&record)) {
            self.forget_scores(id, now);
        }
        self.campaigns.insert(id, record);
        self.list_points(id, listed, now);
        (id, fingerprint)
    }

    fn number_configs(
        &self,
        id: CampaignId,
        configs: Vec<RunConfig>,
        defaults: &RunConfig,
    ) -> Result<BTreeMap<u32, RunConfig>, Refusal> {
        // Where a changed default has made two points alike, the one that has run is found.
        let mut points: Vec<_> = self.points(id).collect();
        points.sort_by_key(|point| (point.status != PointStatus::Queued, point.ran_with.is_some()));
        let mut last = points.len() as u32;
        let mut numbers: BTreeMap<_, _> =
            points.iter().map(|point| (identity_of(point, defaults), point.number)).collect();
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

    fn list_points(&mut self, id: CampaignId, listed: BTreeMap<u32, RunConfig>, now: Time) {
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
                        changed_at: now,
                        ..PointRecord::default()
                    };
                    self.points.insert((id, number), point);
                }
            }
        }
    }
}
