//! Each server that `--local` or `--slurm` starts has a state directory of its own, inside the one
//! that the user named. So it does nobody else's work, and several can run from one folder at once.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::Context;
use umbel_server::state_dir::storage;

use crate::Target;

const LOCAL_RUNS: &str = "local";
const OUTPUTS: &str = "outputs";

fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Makes a run findable before its ServerApp has been started.
pub fn note_run(dir: &Path, run: &str) -> std::io::Result<()> {
    fs::create_dir_all(dir.join("runs").join(run))
}

impl Target {
    pub fn campaign_dirs(&self) -> PathBuf {
        self.dir.join("campaigns")
    }

    /// A new directory for `umbel run --local`. Its outputs go where those of any run do.
    pub fn new_local_dir(&self) -> anyhow::Result<PathBuf> {
        storage::create_dir(&self.dir)?;
        let unique = &uuid::Uuid::new_v4().simple().to_string()[..8];
        let name = format!("{}-{unique}", chrono::Utc::now().format("%Y%m%dT%H%M%SZ"));
        let dir = self.dir.join(LOCAL_RUNS).join(name);
        storage::create_dir(&dir)?;
        (DirBuilder::new().recursive(true).mode(0o700).create(self.dir.join(OUTPUTS)))
            .and_then(|()| symlink(Path::new("../..").join(OUTPUTS), dir.join(OUTPUTS)))
            .with_context(|| format!("cannot write to {}", dir.display()))?;
        Ok(dir)
    }

    /// Those that have a run, newest first.
    pub fn local_dirs(&self) -> Vec<PathBuf> {
        let mut dirs = entries(&self.dir.join(LOCAL_RUNS));
        dirs.retain(|dir| self.server.is_none() && dir.join("runs").is_dir());
        dirs.sort_by(|a, b| b.cmp(a));
        dirs
    }

    pub fn hosted_dirs(&self) -> Vec<PathBuf> {
        match self.server {
            Some(_) => Vec::new(),
            None => [self.local_dirs(), entries(&self.campaign_dirs())].concat(),
        }
    }

    /// Whether there is a server here, or the state of one.
    pub fn has_state(&self) -> bool {
        self.server.is_some()
            || self.locate().is_ok()
            || !matches!(self.stored_database(), Ok(None))
    }

    /// Those of campaigns that have a state.
    pub fn hosted_campaigns(&self) -> Vec<Self> {
        let dirs = entries(&self.campaign_dirs()).into_iter().filter(|_| self.server.is_none());
        dirs.map(|dir| self.at(dir)).filter(Self::has_state).collect()
    }

    /// Where this has no state of its own: the job whose server has last been at work.
    pub fn or_latest_job(self) -> Self {
        let last_work = |job: &Self| {
            let log = job.dir.join("server.log").metadata().and_then(|meta| meta.modified());
            (job.locate().is_ok(), log.ok())
        };
        match self.has_state() {
            true => self,
            false => {
                let jobs = self.hosted_dirs().into_iter().map(|dir| self.at(dir));
                jobs.filter(Self::has_state).max_by_key(last_work).unwrap_or(self)
            }
        }
    }
}

/// The ids of the runs that have left a folder in a job's directory.
pub fn runs_in(dir: &Path) -> Vec<String> {
    // A restored directory has only the outputs.
    let outputs = Some(dir.join(OUTPUTS)).filter(|outputs| !outputs.is_symlink());
    let folders = [dir.join("runs")].into_iter().chain(outputs).flat_map(|parent| entries(&parent));
    folders.filter_map(|folder| Some(folder.file_name()?.to_str()?.to_owned())).collect()
}
