//! Each scenario plays one kind of load and returns its measurements.

pub mod failover;
pub mod floor;
pub mod history;
pub mod idle;
pub mod messages;
pub mod model;
mod probe;
pub mod restart;
pub mod runs;
mod stall;
pub mod upload;
