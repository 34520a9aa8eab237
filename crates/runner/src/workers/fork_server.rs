//! The Python process that workers are forked from. `fork_server.py` is the other side.

use std::{
    ffi::OsString,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
};

use crate::{frames::Project, transfer::blocking};
use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use umbel_host::{
    Exit, THIS_PROGRAM,
    channel::Channel,
    confine::{Boundary, Preload},
    preload,
    python::{environments::AppEnv, runner},
};

use super::{Lifetime, WorkerOptions};

/// What a worker has imported. Only Python reads it.
pub(crate) type Imports = Vec<serde_json::Value>;

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Request<'a> {
    /// Before each run.
    Open { project: &'a Project, preloads: bool, wants_platform: bool },
    /// With the worker's channel, a channel for its exit, a file for its last traceback, and
    /// perhaps a pipe for all that it prints.
    Fork { lifetime: Lifetime },
    /// A ServerApp's shim, with a channel for its exit, and files with its command and its variables.
    Start {},
    /// After the libraries that this part of the app is sure to import first.
    Preload { imports: &'a Imports, first_of: Option<Component> },
}

/// As `pyproject.toml` names it.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Component {
    ClientApp,
    ServerApp,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Ready {
        platform: Option<String>,
    },
    /// Packages were installed or removed since it started.
    Stale {},
    Forked {
        pid: u32,
    },
    Preloaded(Preloaded),
    Failed(String),
}

#[derive(Deserialize)]
pub(crate) struct Preloaded {
    /// Why some libraries will be imported anew for each worker.
    pub obstacle: Option<String>,
    /// Set if those that the app imports before this module have been preloaded all the same.
    pub first_left: Option<String>,
    /// Workers that are forked from here on would differ from new processes.
    pub is_spoilt: bool,
}

/// What a fork server may do from its start, and so its imports, its installer and its workers.
pub struct Confinement {
    pub boundary: Boundary,
    pub variables: Vec<(&'static str, OsString)>,
    pub withheld: Vec<&'static str>,
    /// Gets the runner's code. No other run's app can reach it.
    pub private: PathBuf,
    /// The account whose run it is for. `None` for a fork server that has served no run yet.
    pub account: Option<String>,
}

impl Confinement {
    fn command(&self, python: &Path, sources: &Path) -> std::io::Result<Command> {
        let mut boundary = self.boundary.clone();
        boundary.readable.push(sources.to_owned());
        let mut command = Command::new(THIS_PROGRAM);
        command.arg0("umbel").args(&boundary.prefix(Preload::Library)?[1..]).arg(python);
        self.withheld.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(self.variables.clone());
        Ok(command)
    }
}

/// It ends its workers and itself when this is dropped, or this process dies.
pub struct ForkServer {
    channel: Channel,
    process: Child,
    /// The runner's code, until Python has read it.
    sources: Option<TempDir>,
    confinement: Option<Arc<Confinement>>,
    /// The app that it was opened for.
    pub project: Option<Project>,
    wants_platform: bool,
    /// Where it runs, as it said when it was last opened.
    pub platform: Option<String>,
    /// What the workers of its last run have imported, and it has not yet.
    pub(super) imports: Imports,
    /// Set if preloading spoilt an earlier one for this app.
    pub obstacle: Option<String>,
    /// If so, it has to end them before it goes.
    pub may_have_workers: bool,
}

impl Drop for ForkServer {
    fn drop(&mut self) {
        // In the middle of an import, it would take seconds to notice that its channel has closed.
        if !self.may_have_workers {
            let _ = self.process.start_kill();
        }
    }
}

impl ForkServer {
    /// For workers. Returns at once, while Python goes on to import flwr.
    pub fn start(options: &WorkerOptions) -> anyhow::Result<Self> {
        let adjust = |command: &mut Command| _ = command.envs(options.seat.variables());
        let WorkerOptions { python, env, confinement, .. } = options;
        let mut server = Self::spawn(python, env, "client", confinement.clone(), adjust)?;
        server.wants_platform = options.shares_output;
        Ok(server)
    }

