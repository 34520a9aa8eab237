//! `--local` and `--slurm`: a server and nodes that last as long as one command.
//!
//! `server.rs` has their life. `local.rs` uses it for one run, and `campaign.rs` for a campaign.

mod campaign;
mod gres;
mod hosts;
mod last_checkpoints;
mod layout;
mod local;
mod nodes;
mod server;
mod slurm;
mod step_variables;

pub use campaign::{CampaignJob, JobOptions};
pub use hosts::{Hosts, Job};
pub use layout::Packing;
pub use local::LocalRun;
pub(crate) use server::JobServer;
pub use server::ServerSetup;
pub use slurm::SlurmOptions;
pub use step_variables::exec_in_step;
