//! The flags of `umbel serve` for failover.

use std::{net::IpAddr, time::Duration};

use http::uri::Authority;
use umbel_server::config::ReplicaConfig;

use crate::durations::duration;

#[derive(clap::Args)]
pub struct ReplicaFlags {
    /// Run as one of several servers on a Postgres database, and listen for the others here
    #[arg(long, env = "UMBEL_REPLICA_ADDRESS", value_name = "HOST:PORT")]
    replica_address: Option<String>,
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
    pub fn config(self) -> Option<ReplicaConfig> {
        let Self { replica_address, advertise_address: advertised, lease, drain } = self;
        Some(ReplicaConfig { address: replica_address?, advertised, lease, drain })
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};
    use umbel_host::hostname;

    use super::*;

    fn advertised_by(bound: &str, flag: &str) -> Option<String> {
        let words = format!("serve --replica-address {bound} {flag}");
        let command = ReplicaFlags::augment_args(Command::new("serve"));
        let matches = command.try_get_matches_from(words.split_whitespace()).ok()?;
        Some(
            ReplicaFlags::from_arg_matches(&matches)
                .ok()?
                .config()?
                .advertise(bound.parse().unwrap()),
        )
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
