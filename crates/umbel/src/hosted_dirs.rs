//! Each server that `--local` or `--slurm` starts has a state directory of its own, inside the one
//! that the user named. So it does nobody else's work, and several can run from one folder at once.

use std::{
    fs::{
        DirBuilder, {self},
    },
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::Context;
use umbel_server::state_dir::storage;

use crate::client::Target;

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

    /// The server that has the run.
    pub fn of_run(self, run: &str) -> Self {
        if run.parse::<u64>().is_err() {
            return self;
        }
        // A restored directory has only the outputs.
        let has_run = |dir: &PathBuf| {
            dir.join("runs").join(run).is_dir()
                || (!dir.join(OUTPUTS).is_symlink() && dir.join(OUTPUTS).join(run).is_dir())
        };
        match self.hosted_dirs().into_iter().find(has_run) {
            Some(dir) => self.at(dir),
            None => self,
        }
    }
}
