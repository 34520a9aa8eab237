//! What is known about a run.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{Environment, Execution, FabHash, Placement, RunId, Time, TokenHash, ids::worded};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ConfigValue {
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
}

/// Text is shown bare, and a float always looks like one.
impl fmt::Display for ConfigValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => flag.fmt(f),
            Self::Integer(number) => number.fmt(f),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Text(text) => text.fmt(f),
        }
    }
}

/// Overrides for an app's run config.
pub type Config = BTreeMap<String, ConfigValue>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct App {
    /// `publisher/name`
    pub name: String,
    pub version: String,
    pub fab: FabHash,
}

worded! {
    Outcome {
        Completed = "completed",
        Failed = "failed",
        Stopped = "stopped",
    }
}

worded! {
    /// What a run's failure is put down to, which tells whether another try can help.
    Blame {
        App = "app",
        /// A node, a process or the network failed, or the run hung.
        Infrastructure = "infrastructure",
        /// Its server or its job was ended.
        Interruption = "interruption",
        /// Its nodes did not come.
        Placement = "placement",
    }
}

/// What a run's submitter asks for, beyond its app and config.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    pub placement: Placement,
    pub execution: Execution,
    /// The name of the campaign that it is an attempt of.
    pub campaign: Option<String>,
    /// It fails as soon as it is short, or a ClientApp answers with an error.
    pub needs_all_nodes: bool,
    pub working_folder: WorkingFolder,
    /// Its code is not an admin's, so its ServerApp is kept away from all that is the server's.
    pub confined: bool,
}

worded! {
    /// Where a launched ServerApp works.
    #[derive(Default)]
    WorkingFolder {
        /// The server's own working directory, as with stock Flower.
        #[default]
        Server = "server",
        /// The run's output folder.
        Outputs = "outputs",
        /// A folder of its own that looks like the server's. What it writes there becomes output.
        Mirror = "mirror",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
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

worded! {
    Claimant {
        /// Umbel starts and watches the ServerApp itself.
        Launcher = "launcher",
        /// A SuperExec does.
        Executor = "executor",
    }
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

#[derive(Clone, Debug, PartialEq)]
pub struct RunRecord {
    pub id: RunId,
    pub app: App,
    pub config: Config,
    pub terms: Terms,
    /// The batch job whose server took it.
    pub job: Option<String>,
    pub environment: Option<Environment>,
    pub phase: Phase,
    /// The account that submitted it, where the server has accounts.
    pub owner: Option<String>,
    pub claim: Option<Claim>,
    pub submitted_at: Time,
    pub started_at: Option<Time>,
    /// The first loss of a node or a reply.
    pub short: Option<String>,
    /// The first error that a ClientApp answered with.
    pub client_error: Option<String>,
    /// Set when it has failed.
    pub blame: Option<Blame>,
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
    /// What a reader of its results must know, although it did not fail the run.
    pub warning: Option<String>,
    /// Finished long enough for no late logs to come, and dropped from memory.
    pub retired: bool,
}

impl RunRecord {
    /// It has nodes of its own, inside its process.
    pub fn is_simulation(&self) -> bool {
        self.terms.execution.simulation.is_some()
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
    pub(crate) fn spoiled(&self) -> Option<(Blame, String)> {
        let (blame, what) = match (&self.short, &self.client_error) {
            _ if !self.terms.needs_all_nodes => return None,
            (Some(loss), _) => (Blame::Infrastructure, loss),
            (None, error) => (Blame::App, error.as_ref()?),
        };
        Some((blame, format!("require-all-nodes: {what}")))
    }

    /// What is to be said of it even if it has completed.
    pub(crate) fn caveats(&self) -> String {
        let loss = self.short.as_deref().or(self.client_error.as_deref());
        loss.into_iter().chain(self.warning.as_deref()).collect::<Vec<_>>().join("; ")
    }

    pub fn claimed_by(&self, claimant: Claimant) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.by == claimant)
    }

    /// The phase as users know it.
    pub fn status(&self) -> &'static str {
        match self.phase {
            Phase::Pending => "pending",
            Phase::Starting => "starting",
            Phase::Running | Phase::Failing { .. } | Phase::Completing { .. } => "running",
            Phase::Finished { outcome, .. } => outcome.word(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct RunPulse {
    pub last_call: Option<Time>,
    /// When the ServerApp last asked for nodes, and how many it was shown.
    pub last_listing: Option<(Time, usize)>,
    /// When it last sent, uploaded or collected something.
    pub last_progress: Time,
    /// When it last showed that it polls for replies rather than waits for all of them.
    pub last_poll: Option<Time>,
    /// When it was last kept pending by nodes that were not free.
    pub last_held_back: Time,
    /// When to look next whether its wait is worth a line in its log.
    pub report_at: Time,
}

pub(crate) struct Run {
    pub record: RunRecord,
    pub pulse: RunPulse,
}
