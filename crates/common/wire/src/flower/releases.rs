//! Which Flower releases are served, and what a call shows of its caller's.

use std::str::FromStr;

use http::HeaderMap;

use crate::{Fault, FaultKind};

pub const SERVED: &str = "Umbel serves flwr 1.21 to 1.42";
/// Sent from 1.30 on.
const VERSION_HEADER: &str = "flwr-package-version";

/// The N of flwr 1.N. Patch releases do not change the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32);

impl FromStr for Release {
    type Err = &'static str;

    fn from_str(version: &str) -> Result<Self, Self::Err> {
        let minor =
            version.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok());
        minor.map(Self).ok_or("give a release of flwr, such as 1.23")
    }
}

/// How a `flwr` command reads lists of nodes and federations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listings {
    EarlierNodes,
    EarlierFederations,
    Current,
}

impl Release {
    pub fn listings(self) -> Listings {
        match self.0 {
            23 => Listings::EarlierNodes,
            24..=26 => Listings::EarlierFederations,
            _ => Listings::Current,
        }
    }

    pub fn of_caller(headers: &HeaderMap) -> Option<Self> {
        version(headers)?.parse().ok()
    }
}

pub fn is_version(text: &str) -> bool {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".+- ".contains(&byte));
    is_plain && (1..=40).contains(&text.len())
}

fn version(headers: &HeaderMap) -> Option<&str> {
    headers.get(VERSION_HEADER)?.to_str().ok().filter(|text| is_version(text))
}

/// The call with which a SuperNode joins.
#[derive(Clone, Copy, Debug)]
pub enum Greeting {
    Create,
    Activate,
}

/// A SuperNode's release as far as it can be known.
pub fn of_node(greeting: Greeting, headers: &HeaderMap) -> &str {
    version(headers).unwrap_or(match greeting {
        Greeting::Create => "1.22 or older",
        Greeting::Activate => "1.23 to 1.29",
    })
}

pub fn too_old(what: &str) -> String {
    format!("this {what} is too old: {SERVED}")
}

/// A SuperNode of 1.19 makes the same calls as a later one, until it fails to read a message.
pub fn leaving_at_once() -> String {
    format!("on taking a message, as flwr 1.19 does; {SERVED}")
}

/// Why there is no handler for a call.
pub fn unserved(path: &str) -> Fault {
    let transport = |name| {
        format!(
            "the {name} transport is not supported: start the SuperNode without --{name}. {SERVED} over gRPC and HTTP"
        )
    };
    let text = match path.trim_start_matches("/flwr.proto.").split_once('/') {
        // These commands print the text of no other status.
        Some(("Exec", _)) => return Fault::new(FaultKind::Forbidden, too_old("flwr command")),
        Some(("ServerAppIo", "PullServerAppInputs")) => too_old("ServerApp"),
        Some(("SimulationIo", _)) => "simulations need flwr 1.28 or newer".to_owned(),
        Some(("GrpcAdapter", _)) => transport("grpc-adapter"),
        _ if path.starts_with("/api/v0/fleet/") => transport("rest"),
        _ => format!("{path} is not supported by Umbel, or not served on this port. {SERVED}"),
    };
    Fault::new(FaultKind::Unsupported, text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_known_by_its_header_or_else_by_its_greeting() {
        let mut headers = HeaderMap::new();
        assert_eq!(of_node(Greeting::Activate, &headers), "1.23 to 1.29");
        headers.insert(VERSION_HEADER, "1.43.0.dev20261026".parse().unwrap());
        assert_eq!(of_node(Greeting::Activate, &headers), "1.43.0.dev20261026");
        assert_eq!(Release::of_caller(&headers), Some(Release(43)));
        headers.insert(VERSION_HEADER, "<script>".parse().unwrap());
        assert_eq!(of_node(Greeting::Create, &headers), "1.22 or older");
    }
}
