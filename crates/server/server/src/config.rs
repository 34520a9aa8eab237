//! All that a server is told at its start. `umbel serve --help` explains each setting to users.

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

#[derive(Default)]
pub struct AddressConfig {
    pub host: Option<String>,
    /// One port for all APIs.
    pub port: Option<u16>,
    /// Each of these is the `HOST:PORT` of a listener for one API alone.
    pub fleet: Option<String>,
    pub control: Option<String>,
    pub runtime: Option<String>,
    pub health: Option<String>,
}

/// Who starts ServerApps. The names are those of `flower-superlink`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    /// Umbel does.
    Subprocess,
    /// `umbel executor` or a SuperExec does.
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

#[derive(Clone)]
pub struct StoreConfig {
    /// An `s3://` URL for blobs and outputs, or a scratch folder for blobs alone.
    pub blob_store: Option<String>,
    pub s3_endpoint: Option<String>,
    pub s3_virtual_hosted: bool,
    pub s3_region: Option<String>,
    pub s3_access_key_id: Option<String>,
    pub s3_secret_key_file: Option<PathBuf>,
    pub s3_session_token_file: Option<PathBuf>,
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
