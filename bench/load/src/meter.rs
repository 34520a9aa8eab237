//! What a process or thread has used, from Linux's `/proc`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

/// The unit of times in `/proc`, on every architecture that Rust and Linux share.
const TICKS_PER_SECOND: f64 = 100.0;

pub struct Meter {
    dir: PathBuf,
    /// The first process of a database server, whose CPU time counts too.
    database: Option<u32>,
}

impl Meter {
    pub fn process(pid: u32) -> Self {
        Self { dir: format!("/proc/{pid}").into(), database: None }
    }

    pub fn with_database(self, database: Option<u32>) -> Self {
        Self { database, ..self }
    }

    pub fn this_thread() -> Self {
        Self { dir: "/proc/thread-self".into(), database: None }
    }

    /// User and system time.
    pub fn cpu_seconds(&self) -> Result<f64> {
        Ok(self.sum_of_times(2)? + self.database.map_or(Ok(0.0), Self::family_seconds)?)
    }

    /// Of a process and its children, living or dead.
    fn family_seconds(pid: u32) -> Result<f64> {
        let parent = Self::process(pid);
        let children = parent.read(&format!("task/{pid}/children"))?;
        // One that ends meanwhile passes its time to the parent, so the parent is read last.
        let living: f64 = (children.split_whitespace())
            .filter_map(|child| Self::process(child.parse().ok()?).sum_of_times(2).ok())
            .sum();
        Ok(living + parent.sum_of_times(4)?)
    }

    /// The first `count` of user time, system time, and those of children that have ended.
    fn sum_of_times(&self, count: usize) -> Result<f64> {
        let stat = self.read("stat")?;
        let (_, after_name) = stat.rsplit_once(')').context("stat has no command name")?;
        let ticks = after_name.split_whitespace().skip(11).take(count).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
    }

    pub fn rss_mb(&self) -> Result<f64> {
        self.status_mb("VmRSS:")
    }

    pub fn peak_rss_mb(&self) -> Result<f64> {
        self.status_mb("VmHWM:")
    }

    pub fn descriptors(&self) -> Result<usize> {
        let path = self.dir.join("fd");
        Ok(fs::read_dir(&path).with_context(|| format!("cannot list {}", path.display()))?.count())
    }

    fn status_mb(&self, label: &str) -> Result<f64> {
        let status = self.read("status")?;
        let kibibytes = (status.lines())
            .find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"))
            .with_context(|| format!("status has no {label}"))?;
        Ok(kibibytes.trim().parse::<f64>()? * 1024.0 / 1e6)
    }

    fn read(&self, name: &str) -> Result<String> {
        let path = self.dir.join(name);
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
    }
}
