//! What is known about a campaign: a durable queue of runs of one app.

use std::{
    num::NonZeroU32,
    path::{Component, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    App, CampaignId, Config, Execution, FabHash, Limit, Placement, Refusal, RunId, State, Time,
    ids::worded,
};

pub const MOST_POINTS: usize = 10_000;

/// This is also its form in TOML.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Policy {
    /// How often a run is tried again after a fault of the infrastructure.
    pub retries: u8,
    pub concurrency: NonZeroU32,
    pub run_timeout: Option<Limit>,
    /// Once so many runs have failed, no more are started.
    pub max_failures: Option<NonZeroU32>,
    pub require_all_nodes: bool,
    /// Each ServerApp works in its run's output folder, or else in the server's working directory.
    /// If this is not set, it works in a mirror of that directory.
    pub chdir: Option<bool>,
    /// The paths at which all mirrors lead to the real thing.
    pub shared: Vec<SharedPath>,
}

/// How many levels above the server's working directory a mirror reaches.
pub const MIRRORED_PARENTS: usize = 2;

/// A relative path of plain names, which may start with `..`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct SharedPath(pub PathBuf);

impl TryFrom<PathBuf> for SharedPath {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        let parts: Vec<_> = path.components().filter(|part| *part != Component::CurDir).collect();
        let (ups, names) =
            parts.split_at(parts.iter().take_while(|part| **part == Component::ParentDir).count());
        let are_plain = names.iter().all(|part| matches!(part, Component::Normal(_)));
        if ups.len() > MIRRORED_PARENTS || names.is_empty() || !are_plain {
            return Err(format!(
                "`shared` takes relative paths such as \"data\" or \"../data\", at most {MIRRORED_PARENTS} levels up, and not {path:?}"
            ));
        }
        Ok(Self(parts.iter().collect()))
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            retries: 2,
            concurrency: NonZeroU32::MIN,
            run_timeout: None,
            max_failures: None,
            require_all_nodes: true,
            chdir: None,
            shared: vec![SharedPath("data".into())],
        }
    }
}

worded! {
    CampaignStatus {
        Running = "running",
        Paused = "paused",
        /// It lacks time or nodes, or its job has ended. Submitting it again carries on.
        Suspended = "suspended",
        Cancelled = "cancelled",
        Completed = "completed",
        /// Not all of its runs completed.
        Failed = "failed",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct CampaignRecord {
    pub id: CampaignId,
    pub name: String,
    /// The account that submitted it, where the server has accounts.
    pub owner: Option<String>,
    pub app: App,
    pub placement: Placement,
    pub execution: Execution,
    pub policy: Policy,
    /// It runs only in a server that was started for it, together with its nodes.
    pub hosted: bool,
    /// An account that is not an admin has submitted it at some time.
    pub confined: bool,
    pub status: CampaignStatus,
    pub reason: String,
    pub created_at: Time,
    /// How many attempts it has made.
    pub attempts: u64,
    /// Since it was last submitted or resumed: the runs that failed, and the most nodes that one had.
    pub failures: u32,
    pub most_nodes: u32,
}

worded! {
    PointStatus {
        Queued = "queued",
        Running = "running",
        Completed = "completed",
        Failed = "failed",
        /// An operator stopped its run.
        Stopped = "stopped",
    }
}

/// One configuration of a campaign. Each attempt at it is a run.
#[derive(Clone, Debug, PartialEq)]
pub struct PointRecord {
    pub campaign: CampaignId,
    /// From 1, in the order in which the campaign first had them.
    pub number: u32,
    pub config: Config,
    /// The latest submission has it. Others are not run, and keep their results.
    pub listed: bool,
    pub status: PointStatus,
    pub attempts: Vec<RunId>,
    /// The attempts that count against its retries.
    pub faults: u32,
    /// Of the latest attempt: its app, why it did not complete, how long it took, and its nodes.
    pub fab: Option<FabHash>,
    pub reason: String,
    pub took: Option<Duration>,
    pub nodes: u32,
    pub changed_at: Time,
}

impl State {
    pub fn campaigns(&self) -> impl Iterator<Item = &CampaignRecord> {
        self.campaigns.values()
    }

    pub fn campaign(&self, name: &str) -> Result<&CampaignRecord, Refusal> {
        (self.campaigns().find(|campaign| campaign.name == name))
            .ok_or_else(|| Refusal::UnknownCampaign(name.to_owned()))
    }

    pub fn points(&self, id: CampaignId) -> impl Iterator<Item = &PointRecord> {
        self.points.range((id, 0)..=(id, u32::MAX)).map(|(_, point)| point)
    }

    /// How long each completed run took.
    pub fn durations(&self, id: CampaignId) -> impl Iterator<Item = Duration> {
        let completed = self.points(id).filter(|point| point.status == PointStatus::Completed);
        completed.filter_map(|point| point.took)
    }

    pub(crate) fn numbers(
        &self,
        id: CampaignId,
        wanted: impl Fn(&PointRecord) -> bool,
    ) -> Vec<u32> {
        self.points(id).filter(|point| wanted(point)).map(|point| point.number).collect()
    }

    pub(crate) fn edit_point(&mut self, key: (CampaignId, u32), now: Time) -> &mut PointRecord {
        let point = self.points.edit(key);
        point.changed_at = now;
        point
    }

    pub(crate) fn enter_campaign(
        &mut self,
        id: CampaignId,
        (status, reason): (CampaignStatus, &str),
        now: Time,
    ) {
        let campaign = self.campaigns.edit(id);
        (campaign.status, campaign.reason) = (status, reason.to_owned());
        let colon = if reason.is_empty() { "" } else { ": " };
        let cause = format!("{}{colon}{reason}", campaign.name);
        let kind = format!("campaign-{status}");
        match self.acting {
            Some(_) => self.audit(&kind, &cause, now),
            None => self.server_event(&kind, &cause, now),
        }
    }
}
