//! The commands that talk to a server.

pub mod build;
pub mod follow;
pub mod metrics;
pub mod nodes;
pub mod run;
mod run_config;
pub mod runs;
mod token_install;
pub mod tokens;
pub mod why;
