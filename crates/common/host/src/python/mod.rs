//! The Python environments that have flwr, and how their programs are started.

pub mod environments;
pub mod flwr;
pub mod install;
pub mod reports;
pub mod runner;
