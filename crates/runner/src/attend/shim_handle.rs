//! A shim as the server or the executor that watches it sees it.

use std::{fs::File, io, net::SocketAddr, time::Duration};

use tokio::{
    process::{Child, Command},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use umbel_host::{Process, Signal, process, this_boot};

use super::{
    files::{AppFiles, Launch, Processes, Watcher},
    shim::GRACE,
};

const POLL: Duration = Duration::from_millis(200);

pub struct Shim {
    /// Only if this process started it.
    child: Option<Child>,
    pub process: Option<Process>,
    _watch_lock: File,
}

impl Shim {
    /// `address` is that of the ServerApp's own listener, if it has one.
    pub fn start(
        mut command: Command,
        files: &AppFiles,
        address: Option<SocketAddr>,
    ) -> io::Result<Self> {
        files.write(&Launch { address, boot: this_boot() })?;
        let watch_lock = files.watch_lock()?;
        begin_watching(&watch_lock, files)?;
        let child = command.spawn()?;
        let process = child.id().and_then(Process::find);
        Ok(Self { child: Some(child), process, _watch_lock: watch_lock })
    }

    /// For one that an earlier server or executor started, and that may have ended.
    pub fn adopt(files: &AppFiles) -> io::Result<Self> {
        let process = local_processes(files).map(|all| all.shim).filter(|shim| shim.is_running());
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

/// The shim and its ServerApp, if they were started on this host since it last booted.
fn local_processes(files: &AppFiles) -> Option<Processes> {
    files.read::<Launch>().filter(|launch| launch.boot == this_boot())?;
    files.read()
}

/// A shim that was killed has left its ServerApp behind.
pub(super) async fn end_leftovers(files: &AppFiles) {
    if let Some(Processes { app, .. }) = local_processes(files) {
        let _ = spawn_blocking(move || process::end(|| app.tree(), Duration::ZERO)).await;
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
