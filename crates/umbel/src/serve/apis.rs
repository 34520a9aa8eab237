//! Puts the APIs on their listeners.

use std::io::{
    Write, {self},
};

use clap::Parser;
use umbel_control_api::{Control, LinkBase, metrics_router};
use umbel_coordinator::Coordinator;
use umbel_fleet_api::Fleet;
use umbel_net::Router;
use umbel_runtime_api::{Runtime, Scope};
use umbel_store::Writer;

use super::{
    Flags, Site,
    flags::Isolation,
    health,
    listeners::Api,
    probe::{
        Ports, {self},
    },
    tenure,
};

pub struct Apis<'a> {
    pub site: &'a Site<'a>,
    pub coordinator: &'a Coordinator,
}

impl Apis<'_> {
    pub fn router(&self, apis: &[Api], ports: Ports) -> Router {
        let Site { flags, security, instance, .. } = self.site;
        let fleet = Fleet {
            coordinator: self.coordinator.clone(),
            signature_checks: security.signature_checks,
            max_clock_skew: flags.security.max_clock_skew,
            listed_keys: security.listed_keys.clone(),
        };
        let probe = probe::router(fleet.clone(), apis, ports, security.sign_in.is_some());
        let coordinator = self.coordinator.clone();
        let health = health::router(move || coordinator.health());
        apis.iter().fold(health.merge(&probe), |router, api| {
            let coordinator = self.coordinator.clone();
            router.merge(&match api {
                Api::Health => metrics_router(coordinator),
                Api::Fleet => fleet.clone().router(),
                Api::Control => {
                    let dialled = LinkBase::Dialled { tls: security.tls.is_some() };
                    let control = Control {
                        coordinator,
                        instance: instance.clone(),
                        app_envs: flags.environment_names(),
                        assumed_release: flags.assumed_release(),
                        cannot_confine: self.site.cannot_confine(),
                        sign_in: security.sign_in.clone(),
                    };
                    control.router_with(flags.public_url.clone().map_or(dialled, LinkBase::Public))
                }
                Api::Runtime => {
                    let scope = Scope::Shared {
                        takes_claims: flags.isolation == Isolation::Process,
                        is_trusted: self.site.trusts(apis),
                        secret: security.executor_secret.clone(),
                    };
                    Runtime { coordinator, scope }.router()
                }
            })
        })
    }
}

/// Prints the path of every call that a server answers, so that a test can hold each to a rule.
pub async fn print_routes() -> anyhow::Result<()> {
    let dir = tempfile::tempdir()?;
    let mut flags = Flags::try_parse_from(["serve", "--insecure"])?;
    (flags.dir, flags.database) = (Some(dir.path().to_owned()), None);
    let site = Site::claim(&flags).await?;
    let (coordinator, _) = tenure::load(&site, Writer::open(&site.storage.database).await?).await?;
    let apis = Apis { site: &site, coordinator: &coordinator };
    let router = apis.router(&[Api::Fleet, Api::Control, Api::Runtime], Ports::new());
    let mut paths: Vec<_> = router.paths().collect();
    paths.sort_unstable();
    Ok(writeln!(io::stdout(), "{}", paths.join("\n"))?)
}
