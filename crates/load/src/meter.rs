//! What a process or thread has used, from Linux's `/proc`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

/// The unit of times in `/proc`, on every architecture that Rust and Linux share.
const TICKS_PER_SECOND: f64 = 100.0;

pub struct Meter(PathBuf);

impl Meter {
    pub fn process(pid: u32) -> Self {
        Self(format!("/proc/{pid}").into())
    }

    pub fn this_thread() -> Self {
        Self("/proc/thread-self".into())
    }

    /// User and system time.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = self.read("stat")?;
        let (_, after_name) = stat.rsplit_once(')').context("stat has no command name")?;
        let ticks = after_name.split_whitespace().skip(11).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
    }

    pub fn rss_mb(&self) -> Result<f64> {
        self.status_mb("VmRSS:")
    }

    pub fn peak_rss_mb(&self) -> Result<f64> {
        self.status_mb("VmHWM:")
    }

    pub fn descriptors(&self) -> Result<usize> {
        let path = self.0.join("fd");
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
        let path = self.0.join(name);
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
    }
}
