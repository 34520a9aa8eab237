//! The nodes of `--local` and `--slurm`, which last as long as one command.

mod job;
mod local;
mod nodes;
mod slurm;

pub use job::{Job, require_flwr};
pub use nodes::{JobNodes, NodeSettings};
pub use slurm::{Allocation, SlurmOptions};
