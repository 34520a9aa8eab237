//! `umbel executor`.

use std::{
    fs, io,
    path::{self, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use umbel_client::{Status, usage};
use umbel_host::{
    confine::Boundary,
    python::{environments::AppEnv, flwr::Installation, runner::Runner},
};
use umbel_runner::{
    attend::{
        files::{Contact, Trust},
        start::StartOptions,
    },
    executor::{ExecutorOptions, execute},
};
use umbel_server::{
    app_access::{SECRET_VARIABLES, SETTINGS},
    state_dir::{secrets::Secrets, server_file::ServerFile},
};

use super::node::{check_address, stop_signal};
use crate::{logging::LogFormat, runner_flag};

/// No other executor will come to adopt a ServerApp.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The server's Runtime API, in place of the address in --dir
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<String>,
    /// Connect to --server without TLS
    #[arg(long)]
    insecure: bool,
    /// The CA to trust [default: that of --dir, or the system's]
    #[arg(long, value_name = "FILE", conflicts_with = "insecure")]
    root_certificates: Option<PathBuf>,
    /// The secret that claims are signed with [default: DIR/superexec.secret, if that exists]
    #[arg(long, value_name = "FILE")]
    superexec_auth_secret_file: Option<PathBuf>,
    /// The server's directory, where to find its address
    #[arg(long, env = "UMBEL_DIR", default_value = ".umbel")]
    dir: PathBuf,
    /// What calls ServerApps; fresh and warm do so in the same way
    #[arg(long, default_value = "fresh", value_parser = runner_flag::parser())]
    runner: Runner,
    /// Let ServerApps install the dependencies that their apps declare
    #[arg(long)]
    allow_runtime_dependency_installation: bool,
    /// A file or folder that the ServerApps of accounts other than admins may read; may be repeated
    #[arg(long, value_name = "PATH", value_parser = |text: &str| fs::canonicalize(text))]
    app_readable: Vec<PathBuf>,
    /// One that they may also write to, and so share; may be repeated
    #[arg(long, value_name = "PATH", value_parser = |text: &str| fs::canonicalize(text))]
    app_writable: Vec<PathBuf>,
    /// Let those ServerApps do all that the executor's user can, such as read its secret
    #[arg(long, conflicts_with_all = ["app_readable", "app_writable"])]
    no_confinement: bool,
    /// Write the executor's log as text, or as one JSON object on each line
    #[arg(long, env = "UMBEL_LOG_FORMAT", value_enum, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    args.server.as_deref().map(check_address).transpose().map_err(usage)?;
    let env =
        AppEnv::on_path().context("flwr-serverapp is not on PATH; install flwr").map_err(usage)?;
    let usual = Some(Secrets(&args.dir).executor_secret()).filter(|path| path.exists());
    let read =
        |path: PathBuf| fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
    let secret = args.superexec_auth_secret_file.clone().or(usual).map(read).transpose();
    let protected = [args.dir.clone()].into_iter().chain(SETTINGS.map(PathBuf::from));
    let protected = protected.chain(args.superexec_auth_secret_file.clone());
    let start = StartOptions {
        runner: args.runner,
        installation: match args.allow_runtime_dependency_installation {
            true => Installation::Always,
            false => Installation::Never,
        },
        orphan_timeout: ORPHAN_TIMEOUT,
        withheld: SECRET_VARIABLES.map(Into::into).into(),
        boundary: Boundary {
            readable: args.app_readable.clone(),
            writable: args.app_writable.clone(),
            protected: protected.flat_map(path::absolute).collect(),
            ..Boundary::default()
        },
    };
    let options = ExecutorOptions {
        secret: secret.map_err(usage)?,
        env,
        start,
        confines: !args.no_confinement,
        contact: Arc::new(move || args.contact()),
    };
    execute(options, stop_signal(None)?).await.map(|()| Status::Completed)
}

impl Args {
    fn contact(&self) -> io::Result<Contact> {
        let (address, has_tls, authority) = match &self.server {
            Some(address) => (address.clone(), !self.insecure, None),
            None => {
                let file = ServerFile::read(&self.dir)?;
                let address = file.addresses.runtime.as_deref();
                let address = address.ok_or(io::Error::other("the server has no Runtime API"))?;
                // Whether a listener for that API alone has TLS is up to other flags of the server.
                let is_shared =
                    [&file.addresses.fleet, &file.addresses.control].contains(&&address.to_owned());
                let has_tls = if is_shared { file.tls } else { self.root_certificates.is_some() };
                (file.reach(address), has_tls, file.root_certificates)
            }
        };
        let trust = match self.root_certificates.clone().or(authority) {
            _ if !has_tls => Trust::Plaintext,
            Some(file) => Trust::Authority(path::absolute(file)?.into()),
            None => Trust::System,
        };
        Ok(Contact { address, trust })
    }
}
