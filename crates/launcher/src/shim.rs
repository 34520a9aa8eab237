//! The small process between a server and a ServerApp.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use tokio::signal::unix::{SignalKind, signal};
use umbel_process::{Exit, Process};
use umbel_run_state::RunId;

use crate::files::{AppFiles, Ending, Processes};

/// From SIGTERM to SIGKILL.
pub(crate) const GRACE: Duration = Duration::from_secs(4);
const LOOK: Duration = Duration::from_millis(500);

/// Runs the command until it exits, the shim gets SIGTERM, or no server has watched it for
/// `orphan_timeout`. Nothing that the command started is left running.
pub async fn run(
    state_dir: &Path,
    run: RunId,
    orphan_timeout: Duration,
    command: &[OsString],
) -> io::Result<()> {
    let files = AppFiles::new(state_dir, run);
    let ending = match supervise(&files, orphan_timeout, command).await {
        Ok(ending) => ending,
        Err(error) => Ending::NotStarted(error.to_string()),
    };
    umbel_process::end(umbel_process::descendants, GRACE);
    reap(0);
    files.write(&ending)
}

async fn supervise(
    files: &AppFiles,
    orphan_timeout: Duration,
    command: &[OsString],
) -> io::Result<Ending> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut children = signal(SignalKind::child())?;
    let _ignored = signal(SignalKind::hangup())?;
    umbel_process::adopt_orphans()?;

    let watch_lock = files.watch_lock()?;
    let output = File::options().create(true).append(true).open(&files.output)?;
    let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let pid = Command::new(program)
        .args(arguments)
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output)
        .spawn()?
        .id();
    if let (Some(shim), Some(app)) = (Process::find(std::process::id()), Process::find(pid)) {
        files.write(&Processes { shim, app })?;
    }

    let mut last_watched = Instant::now();
    loop {
        if let Some(exit) = reap(pid) {
            return Ok(Ending::Exited(exit));
        }
        if watch_lock.try_lock().is_ok() {
            watch_lock.unlock()?;
        } else {
            last_watched = Instant::now();
        }
        // A server on another host removes the directory when it gives the run up.
        if last_watched.elapsed() > orphan_timeout || !files.dir.exists() {
            return Ok(Ending::Orphaned { seconds: last_watched.elapsed().as_secs() });
        }
        tokio::select! {
            _ = terminate.recv() => umbel_process::end(umbel_process::descendants, GRACE),
            _ = children.recv() => {}
            () = tokio::time::sleep(LOOK) => {}
        }
    }
}

/// Reaps every child that has ended, adopted ones too, and tells how `app` did if it is one of them.
fn reap(app: u32) -> Option<Exit> {
    let ended: Vec<_> = std::iter::from_fn(umbel_process::reap).collect();
    ended.into_iter().find_map(|(pid, exit)| (pid == app).then_some(exit))
}
