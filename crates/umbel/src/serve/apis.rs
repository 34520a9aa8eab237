//! Puts the APIs on their listeners.

use std::{
    io::{self, Write},
    sync::Arc,
};

use clap::Parser;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use umbel_control_api::{Control, LinkBase};
use umbel_coordinator::Coordinator;
use umbel_fleet_api::Fleet;
use umbel_runtime_api::{Runtime, Scope};
use umbel_transport::{Door, Router};

use super::{
    Flags,
    flags::Isolation,
    health,
    listeners::{Api, Listener},
    probe::{self, Ports},
    security::Security,
    storage::Storage,
};

pub struct Apis<'a> {
    pub flags: &'a Flags,
    pub security: &'a Security,
    pub coordinator: &'a Coordinator,
    pub instance: &'a str,
}

impl Apis<'_> {
    fn router(&self, apis: &[Api], ports: Ports) -> Router {
        let Self { flags, security, .. } = self;
        let fleet = Fleet {
            coordinator: self.coordinator.clone(),
            signature_checks: security.signature_checks,
            max_clock_skew: flags.security.max_clock_skew,
            listed_keys: security.listed_keys.clone(),
        };
        let probe = probe::router(fleet.clone(), apis, ports, security.sign_in.is_some());
        apis.iter().fold(health::router(self.coordinator.clone()).merge(&probe), |router, api| {
            let coordinator = self.coordinator.clone();
            router.merge(&match api {
                Api::Health => Router::default(),
                Api::Fleet => fleet.clone().router(),
                Api::Control => {
                    let dialled = LinkBase::Dialled { tls: security.tls.is_some() };
                    let (instance, simulation) =
                        (self.instance.to_owned(), flags.stock.simulation());
                    Control { coordinator, instance, simulation, sign_in: security.sign_in.clone() }
                        .router_with(flags.public_url.clone().map_or(dialled, LinkBase::Public))
                }
                Api::Runtime => {
                    let scope = Scope::Shared {
                        takes_claims: flags.isolation == Isolation::Process,
                        is_trusted: self.trusts(apis),
                        secret: security.executor_secret.clone(),
                    };
                    Runtime { coordinator, scope }.router()
                }
            })
        })
    }

    /// Accounts always come with a SuperExec secret.
    fn trusts(&self, apis: &[Api]) -> bool {
        self.security.executor_secret.is_none()
            || (self.security.trusts_appio && apis == [Api::Runtime])
    }

    pub fn serve(&self, listeners: Vec<Listener>, stop: &CancellationToken) {
        let connections = Arc::new(Semaphore::new(self.flags.limits.max_connections as usize));
        let ports = probe::ports(&listeners);
        for Listener { socket, address, apis } in listeners {
            let tls = match apis[..] {
                [Api::Health] => None,
                // As with stock Flower, since older SuperExecs have no TLS.
                [Api::Runtime] => self.security.appio_tls.clone(),
                _ => self.security.tls.clone(),
            };
            tracing::info!(
                "serving {apis:?} on {address}{}",
                if tls.is_some() { " with TLS" } else { "" }
            );
            if !address.ip().is_loopback() {
                self.warn_of_exposure(&apis, address, tls.is_some());
            }
            let door = Door { tls, connections: Some(connections.clone()) };
            tokio::spawn(door.serve(socket, self.router(&apis, ports.clone()), stop.clone()));
        }
    }

    fn warn_of_exposure(&self, apis: &[Api], address: std::net::SocketAddr, has_tls: bool) {
        let has_accounts = self.security.sign_in.is_some();
        if apis.contains(&Api::Control) && !has_accounts {
            tracing::warn!(
                "NO ACCOUNTS: anyone who reaches {address} can run code on this server and on all its nodes; `umbel init` or --auth prevents that"
            );
        } else if apis.contains(&Api::Control) && !has_tls {
            tracing::warn!(
                "tokens reach {address} unencrypted, unless a proxy in front of it has TLS"
            );
        }
        if apis.contains(&Api::Runtime)
            && self.flags.isolation == Isolation::Process
            && self.trusts(apis)
        {
            tracing::warn!("anyone who reaches {address} can claim a run and act as its ServerApp");
        }
    }
}

/// Prints the path of every call that a server answers, so that a test can hold each to a rule.
pub async fn print_routes() -> anyhow::Result<()> {
    let (dir, flags) = (tempfile::tempdir()?, Flags::try_parse_from(["serve", "--insecure"])?);
    let storage = Storage::claim(dir.path(), None).await?;
    let (coordinator, _) =
        Coordinator::open(&storage.database, &storage.blob_dir, Default::default()).await?;
    let security = flags.security.load(dir.path())?;
    let apis = Apis { flags: &flags, security: &security, coordinator: &coordinator, instance: "" };
    let router = apis.router(&[Api::Fleet, Api::Control, Api::Runtime], Ports::new());
    let mut paths: Vec<_> = router.paths().collect();
    paths.sort_unstable();
    Ok(writeln!(io::stdout(), "{}", paths.join("\n"))?)
}
