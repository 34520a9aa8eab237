//! The small process between a server and a ServerApp.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Write},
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
const MAX_OUTPUT_BYTES: u64 = 256 << 20;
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
        .stderr(output.try_clone()?)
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
        // Trouble with this file is no reason to end the app.
        let _ = keep_short(&output, MAX_OUTPUT_BYTES);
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

/// Starts the file afresh when it is too long, since it is the end that explains a failure.
fn keep_short(mut output: &File, limit: u64) -> io::Result<()> {
    if output.metadata()?.len() > limit {
        output.set_len(0)?;
        writeln!(output, "umbel: earlier output was dropped, at the limit of {limit} bytes")?;
    }
    Ok(())
}

/// Reaps every child that has ended, adopted ones too, and tells how `app` did if it is one of them.
fn reap(app: u32) -> Option<Exit> {
    let ended: Vec<_> = std::iter::from_fn(umbel_process::reap).collect();
    ended.into_iter().find_map(|(pid, exit)| (pid == app).then_some(exit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_past_the_limit_makes_way_for_what_follows() {
        let path = tempfile::NamedTempFile::new().unwrap();
        let mut output = File::options().append(true).open(&path).unwrap();
        output.write_all(b"old").unwrap();
        keep_short(&output, 3).unwrap();
        assert_eq!(std::fs::read_to_string(&path).unwrap(), "old");

        keep_short(&output, 2).unwrap();
        output.write_all(b"new").unwrap();
        let text = std::fs::read_to_string(&path).unwrap();
        assert_eq!(text, "umbel: earlier output was dropped, at the limit of 2 bytes\nnew");
    }
}
