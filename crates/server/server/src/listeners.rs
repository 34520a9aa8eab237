//! Which API is served at which address.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::Context;
use tokio::net::TcpListener;
use umbel_host::usage_error;
use umbel_wire::flower::releases::Release;

use crate::{
    config::{AddressConfig, Isolation},
    state_dir::server_file::Addresses,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum ApiKind {
    Fleet,
    Control,
    Runtime,
    Health,
}

pub struct Listener {
    pub socket: TcpListener,
    pub address: SocketAddr,
    pub apis: Vec<ApiKind>,
}

pub fn resolve(address: impl ToSocketAddrs, shown: &str) -> anyhow::Result<SocketAddr> {
    // IPv4 first: that is what `localhost` means to most clients.
    let found = address.to_socket_addrs().map(|all| all.min_by_key(SocketAddr::is_ipv6));
    let cause = match found {
        Ok(Some(address)) => return Ok(address),
        Ok(None) => "it has no address".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(usage_error(format!("`{shown}` is not an address to listen on: {cause}")))
}

/// For each API, the address that `server.json` gives comes first.
fn plan(
    config: &AddressConfig,
    isolation: Isolation,
) -> anyhow::Result<Vec<(SocketAddr, Vec<ApiKind>)>> {
    let host = config.host.as_deref().unwrap_or("127.0.0.1").trim_matches(['[', ']']);
    let on_host = |port| resolve((host, port), host);
    // With no port named, the clients of every release find the port that they expect.
    let (oldest, newest) = (Release::oldest().facts(), Release::newest_known().facts());
    let own = [
        (ApiKind::Fleet, &config.fleet, oldest.fleet_port),
        (ApiKind::Control, &config.control, oldest.control_port),
        (ApiKind::Runtime, &config.runtime, oldest.runtime_port),
    ];
    let none_named = config.port.is_none() && own.iter().all(|(_, address, _)| address.is_none());

    let mut wanted = Vec::new();
    let named = own.iter().map(|&(api, address, _)| (api, address));
    for (api, address) in named.chain([(ApiKind::Health, &config.health)]) {
        if let Some(address) = address {
            wanted.push((resolve(address, address)?, vec![api]));
        }
    }
    if let Some(port) = config.port.or(newest.http_port.filter(|_| none_named)) {
        wanted.push((on_host(port)?, vec![ApiKind::Fleet, ApiKind::Control, ApiKind::Runtime]));
    }
    for (api, address, port) in own {
        // Launched ServerApps have listeners of their own, and an unused port could only clash.
        let is_needed = none_named || api != ApiKind::Runtime || isolation == Isolation::Process;
        if config.port.is_none()
            && address.is_none()
            && is_needed
            && let Some(port) = port
        {
            wanted.push((on_host(port)?, vec![api]));
        }
    }

    let mut merged: Vec<(SocketAddr, Vec<ApiKind>)> = Vec::new();
    for (address, apis) in wanted {
        match merged.iter_mut().find(|(other, _)| *other == address && address.port() != 0) {
            Some((_, served)) => served
                .extend(apis.into_iter().filter(|api| !served.contains(api)).collect::<Vec<_>>()),
            None => merged.push((address, apis)),
        }
    }
    Ok(merged)
}

pub fn bind_one(address: SocketAddr) -> anyhow::Result<TcpListener> {
    umbel_net::bind(address).with_context(|| format!("cannot listen on {address}"))
}

pub fn bind(config: &AddressConfig, isolation: Isolation) -> anyhow::Result<Vec<Listener>> {
    let listeners = plan(config, isolation)?.into_iter().map(|(address, apis)| {
        let socket = bind_one(address)?;
        Ok(Listener { address: socket.local_addr()?, socket, apis })
    });
    listeners.collect()
}

pub fn addresses(listeners: &[Listener]) -> Addresses {
    let of = |api| listeners.iter().find(|l| l.apis.contains(&api)).map(|l| l.address.to_string());
    Addresses {
        fleet: of(ApiKind::Fleet).unwrap_or_default(),
        control: of(ApiKind::Control).unwrap_or_default(),
        runtime: of(ApiKind::Runtime),
        health: of(ApiKind::Health),
    }
}

#[cfg(test)]
mod tests {
    use super::{ApiKind::*, Isolation::*, *};

    fn ports(config: AddressConfig, isolation: Isolation) -> Vec<(u16, Vec<ApiKind>)> {
        let plan = plan(&config, isolation).unwrap();
        plan.into_iter().map(|(address, apis)| (address.port(), apis)).collect()
    }

    #[test]
    fn with_no_port_named_every_release_finds_its_default() {
        let all = vec![Fleet, Control, Runtime];
        assert_eq!(
            ports(AddressConfig::default(), Subprocess),
            [(8000, all), (9092, vec![Fleet]), (9093, vec![Control]), (9091, vec![Runtime])]
        );
    }

    #[test]
    fn named_ports_open_no_others_but_those_that_are_needed() {
        let one = AddressConfig { port: Some(1), ..AddressConfig::default() };
        assert_eq!(ports(one, Subprocess), [(1, vec![Fleet, Control, Runtime])]);
        let fleet =
            || AddressConfig { fleet: Some("0.0.0.0:2".into()), ..AddressConfig::default() };
        assert_eq!(ports(fleet(), Subprocess), [(2, vec![Fleet]), (9093, vec![Control])]);
        assert_eq!(ports(fleet(), Process)[2], (9091, vec![Runtime]));
        let shared = AddressConfig { control: fleet().fleet, ..fleet() };
        assert_eq!(ports(shared, Subprocess), [(2, vec![Fleet, Control])]);
    }
}
