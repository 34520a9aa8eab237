//! The flags of `umbel serve` that mean something here.

use crate::runner_flag;
use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};
use umbel_client::{DatabasePassword, job::ServerSetup, usage};
use umbel_host::python::runner::Runner;
use umbel_run_state::Engine;

use bytesize::ByteSize;
use clap::{CommandFactory, FromArgMatches, builder::FalseyValueParser};
use umbel_host::python::{
    environments::{AppEnv, AppEnvs},
    flwr::Installation,
};
use umbel_run_state::{Limits, Settings, Timeout};
use umbel_server::config::{AddressConfig, AppConfig, Config, Isolation, Purpose, StoreConfig};
use umbel_wire::flower::releases::Release;

use super::{replica_flags::ReplicaFlags, security_flags::SecurityFlags, stock_flags::StockFlags};
use crate::{
    durations::{deadline, duration},
    logging::{self, LogFormat},
};

/// Where these flags are set through variables, they are meant for a standing server. With its
/// database, a job's server would take over that one's queue.
const NOT_FOR_JOBS: [&str; 4] = ["database", "admin_token_file", "health", "retention"];

#[derive(clap::Parser)]
#[command(args_override_self = true)]
pub struct Flags {
    /// The state directory [default: .umbel]
    #[arg(long, env = "UMBEL_DIR")]
    pub dir: Option<PathBuf>,
    /// A SQLite path, a postgres:// URL, or :flwr-in-memory: to keep nothing [default: DIR/umbel.db]
    #[arg(long, env = "UMBEL_DATABASE", hide_env_values = true)]
    pub database: Option<String>,
    #[command(flatten)]
    pub password: DatabasePassword,
    /// Remove runs, with their logs, outputs and FABs, and events once they are this old, such as 90d
    #[arg(long, env = "UMBEL_RETENTION", value_name = "LIMIT", default_value = "off", value_parser = deadline)]
    pub retention: Timeout,
    /// How the links of `flwr pull` start, behind a proxy [default: the address that was dialled]
    #[arg(long, env = "UMBEL_PUBLIC_URL", value_name = "URL", value_parser = web_url)]
    pub public_url: Option<String>,
    /// Who starts ServerApps: this server, or an `umbel executor` or flower-superexec that you run
    #[arg(long, value_enum, default_value_t = Isolation::Subprocess)]
    isolation: Isolation,
    /// Make every run a simulation, which needs no nodes
    #[arg(long)]
    pub simulation: bool,
    /// What plays the nodes of a simulation that does not say [default: umbel, or ray with --runner stock]
    #[arg(long, env = "UMBEL_ENGINE", value_parser = runner_flag::engine_parser())]
    engine: Option<Engine>,

    /// The release of the flwr commands that do not tell theirs (before 1.30), for their lists of
    /// nodes and federations [default: the flwr on PATH]
    #[arg(long, value_name = "RELEASE")]
    assume_flwr: Option<Release>,
    /// Keep none of the metrics that pass through in replies
    #[arg(long)]
    no_record_metrics: bool,
    /// Under another job, the runs that this one leaves unfinished fail as interrupted
    #[arg(long, hide = true, env = "SLURM_JOB_ID")]
    job_id: Option<String>,
    /// A requeued job keeps its id, and its script starts from the top
    #[arg(long, hide = true, env = "SLURM_RESTART_COUNT")]
    job_restarts: Option<String>,
    /// Also append the server's log to this file
    #[arg(long, value_name = "FILE")]
    pub log_file: Option<PathBuf>,
    /// Write the server's log as text, or as one JSON object on each line
    #[arg(long, env = "UMBEL_LOG_FORMAT", value_enum, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,

    /// Set when the binary is started as flower-superlink
    #[arg(long, hide = true)]
    pub as_superlink: bool,

    #[command(
        flatten,
        next_help_heading = "Addresses (with no port named: 8000 and 9091-9093; port 0 picks one)"
    )]
    pub addresses: AddressConfig,
    #[command(
        flatten,
        next_help_heading = "Deadlines and waits (90, 500ms, 5m; a LIMIT may be `off`)"
    )]
    pub timing: Timing,
    #[command(flatten, next_help_heading = "ServerApps that Umbel starts")]
    pub apps: AppFlags,

    #[command(flatten, next_help_heading = "Security")]
    pub security: SecurityFlags,
    #[command(flatten, next_help_heading = "Limits")]
    pub limits: LimitFlags,
    #[command(flatten, next_help_heading = "Failover")]
    pub replica: ReplicaFlags,
    #[command(flatten)]
    pub stores: StoreConfig,
    #[command(flatten)]
    pub stock: StockFlags,
}

