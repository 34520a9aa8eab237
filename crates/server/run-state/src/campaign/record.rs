//! What is known about a campaign: a durable queue of runs of one app.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    path::{Component, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use crate::{
    App, Attempt, CampaignId, Checkout, ConfigValue, Execution, FabHash, Fingerprint, Placement,
    RunConfig, RunId, Search, Standing, Time, Timeout, Usage,
};

pub const MOST_POINTS: usize = 10_000;
/// Of the whole configs of a campaign's runs together, as [`config_bytes`] counts them.
pub const MOST_POINT_BYTES: usize = 32 << 20;

/// The length of a setting's key and value.
pub fn config_bytes((key, value): (&String, &ConfigValue)) -> usize {
    key.len() + if let ConfigValue::Text(text) = value { text.len() } else { 8 }
}

/// This is also its form in TOML.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Policy {
    /// How often a run is tried again after a fault of the infrastructure.
    pub retries: u8,
    pub concurrency: NonZeroU32,
    pub run_timeout: Option<Timeout>,
    /// Once so many runs have failed, no more are started.
    pub max_failures: Option<NonZeroU32>,
    pub require_all_nodes: bool,
    /// Runs take checkpoints, and an attempt goes on from the last one's.
    pub resume: bool,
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
            resume: true,
            chdir: None,
            shared: vec![SharedPath("data".into())],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum CampaignStatus {
    Running,
    Paused,
    /// It lacks time or nodes, or its job has ended. Submitting it again carries on.
    Suspended,
    Cancelled,
    Completed,
    /// Not all of its runs completed.
    Failed,
}

/// Where a campaign was last submitted from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PlanSource {
    /// The app's folder on the submitter's host, as an absolute path.
    pub app_folder: Option<String>,
    /// The id of the batch job, which stays the same when that is requeued.
    pub job: Option<String>,
    pub checkout: Option<Checkout>,
    pub inputs: InputSource,
}

/// Where a campaign's `inputs` are, so that the server can hash them again for each run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct InputSource {
    /// The campaign file's folder on the submitter's host, as an absolute path.
    pub folder: Option<String>,
    /// For each pattern, a hash of its files' sizes and times when they were submitted.
    pub stamps: BTreeMap<String, String>,
    /// The campaign file, and the files that its command prints to. They are in no fingerprint.
    pub command_files: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CampaignRecord {
    pub id: CampaignId,
    pub name: String,
    /// The account that submitted it, where the server has accounts.
    pub owner: Option<String>,
    pub app: App,
    /// The app's own run config.
    pub defaults: RunConfig,
    /// The last is that of new attempts. The others are those of earlier attempts.
    pub fingerprints: Vec<Fingerprint>,
    pub source: PlanSource,
    pub placement: Placement,
    pub execution: Execution,
    pub policy: Policy,
    pub search: Option<Search>,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum PointStatus {
    #[default]
    Queued,
    Running,
    Completed,
    Failed,
    /// An operator stopped its run.
    Stopped,
    /// Under halving, it waits until the others of its search have come as far.
    Paused,
    /// Under halving, others were better.
    Pruned,
}

/// One configuration of a campaign. Each attempt at it is a run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PointRecord {
    pub campaign: CampaignId,
    /// From 1, in the order in which the campaign first had them.
    pub number: u32,
    /// The overrides for its next attempt.
    pub config: RunConfig,
    /// Of the latest attempt: its whole config, defaults included, and the id of its fingerprint.
    /// Only a new attempt changes these, so a result is never relabelled.
    pub ran_with: Option<RunConfig>,
    pub fingerprint: Option<String>,
    pub usage: Usage,
    /// The latest submission has it. Others are not run, and keep their results.
    pub listed: bool,
    pub status: PointStatus,
    pub attempts: Vec<RunId>,
    /// The attempts that count against its retries.
    pub faults: u32,
    /// The place that its next attempt would have, if that could resume the latest.
    pub next_attempt: Option<Attempt>,
    /// The most rounds that a checkpoint has covered, since an attempt last began a lineage.
    pub progress: u32,
    pub standing: Standing,
    /// Of the latest attempt: its app, why it did not complete, how long its lineage took, and its
    /// nodes.
    pub fab: Option<FabHash>,
    pub reason: String,
    pub took: Option<Duration>,
    pub nodes: u32,
    pub changed_at: Time,
}

impl CampaignRecord {
    /// The whole config that a run with these overrides gets.
    pub fn resolve(&self, overrides: &RunConfig) -> RunConfig {
        self.defaults.clone().into_iter().chain(overrides.clone()).collect()
    }

    /// The whole config of a point's result, or else of its next attempt.
    pub fn config_of(&self, point: &PointRecord) -> RunConfig {
        let ran_with = point.ran_with.clone().filter(|_| point.status != PointStatus::Queued);
        ran_with.unwrap_or_else(|| self.resolve(&point.config))
    }
}