    /// `side` is the folder of the runner's Python that has its `fork_server.py`.
    pub(crate) fn spawn(
        python: &Path,
        env: &AppEnv,
        side: &str,
        confinement: Option<Arc<Confinement>>,
        adjust: impl FnOnce(&mut Command),
    ) -> anyhow::Result<Self> {
        let parent =
            confinement.as_ref().map_or_else(std::env::temp_dir, |own| own.private.clone());
        let sources =
            TempDir::with_prefix_in("umbel-", parent).context("cannot make a temporary folder")?;
        runner::write_sources(sources.path()).context("cannot write to a temporary folder")?;
        let (channel, other_end) = Channel::pair()?;
        let mut command = match &confinement {
            Some(confinement) => confinement.command(python, sources.path())?,
            None => {
                let library =
                    preload::variable().context("cannot copy the library that apps preload")?;
                let mut command = Command::new(python);
                command.envs([library]);
                command
            }
        };
        command.arg("-u").arg(sources.path()).arg(format!("{side}.fork_server"));
        command.env("PATH", env.path()?).envs(runner::hash_seed());
        // In a group of its own, it gets no Ctrl-C, and is there to end its workers.
        command.env_remove("UMBEL_TOKEN").process_group(0).stdin(Stdio::from(other_end));
        adjust(&mut command);
        let process =
            command.spawn().with_context(|| format!("cannot start {}", python.display()))?;
        Ok(Self {
            channel,
            process,
            sources: Some(sources),
            confinement,
            project: None,
            wants_platform: false,
            platform: None,
            imports: Vec::new(),
            obstacle: None,
            may_have_workers: false,
        })
    }

    /// For one that has no workers. Returns when it has gone.
    pub async fn kill(mut self) {
        let _ = self.process.kill().await;
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// Takes the last run's folders from it, and gives it those of another. Returns false if it cannot
    /// serve that run. A process that an app has left behind moves along, so the account must stay.
    pub(super) async fn move_to(&mut self, next: Option<&Arc<Confinement>>) -> bool {
        let Some((last, next)) = self.confinement.clone().zip(next.cloned()) else { return true };
        if Arc::ptr_eq(&last, &next) {
            return true;
        }
        let may_move = last.boundary.can_become(&next.boundary)
            && (last.account.is_none() || last.account == next.account);
        let Some(pid) = self.process.id().filter(|_| may_move) else { return false };
        self.confinement = Some(next.clone());
        let moved = blocking(move || Ok(last.boundary.move_process(pid, &next.boundary)?)).await;
        moved.inspect_err(|error| tracing::warn!("starting Python anew: {error:#}")).is_ok()
    }

    /// Makes it ready for a run, which may mean installing dependencies. Returns false if it is of
    /// no more use because the environment has changed.
    pub async fn open(&mut self, project: &Project) -> anyhow::Result<bool> {
        let request = Request::Open {
            project,
            preloads: self.obstacle.is_none(),
            wants_platform: self.wants_platform,
        };
        let answer = self.ask(&request, &[]).await?;
        self.project = Some(project.clone());
        let Answer::Ready { platform } = answer else { return Ok(false) };
        self.platform = platform;
        Ok(true)
    }

    /// Returns the worker's process id.
    pub(super) async fn fork(
        &mut self,
        lifetime: Lifetime,
        files: &[BorrowedFd<'_>],
    ) -> anyhow::Result<u32> {
        self.may_have_workers = true;
        self.ask_for_process(&Request::Fork { lifetime }, files).await
    }

    /// Returns the shim's process id. It outlasts this fork server.
    pub(crate) async fn start_shim(&mut self, files: &[BorrowedFd<'_>]) -> anyhow::Result<u32> {
        self.ask_for_process(&Request::Start {}, files).await
    }

    async fn ask_for_process(
        &mut self,
        request: &Request<'_>,
        files: &[BorrowedFd<'_>],
    ) -> anyhow::Result<u32> {
        match self.ask(request, files).await? {
            Answer::Forked { pid } => Ok(pid),
            _ => bail!("Python did not fork"),
        }
    }

    pub(crate) async fn preload(
        &mut self,
        imports: &Imports,
        first_of: Option<Component>,
    ) -> anyhow::Result<Preloaded> {
        match self.ask(&Request::Preload { imports, first_of }, &[]).await? {
            Answer::Preloaded(preloaded) => Ok(preloaded),
            _ => bail!("Python did not preload"),
        }
    }

    /// There is no deadline, since imports can take minutes on a busy cluster file system.
    async fn ask(
        &mut self,
        request: &Request<'_>,
        files: &[BorrowedFd<'_>],
    ) -> anyhow::Result<Answer> {
        let exchange = async {
            self.channel.send(request, files).await?;
            self.channel.receive().await
        };
        let answer = exchange.await;
        self.sources = None;
        match answer {
            Ok((Answer::Failed(cause), _)) => Err(anyhow!(cause)),
            Ok((answer, _)) => Ok(answer),
            Err(_) => {
                let _ =
                    tokio::time::timeout(std::time::Duration::from_secs(1), self.process.wait())
                        .await;
                let _ = self.process.start_kill();
                let exit = Exit::from(self.process.wait().await?);
                bail!("the Python process that starts ClientApps {exit}; see the node's log")
            }
        }
    }
}
