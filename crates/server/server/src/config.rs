//! All that a server is told at its start. `umbel serve --help` explains each setting to users.
//!
//! Where flags map one to one to settings, one type is both, and its comments are the help.

use clap::builder::BoolishValueParser;
use std::{path::PathBuf, time::Duration};
use umbel_host::python::runner::Runner;

use http::uri::Authority;
pub use umbel_fleet_api::SignatureChecks;
use umbel_host::python::{environments::AppEnvs, flwr::Installation};
use umbel_run_state::Settings;
use umbel_wire::flower::releases::Release;

pub struct Config {
    pub purpose: Purpose,
    /// The state directory, as the user named it.
    pub dir: PathBuf,
    /// A SQLite path, a Postgres URL, or a name for a database that keeps nothing.
    pub database: Option<String>,
    pub database_password_file: Option<PathBuf>,
    pub retention: Option<Duration>,
    /// How links to outputs start, behind a proxy.
    pub public_url: Option<String>,
    /// The release to assume for a `flwr` command before 1.30, which sends no version.
    pub assumed_release: Option<Release>,
    pub max_connections: u32,
    /// The file that this process logs to, which confined ServerApps must not read.
    pub log_file: Option<PathBuf>,
    /// For the rules. The server sets `node_auth` itself, from `security`.
    pub settings: Settings,
    pub addresses: AddressConfig,
    pub apps: AppConfig,
    pub security: SecurityConfig,
    pub stores: StoreConfig,
    pub replica: Option<ReplicaConfig>,
    /// What a job serves beside the Fleet API.
    pub relay: umbel_net::Router,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It was started with `umbel serve`.
    Standing,
    /// It was started as `flower-superlink`, by a script that counts on its end ending everything.
    SuperLink,
    /// It lasts as long as one `--local` or `--slurm` command.
    Job,
}

#[derive(Default, clap::Args)]
pub struct AddressConfig {
    /// The host of --port and of the default ports [default: 127.0.0.1]
    #[arg(long)]
    pub host: Option<String>,
    /// One port for all APIs
    #[arg(long)]
    pub port: Option<u16>,
    /// A listener for SuperNodes alone
    #[arg(long = "fleet-api-address", value_name = "HOST:PORT")]
    pub fleet: Option<String>,
    /// A listener for the flwr and umbel commands alone
    #[arg(long = "control-api-address", alias = "exec-api-address", value_name = "HOST:PORT")]
    pub control: Option<String>,
    /// A listener for SuperExecs and their ServerApps alone
    #[arg(long = "serverappio-api-address", value_name = "HOST:PORT")]
    pub runtime: Option<String>,
    /// A listener for health checks and /metrics alone, without accounts
    #[arg(
        long = "health-server-address",
        env = "UMBEL_HEALTH_SERVER_ADDRESS",
        value_name = "HOST:PORT"
    )]
    pub health: Option<String>,
}

/// Who starts ServerApps: Umbel, or with `Process` an `umbel executor` or a SuperExec. The names are
/// those of `flower-superlink`.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Isolation {
    Subprocess,
    Process,
}

pub struct AppConfig {
    pub isolation: Isolation,
    pub environments: AppEnvs,
    pub runner: Runner,
    pub installation: Installation,
    /// What confined ServerApps may use beyond the system and their own folders.
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// How long a ServerApp outlives its server. By default that depends on the server's purpose.
    pub orphan_timeout: Option<Duration>,
}

#[derive(Clone)]
pub struct Certificate {
    pub chain: PathBuf,
    pub key: PathBuf,
    /// The CA that signed it, for commands that find the server through its state directory.
    pub ca: Option<PathBuf>,
}

