//! What the runner writes down about a run: its hooks in the ServerApp, and a simulation's pool.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::runner::Printed;

/// Longer than any line that the runner writes.
pub const CHUNK_BYTES: usize = 2 << 20;

/// One line of the file of reports.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Report {
    /// A training begins, after the app has sent so many messages.
    Training {
        number: u32,
        first_message: u64,
        /// It starts from the model that the training before it ended with.
        #[serde(default)]
        continues: bool,
    },
    /// A strategy waits, with no limit, until the run has so many nodes.
    Waits {
        nodes: u32,
    },
    /// The ServerApp does nothing but ask for its nodes, and gets so many each time.
    Polls {
        nodes: u32,
    },
    Figures {
        training: u32,
        source: String,
        round: u32,
        values: BTreeMap<String, Figure>,
    },
    /// `send_and_receive` has returned without so many replies. `ids` names the first of those messages.
    GaveUp {
        ids: Vec<String>,
        count: u64,
    },
    /// A node of Flower's Ray engine has replied. Of the replies without an error, only the first of each type is reported.
    Reply {
        message_type: String,
        error: Option<String>,
    },
    Warning {
        text: String,
    },
    /// Where the ServerApp runs, as JSON.
    Platform {
        description: String,
    },
    /// What the ServerApp has imported, read or written, each as JSON.
    Used {
        uses: Vec<String>,
    },
    /// The ServerApp's main function has returned.
    Returned,
    /// A script has ended by itself.
    Exited {
        status: u8,
    },

    /// A script begins a simulation.
    Simulates {
        nodes: u32,
    },
    /// A message to a simulated node has ended.
    Message(Entry),
    /// The ServerApp has gone on without a reply, because its node was late.
    Missed(Missed),
    /// So many messages have no reply, and workers have the ones in `working`.
    Waiting {
        since: i64,
        open: u64,
        working: Vec<Working>,
    },
    Printed(Printed),
    HostPlatform {
        host: String,
        worker: u32,
        description: String,
    },
    NodesUsed {
        uses: Vec<String>,
    },
    /// For the run's log.
    Remark {
        text: String,
    },
    /// The simulation cannot go on.
    Lost {
        cause: String,
        loss: Loss,
    },
}

/// A line of a simulation's ledger. Times are in microseconds since 1970, by the simulated clock
/// if the run has devices.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub seq: u64,
    pub id: String,
    pub node: u64,
    pub message_type: String,
    pub group: String,
    pub round: u32,
    pub names_round: bool,
    /// The `seq` of the first message of its batch.
    pub batch: u64,
    pub sent: i64,
    /// When a worker began it.
    pub began: Option<i64>,
    /// When a device's download ended, and when its upload began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub computed: Option<(i64, i64)>,
    pub ended: i64,
    /// When the ServerApp stopped waiting for the reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub given_up: Option<i64>,
    /// Of the message and of its reply.
    #[serde(default)]
    pub bytes: (u64, u64),
    pub outcome: Outcome,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// The warning says what is left out of the metrics.
    Replied {
        metrics: BTreeMap<String, Figure>,
        warning: Option<String>,
    },
    /// The ClientApp has raised, or its process has died.
    Error {
        reason: String,
        has_crashed: bool,
    },
    /// Umbel has answered in the node's place.
    Failed {
        code: String,
        reason: String,
    },
    Abandoned,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Missed {
    pub node: u64,
    pub message_type: String,
    pub round: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Working {
    pub node: u64,
    pub message_type: String,
    pub since: i64,
}

/// Why a simulation has no workers.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Loss {
    /// It asks for what the host does not have.
    Unfit,
    Broken,
    /// A host has got a signal.
    Interrupted,
}

/// Each number is text, which is exact and can be NaN.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Figure {
    One(String),
    Many(Vec<String>),
}

/// A line that cannot be read becomes a warning.
pub fn parse(lines: &[u8]) -> impl Iterator<Item = Report> {
    let damaged =
        |_| Report::Warning { text: "some of the app's figures could not be read".to_owned() };
    let lines = lines.split_inclusive(|&byte| byte == b'\n');
    lines.map(move |line| serde_json::from_slice(line).unwrap_or_else(damaged))
}
