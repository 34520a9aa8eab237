//! Finds and ends whole process trees, through Linux's `/proc`.
//!
//! A process group is not enough: apps start children in groups and sessions of their own.

use std::{
    collections::HashMap,
    fmt, fs, io,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    thread,
    time::{Duration, Instant},
};

use procfs::process::ProcState;
use rustix::process::Pid;
pub use rustix::process::Signal;

/// One process. Its start time tells it from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Process {
    pub pid: u32,
    started: u64,
}

/// What a process is doing, and has used so far.
#[derive(Clone, Copy)]
pub struct Load {
    /// Its main thread waits for something other than a core or a disk.
    pub is_waiting: bool,
    /// Hundredths of a second, of all its threads.
    pub cpu_ticks: u64,
    /// How long its main thread has been ready to run while others had the cores.
    pub core_wait: Duration,
    pub memory: u64,
}

struct Stat {
    process: Process,
    parent: u32,
    group: u32,
    is_stopped: bool,
    /// Set from the end of the process until its parent reaps it.
    exit: Option<Exit>,
}

/// `None` for a process that has ended, reaped or not.
fn stat(pid: u32) -> Option<Stat> {
    stat_until_reaped(pid).filter(|stat| stat.exit.is_none())
}

fn stat_until_reaped(pid: u32) -> Option<Stat> {
    read_stat(procfs::process::Process::new(pid.try_into().ok()?).ok()?)
}

fn read_stat(process: procfs::process::Process) -> Option<Stat> {
    let stat = process.stat().ok()?;
    let exit = match stat.state().ok()? {
        ProcState::Zombie | ProcState::Dead => Some(ExitStatus::from_raw(stat.exit_code?).into()),
        _ => None,
    };
    Some(Stat {
        process: Process { pid: stat.pid as u32, started: stat.starttime },
        parent: stat.ppid as u32,
        group: stat.pgrp as u32,
        is_stopped: stat.state().ok()? == ProcState::Stopped,
        exit,
    })
}

fn all() -> impl Iterator<Item = Stat> {
    all_until_reaped().filter(|stat| stat.exit.is_none())
}

fn all_until_reaped() -> impl Iterator<Item = Stat> {
    procfs::process::all_processes().into_iter().flatten().flatten().filter_map(read_stat)
}

impl Process {
    pub fn find(pid: u32) -> Option<Self> {
        stat(pid).map(|stat| stat.process)
    }

    pub fn is_running(self) -> bool {
        Self::find(self.pid) == Some(self)
    }

    /// Whether a signal has frozen it.
    pub fn is_stopped(self) -> bool {
        stat(self.pid).is_some_and(|stat| stat.process == self && stat.is_stopped)
    }

    /// `None` once it has ended.
    pub fn load(self) -> Option<Load> {
        let process = procfs::process::Process::new(self.pid.try_into().ok()?).ok()?;
        let stat = process.stat().ok().filter(|stat| stat.starttime == self.started)?;
        Some(Load {
            is_waiting: matches!(stat.state(), Ok(ProcState::Sleeping | ProcState::Stopped)),
            cpu_ticks: stat.utime + stat.stime,
            core_wait: Duration::from_nanos(process.schedstat().map_or(0, |it| it.run_delay)),
            memory: stat.rss * procfs::page_size(),
        })
    }

    /// How the process ended. Known only until its parent reaps it.
    pub fn exit(self) -> Option<Exit> {
        stat_until_reaped(self.pid).filter(|stat| stat.process == self)?.exit
    }

    /// Its direct children, with those that have ended and are not yet reaped.
    pub fn children(self) -> Vec<Process> {
        all_until_reaped().filter(|stat| stat.parent == self.pid).map(|stat| stat.process).collect()
    }

    /// Empty once it has ended.
    pub fn command_line(self) -> Vec<String> {
        let line = fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&line).split_terminator('\0').map(str::to_owned).collect()
    }

    /// Whether it runs the program or script called `name`, directly or through an interpreter.
    pub fn runs(self, name: &str) -> bool {
        self.command_line().iter().take(3).any(|word| word.rsplit('/').next() == Some(name))
    }

    /// Does nothing if the process has ended.
    pub fn signal(self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid as i32).filter(|_| self.is_running()) {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }

    /// The running processes below this one and in the group that it leads or led, with itself.
    pub fn tree(self) -> Vec<Process> {
        // An id is not reused while a group bears it, so a new holder means that the group is gone.
        if Self::find(self.pid).is_some_and(|holder| holder != self) {
            return Vec::new();
        }
        family(|stat| stat.process == self || stat.group == self.pid)
    }
}

