//! Gives each run of a campaign a working folder of its own, which looks like the server's.
//!
//! Folders are made anew, small files are copied, and the rest is linked. So a relative read finds
//! what it would have found, and a relative write stays with the run. A write through a link does
//! reach the real file; that is looked for afterwards, and reported.

mod build;
mod gather;

use std::{
    ffi::OsString,
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

pub(crate) use gather::{Gathered, Pass};
use serde::{Deserialize, Serialize};
use umbel_host::app::files::{AppFile, AppFiles};
use umbel_run_state::Policy;
use umbel_wire::state_files;

/// Paths are kept as `OsString`s, since JSON cannot hold a `PathBuf` that is not UTF-8.
#[derive(Serialize, Deserialize)]
pub(crate) struct Mirror {
    /// The server's working directory.
    real: OsString,
    state_dir: OsString,
    /// The whole mirror, and the place of `real` in it. `None` if the run works in `real` itself.
    built: Option<(OsString, OsString)>,
    /// By the clock of the file system, which may be another host's.
    began: ChangeTime,
    /// No other run of the campaign goes on at the same time.
    is_alone: bool,
    /// The files behind its links have been checked for writes.
    is_checked: bool,
    // These are relative to `real`.
    shared: Vec<OsString>,
    copied: Vec<(OsString, Stamp)>,
    linked: Vec<OsString>,
}

impl AppFile for Mirror {
    const NAME: &str = "mirror";
}

type ChangeTime = (i64, i64);

fn change_time(meta: &Metadata) -> ChangeTime {
    (meta.ctime(), meta.ctime_nsec())
}

/// Differs once a copy has been written to or replaced.
type Stamp = (u64, u64, i64, i64);

fn stamp(meta: &Metadata) -> Stamp {
    (meta.ino(), meta.size(), meta.mtime(), meta.mtime_nsec())
}

/// Holds a great many files that an app does not write results to.
fn is_tool_folder(path: &Path) -> bool {
    let names = [".git", "__pycache__", "node_modules"];
    path.file_name().is_some_and(|name| names.iter().any(|known| name == *known))
        || ["pyvenv.cfg", "conda-meta"].iter().any(|sign| path.join(sign).exists())
}

impl Mirror {
    pub fn of(
        real: PathBuf,
        state_dir: &Path,
        policy: &Policy,
        files: &AppFiles,
    ) -> io::Result<Self> {
        Ok(Self {
            real: real.into(),
            state_dir: state_dir.canonicalize()?.into(),
            built: None,
            began: change_time(&files.token().metadata()?),
            is_alone: policy.concurrency.get() == 1,
            shared: policy.shared.iter().map(|path| path.0.clone().into()).collect(),
            is_checked: false,
            copied: Vec::new(),
            linked: Vec::new(),
        })
    }

    pub fn working_dir(&self) -> Option<PathBuf> {
        self.built.as_ref().map(|(_, here)| here.into())
    }

    /// The whole mirror, and the paths in it that all runs share.
    pub fn root_and_shared(&self) -> Option<(OsString, Vec<OsString>)> {
        let (root, here) = self.built.as_ref()?;
        let shared = self.shared.iter().map(|name| Path::new(here).join(name).into());
        Some((root.clone(), shared.collect()))
    }

    fn real(&self) -> &Path {
        self.real.as_ref()
    }

    /// Whether a path below `real` is Umbel's own.
    fn is_state(&self, path: &Path) -> bool {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let state_dir = Path::new(&self.state_dir);
        match path.parent() {
            _ if name == state_files::DIR => true,
            Some(parent) if parent == state_dir => state_files::is_own(name),
            // The server of one campaign has its directory inside the one that its user named.
            _ => path == state_dir || path.join("campaigns") == state_dir.with_file_name(""),
        }
    }
}
