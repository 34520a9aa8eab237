//! The nodes of `--local` and `--slurm`, which last as long as one command.

mod gres;
mod job;
mod layout;
mod nodes;
mod slurm;

pub use job::{Job, require_flwr};
pub use layout::Packing;
pub use nodes::{JobNodes, NodeSettings};
pub use slurm::{Allocation, SlurmOptions};
