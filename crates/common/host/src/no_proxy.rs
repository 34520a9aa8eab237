//! Keeps the programs that Umbel starts from calling it through a forward proxy that they do not need.
//!
//! Clusters often set `http_proxy`, and both of Flower's transports obey it even on loopback.

use std::{
    collections::BTreeSet,
    env,
    sync::{Mutex, MutexGuard},
};

/// The addresses that this process last reached through the proxy.
fn proxied() -> MutexGuard<'static, BTreeSet<String>> {
    static PROXIED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    PROXIED.lock().expect("nothing panics under the lock")
}

/// Records how this process has reached a server, so that the programs it starts go the same way.
pub fn note_way(address: &str, is_through_proxy: bool) {
    match is_through_proxy {
        true => proxied().insert(address.to_owned()),
        false => proxied().remove(address),
    };
}

/// The variables that exempt the hosts of these `HOST:PORT` addresses, besides those exempt already.
/// An address that this process itself reaches through the proxy is left out.
pub fn variables(addresses: &[&str]) -> [(&'static str, String); 3] {
    let direct: Vec<_> = addresses.iter().copied().filter(|it| !proxied().contains(*it)).collect();
    extend(&direct, |name| env::var(name).ok())
}

fn extend(
    addresses: &[&str],
    variable: impl Fn(&str) -> Option<String>,
) -> [(&'static str, String); 3] {
    let hosts = addresses.iter().map(|&address| {
        address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
    });
    let hosts = hosts.collect::<Vec<_>>().join(",");
    let list = |names: [&str; 2]| {
        names.into_iter().find_map(|name| variable(name).filter(|list| !list.is_empty()))
    };
    let with_hosts = |list| match list {
        Some(list) if hosts.is_empty() => list,
        Some(list) => format!("{hosts},{list}"),
        None => hosts.clone(),
    };
    // Most programs take `*` for every host only if it stands alone.
    let usual = |names| match list(names) {
        Some(all) if all == "*" => all,
        other => with_hosts(other),
    };
    [
        ("no_proxy", usual(["no_proxy", "NO_PROXY"])),
        ("NO_PROXY", usual(["NO_PROXY", "no_proxy"])),
        // gRPC reads this in the place of `no_proxy`, and knows no `*`.
        ("no_grpc_proxy", with_hosts(list(["no_grpc_proxy", "no_proxy"]))),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lists(address: &str, set: &[(&str, &str)]) -> [String; 3] {
        let variable = |name: &str| Some(set.iter().find(|pair| pair.0 == name)?.1.to_owned());
        extend(&[address], variable).map(|(_, list)| list)
    }

    #[test]
    fn the_host_is_added_to_what_is_exempt_from_the_proxy() {
        assert_eq!(lists("[::1]:80", &[]), ["::1", "::1", "::1"]);
        let set = [("no_proxy", ""), ("NO_PROXY", "a"), ("no_grpc_proxy", "b")];
        assert_eq!(lists("hub:80", &set), ["hub,a", "hub,a", "hub,b"]);
        assert_eq!(lists("hub:80", &[("no_proxy", "*")]), ["*", "*", "hub,*"]);
    }
}
