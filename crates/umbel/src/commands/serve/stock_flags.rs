//! Flags of `flower-superlink` that Umbel does not act on. Each is accepted with a warning, unless
//! ignoring it would leave the server less secure than its operator thinks.

use std::env;

use clap::{Arg, ArgAction, ArgMatches, Command, parser::ValueSource};
use umbel_client::usage;

#[derive(Clone, Copy)]
enum Treatment {
    Ignored(&'static str),
    /// Names the protection that Umbel lacks.
    Refused(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Nothing,
    Value,
}

use Takes::*;
use Treatment::*;

const OBSOLETE: Treatment = Ignored("Umbel has no use for it");
const NO_ROTATION: Treatment =
    Ignored("the log file is not rotated; use logrotate with copytruncate");
const ENTERPRISE_LOGIN: &str = "the login of Flower's closed edition (use --auth or --oidc-config)";
const ACCOUNTS: Treatment = Refused(ENTERPRISE_LOGIN);

const FLAGS: &[(&str, Takes, Treatment)] = &[
    ("simulationio-api-address", Value, OBSOLETE),
    (
        "fleet-api-type",
        Value,
        Ignored("every listener speaks grpc-rere and HTTP, and nothing else"),
    ),
    ("fleet-api-num-workers", Value, OBSOLETE),
    ("flwr-dir", Value, OBSOLETE),
    ("storage-dir", Value, Ignored("FABs are kept in the database")),
    ("executor", Value, OBSOLETE),
    ("executor-dir", Value, OBSOLETE),
    ("executor-config", Value, OBSOLETE),
    ("enable-http-api", Nothing, Ignored("every listener speaks HTTP")),
    ("disable-grpc-api", Nothing, Ignored("every listener speaks gRPC")),
    ("log-rotation-interval-hours", Value, NO_ROTATION),
    ("log-rotation-backup-count", Value, NO_ROTATION),
    ("enable-event-log", Nothing, Ignored("`umbel events` always has the events")),
    ("artifact-provider-config", Value, OBSOLETE),
    ("disable-oidc-tls-cert-verification", Nothing, OBSOLETE),
    ("auth-superlink-private-key", Value, OBSOLETE),
    ("auth-superlink-public-key", Value, OBSOLETE),
    ("user-auth-config", Value, ACCOUNTS),
    ("account-auth-config", Value, ACCOUNTS),
];

const ACCOUNT_VARIABLES: [&str; 2] = ["FLWR_ACCOUNT_AUTH_CONFIG", "FLWR_OIDC_ENABLED"];

/// Those that were given.
pub struct StockFlags(Vec<(&'static str, Treatment)>);

impl StockFlags {
    pub fn check(&self) -> anyhow::Result<()> {
        let refuse = |name: &str, protection| {
            let text = format!(
                "{name} asks for {protection}, which Umbel does not have; it will not start without"
            );
            Err(usage(text + " the protection that you asked for"))
        };
        let is_on = |name: &&str| {
            env::var(name).is_ok_and(|v| !["", "0", "false"].contains(&&*v.to_lowercase()))
        };
        if let Some(name) = ACCOUNT_VARIABLES.into_iter().find(is_on) {
            return refuse(name, ENTERPRISE_LOGIN);
        }
        for &(name, treatment) in &self.0 {
            match treatment {
                Ignored(reason) => tracing::warn!("--{name} has no effect: {reason}"),
                Refused(protection) => return refuse(&format!("--{name}"), protection),
            }
        }
        Ok(())
    }
}

impl clap::FromArgMatches for StockFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = FLAGS
            .iter()
            .filter(|(name, ..)| matches.value_source(name) == Some(ValueSource::CommandLine));
        Ok(Self(given.map(|&(name, _, treatment)| (name, treatment)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl clap::Args for StockFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.iter().map(|&(name, takes, _)| {
            let action = if takes == Value { ArgAction::Set } else { ArgAction::SetTrue };
            Arg::new(name).long(name).action(action).hide(true)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
