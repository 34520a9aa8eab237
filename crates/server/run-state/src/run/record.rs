//! What is stored about a run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use crate::{FabHash, Recovery, RunConfig, RunId, RunOptions, Time, TokenHash};

const IF_ON_PURPOSE: &str =
    "If the strategy drops nodes on purpose, set `require-all-nodes = false` under [policy]";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct App {
    /// `publisher/name`
    pub name: String,
    pub version: String,
    pub fab: FabHash,
    /// The submitter's SSH signature of the FAB, which is for sites to check.
    pub signature: Option<String>,
}

/// Whether a pending run waits for a site to decide on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SiteWait {
    Ongoing,
    EndedAt(Time),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Outcome {
    Completed,
    Failed,
    Stopped,
}

/// What a run's failure is put down to, which tells whether another try can help.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Blame {
    App,
    /// A node, a process or the network failed, or the run hung.
    Infrastructure,
    /// Its server or its job was ended.
    Interruption,
    /// Its nodes did not come.
    Placement,
}

/// Where the server started a ServerApp.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Environment {
    pub name: String,
    /// Of the flwr in it.
    pub release: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Pending,
    /// Claimed; its ServerApp has not fetched its input.
    Starting,
    Running,
    /// A launched ServerApp has reported a failure, and its exit status is awaited.
    Failing {
        details: String,
        at: Time,
    },
    /// A launched ServerApp has reported success, and its log and outputs are being stored.
    Completing {
        details: String,
    },
    Finished {
        outcome: Outcome,
        details: String,
        at: Time,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Claimant {
    /// Umbel starts and watches the ServerApp itself.
    Launcher,
    /// A SuperExec does.
    Executor,
}

/// What a ServerApp's calls show once it has fetched its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Showing {
    Token,
    RunOnly,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub by: Claimant,
    pub at: Time,
    /// The answer to a claim can be lost, so a run is offered again until a ServerApp calls in.
    /// The first token to be used is the only one kept.
    pub tokens: Vec<TokenHash>,
    pub called_in: bool,
    /// The ServerApp names its run instead of sending its token.
    pub tokenless: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunRecord {
    pub id: RunId,
    pub app: App,
    pub config: RunConfig,
    pub options: RunOptions,
    /// The batch job whose server took it.
    pub job: Option<String>,
    pub environment: Option<Environment>,
    pub phase: Phase,
    /// The account that submitted it, where the server has accounts.
    pub owner: Option<String>,
    pub claim: Option<Claim>,
    pub submitted_at: Time,
    pub site_wait: Option<SiteWait>,
    pub started_at: Option<Time>,
    /// The first loss of a node or a reply.
    pub short: Option<String>,
    /// The first error that a ClientApp answered with.
    pub client_error: Option<String>,
    /// How many replies were a ClientApp's error.
    pub error_replies: u64,
    pub has_usable_reply: bool,
    /// The named nodes that it started without: they were there lately, or their sites had not
    /// accepted it.
    pub absent: Vec<String>,
    /// Set when it has failed.
    pub blame: Option<Blame>,
    /// Of a script that has ended by itself.
    pub exit_status: Option<u32>,
    /// The most nodes that it has been shown.
    pub nodes: u32,
    /// How many messages it has sent.
    pub messages: u64,
    /// How many batches it has sent of each message type.
    pub batches: BTreeMap<String, u32>,
    /// The time of the latest log entry.
    pub logged_at: Time,
    /// How much its ServerApp has printed.
    pub log_bytes: u64,
    /// How much of a launched ServerApp's output file is in the log. `None` for a ServerApp whose
    /// log is what it pushes.
    pub output_offset: Option<u64>,
    /// How much of the runner's reports is stored. `None` for a ServerApp without the runner.
    pub report_offset: Option<u64>,
    /// What a reader of its results must know, although it did not fail the run.
    pub warning: Option<String>,
    pub recovery: Recovery,
    /// Finished long enough for no late logs to come, and dropped from memory.
    pub retired: bool,
}

impl RunRecord {
    /// Whether Flower's engine plays its nodes, so that the server hears nothing of its messages.
    pub fn is_on_ray(&self) -> bool {
        self.options
            .execution
            .simulation
            .as_ref()
            .is_some_and(|it| it.engine() == crate::Engine::Ray)
    }

    /// Deadlines for its nodes count from here, so that a site's time to decide is held against nobody.
    pub(crate) fn awaits_nodes_since(&self, now: Time) -> Time {
        match self.site_wait {
            None => self.submitted_at,
            Some(SiteWait::Ongoing) => now,
            Some(SiteWait::EndedAt(at)) => at,
        }
    }

    pub fn is_simulation(&self) -> bool {
        self.options.execution.simulation.is_some()
    }

    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Failing { .. } | Phase::Completing { .. })
    }

    pub fn outcome(&self) -> Option<Outcome> {
        match self.phase {
            Phase::Finished { outcome, .. } => Some(outcome),
            Phase::Pending
            | Phase::Starting
            | Phase::Running
            | Phase::Failing { .. }
            | Phase::Completing { .. } => None,
        }
    }

    pub fn finished_at(&self) -> Option<Time> {
        if let Phase::Finished { at, .. } = self.phase { Some(at) } else { None }
    }

    /// Why it cannot count as completed, if it needs all its nodes.
    pub(crate) fn disqualification(&self) -> Option<(Blame, String)> {
        match (&self.short, &self.client_error) {
            _ if !self.options.needs_all_nodes => None,
            (Some(loss), _) => {
                Some((Blame::Infrastructure, format!("require-all-nodes: {loss}. {IF_ON_PURPOSE}")))
            }
            (None, error) => Some((Blame::App, format!("require-all-nodes: {}", error.as_ref()?))),
        }
    }

    /// Why it has failed although its ServerApp reports success.
    pub(crate) fn hidden_failure(&self) -> Option<String> {
        let error = self.client_error.as_ref().filter(|_| !self.has_usable_reply);
        let unusable = error.map(|error| format!("no reply was usable: {error}"));
        self.disqualification().map(|(_, details)| details).or(unusable)
    }

    /// What is to be said of it even if it has completed.
    pub fn caveats(&self) -> String {
        let loss = self.short.as_deref().or(self.client_error.as_deref());
        let absent = (!self.absent.is_empty())
            .then(|| format!("it started without {}", self.absent.join(", ")));
        loss.into_iter()
            .chain(absent.as_deref())
            .chain(self.warning.as_deref())
            .collect::<Vec<_>>()
            .join("; ")
    }

    pub fn claimed_by(&self, claimant: Claimant) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.by == claimant)
    }

    pub fn status(&self) -> RunStatus {
        match self.phase {
            Phase::Pending => RunStatus::Pending,
            Phase::Starting => RunStatus::Starting,
            Phase::Running | Phase::Failing { .. } | Phase::Completing { .. } => RunStatus::Running,
            Phase::Finished { outcome: Outcome::Completed, .. } => RunStatus::Completed,
            Phase::Finished { outcome: Outcome::Failed, .. } => RunStatus::Failed,
            Phase::Finished { outcome: Outcome::Stopped, .. } => RunStatus::Stopped,
        }
    }
}

/// A run's phase as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum RunStatus {
    Pending,
    Starting,
    Running,
    Completed,
    Failed,
    Stopped,
}

impl RunStatus {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Stopped)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogEntry {
    pub run: RunId,
    /// Strictly rising within a run, so that it serves as a cursor.
    pub at: Time,
    pub text: String,
}
