//! A shim as the server or the executor that watches it sees it.

use std::{fs::File, io, net::SocketAddr, time::Duration};

use tokio::{
    process::{Child, Command},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use umbel_host::{Process, Signal, channel::Channel, process, this_boot};

use super::{
    files::{AppFiles, Launch, Processes, Watcher},
    shim::GRACE,
};

const POLL: Duration = Duration::from_millis(200);

enum Parent {
    ThisProcess(Child),
    /// It tells of the exit on this channel, unless it ends first.
    ForkServer(Channel),
    Unknown,
}

pub struct Shim {
    parent: Parent,
    pub process: Option<Process>,
    _watch_lock: File,
}

impl Shim {
    /// `address` is that of the ServerApp's own listener, if it has one. `fork` may start the shim in
    /// the place of this process.
    pub async fn start(
        mut command: Command,
        files: &AppFiles,
        address: Option<SocketAddr>,
        fork: impl AsyncFnOnce(&Command) -> Option<(u32, Channel)>,
    ) -> io::Result<Self> {
        files.write(&Launch { address, boot: this_boot() })?;
        let watch_lock = files.watch_lock()?;
        begin_watching(&watch_lock, files)?;
        let (pid, parent) = match fork(&command).await {
            Some((pid, exits)) => (Some(pid), Parent::ForkServer(exits)),
            None => command.spawn().map(|child| (child.id(), Parent::ThisProcess(child)))?,
        };
        Ok(Self { parent, process: pid.and_then(Process::find), _watch_lock: watch_lock })
    }

    /// For one that an earlier server or executor started, and that may have ended.
    pub fn adopt(files: &AppFiles) -> io::Result<Self> {
        let process = local_processes(files).map(|all| all.shim).filter(|shim| shim.is_running());
        let watch_lock = files.watch_lock()?;
        // The shim takes the lock only to see whether it is free.
        process.map(|_| begin_watching(&watch_lock, files)).transpose()?;
        Ok(Self { parent: Parent::Unknown, process, _watch_lock: watch_lock })
    }

    pub async fn gone(&mut self) {
        match &mut self.parent {
            Parent::ThisProcess(child) => _ = child.wait().await,
            Parent::ForkServer(exits) => _ = exits.receive_json().await,
            Parent::Unknown => {}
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
