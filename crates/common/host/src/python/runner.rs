//! Umbel's runner: the Python code that starts a ServerApp's stock program, and reports on it.

use std::{
    ffi::OsString,
    fs::{
        File, {self},
    },
    io::{
        BufRead, BufReader, Read, {self},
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

const SOURCES: &[(&str, &str)] = &sources!("__init__.py", "__main__.py", "launch.py", "reports.py");
const ENDING_SIGNALS: [Signal; 4] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];
/// The script that pip writes for an entry point is far shorter.
const SCRIPT_BYTES: u64 = 4096;

/// Whether the program is flwr's own Python script. A wrapper around that must be run as it is.
fn is_entry_point(program: &Path) -> io::Result<bool> {
    let mut script = Vec::new();
    File::open(program)?.take(SCRIPT_BYTES).read_to_end(&mut script)?;
    Ok(script.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"from flwr.")))
}

/// Writes the runner's files, and returns the words that start `program` behind it.
pub fn prepare(program: &Path, files: &AppFiles) -> io::Result<Vec<OsString>> {
    fs::create_dir_all(files.runner())?;
    for (name, source) in SOURCES {
        fs::write(files.runner().join(name), source)?;
    }
    // A confined ServerApp may write to these two files, and cannot create any beside them.
    File::create(files.reports())?;
    File::create(files.signals())?;
    let has_runner = is_entry_point(program)
        .map_err(|error| io::Error::other(format!("{}: {error}", program.display())))?;
    let runner = has_runner.then(|| [python_of(program).into(), files.runner().into()]);
    Ok(runner.into_iter().flatten().chain([program.into()]).collect())
}

/// One line of the file of reports.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
enum Report {
    /// The ServerApp's main function has returned.
    Returned,
}

pub fn has_returned(files: &AppFiles) -> bool {
    let Ok(file) = File::open(files.reports()) else { return false };
    let mut lines = BufReader::new(file.take(SCRIPT_BYTES)).lines().map_while(Result::ok);
    lines.any(|line| {
        serde_json::from_str(&line).is_ok_and(|report: Report| report == Report::Returned)
    })
}

/// Whether the ServerApp was told to end. Newer releases catch the signal, and exit with status 0.
pub fn was_signalled(files: &AppFiles) -> bool {
    let Ok(file) = File::open(files.signals()) else { return false };
    let mut numbers = BufReader::new(file.take(1 << 20)).bytes().map_while(Result::ok);
    numbers.any(|number| ENDING_SIGNALS.map(Signal::as_raw).contains(&number.into()))
}
