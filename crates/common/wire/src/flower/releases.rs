//! What Umbel knows about Flower's releases. The facts are in `releases.csv`, one row for each.

use std::{str::FromStr, sync::LazyLock};

use http::HeaderMap;
use serde::Deserialize;

use crate::{Fault, FaultKind};

static TABLE: LazyLock<Vec<Facts>> = LazyLock::new(|| {
    let rows = csv::Reader::from_reader(&include_bytes!("releases.csv")[..]).into_deserialize();
    rows.collect::<Result<_, _>>().expect("a test reads the table")
});
/// Sent from 1.30 on.
const VERSION_HEADER: &str = "flwr-package-version";

/// The N of flwr 1.N. Patch releases do not change the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
#[display("1.{_0}")]
pub struct Release(pub u32);

impl TryFrom<String> for Release {
    type Error = &'static str;

    fn try_from(version: String) -> Result<Self, Self::Error> {
        version.parse()
    }
}

impl FromStr for Release {
    type Err = &'static str;

    fn from_str(version: &str) -> Result<Self, Self::Err> {
        let minor =
            version.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok());
        minor.map(Self).ok_or("give a release of flwr, such as 1.23")
    }
}

/// One row of the table.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Facts {
    /// `scripts/matrix` installs the exact version that the row names.
    #[serde(rename = "version")]
    pub release: Release,
    pub support: Support,
    pub listings: Listings,
    /// The flag that tells `flwr-serverapp` and `flwr-simulation` where the server is.
    pub server_app_address_flag: String,
    /// Whether those two take their token from a file.
    pub token_file: bool,
    pub installs_dependencies: DependencyInstallation,
    /// Whether `flwr-simulation` makes the same calls as a ServerApp, and so can be served.
    pub simulates: bool,
    /// The flag that tells `flower-supernode` where to serve its ClientApps.
    pub supernode_api_flag: String,
    /// Whether `XDG_DATA_HOME` moves the folder in which apps are installed.
    pub follows_xdg: bool,
    /// Whether a ServerApp asks for replies in the newer field, where no ids means all of them.
    pub pulls_by_list: bool,
    /// The ports that `flower-superlink` opens by default. The first three are for gRPC.
    pub runtime_port: Option<u16>,
    pub fleet_port: Option<u16>,
    pub control_port: Option<u16>,
    pub http_port: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Support {
    Tested,
    /// Known only from nightly builds.
    Provisional,
}

/// When a ServerApp installs the dependencies that its app declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DependencyInstallation {
    Never,
    IfAsked,
    ByDefault,
}

/// How a `flwr` command reads lists of nodes and federations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Listings {
    EarlierNodes,
    EarlierFederations,
    Current,
}

impl Release {
    /// Umbel's runner also takes some releases whose own programs are too old to be served.
    pub const OLDEST_ON_RUNNER: Self = Self(18);
    /// Of a script that calls `start_simulation`.
    pub const OLDEST_FOR_SCRIPTS: Self = Self(3);

    pub fn oldest() -> Self {
        TABLE[0].release
    }

    pub fn newest_tested() -> Self {
        TABLE.iter().rfind(|row| row.support == Support::Tested).unwrap_or(&TABLE[0]).release
    }

    pub fn newest_known() -> Self {
        TABLE[TABLE.len() - 1].release
    }

    /// A release outside the table is treated like the nearest row.
    pub fn facts(self) -> &'static Facts {
        TABLE.iter().rfind(|row| row.release <= self).unwrap_or(&TABLE[0])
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
pub enum JoinCall {
    Create,
    Activate,
}

/// A SuperNode's release as far as it can be known.
pub fn of_node(call: JoinCall, headers: &HeaderMap) -> &str {
    version(headers).unwrap_or(match call {
        JoinCall::Create => "1.22 or older",
        JoinCall::Activate => "1.23 to 1.29",
    })
}

/// The sentence that names the range of releases.
pub fn served() -> String {
    format!("Umbel serves flwr {} to {}", Release::oldest(), Release::newest_tested())
}

pub fn simulations_need() -> String {
    let first = TABLE.iter().find(|row| row.simulates).unwrap_or(&TABLE[0]);
    format!("simulations need flwr {} or newer", first.release)
}

pub fn too_old(what: &str) -> String {
    format!("this {what} is too old: {}", served())
}

/// A SuperNode of 1.19 makes the same calls as a later one, until it fails to read a message.
pub fn leaving_at_once() -> String {
    format!("on taking a message, as flwr 1.19 does; {}", served())
}

/// Why there is no handler for a call.
pub fn unserved(path: &str) -> Fault {
    let transport = |name| {
        format!(
            "the {name} transport is not supported: start the SuperNode without --{name}. {} over gRPC and HTTP",
            served()
        )
    };
    let text = match path.trim_start_matches("/flwr.proto.").split_once('/') {
        // These commands print the text of no other status.
        Some(("Exec", _)) => return Fault::new(FaultKind::Forbidden, too_old("flwr command")),
        Some(("ServerAppIo", "PullServerAppInputs")) => too_old("ServerApp"),
        Some(("SimulationIo", _)) => simulations_need(),
        Some(("GrpcAdapter", _)) => transport("grpc-adapter"),
        _ if path.starts_with("/api/v0/fleet/") => transport("rest"),
        _ => format!("{path} is not supported by Umbel, or not served on this port. {}", served()),
    };
    Fault::new(FaultKind::Unsupported, text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_has_each_release_once_and_in_order() {
        assert!(TABLE.windows(2).all(|pair| pair[0].release.0 + 1 == pair[1].release.0));
        assert!(TABLE.iter().all(|row| row.release.facts().release == row.release));
    }

    #[test]
    fn a_release_outside_the_table_is_treated_like_the_nearest_row() {
        assert_eq!(Release(0).facts().release, Release::oldest());
        assert_eq!(Release(9000).facts().release, Release::newest_known());
    }

    #[test]
    fn a_node_is_known_by_its_header_or_else_by_its_first_call() {
        let mut headers = HeaderMap::new();
        assert_eq!(of_node(JoinCall::Activate, &headers), "1.23 to 1.29");
        headers.insert(VERSION_HEADER, "1.43.0.dev20261026".parse().unwrap());
        assert_eq!(of_node(JoinCall::Activate, &headers), "1.43.0.dev20261026");
        assert_eq!(Release::of_caller(&headers), Some(Release(43)));
        headers.insert(VERSION_HEADER, "<script>".parse().unwrap());
        assert_eq!(of_node(JoinCall::Create, &headers), "1.22 or older");
    }
}
