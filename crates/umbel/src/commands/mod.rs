//! The commands that talk to a server.

mod build;
mod follow;
mod local;
pub mod nodes;
pub mod run;
mod run_config;
pub mod runs;
mod token_install;
pub mod tokens;
pub mod why;