/// Every running process below the caller.
pub fn descendants() -> Vec<Process> {
    let caller = std::process::id();
    family(|stat| stat.parent == caller)
}

fn family(is_root: impl Fn(&Stat) -> bool) -> Vec<Process> {
    let mut found = Vec::new();
    let mut children: HashMap<u32, Vec<Process>> = HashMap::new();
    for stat in all() {
        if is_root(&stat) {
            found.push(stat.process);
        } else {
            children.entry(stat.parent).or_default().push(stat.process);
        }
    }
    let mut next = 0;
    while let Some(process) = found.get(next) {
        found.extend(children.remove(&process.pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// Makes orphans below the caller its own children, so that [`descendants`] still finds them.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?)
}

/// Lets the caller have as many open files as the system allows it.
pub fn allow_many_files() {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
    let Rlimit { current, maximum } = getrlimit(Nofile);
    // Some programs close every possible descriptor when they start another.
    let most = maximum.map(|most| most.min(1 << 16)).max(current);
    let _ = setrlimit(Nofile, Rlimit { current: most, maximum });
}

/// Collects one child of the caller that has ended, adopted or not, without waiting for any.
pub fn reap() -> Option<(u32, Exit)> {
    let (pid, status) = rustix::process::wait(rustix::process::WaitOptions::NOHANG).ok()??;
    Some((pid.as_raw_pid() as u32, ExitStatus::from_raw(status.as_raw()).into()))
}

/// Sends SIGTERM to what `find` lists, and SIGKILL to whatever is left after `grace`. Blocks until
/// all have ended, or for 2 s more if some cannot be killed.
pub fn end(find: impl Fn() -> Vec<Process>, grace: Duration) {
    let began = Instant::now();
    let mut left = find();
    left.iter().for_each(|process| process.signal(Signal::TERM));
    while !left.is_empty() && began.elapsed() < grace + Duration::from_secs(2) {
        if began.elapsed() >= grace {
            left.iter().for_each(|process| process.signal(Signal::KILL));
        }
        thread::sleep(Duration::from_millis(25));
        // Those seen earlier may have lost their parent since, and with it their place in the tree.
        let found = find();
        left.retain(|process| process.is_running() && !found.contains(process));
        left.extend(found);
    }
}

/// How a process ended, as the end of a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Exit {
    Status(i32),
    Signal(i32),
}

impl Exit {
    /// Whether an operator, the batch system or the kernel out of memory ended the process.
    pub fn is_from_outside(self) -> bool {
        let signals = [Signal::TERM, Signal::KILL, Signal::INT, Signal::HUP];
        signals.iter().any(|signal| self == Self::Signal(signal.as_raw()))
    }
}

impl From<ExitStatus> for Exit {
    fn from(status: ExitStatus) -> Self {
        status.signal().map_or(Self::Status(status.code().unwrap_or(-1)), Self::Signal)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Status(code) => write!(f, "exited with status {code}"),
            Self::Signal(number) => {
                let name = match Signal::from_named_raw(number) {
                    Some(Signal::KILL) => " (SIGKILL, often from the out-of-memory killer)",
                    Some(Signal::TERM) => " (SIGTERM)",
                    Some(Signal::INT) => " (SIGINT)",
                    Some(Signal::SEGV) => " (SIGSEGV)",
                    Some(Signal::ABORT) => " (SIGABRT)",
                    _ => "",
                };
                write!(f, "was killed by signal {number}{name}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader},
        os::unix::process::CommandExt,
        process::{Command, Stdio},
    };

    use super::*;

    #[test]
    fn ends_a_child_that_ignores_sigterm_in_a_session_of_its_own() {
        let mut parent = Command::new("sh")
            .args(["-c", r#"setsid sh -c 'trap "" TERM; echo $$; exec sleep 60' & wait"#])
            .process_group(0)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(parent.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let stubborn = Process::find(line.parse().unwrap()).unwrap();
        let root = Process::find(parent.id()).unwrap();

        end(|| root.tree(), Duration::from_millis(100));

        assert!(!stubborn.is_running());
        assert_eq!(Exit::from(parent.wait().unwrap()), Exit::Signal(15));
    }

    #[test]
    fn an_unreaped_child_still_tells_how_it_ended() {
        let mut child = Command::new("sh")
            .args(["-c", "read _; exit 3"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let process = Process::find(child.id()).unwrap();
        assert_eq!(process.exit(), None);

        drop(child.stdin.take());
        while process.is_running() {
            thread::yield_now();
        }

        assert_eq!(process.exit(), Some(Exit::Status(3)));
        assert!(Process::find(std::process::id()).unwrap().children().contains(&process));
        child.wait().unwrap();
        assert_eq!(process.exit(), None);
    }
}
