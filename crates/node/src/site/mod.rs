//! A site's say in what its node does: its policy, its decisions on apps, and its audit.
//!
//! The node enforces all of it by itself. The server is told only so that it can wait and explain.

pub mod apps;
pub mod audit;
mod confinement;
pub mod desk;
mod judge;
mod policy;
pub(crate) mod review;

use std::collections::HashMap;

use parking_lot::Mutex;
use umbel_run_state::FabHash;

use self::{apps::Apps, audit::Audit, desk::Desk};
pub(crate) use self::{confinement::RunPaths, judge::Judgement};
pub use self::{
    confinement::{Confiner, Serves},
    policy::Policy,
};
use crate::NodeFiles;

/// The nodes of a job have none, since they work for their own user.
pub struct Site {
    pub(crate) files: NodeFiles,
    pub(crate) policy: Option<Policy>,
    /// `None` if ClientApps can do all that the node's user can.
    pub(crate) confiner: Option<Confiner>,
    pub(crate) apps: Apps,
    pub(crate) desk: Desk,
    pub(crate) audit: Audit,
    /// Which of the policy's signers has signed each app that was checked.
    signers: Mutex<HashMap<FabHash, Option<String>>>,
}

impl Site {
    pub fn new(files: NodeFiles, policy: Option<Policy>, confiner: Option<Confiner>) -> Self {
        let (apps, desk, audit) = (Apps::of(&files), Desk::of(&files), Audit::of(&files));
        Self { files, policy, confiner, apps, desk, audit, signers: Mutex::default() }
    }

    /// Whether it may refuse a run, or let one wait.
    pub(crate) fn reviews_runs(&self) -> bool {
        self.policy.as_ref().is_some_and(Policy::reviews_runs)
    }
}
