//! What a user does with Umbel, apart from the command line's flags and tables: finding a server,
//! starting one for a job, submitting runs and campaigns, and fetching their files.
//!
//! Results are returned. Only notices, such as that the server has gone away, go to standard error,
//! and to a program that has asked for [`notices`].

mod build;
pub mod campaign;
mod checkout;
mod devices;
pub mod follow;
mod hosted_dirs;
pub mod job;
pub mod notices;
pub mod pull;
pub mod run;
pub mod run_config;
mod run_lookup;
pub mod script;
mod sign;
pub mod simulation;
mod status;
mod target;
pub mod text;

pub use status::Status;
pub use target::{
    ApiClient, DatabasePassword, Location, Session, Target, answer, refusal, root_cause,
};
pub use umbel_host::usage_error as usage;
