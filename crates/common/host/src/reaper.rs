//! The duties of a container's first process.
//!
//! The kernel hands it every orphan, and drops each signal that it has no handler for. Reaping
//! beside the real work would steal the exit statuses of that work's own children, so the work
//! moves to a second process.

use std::{
    env,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
    task::Poll,
};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use crate::{Exit, Process, Signal};

const PASSED_ON: [Signal; 6] =
    [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

pub fn is_needed() -> bool {
    std::process::id() == 1
}

/// Whether this is the one child of a container's first process, so that all ends when it does.
pub fn ends_container() -> bool {
    let first = std::fs::read_to_string("/proc/1/comm").unwrap_or_default();
    let names = ["umbel", "docker-init", "tini", "dumb-init", "catatonit", "podman-init"];
    std::os::unix::process::parent_id() == 1 && names.contains(&first.trim_end())
}

/// Runs this command line again as a child, and ends as that does.
#[tokio::main(flavor = "current_thread")]
pub async fn run() -> anyhow::Result<ExitCode> {
    let mut endings = signal(SignalKind::child())?;
    let mut caught = Vec::new();
    for kind in PASSED_ON {
        caught.push((kind, signal(SignalKind::from_raw(kind.as_raw()))?));
    }

    let mut arguments = env::args_os();
    let worker = Command::new("/proc/self/exe")
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .spawn()
        .context("cannot start /proc/self/exe")?
        .id();

    loop {
        while let Some((pid, exit)) = crate::process::reap() {
            if pid == worker {
                return Ok(as_a_shell_reports(exit));
            }
        }
        let next = std::future::poll_fn(|context| {
            let mut all = caught.iter_mut();
            all.find_map(|(kind, stream)| stream.poll_recv(context).is_ready().then_some(*kind))
                .map_or(Poll::Pending, Poll::Ready)
        });
        tokio::select! {
            _ = endings.recv() => {}
            kind = next => Process::find(worker).into_iter().for_each(|worker| worker.signal(kind)),
        }
    }
}

fn as_a_shell_reports(exit: Exit) -> ExitCode {
    match exit {
        Exit::Status(code) => ExitCode::from(code as u8),
        Exit::Signal(number) => ExitCode::from(128 + number as u8),
    }
}
