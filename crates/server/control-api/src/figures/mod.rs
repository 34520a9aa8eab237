//! A run's figures, round by round: the app's own where it has them, and otherwise Umbel's means.

mod attempts;
pub mod listing;
mod reading;
pub mod scoring;

pub use reading::{read, rounds};
pub use umbel_results::series::{Extent, Figures};
