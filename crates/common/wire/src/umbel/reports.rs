//! What the runner's hooks write down about a ServerApp.

use std::collections::BTreeMap;

use serde::Deserialize;

/// Longer than any line that the runner writes.
pub const CHUNK_BYTES: usize = 2 << 20;
/// No more of one run's reports is read.
pub const MOST_REPORT_BYTES: u64 = 256 << 20;

/// One line of the file of reports.
#[derive(Debug, PartialEq, Deserialize)]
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
    /// A simulated node has replied. Of the replies without an error, only the first of each type is reported.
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
}

/// Each number is text, which is exact and can be NaN.
#[derive(Debug, PartialEq, Deserialize)]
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
