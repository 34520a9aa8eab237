//! The Python environments that have flwr, and how their programs are started.

pub mod environments;
pub mod flwr;
pub mod runner;
