//! The small process between a server and a ServerApp.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::{File, TryLockError},
    io::{self, Write},
    os::{
        fd::OwnedFd,
        unix::{fs::FileExt, process::CommandExt},
    },
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use tokio::signal::unix::{SignalKind, signal};
use umbel_host::{Exit, Process, THIS_PROGRAM};

use super::{
    attempt::AttemptFolders,
    files::{AppEnding, AppFiles, Processes, Watcher},
    forked,
};

/// From SIGTERM to SIGKILL.
pub const GRACE: Duration = Duration::from_secs(4);
/// How far the output file may grow past what the log takes, before it is cut back.
const SLACK_BYTES: u64 = 16 << 20;
/// How much of the file's end outlasts a cut, since the end is what explains a failure.
const KEPT_END_BYTES: u64 = 64 << 10;
const LOOK: Duration = Duration::from_millis(500);

/// Runs the command until it exits, the shim gets SIGTERM, or no server has watched it for
/// `orphan_timeout`. Nothing that the command started is left running. `input` becomes its standard
/// input. `wind_down` lets a simulation's workers end in good order.
pub async fn run(
    state_dir: &Path,
    run: u64,
    orphan_timeout: Duration,
    log_limit: u64,
    command: &[OsString],
    (input, wind_down): (OwnedFd, impl Future<Output = ()>),
) -> io::Result<()> {
    let files = AppFiles::new(state_dir, run);
    let attempt = files.read::<AttemptFolders>();
    let note_life = |lease| attempt.iter().for_each(|own| _ = own.note_life(run, lease));
    let keep_noting = async {
        loop {
            tokio::time::sleep(LOOK).await;
            note_life(4 * LOOK);
        }
    };
    let life = async {
        let ending = supervise(&files, orphan_timeout, log_limit, command, input).await;
        wind_down.await;
        ending
    };
    let ending = tokio::select! {
        ending = life => ending,
        never = keep_noting => never,
    };
    let ending = match ending {
        Ok(ending) => ending,
        Err(error) => AppEnding::NotStarted(error.to_string()),
    };
    umbel_host::process::end(umbel_host::process::descendants, GRACE);
    reap();
    note_life(Duration::ZERO);
    files.write(&ending)
}

async fn supervise(
    files: &AppFiles,
    orphan_timeout: Duration,
    log_limit: u64,
    app: &[OsString],
    input: OwnedFd,
) -> io::Result<AppEnding> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut children = signal(SignalKind::child())?;
    let _ignored = signal(SignalKind::hangup())?;
    umbel_host::process::adopt_orphans()?;

    let watch_lock = files.watch_lock()?;
    let output = File::options().create(true).read(true).append(true).open(&files.output)?;
    let pid = match forked::release(&input, &output).await? {
        Some(pid) => {
            drop(input);
            pid
        }
        None => start(app, None, input.into(), &output)?,
    };
    if let (Some(shim), Some(app)) = (Process::find(std::process::id()), Process::find(pid)) {
        files.write(&Processes { shim, app })?;
    }

    let mut last_watched = Instant::now();
    loop {
        if let Some(&exit) = reap().get(&pid) {
            return Ok(AppEnding::Exited(exit));
        }
        // Trouble with this file is no reason to end the app.
        let _ = keep_short(&output, log_limit);
        if is_watched(&watch_lock, files)? {
            last_watched = Instant::now();
        }
        // A server on another host removes the directory when it gives the run up.
        if last_watched.elapsed() > orphan_timeout || !files.dir.exists() {
            return Ok(AppEnding::Orphaned { seconds: last_watched.elapsed().as_secs() });
        }
        tokio::select! {
            _ = terminate.recv() => umbel_host::process::end(umbel_host::process::descendants, GRACE),
            _ = children.recv() => {}
            () = tokio::time::sleep(LOOK) => {}
        }
    }
}

fn is_watched(watch_lock: &File, files: &AppFiles) -> io::Result<bool> {
    match watch_lock.try_lock() {
        Ok(()) => watch_lock.unlock().map(|()| false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(_)) => {
            Ok(files.read().and_then(|Watcher(process)| process).is_none_or(Process::is_running))
        }
    }
}

pub(crate) fn start(
    command: &[OsString],
    variable: Option<(&str, &str)>,
    input: Stdio,
    output: &File,
) -> io::Result<u32> {
    let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    if program == THIS_PROGRAM {
        command.arg0("umbel");
    } else {
        // A confined app starts as this program, and then gets a copy of its own.
        command.envs([umbel_host::preload::variable()?]);
    }
    command.args(arguments).envs(variable).process_group(0).stdin(input);
    Ok(command.stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?.id())
}

/// Drops the middle of a file that is too long. Its start stays, since the server reads that by offset.
fn keep_short(mut output: &File, log_limit: u64) -> io::Result<()> {
    let len = output.metadata()?.len();
    if len > log_limit.saturating_add(SLACK_BYTES) {
        let mut end = vec![0; KEPT_END_BYTES as usize];
        output.read_exact_at(&mut end, len - KEPT_END_BYTES)?;
        output.set_len(log_limit)?;
        let notice =
            format!("\numbel: output was dropped here, at the limit of {log_limit} bytes\n");
        output.write_all(&[notice.as_bytes(), &end].concat())?;
    }
    Ok(())
}

/// Reaps every child that has ended, adopted ones too.
fn reap() -> HashMap<u32, Exit> {
    std::iter::from_fn(umbel_host::process::reap).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_past_the_limit_keeps_its_start_and_its_end() {
        let path = tempfile::NamedTempFile::new().unwrap();
        let mut output = File::options().read(true).append(true).open(&path).unwrap();
        write!(output, "start{}end", "-".repeat(SLACK_BYTES as usize)).unwrap();
        keep_short(&output, 8).unwrap();
        assert_eq!(output.metadata().unwrap().len(), SLACK_BYTES + 8);

        keep_short(&output, 5).unwrap();
        output.write_all(b"new").unwrap();
        let text = std::fs::read_to_string(&path).unwrap();
        assert!(
            text.starts_with("start\numbel: output was dropped here, at the limit of 5 bytes\n-")
        );
        assert!(text.ends_with("-endnew") && text.len() < 2 * KEPT_END_BYTES as usize);
    }
}
