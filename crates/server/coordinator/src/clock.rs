//! The server's clock.

use std::time::SystemTime;

use tokio::time::Instant;
use umbel_run_state::Time;

/// The wall clock at start, advanced by the monotonic one: a step of the wall clock must not end
/// every lease at once.
#[derive(Clone, Copy)]
pub struct Clock {
    wall: Time,
    origin: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self { wall: Self::wall(), origin: Instant::now() }
    }

    /// For comparing with other machines' clocks.
    pub fn wall() -> Time {
        Time::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    pub fn now(&self) -> Time {
        self.wall + self.origin.elapsed()
    }
}
