//! `umbel serve --replica-address`: follows the owner, and owns the state in its turn.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use http::uri::Authority;
use tokio::{sync::Semaphore, time::sleep};
use tokio_util::sync::CancellationToken;
use umbel_host::hostname;
use umbel_net::Door;
use umbel_server::{
    launcher::Shutdown,
    replica::{Mandate, Options, Replica},
};
use umbel_store::Database;
use umbel_wire::flower::object::digest;

use super::{
    Flags, Site,
    apis::Apis,
    health,
    listeners::{
        Api, {self},
    },
    probe::{
        Ports, {self},
    },
    tenure::{
        Tenure, {self},
    },
};
use crate::{durations::duration, exit::Status, server_file::ServerFile};

/// For calls that were let in just before a hand-over to reach the last commit.
const LAST_CALLS: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct ReplicaFlags {
    /// Run as one of several servers on a Postgres database, and listen for the others here
    #[arg(long, env = "UMBEL_REPLICA_ADDRESS", value_name = "HOST:PORT")]
    pub replica_address: Option<String>,
    /// Where the others reach that listener [default: its address, or this host's name for a wildcard]
    #[arg(long, env = "UMBEL_ADVERTISE_ADDRESS", value_name = "HOST[:PORT]", requires = "replica_address", value_parser = advertised)]
    advertise_address: Option<Authority>,
    /// Another replica takes over once the owner has been silent for this long
    #[arg(long, env = "UMBEL_LEASE", value_name = "TIME", default_value = "5s", value_parser = lease)]
    lease: Duration,
    /// How long a replica still passes calls on after SIGTERM, while /health fails
    #[arg(long, env = "UMBEL_DRAIN", value_name = "TIME", default_value = "5s", value_parser = duration)]
    drain: Duration,
}

fn advertised(text: &str) -> Result<Authority, &'static str> {
    let parsed: Result<Authority, _> = match text.parse() {
        Ok(IpAddr::V6(bare)) => format!("[{bare}]").parse(),
        _ => text.parse(),
    };
    let is_plain = |given: &Authority| {
        let port = given.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
        !given.host().is_empty() && given.as_str() == format!("{}{port}", given.host())
    };
    parsed.ok().filter(is_plain).ok_or("give a host name or an IP address, with or without a port")
}

fn lease(text: &str) -> Result<Duration, String> {
    let is_long_enough = |&lease: &Duration| lease >= Duration::from_secs(1);
    Some(duration(text)?).filter(is_long_enough).ok_or_else(|| "give at least 1s".to_owned())
}

impl ReplicaFlags {
    fn advertise(&self, bound: SocketAddr) -> String {
        match &self.advertise_address {
            Some(given) => format!("{}:{}", given.host(), given.port_u16().unwrap_or(bound.port())),
            None if bound.ip().is_unspecified() => format!("{}:{}", hostname(), bound.port()),
            None => bound.to_string(),
        }
    }
}

struct Member<'a> {
    site: Site<'a>,
    replica: Replica,
    /// What each of its listeners serves.
    served: Vec<Vec<Api>>,
    ports: Ports,
}

fn listener_name(apis: &[Api]) -> String {
    format!("{apis:?}")
}

pub async fn run(
    flags: &Flags,
    address: &str,
    termination: impl Future<Output = &'static str>,
) -> anyhow::Result<()> {
    let site = Site::claim(flags).await?;
    let Database::Postgres(url) = &site.storage.database else {
        return Err(
            Status::Usage.because("--replica-address needs a postgres:// URL as --database")
        );
    };
    let Some(bucket) = &site.stores.bucket else {
        return Err(Status::Usage.because("--replica-address needs an s3:// URL as --blob-store"));
    };
    let terms = format!("{} {}", site.security.terms(), bucket.url());
    let port = listeners::bind_one(listeners::resolve(address, address)?)?;
    let address = flags.replica.advertise(port.local_addr()?);
    let options = Options {
        name: format!("{} ({address})", hostname()),
        address,
        lease: flags.replica.lease,
        fingerprint: hex::encode(&digest(terms.as_bytes())[..4]),
    };
    tracing::info!("joining as replica {}", options.name);
    let replica = Replica::join(url, options).await.context("cannot open the database")?;

    let stop = CancellationToken::new();
    let connections = Some(Arc::new(Semaphore::new(flags.limits.max_connections as usize)));
    let door = Door { tls: Some(replica.tls()), connections };
    tokio::spawn(door.serve(port, replica.port(), stop.clone()));
    let listeners = listeners::bind(&flags.addresses, flags.isolation)?;
    let served = listeners.iter().map(|listener| listener.apis.clone()).collect();
    let ports = probe::ports(&listeners);
    site.serve(listeners, &stop, |apis| {
        let instance = apis.contains(&Api::Control).then(|| site.instance.clone());
        replica.gateway(listener_name(apis), health::of_replica(replica.clone(), instance))
    })?;

    let member = Member { site, replica, served, ports };
    let termination = async {
        let signal = termination.await;
        tracing::info!("leaving on {signal}");
        member.replica.leave();
        signal
    };
    member.take_turns(termination).await;
    sleep(flags.replica.drain).await;
    stop.cancel();
    let _ = fs::remove_file(ServerFile::path(&member.site.storage.dir));
    Ok(())
}