pub enum Tls {
    Off,
    /// With the certificate that `umbel init` made.
    FromStateDir,
    With(Certificate),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AccountPolicy {
    /// There are accounts if the state has had them so far, or if another setting needs them.
    AsBefore,
    Require,
    Drop,
}

pub enum NodePolicy {
    /// Nodes are authenticated if there are accounts.
    LikeAccounts,
    /// Only keys that are enrolled, or that are in this file, get in.
    Authenticate(Option<PathBuf>),
    AllowAny,
}

pub struct SecurityConfig {
    pub tls: Tls,
    /// For a listener that serves the Runtime API alone, which is otherwise without TLS.
    pub runtime_tls: Option<Certificate>,
    /// Whether that listener asks for no credential.
    pub trusts_runtime_listener: bool,
    pub accounts: AccountPolicy,
    pub admin_token_file: Option<PathBuf>,
    pub oidc_config: Option<PathBuf>,
    pub login_lifetime: Duration,
    pub nodes: NodePolicy,
    pub executor_secret_file: Option<PathBuf>,
    /// By default every call is checked, unless anyone who reaches the server may use it anyway.
    pub signature_checks: Option<SignatureChecks>,
    pub max_clock_skew: Duration,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Blobs and outputs")]
pub struct StoreConfig {
    /// s3://BUCKET/PREFIX for message blobs and run outputs, or a scratch folder for blobs alone
    #[arg(long, env = "UMBEL_BLOB_STORE", value_name = "PLACE")]
    pub blob_store: Option<String>,
    /// Such as https://s3.eu-west-1.amazonaws.com
    #[arg(long, env = "UMBEL_S3_ENDPOINT", value_name = "URL")]
    pub s3_endpoint: Option<String>,
    /// Put the bucket's name in front of the endpoint's host, and not into the path
    #[arg(long, env = "UMBEL_S3_VIRTUAL_HOSTED", value_parser = BoolishValueParser::new())]
    pub s3_virtual_hosted: bool,
    /// The region that requests are signed for [default: that of an AWS endpoint, AWS_REGION, or us-east-1]
    #[arg(long, env = "UMBEL_S3_REGION", value_name = "NAME")]
    pub s3_region: Option<String>,
    /// The access key's id
    #[arg(long, env = "UMBEL_S3_ACCESS_KEY_ID", value_name = "ID")]
    pub s3_access_key_id: Option<String>,
    /// A file with its secret [default: the variable UMBEL_S3_SECRET_ACCESS_KEY]
    #[arg(long, env = "UMBEL_S3_SECRET_KEY_FILE", value_name = "FILE")]
    pub s3_secret_key_file: Option<PathBuf>,
    /// A file with the session token of temporary keys [default: the variable UMBEL_S3_SESSION_TOKEN]
    #[arg(long, env = "UMBEL_S3_SESSION_TOKEN_FILE", value_name = "FILE")]
    pub s3_session_token_file: Option<PathBuf>,
    /// In place of keys, use the AWS_* variables or ask the cloud's metadata service for a role
    #[arg(long, conflicts_with_all = ["s3_access_key_id", "s3_secret_key_file", "s3_session_token_file"])]
    pub s3_instance_credentials: bool,
}

pub struct ReplicaConfig {
    /// Where it listens for the other replicas.
    pub address: String,
    /// Where they reach that listener.
    pub advertised: Option<Authority>,
    pub lease: Duration,
    /// How long it still passes calls on after SIGTERM.
    pub drain: Duration,
}

impl Config {
    /// Makes it that of a server for one command, with its state in `dir`.
    pub fn for_job(mut self, dir: PathBuf) -> Self {
        // Accounts keep the host's other users from submitting code and from joining as nodes.
        self.security.accounts = AccountPolicy::Require;
        self.addresses.port.get_or_insert(0);
        // The nodes use this environment as it is, so the ServerApp does too.
        self.apps.installation = Installation::Never;
        Self { purpose: Purpose::Job, dir, ..self }
    }

    /// Serves without TLS, unless a certificate was named.
    pub fn prefer_plaintext(&mut self) {
        if matches!(self.security.tls, Tls::FromStateDir) {
            self.security.tls = Tls::Off;
        }
    }

    pub(crate) fn orphan_timeout(&self) -> Duration {
        self.apps.orphan_timeout.unwrap_or(match self.purpose {
            Purpose::Standing | Purpose::SuperLink => Duration::from_mins(30),
            // No other server will come to adopt it.
            Purpose::Job => Duration::from_secs(5),
        })
    }
}
