//! The APIs for people: Flower's Control API for the `flwr` command, and Umbel's own for `umbel`.

mod access;
mod averages;
mod campaigns;
mod federations;
mod flower;
mod links;
mod operator;
mod sign_in;
mod storage;
mod views;
mod why;

use std::sync::Arc;

pub use links::LinkBase;
pub use sign_in::SignIn;
use umbel_coordinator::Coordinator;
use umbel_run_state::{Config, Placement, RunId};
use umbel_transport::Router;
use umbel_wire::{Fault, FaultKind, fab::MAX_FAB_BYTES};

use crate::access::Caller;

/// A FAB and its run config.
const SUBMIT_BYTES: usize = MAX_FAB_BYTES + (1 << 20);
/// A FAB and the run configs of a whole campaign.
const CAMPAIGN_BYTES: usize = MAX_FAB_BYTES + (16 << 20);

pub struct Control {
    pub coordinator: Coordinator,
    /// Tells this server process from any other at the same address.
    pub instance: String,
    /// The server was asked for simulations, which it cannot run.
    pub simulation: bool,
    /// Present where the server has accounts.
    pub sign_in: Option<Arc<SignIn>>,
}

impl Control {
    pub fn router(self) -> Router {
        self.router_with(LinkBase::Dialled { tls: false })
    }

    pub fn router_with(self, links: LinkBase) -> Router {
        let control = Arc::new(self);
        flower::router(&control)
            .merge(&operator::router(&control))
            .merge(&storage::router(&control, links))
    }

    async fn submit(
        &self,
        caller: &Caller,
        fab: bytes::Bytes,
        config: Config,
        placement: Placement,
    ) -> Result<RunId, Fault> {
        self.refuse_simulation()?;
        self.coordinator.submit_placed(fab, config, placement, caller.name()).await
    }

    fn refuse_simulation(&self) -> Result<(), Fault> {
        if self.simulation {
            let text = "simulations are not supported: start the server without --simulation, and connect SuperNodes";
            return Err(Fault::new(FaultKind::Unsupported, text));
        }
        Ok(())
    }

    async fn stop(&self, caller: &Caller, run: RunId) -> Result<(), Fault> {
        if !caller.is_admin() {
            let owner = self.coordinator.run(run).await?.record.owner;
            caller.require_own(owner.as_deref(), format!("run {run}"), "stop")?;
        }
        self.coordinator.stop(run, caller.name()).await
    }
}