impl Member<'_> {
    /// Returns after `termination`, once another replica is free to own the state.
    async fn take_turns(&self, termination: impl Future<Output = &'static str>) {
        let mut termination = pin!(termination);
        let mut rest = Duration::ZERO;
        loop {
            let mandate = tokio::select! {
                biased;
                _ = &mut termination => return,
                mandate = self.stand(rest) => mandate,
            };
            let begun = tokio::select! {
                _ = &mut termination => return mandate.resign().await,
                () = mandate.lost() => continue,
                begun = self.begin(&mandate) => begun,
            };
            let mut tenure = match begun {
                Ok(tenure) => tenure,
                Err(error) => {
                    tracing::error!("cannot take over: {error:#}");
                    // The trouble may be this replica's alone, so the others get the next try.
                    rest = self.site.flags.replica.lease / 2;
                    continue;
                }
            };
            rest = Duration::ZERO;
            let signal = tokio::select! {
                signal = &mut termination => Some(signal),
                () = mandate.lost() => None,
                _ = tenure.deposed() => None,
            };
            // The next owner is another replica, which cannot adopt the ServerApps of this one.
            let cause = signal.unwrap_or("it is no longer the owner");
            tenure.stop_launching(cause, Shutdown::Final(cause.to_owned())).await;
            mandate.stop_serving();
            sleep(LAST_CALLS).await;
            tenure.close().await;
            mandate.resign().await;
            if signal.is_some() {
                return;
            }
        }
    }

    /// Waits for the lease.
    async fn stand(&self, rest: Duration) -> Mandate {
        sleep(rest).await;
        let mut winning = pin!(self.replica.win());
        tokio::select! {
            mandate = &mut winning => return mandate,
            () = self.replica.following() => umbel_server::launcher::abandon_apps(&self.site.storage.dir),
        }
        winning.await
    }

    async fn begin(&self, mandate: &Mandate) -> anyhow::Result<Tenure> {
        let Self { site, .. } = self;
        let mut role = format!("as the owner of generation {}", mandate.generation);
        if let Some(name) = &mandate.predecessor {
            role += &format!(", since the lease of replica {name} ran out");
        }
        let loaded = tenure::load(site, mandate.writer().await?).await?;
        let tenure = Tenure::begin(site, loaded, &role).await?;
        let apis = Apis { site, coordinator: &tenure.coordinator };
        let routers = self
            .served
            .iter()
            .map(|served| (listener_name(served), apis.router(served, self.ports.clone())));
        mandate.serve(routers.collect());
        Ok(tenure)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn advertised_by(bound: &str, flag: &str) -> Option<String> {
        let words = format!("serve --replica-address {bound} {flag}");
        let flags = Flags::try_parse_from(words.split_whitespace()).ok()?;
        Some(flags.replica.advertise(bound.parse().unwrap()))
    }

    #[test]
    fn the_others_are_told_an_address_that_they_can_dial() {
        assert_eq!(advertised_by("10.0.0.1:7", "").unwrap(), "10.0.0.1:7");
        assert_eq!(advertised_by("[::]:7", "").unwrap(), format!("{}:7", hostname()));
        let given = |text| advertised_by("0.0.0.0:7", &format!("--advertise-address {text}"));
        assert_eq!(given("a.example").unwrap(), "a.example:7");
        assert_eq!(given("a.example:8").unwrap(), "a.example:8");
        assert_eq!(given("fd00::1").unwrap(), "[fd00::1]:7");
        assert_eq!(given("[fd00::1]:8").unwrap(), "[fd00::1]:8");
        for bad in ["http://a", "a:99999", "me@a", ":8"] {
            assert_eq!(given(bad), None, "{bad}");
        }
    }
}
