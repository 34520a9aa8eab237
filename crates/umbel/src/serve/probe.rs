//! What one listener tells `umbel doctor` about the server.

use umbel_fleet_api::Fleet;
use umbel_net::Router;
use umbel_run_state::KeyId;
use umbel_server::probe as service;
use umbel_wire::{Fault, flower::object::Digest, umbel::Description};

use super::listeners::{Api, Listener};

struct Probed {
    fleet: Fleet,
    fixed: Description,
}

impl service::Probed for Probed {
    fn describe(&self) -> Description {
        let trouble = self.fleet.coordinator.health().err().map(|fault| fault.message);
        Description { trouble, ..self.fixed.clone() }
    }

    fn admits(&self, key: Digest) -> Result<bool, Fault> {
        let look = |state: &_, _| self.fleet.admits(state, KeyId(key)).then_some(());
        Ok(self.fleet.coordinator.peek(look)?.is_some())
    }
}

fn name(api: &Api) -> Option<String> {
    let api = match api {
        Api::Fleet => crate::doctor::Api::Fleet,
        Api::Control => crate::doctor::Api::Control,
        Api::Runtime => crate::doctor::Api::Runtime,
        Api::Health => return None,
    };
    Some(api.name().to_owned())
}

pub type Ports = std::collections::BTreeMap<String, u32>;

/// For each API, the port that `server.json` gives.
pub fn ports(listeners: &[Listener]) -> Ports {
    let served = listeners.iter().rev().flat_map(|listener| {
        listener.apis.iter().filter_map(name).map(|api| (api, listener.address.port().into()))
    });
    served.collect()
}

pub fn router(fleet: Fleet, apis: &[Api], ports: Ports, accounts: bool) -> Router {
    let fixed = Description {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        apis: apis.iter().filter_map(name).collect(),
        ports,
        max_clock_skew_seconds: fleet.max_clock_skew.as_secs(),
        accounts,
        node_authentication: fleet.listed_keys.is_some(),
        ..Default::default()
    };
    service::router(Probed { fleet, fixed })
}