fn existing(text: &str) -> std::io::Result<PathBuf> {
    std::fs::canonicalize(text)
}

fn web_url(text: &str) -> Result<String, &'static str> {
    let url = url::Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.map(String::from).ok_or("give a URL such as https://umbel.example.org")
}

#[derive(clap::Args)]
pub struct AppFlags {
    /// What calls ServerApps; fresh and warm do so in the same way
    #[arg(long, default_value = "fresh", value_parser = runner_flag::parser())]
    runner: Runner,
    /// A Python environment that runs may ask for by name, or be given for their app's flwr
    /// requirement; may be repeated [default: the one on PATH, called `default`]
    #[arg(long, value_name = "NAME=PATH")]
    app_env: Vec<AppEnv>,

    /// A file or folder that the ServerApps of accounts other than admins may read; may be repeated
    #[arg(long, value_name = "PATH", value_parser = existing)]
    pub app_readable: Vec<PathBuf>,

    /// One that they may also write to, and so share; may be repeated
    #[arg(long, value_name = "PATH", value_parser = existing)]
    pub app_writable: Vec<PathBuf>,

    /// Keep ServerApps from installing the dependencies that their apps declare
    #[arg(long, env = "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION", value_parser = FalseyValueParser::new())]
    disable_runtime_dependency_installation: bool,

    /// Let them, in the releases of flwr that do not by default
    #[arg(long)]
    allow_runtime_dependency_installation: bool,
}

#[derive(clap::Args)]
pub struct LimitFlags {
    /// Past this many, a connection is told to retry
    #[arg(long, value_name = "N", default_value_t = 50_000)]
    pub max_connections: u32,
    /// Past this many nodes, a new key is refused
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    max_nodes: usize,
    /// Past this, the rest of what a run's ServerApp prints is dropped
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    max_log_bytes: ByteSize,
    /// Past this, for the messages of all runs together, an upload is refused and its message fails
    #[arg(long, value_name = "SIZE", default_value = "1TiB")]
    max_object_bytes: ByteSize,
}

#[derive(clap::Args)]
pub struct Timing {
    /// A node that makes no call for this long is offline [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    node_timeout: Option<Duration>,
    /// The same, once its connection was seen to close [default: 15s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    disconnect_grace: Option<Duration>,
    /// How long a run waits for a native node that has gone silent, beyond the time that the node
    /// had worked on its message [default: 10m, or off if one of those two is set]
    #[arg(long, value_name = "LIMIT", value_parser = deadline)]
    outage_grace: Option<Timeout>,
    /// An idle node that sends heartbeats and does not pull for this long is stalled
    #[arg(long, value_name = "LIMIT", default_value = "60s", value_parser = deadline)]
    pull_timeout: Timeout,
    /// How long new runs wait for a node that is not yet free of a finished run
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    linger_timeout: Duration,
    /// Fail a run that no SuperExec claims
    #[arg(long, value_name = "LIMIT", default_value = "1h", value_parser = deadline)]
    claim_timeout: Timeout,
    /// Fail a run whose ServerApp never calls in
    #[arg(long, value_name = "LIMIT", default_value = "5m", value_parser = deadline)]
    start_timeout: Timeout,
    /// Fail a run whose ServerApp goes silent
    #[arg(long, value_name = "LIMIT", default_value = "2m", value_parser = deadline)]
    app_timeout: Timeout,
    /// Answer with an error for a free node that does not take its message
    #[arg(long, value_name = "LIMIT", default_value = "5m", value_parser = deadline)]
    take_timeout: Timeout,
    /// Answer with an error for a node that took a message and does not reply, and call it stalled
    #[arg(long, value_name = "LIMIT", default_value = "off", value_parser = deadline)]
    answer_timeout: Timeout,
    /// The least time that nodes and ServerApps get to find a restarted server
    #[arg(long, value_name = "TIME", default_value = "3m", value_parser = duration)]
    restart_grace: Duration,
    /// How long a launched ServerApp waits for a server that has gone [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    orphan_timeout: Option<Duration>,
    /// Tell of a wait in the run's log and details once it is this old
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    report_after: Duration,
    /// Hold a stock ServerApp's pull this long for missing replies, such as 6s. That spares it
    /// sleeps, and makes its timeouts late
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = duration)]
    reply_hold: Duration,
}

