//! What the runner's hooks write down about a ServerApp.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
};

use serde::Deserialize;

use crate::{Signal, app::files::AppFiles};

const ENDING_SIGNALS: [Signal; 4] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];
/// Longer than any line that the runner writes.
pub const CHUNK_BYTES: usize = 2 << 20;
/// No more of one run's reports is read.
pub const MOST_REPORT_BYTES: u64 = 256 << 20;
/// The warning for a completed run whose reports did not all arrive, as when the disk was full.
pub const INCOMPLETE: &str = "its last figures may be missing";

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

/// The whole lines at `offset`.
pub fn read(files: &AppFiles, offset: u64) -> io::Result<Vec<u8>> {
    let mut file = File::open(files.reports())?;
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    file.take(CHUNK_BYTES as u64).read_to_end(&mut bytes)?;
    match bytes.iter().rposition(|&byte| byte == b'\n') {
        Some(last) => bytes.truncate(last + 1),
        None if bytes.len() < CHUNK_BYTES => bytes.clear(),
        None => {}
    }
    Ok(bytes)
}

/// A line that cannot be read becomes a warning.
pub fn parse(lines: &[u8]) -> impl Iterator<Item = Report> {
    let damaged =
        |_| Report::Warning { text: "some of the app's figures could not be read".to_owned() };
    let lines = lines.split_inclusive(|&byte| byte == b'\n');
    lines.map(move |line| serde_json::from_slice(line).unwrap_or_else(damaged))
}

fn size(files: &AppFiles) -> u64 {
    files.reports().metadata().map_or(0, |meta| meta.len())
}

/// Whether the ServerApp's main function has returned. Threads that it left behind may report later.
pub fn has_returned(files: &AppFiles) -> bool {
    let end = read(files, size(files).saturating_sub(CHUNK_BYTES as u64));
    end.is_ok_and(|lines| parse(&lines).any(|report| report == Report::Returned))
}

/// Whether the reports up to `offset` are all that there should be.
pub fn are_complete(files: &AppFiles, offset: u64) -> bool {
    offset >= size(files) && has_returned(files)
}

/// Whether the ServerApp was told to end. Newer releases catch the signal, and exit with status 0.
pub fn was_signalled(files: &AppFiles) -> bool {
    let Ok(file) = File::open(files.signals()) else { return false };
    let mut numbers = BufReader::new(file.take(1 << 20)).bytes().map_while(Result::ok);
    numbers.any(|number| ENDING_SIGNALS.map(Signal::as_raw).contains(&number.into()))
}
