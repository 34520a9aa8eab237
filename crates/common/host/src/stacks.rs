//! Asks a run's Python processes on this host where they are. `app/debugging.py` is the other side.
//!
//! Each has a file in memory whose first line names its run and its role. On a signal, Python's
//! `faulthandler` appends the stacks of all threads, also while the process is stuck in C.

use std::{fs, path::PathBuf, thread, time::Duration};

use procfs::process::{FDTarget, all_processes};

use crate::{Process, Signal};

const FILE: &str = "umbel-stacks";
const LOOK: Duration = Duration::from_millis(20);
const MOST_LOOKS: usize = 100;

#[derive(serde::Serialize)]
pub struct Stacks {
    pub pid: u32,
    pub role: String,
    /// Empty if the process has not answered, as a stopped one cannot.
    pub text: String,
}

/// Those that this user may look into.
pub fn of_run(run: &str) -> Vec<Stacks> {
    let processes = all_processes().into_iter().flatten().flatten();
    let found = processes.filter_map(|process| {
        let is_own = |target: &_| matches!(target, FDTarget::MemFD(name) if name.starts_with(FILE));
        let file = process.fd().ok()?.flatten().find(|file| is_own(&file.target))?;
        let path = PathBuf::from(format!("/proc/{}/fd/{}", process.pid, file.fd));
        let before = fs::read_to_string(&path).ok()?;
        let role = before.lines().next()?.strip_prefix(run)?.strip_prefix(' ')?.to_owned();
        Process::find(process.pid as u32)?.signal(Signal::URG);
        Some((process.pid as u32, role, path, before.len()))
    });
    // One at a time, since a child that the app has forked shares its parent's file.
    let read = found.map(|(pid, role, path, known)| {
        let mut text = String::new();
        for _ in 0..MOST_LOOKS {
            thread::sleep(LOOK);
            let all = fs::read_to_string(&path).unwrap_or_default();
            let new = all.get(known..).unwrap_or_default();
            if !new.is_empty() && new == text {
                break;
            }
            new.clone_into(&mut text);
        }
        Stacks { pid, role, text }
    });
    read.collect()
}
