//! Measures a node's own time, and notices that its worker sleeps.

use std::time::{Duration, Instant};

use umbel_host::{Process, process::Load};

use super::Timing;
use crate::workers::{Meter, Reading};

/// A worker that has used no core for so long is asleep.
const DOZE: Duration = Duration::from_millis(40);
/// Looking for its children takes milliseconds, so a worker that waits for those is left for so long.
const LOOK_AGAIN: Duration = Duration::from_millis(400);

/// For one message.
pub(super) struct Stopwatch {
    pub meter: Meter,
    pub timing: Timing,
    /// So many workers take turns on its GPU by Umbel's choice, which must cost the node no time.
    pub sharers: u32,
    /// The run stands at a breakpoint, so no time counts.
    pub is_halted: bool,
    /// The part of its own time that a worker has spent on it.
    worked: Duration,
    first: Option<Load>,
    /// While the worker waits: its load when it began to, and when it can next be taken to sleep.
    waiting: Option<(Load, Instant)>,
}

impl Stopwatch {
    /// `waited` is how long the node has been busy with earlier messages since this one was sent.
    pub fn new(meter: Meter, waited: Duration) -> Self {
        meter.reset();
        let timing = Timing { own: waited, ..Timing::default() };
        Self {
            meter,
            timing,
            sharers: 1,
            is_halted: false,
            worked: Duration::ZERO,
            first: None,
            waiting: None,
        }
    }

    /// Returns by how much the node's own time has grown. Time in which other processes had the
    /// cores does not count. With `is_brief`, a message that was never looked at is not either now.
    pub fn advance(&mut self, now: Instant, is_brief: bool) -> Duration {
        let Some(Reading { process, began, ended }) = self.meter.read() else {
            return Duration::ZERO;
        };
        let load = (!is_brief || self.first.is_some()).then(|| process.load()).flatten();
        let core_wait = load.map_or(Duration::ZERO, |load| {
            self.note(Load { is_waiting: load.is_waiting && ended.is_none(), ..load }, now);
            load.core_wait.saturating_sub(self.first.get_or_insert(load).core_wait)
        });
        let held = ended.unwrap_or(now).saturating_duration_since(began);
        let growth = held.saturating_sub(core_wait).saturating_sub(self.worked);
        self.worked += growth;
        let growth = match self.waiting {
            _ if self.is_halted => Duration::ZERO,
            Some(_) => growth,
            None => growth / self.sharers,
        };
        (self.timing.own, self.timing.held) = (self.timing.own + growth, Some(held));
        growth
    }

    fn note(&mut self, load: Load, now: Instant) {
        match self.waiting {
            // A library's background thread may take a tick now and then.
            Some((last, due)) if load.is_waiting && load.cpu_ticks <= last.cpu_ticks + 1 => {
                self.timing.has_slept |= now >= due;
            }
            _ => self.waiting = load.is_waiting.then_some((load, now + DOZE)),
        }
    }

    /// Whether neither the worker nor any of its children needs the seat now.
    pub fn is_asleep(&mut self, now: Instant) -> bool {
        let (Some(Reading { process, .. }), Some((_, due))) =
            (self.meter.read(), &mut self.waiting)
        else {
            return false;
        };
        if now < *due {
            return false;
        }
        *due = now + LOOK_AGAIN;
        process.tree().into_iter().filter_map(Process::load).all(|load| load.is_waiting)
    }
}
