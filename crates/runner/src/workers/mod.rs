//! Calls ClientApps, for real, standing and simulated nodes alike.
//!
//! An [`Answerer`] has all that a run's nodes keep between two messages, and answers each message with
//! a [`Line`] of workers. A worker keeps nothing of a node, so its death costs one reply. The lines
//! that share a seat get their workers from one [`Forker`].

mod answerer;
mod archive;
mod capture;
mod contexts;
mod fork_server;
mod forker;
pub mod host;
mod line;
mod sharing;
mod unanswered;
mod versions;
mod worker;

use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use umbel_host::{python::environments::AppEnv, resources::Seat};

pub(crate) use self::archive::require_room;
pub(crate) use self::fork_server::Component;
pub use self::{
    answerer::{Addressee, Answer, Answerer, Partition, RunFolders, Tries},
    archive::{Archive, LIST_SPENT},
    contexts::STATE_MEMORY,
    fork_server::{Confinement, ForkServer},
    forker::Forker,
    line::Line,
    sharing::Sharing,
    unanswered::{Unanswered, bare_reply},
    worker::{Globals, Meter, Reading},
};

/// How long a worker lives.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lifetime {
    /// For one message.
    Fresh,
    /// For the run.
    Warm,
}

impl Lifetime {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fresh => "fresh",
            Self::Warm => "warm",
        }
    }
}

#[derive(Clone)]
pub struct WorkerOptions {
    pub env: AppEnv,
    /// That environment's interpreter.
    pub python: PathBuf,
    pub lifetime: Lifetime,
    /// Whether the server gets what ClientApps print, their files and tracebacks, and their platform.
    pub shares_output: bool,
    pub seat: Seat,
    pub confinement: Option<Arc<Confinement>>,
}
