//! The checks of `umbel doctor`.
//!
//! Flower's clients turn what a proxy says into errors about runs and nodes. The checks therefore
//! make the same kinds of call one layer at a time, and keep whatever came back.

mod admission;
mod dial;
mod endurance;
mod examination;
mod exchange;
mod finding;
mod forward_proxy;
mod greeting;
mod key;
pub mod local;
mod subject;
#[cfg(test)]
mod tests;

pub use finding::{Finding, Level, Step, Verdict};
pub use forward_proxy::unused_proxy;
pub use key::NodeKey;
pub use subject::{Subject, Timeouts, WantedApi};
