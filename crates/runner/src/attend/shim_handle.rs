//! A shim as the server or the executor that watches it sees it.

use std::{fs::File, io, path::Path, process::Stdio, time::Duration};

use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};
use umbel_host::{Process, Signal, THIS_PROGRAM, python::environments::AppEnv};

use super::{
    attempt::AttemptFolders,
    files::{AppFiles, Watcher},
    shim::GRACE,
};

/// How long the ServerApp of a completed run may take over its own exit handlers.
pub const WIND_DOWN: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(200);

pub struct Shim {
    /// Only if this process started it.
    child: Option<Child>,
    pub process: Option<Process>,
    _watch_lock: File,
}

/// What a shim is told.
pub struct ShimOptions<'a> {
    pub state_dir: &'a Path,
    pub run: u64,
    /// How long the ServerApp goes on while nobody watches the shim.
    pub orphan_timeout: Duration,
    pub log_limit: u64,
    pub env: &'a AppEnv,
    pub outputs: &'a Path,
    pub attempt: &'a AttemptFolders,
}

impl ShimOptions<'_> {
    /// The ServerApp's own command line is still to be added. It inherits the command's working
    /// directory and variables.
    pub fn command(&self) -> io::Result<Command> {
        let mut shim = Command::new(THIS_PROGRAM);
        shim.arg0("umbel").arg("shim").arg(self.state_dir).arg(self.run.to_string());
        shim.args([self.orphan_timeout.as_millis().to_string(), self.log_limit.to_string()]);
        shim.arg("--").env("UMBEL_RUN_DIR", self.outputs).env("PATH", self.env.path()?);
        shim.envs(self.attempt.variables());
        shim.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(shim)
    }
}

impl Shim {
    pub fn start(mut command: Command, files: &AppFiles) -> io::Result<Self> {
        let watch_lock = files.watch_lock()?;
        begin_watching(&watch_lock, files)?;
        let child = command.spawn()?;
        let process = child.id().and_then(Process::find);
        Ok(Self { child: Some(child), process, _watch_lock: watch_lock })
    }

    /// For one that an earlier server started. `process` is `None` if it has ended.
    pub fn adopt(process: Option<Process>, files: &AppFiles) -> io::Result<Self> {
        let watch_lock = files.watch_lock()?;
        // The shim takes the lock only to see whether it is free.
        process.map(|_| begin_watching(&watch_lock, files)).transpose()?;
        Ok(Self { child: None, process, _watch_lock: watch_lock })
    }

    pub async fn gone(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.wait().await;
        }
        while self.process.is_some_and(Process::is_running) {
            sleep(POLL).await;
        }
    }

    pub async fn end(&mut self) {
        self.process.iter().for_each(|process| process.signal(Signal::TERM));
        if timeout(GRACE + Duration::from_secs(1), self.gone()).await.is_err() {
            self.process.iter().for_each(|process| process.signal(Signal::KILL));
        }
    }
}

fn begin_watching(watch_lock: &File, files: &AppFiles) -> io::Result<()> {
    match watch_lock.lock() {
        Err(error) if umbel_host::locks::are_missing(&error) => {
            files.write(&Watcher(Process::find(std::process::id())))
        }
        other => other,
    }
}
