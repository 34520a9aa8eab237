//! Which API is served at which address.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::Context;
use tokio::net::TcpListener;

use super::flags::{AddressFlags, Isolation};
use crate::{exit::Status, server_file::Addresses};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Fleet,
    Control,
    Runtime,
    Health,
}

pub struct Listener {
    pub socket: TcpListener,
    pub address: SocketAddr,
    pub apis: Vec<Api>,
}

pub fn resolve(address: impl ToSocketAddrs, shown: &str) -> anyhow::Result<SocketAddr> {
    // IPv4 first: that is what `localhost` means to most clients.
    let found = address.to_socket_addrs().map(|all| all.min_by_key(SocketAddr::is_ipv6));
    let cause = match found {
        Ok(Some(address)) => return Ok(address),
        Ok(None) => "it has no address".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Status::Usage.because(format!("`{shown}` is not an address to listen on: {cause}")))
}

/// For each API, the address that `server.json` gives comes first.
fn plan(flags: &AddressFlags, isolation: Isolation) -> anyhow::Result<Vec<(SocketAddr, Vec<Api>)>> {
    let host = flags.host.as_deref().unwrap_or("127.0.0.1").trim_matches(['[', ']']);
    let on_host = |port| resolve((host, port), host);
    let own = [
        (Api::Fleet, &flags.fleet_api_address, 9092),
        (Api::Control, &flags.control_api_address, 9093),
        (Api::Runtime, &flags.serverappio_api_address, 9091),
    ];
    let none_named = flags.port.is_none() && own.iter().all(|(_, address, _)| address.is_none());

    let mut wanted = Vec::new();
    let named = own.iter().map(|&(api, address, _)| (api, address));
    for (api, address) in named.chain([(Api::Health, &flags.health_server_address)]) {
        if let Some(address) = address {
            wanted.push((resolve(address, address)?, vec![api]));
        }
    }
    if let Some(port) = flags.port.or(none_named.then_some(8000)) {
        wanted.push((on_host(port)?, vec![Api::Fleet, Api::Control, Api::Runtime]));
    }
    for (api, address, port) in own {
        // Launched ServerApps have listeners of their own, and an unused port could only clash.
        let is_needed = none_named || api != Api::Runtime || isolation == Isolation::Process;
        if flags.port.is_none() && address.is_none() && is_needed {
            wanted.push((on_host(port)?, vec![api]));
        }
    }

    let mut merged: Vec<(SocketAddr, Vec<Api>)> = Vec::new();
    for (address, apis) in wanted {
        match merged.iter_mut().find(|(other, _)| *other == address && address.port() != 0) {
            Some((_, served)) => served.extend(apis),
            None => merged.push((address, apis)),
        }
    }
    Ok(merged)
}

pub fn bind_one(address: SocketAddr) -> anyhow::Result<TcpListener> {
    umbel_net::bind(address).with_context(|| format!("cannot listen on {address}"))
}

pub fn bind(flags: &AddressFlags, isolation: Isolation) -> anyhow::Result<Vec<Listener>> {
    let listeners = plan(flags, isolation)?.into_iter().map(|(address, apis)| {
        let socket = bind_one(address)?;
        Ok(Listener { address: socket.local_addr()?, socket, apis })
    });
    listeners.collect()
}

pub fn addresses(listeners: &[Listener]) -> Addresses {
    let of = |api| listeners.iter().find(|l| l.apis.contains(&api)).map(|l| l.address.to_string());
    Addresses {
        fleet: of(Api::Fleet).unwrap_or_default(),
        control: of(Api::Control).unwrap_or_default(),
        runtime: of(Api::Runtime),
        health: of(Api::Health),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::{super::Flags, Api::*, *};

    fn ports(arguments: &str) -> Vec<(u16, Vec<Api>)> {
        let flags = Flags::parse_from(format!("serve {arguments}").split_whitespace());
        let plan = plan(&flags.addresses, flags.isolation).unwrap();
        plan.into_iter().map(|(address, apis)| (address.port(), apis)).collect()
    }

    #[test]
    fn with_no_port_named_every_release_finds_its_default() {
        let all = vec![Fleet, Control, Runtime];
        assert_eq!(
            ports(""),
            [(8000, all), (9092, vec![Fleet]), (9093, vec![Control]), (9091, vec![Runtime])]
        );
    }

    #[test]
    fn named_ports_open_no_others_but_those_that_are_needed() {
        assert_eq!(ports("--port 1"), [(1, vec![Fleet, Control, Runtime])]);
        let fleet = "--fleet-api-address 0.0.0.0:2";
        assert_eq!(ports(fleet), [(2, vec![Fleet]), (9093, vec![Control])]);
        assert_eq!(ports(&format!("{fleet} --isolation process"))[2], (9091, vec![Runtime]));
        assert_eq!(
            ports(&format!("{fleet} --control-api-address 0.0.0.0:2")),
            [(2, vec![Fleet, Control])]
        );
    }
}
