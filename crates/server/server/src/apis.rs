//! Puts the APIs on their listeners.

use crate::config::Purpose;
use std::{collections::BTreeMap, sync::Arc};

use umbel_control_api::{Control, LinkBase, metrics_page};
use umbel_coordinator::Coordinator;
use umbel_fleet_api::Fleet;
use umbel_host::python::environments::AppEnv;
use umbel_net::Router;
use umbel_run_state::KeyId;
use umbel_runtime_api::{Runtime, Scope};
use umbel_wire::{Fault, flower::object::Digest, umbel::Description};

use crate::{
    config::Isolation,
    health,
    instance::Instance,
    listeners::{ApiKind, Listener},
    probe::{self, Probed},
};

/// For each API, the port that `server.json` gives.
pub type Ports = BTreeMap<String, u32>;

fn names(apis: &[ApiKind]) -> impl Iterator<Item = String> {
    apis.iter().filter(|&&api| api != ApiKind::Health).map(ToString::to_string)
}

pub fn ports(listeners: &[Listener]) -> Ports {
    let served = listeners.iter().rev().flat_map(|listener| {
        names(&listener.apis).map(|api| (api, listener.address.port().into()))
    });
    served.collect()
}

impl Instance<'_> {
    /// All that a listener with these APIs serves.
    pub fn router(&self, coordinator: &Coordinator, apis: &[ApiKind], ports: Ports) -> Router {
        let Self { config, security, .. } = self;
        let fleet = Arc::new(Fleet {
            coordinator: coordinator.clone(),
            signature_checks: security.signature_checks,
            max_clock_skew: config.security.max_clock_skew,
            listed_keys: security.listed_keys.clone(),
            ids_follow_names: config.purpose == Purpose::Job && security.listed_keys.is_some(),
        });
        let description = Description {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            apis: names(apis).collect(),
            ports,
            max_clock_skew_seconds: fleet.max_clock_skew.as_secs(),
            accounts: security.sign_in.is_some(),
            node_authentication: fleet.listed_keys.is_some(),
            ..Description::default()
        };
        let checked = coordinator.clone();
        let mut router = health::router(move || checked.health())
            .merge(probe::router(Described { fleet: fleet.clone(), description }));
        let mut metrics = None;
        for api in apis {
            let coordinator = coordinator.clone();
            match api {
                ApiKind::Health => _ = metrics.get_or_insert(metrics_page(coordinator, None)),
                ApiKind::Fleet => router = router.merge(fleet.router()).merge(config.relay.clone()),
                ApiKind::Control => {
                    let control = Arc::new(self.control(coordinator.clone()));
                    metrics.get_or_insert(metrics_page(coordinator, Some(&control)));
                    router = router.merge(control.router());
                }
                ApiKind::Runtime => {
                    let scope = Scope::Shared {
                        takes_claims: config.apps.isolation == Isolation::Process,
                        is_trusted: self.trusts(apis),
                        secret: security.executor_secret.clone(),
                    };
                    router = router.merge(Runtime { coordinator, scope }.router());
                }
            }
        }
        router.with_pages(metrics.unwrap_or_default())
    }

    fn control(&self, coordinator: Coordinator) -> Control {
        let Self { config, security, .. } = self;
        let dialled = LinkBase::Dialled { tls: security.tls.is_some() };
        Control {
            coordinator,
            instance: self.id.clone(),
            app_envs: match config.apps.isolation {
                Isolation::Subprocess => Some(config.apps.environments.clone()),
                Isolation::Process => None,
            },
            assumed_release: config.assumed_release.or_else(|| AppEnv::on_path()?.release()),
            cannot_confine: self.cannot_confine(),
            link_base: config.public_url.clone().map_or(dialled, LinkBase::Public),
            sign_in: security.sign_in.clone(),
        }
    }
}

/// What one listener tells `umbel doctor` about the server.
struct Described {
    fleet: Arc<Fleet>,
    description: Description,
}

impl Probed for Described {
    fn describe(&self) -> Description {
        let trouble = self.fleet.coordinator.health().err().map(|fault| fault.message);
        Description { trouble, ..self.description.clone() }
    }

    fn admits(&self, key: Digest) -> Result<bool, Fault> {
        let look = |state: &_, _| self.fleet.admits(state, KeyId(key)).then_some(());
        Ok(self.fleet.coordinator.peek(look)?.is_some())
    }
}
