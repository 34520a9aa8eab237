//! The checks of `umbel doctor`, and the service that answers them on the server.
//!
//! Flower's clients turn what a proxy says into errors about runs and nodes. The checks therefore
//! make the same kinds of call one layer at a time, and keep whatever came back.

mod admission;
mod dial;
mod endurance;
mod exchange;
mod finding;
mod greeting;
mod key;
pub mod local;
pub mod service;
mod visit;

pub use finding::{Finding, Level, Step, Verdict};
pub use key::NodeKey;
pub use visit::{Api, Patience, Target, Visit};

/// The messages of `proto/umbel/v1/probe.proto`.
pub mod probe {
    tonic::include_proto!("umbel.v1");
}
