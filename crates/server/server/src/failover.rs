//! `umbel serve --replica-address`: follows the owner, and owns the state in its turn.

use std::{fs, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{sync::Semaphore, time::sleep};
use tokio_util::sync::CancellationToken;
use umbel_host::{hostname, signals::EndSignal, usage_error};
use umbel_net::ListenerConfig;
use umbel_store::Database;
use umbel_wire::flower::object::digest;

use crate::{
    Config,
    apis::{self, Ports},
    config::ReplicaConfig,
    health,
    instance::Instance,
    launcher::{self, Shutdown},
    listeners::{self, ApiKind},
    ownership::{self, Ownership},
    replica::{self, Candidacy, Replica, ReplicaOptions, Term},
    state_dir::server_file::ServerFile,
};

/// For calls that were let in just before a hand-over to reach the last commit.
const LAST_CALLS: Duration = Duration::from_millis(200);

impl ReplicaConfig {
    /// The address that the other replicas are told, when the listener is at `bound`.
    pub fn advertise(&self, bound: SocketAddr) -> String {
        match &self.advertised {
            Some(given) => format!("{}:{}", given.host(), given.port_u16().unwrap_or(bound.port())),
            None if bound.ip().is_unspecified() => format!("{}:{}", hostname(), bound.port()),
            None => bound.to_string(),
        }
    }
}

struct ReplicaServer<'a> {
    instance: Instance<'a>,
    replica: Replica,
    candidacy: Candidacy,
    lease: Duration,
    /// What each of its listeners serves.
    served: Vec<Vec<ApiKind>>,
    ports: Ports,
}

fn listener_name(apis: &[ApiKind]) -> String {
    format!("{apis:?}")
}

pub async fn run(
    config: &Config,
    own: &ReplicaConfig,
    termination: impl Future<Output = EndSignal>,
) -> anyhow::Result<()> {
    let instance = Instance::claim(config).await?;
    let Database::Postgres(url) = &instance.storage.database else {
        return Err(usage_error("--replica-address needs a postgres:// URL as --database"));
    };
    let Some(bucket) = &instance.stores.bucket else {
        return Err(usage_error("--replica-address needs an s3:// URL as --blob-store"));
    };
    let shared_settings = format!("{} {}", instance.security.fingerprint(), bucket.url());
    let port = listeners::bind_one(listeners::resolve(&own.address, &own.address)?)?;
    let address = own.advertise(port.local_addr()?);
    let options = ReplicaOptions {
        name: format!("{} ({address})", hostname()),
        address,
        lease: own.lease,
        fingerprint: hex::encode(&digest(shared_settings.as_bytes())[..4]),
    };
    tracing::info!("joining as replica {}", options.name);
    let (replica, candidacy) =
        replica::join(url, options).await.context("cannot open the database")?;

    let stop = CancellationToken::new();
    let connections = Some(Arc::new(Semaphore::new(config.max_connections as usize)));
    let listener = ListenerConfig { tls: Some(replica.tls()), connections };
    tokio::spawn(listener.serve(port, replica.port(), stop.clone()));
    let listeners = listeners::bind(&config.addresses, config.apps.isolation)?;
    let served = listeners.iter().map(|listener| listener.apis.clone()).collect();
    let ports = apis::ports(&listeners);
    instance.serve(listeners, &stop, |apis| {
        let id = apis.contains(&ApiKind::Control).then(|| instance.id.clone());
        replica.gateway(listener_name(apis), health::of_replica(replica.clone(), id))
    })?;

    let server = ReplicaServer { instance, replica, candidacy, lease: own.lease, served, ports };
    let termination = async {
        let signal = termination.await;
        tracing::info!("leaving on {signal}");
        server.replica.leave();
        signal
    };
    server.take_turns(termination).await;
    sleep(own.drain).await;
    stop.cancel();
    let _ = fs::remove_file(ServerFile::path(&server.instance.storage.dir));
    Ok(())
}

impl ReplicaServer<'_> {
    /// Returns after `termination`, once another replica is free to own the state.
    async fn take_turns(&self, termination: impl Future<Output = EndSignal>) {
        let mut termination = pin!(termination);
        let mut rest = Duration::ZERO;
        loop {
            let term = tokio::select! {
                biased;
                _ = &mut termination => return,
                term = self.stand(rest) => term,
            };
            let begun = tokio::select! {
                _ = &mut termination => return term.resign().await,
                () = term.lost() => continue,
                begun = self.begin(&term) => begun,
            };
            let mut ownership = match begun {
                Ok(ownership) => ownership,
                Err(error) => {
                    tracing::error!("cannot take over: {error:#}");
                    // The trouble may be this replica's alone, so the others get the next try.
                    rest = self.lease / 2;
                    continue;
                }
            };
            rest = Duration::ZERO;
            let signal = tokio::select! {
                signal = &mut termination => Some(signal),
                () = term.lost() => None,
                _ = ownership.deposed() => None,
            };
            // The next owner is another replica, which cannot adopt the ServerApps of this one.
            let cause = signal.map_or("it is no longer the owner", Into::into);
            ownership.stop_launching(cause, Shutdown::Final(cause.to_owned())).await;
            term.stop_serving();
            sleep(LAST_CALLS).await;
            ownership.close().await;
            term.resign().await;
            if signal.is_some() {
                return;
            }
        }
    }

    /// Waits for the lease.
    async fn stand(&self, rest: Duration) -> Term {
        sleep(rest).await;
        let mut winning = pin!(self.candidacy.win());
        tokio::select! {
            term = &mut winning => return term,
            () = self.replica.following() => launcher::abandon_apps(&self.instance.storage.dir),
        }
        winning.await
    }

    async fn begin(&self, term: &Term) -> anyhow::Result<Ownership> {
        let Self { instance, .. } = self;
        let mut role = format!("as the owner of generation {}", term.generation);
        if let Some(name) = &term.predecessor {
            role += &format!(", since the lease of replica {name} ran out");
        }
        let (coordinator, committer) = ownership::load(instance, term.writer().await?).await?;
        let ownership = Ownership::begin(instance, coordinator, committer, &role).await?;
        let routers = self.served.iter().map(|served| {
            (
                listener_name(served),
                instance.router(&ownership.coordinator, served, self.ports.clone()),
            )
        });
        term.serve(routers.collect());
        Ok(ownership)
    }
}
