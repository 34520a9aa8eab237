//! The commands that talk to a server.

pub mod backup;
pub mod build;
pub mod dashboard;
pub mod follow;
pub mod health;
pub mod metrics;
pub mod nodes;
pub mod prune;
pub mod pull;
pub mod run;
mod run_config;
pub mod runs;
mod token_install;
pub mod tokens;
pub mod why;
