//! The APIs for people: Flower's Control API for the `flwr` command, and Umbel's own for `umbel`.

mod access;
mod averages;
mod campaigns;
mod dashboard;
mod earlier;
mod federations;
mod flower;
mod links;
mod operator;
mod sign_in;
mod storage;
mod views;
mod why;

use std::sync::Arc;

pub use dashboard::metrics_router;
pub use links::LinkBase;
pub use sign_in::SignIn;
use umbel_coordinator::Coordinator;
use umbel_net::Router;
use umbel_run_state::{Config, Execution, RunId, Terms};
use umbel_wire::{
    Fault, FaultKind,
    flower::{fab::MAX_FAB_BYTES, releases::Release},
};

use crate::access::Caller;

/// A FAB and its run config.
const SUBMIT_BYTES: usize = MAX_FAB_BYTES + (1 << 20);
/// A FAB and the run configs of a whole campaign.
const CAMPAIGN_BYTES: usize = MAX_FAB_BYTES + (16 << 20);

pub struct Control {
    pub coordinator: Coordinator,
    /// Tells this server process from any other at the same address.
    pub instance: String,
    /// The names of the environments that the server can start ServerApps in.
    pub app_envs: Vec<String>,
    /// That of a `flwr` command which does not tell its own.
    pub assumed_release: Option<Release>,
    /// Why the server cannot safely start code that is not an admin's, if it cannot.
    pub cannot_confine: Option<String>,
    /// Present where the server has accounts.
    pub sign_in: Option<Arc<SignIn>>,
}

impl Control {
    pub fn router(self) -> Router {
        self.router_with(LinkBase::Dialled { tls: false })
    }

    pub fn router_with(self, links: LinkBase) -> Router {
        let control = Arc::new(self);
        earlier::amend(flower::router(&control), &control)
            .merge(&operator::router(&control))
            .merge(&storage::router(&control, links))
            .merge(&dashboard::router(&control))
    }

    async fn submit(
        &self,
        caller: &Caller,
        fab: bytes::Bytes,
        config: Config,
        terms: Terms,
    ) -> Result<RunId, Fault> {
        self.check_environment(&terms.execution)?;
        let terms = Terms { confined: self.must_confine(caller)?, ..terms };
        self.coordinator.submit_on(fab, config, terms, caller.name()).await
    }

    /// Whether the caller's code is to be confined. It is refused if the server cannot do that.
    fn must_confine(&self, caller: &Caller) -> Result<bool, Fault> {
        match &self.cannot_confine {
            _ if caller.is_admin() => Ok(false),
            Some(reason) => Err(Fault::new(FaultKind::Forbidden, reason)),
            None => Ok(true),
        }
    }

    fn check_environment(&self, execution: &Execution) -> Result<(), Fault> {
        let Some(name) = execution.app_env.as_ref().filter(|name| !self.app_envs.contains(name))
        else {
            return Ok(());
        };
        let text = match self.app_envs.join(", ").as_str() {
            "" => format!(
                "the server starts no ServerApps (--isolation process), so it has no environment `{name}`"
            ),
            known => format!("the server has no environment `{name}` (--app-env); it has {known}"),
        };
        Err(Fault::new(FaultKind::BadApp, text))
    }

    async fn stop(&self, caller: &Caller, run: RunId) -> Result<(), Fault> {
        if !caller.is_admin() {
            let owner = self.coordinator.run(run).await?.record.owner;
            caller.require_own(owner.as_deref(), format!("run {run}"), "stop")?;
        }
        self.coordinator.stop(run, caller.name()).await
    }
}
