//! Umbel's runner: the Python code that starts a ServerApp's stock program, and reports on it.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{
        File, {self},
    },
    io::{
        BufReader, Read, Seek, SeekFrom, {self},
    },
    path::Path,
};

use serde::Deserialize;

use crate::{Signal, app::files::AppFiles, python::flwr::python_of};

macro_rules! sources {
    ($($name:literal),+) => {
        [$(($name, include_str!(concat!("../../../../../python/umbel/runner/", $name)))),+]
    };
}

const SOURCES: &[(&str, &str)] = &sources!(
    "__init__.py",
    "__main__.py",
    "grids.py",
    "histories.py",
    "launch.py",
    "model.py",
    "recorder.py",
    "reports.py",
    "simulations.py",
    "strategies.py",
    "wrapping.py"
);
const ENDING_SIGNALS: [Signal; 4] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];
/// Longer than any line that the runner writes.
const CHUNK_BYTES: usize = 2 << 20;
/// The script that pip writes for an entry point is far shorter.
const SCRIPT_BYTES: u64 = 4096;

/// Whether the program is flwr's own Python script. A wrapper around that must be run as it is.
fn is_entry_point(program: &Path) -> io::Result<bool> {
    let mut script = Vec::new();
    File::open(program)?.take(SCRIPT_BYTES).read_to_end(&mut script)?;
    Ok(script.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"from flwr.")))
}

/// Writes the runner's files, and returns the words to put in front of `program`. There are none for
/// a wrapper.
pub fn prepare(program: &Path, files: &AppFiles) -> io::Result<Vec<OsString>> {
    let unreadable = |error| io::Error::other(format!("{}: {error}", program.display()));
    if !is_entry_point(program).map_err(unreadable)? {
        return Ok(Vec::new());
    }
    fs::create_dir_all(files.runner())?;
    for (name, source) in SOURCES {
        fs::write(files.runner().join(name), source)?;
    }
    // A confined ServerApp may write to these two files, and cannot create any beside them.
    File::create(files.reports())?;
    File::create(files.signals())?;
    Ok(vec![python_of(program).into(), files.runner().into()])
}

/// One line of the file of reports.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Report {
    /// A training begins, after the app has sent so many messages.
    Training {
        number: u32,
        first_message: u64,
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

/// The whole lines at `offset`, and where they end. A line that cannot be read becomes a warning.
pub fn read_reports(files: &AppFiles, offset: u64) -> io::Result<(Vec<Report>, u64)> {
    let mut file = File::open(files.reports())?;
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    file.take(CHUNK_BYTES as u64).read_to_end(&mut bytes)?;
    match bytes.iter().rposition(|&byte| byte == b'\n') {
        Some(last) => bytes.truncate(last + 1),
        None if bytes.len() < CHUNK_BYTES => bytes.clear(),
        None => {}
    }
    let damaged =
        |_| Report::Warning { text: "some of the app's figures could not be read".to_owned() };
    let lines = bytes.split_inclusive(|&byte| byte == b'\n');
    let reports = lines.map(|line| serde_json::from_slice(line).unwrap_or_else(damaged));
    Ok((reports.collect(), offset + bytes.len() as u64))
}

/// Whether the ServerApp's main function has returned. Threads that it left behind may report later.
pub fn has_returned(files: &AppFiles) -> bool {
    let size = files.reports().metadata().map_or(0, |meta| meta.len());
    let end = read_reports(files, size.saturating_sub(CHUNK_BYTES as u64));
    end.is_ok_and(|(reports, _)| reports.contains(&Report::Returned))
}

/// Whether the ServerApp was told to end. Newer releases catch the signal, and exit with status 0.
pub fn was_signalled(files: &AppFiles) -> bool {
    let Ok(file) = File::open(files.signals()) else { return false };
    let mut numbers = BufReader::new(file.take(1 << 20)).bytes().map_while(Result::ok);
    numbers.any(|number| ENDING_SIGNALS.map(Signal::as_raw).contains(&number.into()))
}
