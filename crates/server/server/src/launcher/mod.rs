//! Starts each run's ServerApp, adopts those that an earlier server started, and ends them.
//!
//! A ServerApp runs under a shim that records its output and exit status in files, so it
//! outlives a killed server. It calls a private listener that is reopened at the same address.

mod checkpoints;
mod inputs;
mod node_uses;
mod small_files;
mod start;
mod used_files;
mod watch;

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::SetOnce, task::JoinSet};
use umbel_coordinator::{Claimed, Coordinator};
use umbel_host::python::environments::AppEnvs;
use umbel_run_state::{Claimant, RunId};
pub use umbel_runner::attend::life::Shutdown;
use umbel_runner::attend::{files::AppFiles, forked::AppForks, start::StartOptions};

const CLAIM_HOLD: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(500);

pub struct LauncherOptions {
    /// The state directory.
    pub dir: PathBuf,
    /// False where SuperExecs claim the runs. ServerApps that are running are adopted either way.
    pub starts_runs: bool,
    pub app_envs: AppEnvs,
    pub start: StartOptions,
    /// Whether the last owner may have been another replica, with a state directory of its own.
    pub is_replica: bool,
    /// Whether there may be accounts that are not admins.
    pub has_accounts: bool,
}

/// Makes the shims of a state directory end their ServerApps, whose runs another replica has failed.
pub fn abandon_apps(dir: &Path) {
    for run in AppFiles::list(dir) {
        let _ = fs::remove_dir_all(AppFiles::new(dir, run).dir);
    }
}

pub struct Launcher {
    coordinator: Coordinator,
    options: LauncherOptions,
    /// Why the server is shutting down, once it is.
    shutdown: SetOnce<Shutdown>,
    input_hashes: inputs::InputHashes,
    forks: AppForks,
}

impl Launcher {
    pub fn new(coordinator: Coordinator, options: LauncherOptions) -> Arc<Self> {
        Arc::new(Self {
            coordinator,
            options,
            shutdown: SetOnce::new(),
            input_hashes: Default::default(),
            forks: AppForks::default(),
        })
    }

    /// Makes [`Self::run`] return, once it has dealt with its ServerApps.
    pub fn shut_down(&self, shutdown: Shutdown) {
        let _ = self.shutdown.set(shutdown);
    }

    pub async fn run(self: Arc<Self>) {
        let mut watchers = JoinSet::new();
        let mut watched = HashMap::new();
        // Runs that ended while no server was there may still have a process.
        let mut unwatched =
            Vec::from_iter(AppFiles::list(&self.options.dir).into_iter().map(RunId));
        loop {
            while let Some(ended) = watchers.try_join_next_with_id() {
                let task = ended.map_or_else(|error| error.id(), |(task, ())| task);
                watched.retain(|_, watcher| *watcher != task);
            }
            unwatched.extend(self.launched_runs().await);
            for run in unwatched.drain(..) {
                watched
                    .entry(run)
                    .or_insert_with(|| watchers.spawn(self.clone().attend(run, None)).id());
            }
            let claimed = tokio::select! {
                biased;
                _ = self.shutdown.wait() => break,
                claimed = self.claim() => claimed,
            };
            if let Some(claimed) = claimed {
                let run = claimed.run.id;
                watched.insert(run, watchers.spawn(self.clone().attend(run, Some(claimed))).id());
            }
        }
        watchers.join_all().await;
    }

    /// Also finds a run whose claim was committed although the commit was reported as failed.
    async fn launched_runs(&self) -> Vec<RunId> {
        let runs = self.coordinator.read(|state, _| {
            let unfinished = state.runs().iter().filter(|run| run.outcome().is_none());
            unfinished.filter(|run| run.claimed_by(Claimant::Launcher)).map(|run| run.id).collect()
        });
        runs.await.unwrap_or_default()
    }

    async fn claim(&self) -> Option<Claimed> {
        if self.options.starts_runs
            && let Ok(claimed) = self.coordinator.claim(None, Claimant::Launcher, CLAIM_HOLD).await
        {
            return claimed;
        }
        tokio::time::sleep(CLAIM_HOLD).await;
        None
    }
}