impl Flags {
    fn engine(&self) -> Engine {
        self.engine.unwrap_or(if self.apps.runner == Runner::Stock {
            Engine::Ray
        } else {
            Engine::Umbel
        })
    }

    /// What the user has asked of a job's server, through `--serve-arg` and through variables.
    pub fn for_job(words: &[OsString]) -> anyhow::Result<ServerSetup> {
        let command = NOT_FOR_JOBS
            .into_iter()
            .fold(Self::command(), |command, flag| command.mut_arg(flag, |flag| flag.env(None)));
        let matches = command.no_binary_name(true).try_get_matches_from(words);
        let flags =
            matches.and_then(|matches| Self::from_arg_matches(&matches)).map_err(|error| {
                let text = error.to_string();
                let first = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
                usage(format!("a flag for the server: {first}"))
            })?;
        if flags.security.no_auth {
            return Err(usage("a flag for the server: a job's server cannot do without accounts"));
        }
        let format = flags.log_format;
        let start_log =
            Box::new(move |file: &Path| logging::start(logging::Stderr::Quiet, Some(file), format));
        Ok(ServerSetup { config: flags.into(), start_log })
    }

    fn settings(&self) -> Settings {
        let Self { timing, limits, .. } = self;
        let restart = self.job_restarts.as_ref().map(|count| format!(" (restart {count})"));
        let usual = Settings::default();
        let has_own_deadline = timing.node_timeout.or(timing.disconnect_grace).is_some();
        Settings {
            node_auth: false,
            record_metrics: !self.no_record_metrics,
            simulation: self.simulation,
            engine: self.engine(),
            job_nodes: None,
            job: self
                .job_id
                .as_ref()
                .map(|id| format!("SLURM job {id}{}", restart.unwrap_or_default())),
            limits: Limits {
                nodes: limits.max_nodes,
                log_bytes: limits.max_log_bytes.0,
                object_bytes: limits.max_object_bytes.0,
            },
            node_timeout: timing.node_timeout.unwrap_or(usual.node_timeout),
            disconnect_grace: timing.disconnect_grace.unwrap_or(usual.disconnect_grace),
            outage_grace: (timing.outage_grace)
                .map_or(usual.outage_grace.filter(|_| !has_own_deadline), |limit| limit.0),
            pull_timeout: timing.pull_timeout.0,
            linger_timeout: timing.linger_timeout,
            claim_timeout: timing.claim_timeout.0,
            start_timeout: timing.start_timeout.0,
            app_timeout: timing.app_timeout.0,
            take_timeout: timing.take_timeout.0,
            answer_timeout: timing.answer_timeout.0,
            restart_grace: timing.restart_grace,
            report_after: timing.report_after,
            reply_hold: timing.reply_hold,
        }
    }
}

impl From<Flags> for Config {
    fn from(flags: Flags) -> Self {
        let settings = flags.settings();
        let Flags { addresses, apps, .. } = flags;
        Self {
            purpose: if flags.as_superlink { Purpose::SuperLink } else { Purpose::Standing },
            dir: flags.dir.unwrap_or(".umbel".into()),
            database: flags.database,
            database_password_file: flags.password.database_password_file,
            retention: flags.retention.0,
            public_url: flags.public_url,
            assumed_release: flags.assume_flwr,
            max_connections: flags.limits.max_connections,
            log_file: flags.log_file,
            settings,
            addresses,
            apps: AppConfig {
                isolation: flags.isolation,
                environments: AppEnvs(apps.app_env),
                runner: apps.runner,
                installation: match apps.allow_runtime_dependency_installation {
                    _ if apps.disable_runtime_dependency_installation => Installation::Never,
                    true => Installation::Always,
                    false => Installation::AsStock,
                },
                readable: apps.app_readable,
                writable: apps.app_writable,
                orphan_timeout: flags.timing.orphan_timeout,
            },
            security: flags.security.into(),
            stores: flags.stores,
            replica: flags.replica.config(),
            relay: Default::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn the_defaults_are_those_that_the_rules_are_tested_with() {
        assert_eq!(Flags::parse_from(["serve"]).settings(), Settings::default());
    }
}
