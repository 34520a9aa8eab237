//! The commands that talk to a server.

pub mod backup;
pub mod campaign;
pub mod certificate;
pub mod dashboard;
pub mod doctor;
pub mod executor;
mod group_flags;
pub mod health;
pub mod init;
pub mod link;
pub mod metrics;
pub mod node;
pub mod nodes;
pub mod prune;
pub mod pull;
pub mod resume;
pub mod run;
mod run_report;
pub mod runs;
pub mod serve;
pub mod show;
pub mod site;
mod token_install;
pub mod tokens;
mod waiting;
pub mod why;
