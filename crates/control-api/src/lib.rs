//! The APIs for people: Flower's Control API for the `flwr` command, and Umbel's own for `umbel`.

mod flower;
mod operator;
mod views;
mod why;

use std::sync::Arc;

use umbel_coordinator::Coordinator;
use umbel_run_state::{Config, RunId};
use umbel_transport::{Api, Call, Protocol, Router};
use umbel_wire::{Audience, Fault, FaultKind, fab::MAX_FAB_BYTES};

/// A FAB and its run config.
const SUBMIT_BYTES: usize = MAX_FAB_BYTES + (1 << 20);

pub struct Control {
    pub coordinator: Coordinator,
    /// Tells this server process from any other at the same address.
    pub instance: String,
    /// The server was asked for simulations, which it cannot run.
    pub simulation: bool,
}

impl Api for Control {
    type Caller = Protocol;
    const AUDIENCE: Audience = Audience::Operator;

    fn admit(&self, call: &Call) -> Result<Protocol, Fault> {
        Ok(call.protocol)
    }
}

impl Control {
    pub fn router(self) -> Router {
        let control = Arc::new(self);
        Router::default().with(flower::routes(control.clone())).with(operator::routes(control))
    }

    async fn submit(&self, fab: bytes::Bytes, config: Config) -> Result<RunId, Fault> {
        if self.simulation {
            let text = "simulations are not supported: start the server without --simulation, and connect SuperNodes";
            return Err(Fault::new(FaultKind::Unsupported, text));
        }
        self.coordinator.submit(fab, config).await
    }
}
