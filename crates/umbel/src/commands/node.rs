//! `umbel node`.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use umbel_client::{Status, run_config::Overrides};
use umbel_host::{
    hostname,
    python::{
        environments::{AppEnv, SERVER_APP},
        flwr::{python_of, python_version},
        runner::{self, Runner},
    },
    resources::Seat,
    signals,
};
use umbel_net::ClientTls;
use umbel_node::{
    Identity, Name, NodeFiles, NodeOptions,
    native::{self, GroupOptions, NativeOptions, Workplace},
    site::{Confiner, Policy, Serves, Site},
    stock::{SuperNodeCommand, supervise, write_stand_in},
};
use umbel_runner::{
    link::{Locate, ServerLocation},
    workers::{Archive, Lifetime, WorkerOptions},
};
use umbel_server::{
    app_access::SECRET_VARIABLES,
    state_dir::{secrets::read_token, server_file::ServerFile},
};
use umbel_wire::state_files;

use super::{doctor, group_flags::GroupFlags};
use crate::{labels::label, runner_flag};

#[derive(clap::Args)]
pub struct Args {
    /// Write the node's log as text, or as one JSON object on each line
    #[arg(long, env = "UMBEL_LOG_FORMAT", value_enum, default_value_t = crate::logging::LogFormat::Text)]
    pub log_format: crate::logging::LogFormat,

    /// The node's name, which keeps its id across restarts [default: the host name]
    #[arg(long)]
    name: Option<Name>,
    /// A label to show with the node; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    labels: Vec<(String, String)>,
    /// What the ClientApp finds in `context.node_config`, as in 'partition-id=0 data="/x"', or a
    /// TOML file; may be repeated
    #[arg(long, value_name = "PAIRS|FILE", conflicts_with = "command")]
    node_config: Vec<String>,
    /// What calls ClientApps, in the Python environment on PATH [default: fresh, or warm with --virtual]
    #[arg(long, value_parser = runner_flag::parser(), conflicts_with = "command")]
    runner: Option<Runner>,
    /// Let ClientApps install the dependencies that their apps declare
    #[arg(long, conflicts_with = "command")]
    allow_runtime_dependency_installation: bool,
    /// Never write `context.state`, messages or replies to this node's disk; a restart then loses them
    #[arg(long, conflicts_with = "command")]
    state_in_memory: bool,
    /// Send the server what ClientApps print and write to UMBEL_RUN_DIR, their whole tracebacks,
    /// and this host's name, GPUs and packages [default: only with --virtual]
    #[arg(long, conflicts_with = "command")]
    share_output: bool,
    /// Send none of that, even with --virtual
    #[arg(long, conflicts_with = "share_output")]
    no_share_output: bool,
    /// The site's rules: what ClientApps may read, write and send, and which apps may run
    #[arg(long, value_name = "FILE", conflicts_with = "in_job")]
    policy: Option<PathBuf>,
    /// Let ClientApps do all that the node's user can, such as read its key and change its audit
    #[arg(long, conflicts_with = "policy")]
    no_confinement: bool,
    /// Start Python anew after each run that the node worked for, to free what it holds
    #[arg(long)]
    recycle: bool,
    /// The server's directory: where to find its address, and to keep the node's key
    #[arg(long, env = "UMBEL_DIR", default_value = ".umbel")]
    dir: PathBuf,
    /// The server's Fleet API, in place of the address in --dir
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<String>,
    /// Connect to --server without TLS
    #[arg(long)]
    insecure: bool,
    /// The CA to trust [default: that of --dir, or the system's]
    #[arg(long, value_name = "FILE", conflicts_with = "insecure")]
    root_certificates: Option<PathBuf>,
    /// A file with a join token, for a server with node authentication that does not know this node
    #[arg(long, value_name = "FILE")]
    join_token_file: Option<PathBuf>,
    /// Where to keep the node's key [default: DIR/nodes/NAME.key]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// End when this process, which started the node, is gone
    #[arg(long, hide = true, value_name = "PID")]
    parent: Option<u32>,
    /// The node has this place in a job. It shares the server's files, and its ClientApps work where
    /// their ServerApp does
    #[arg(long, hide = true, value_name = "PLACE")]
    in_job: Option<u32>,
    /// Supervise this flower-supernode command, which needs no address or port
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
    #[command(flatten)]
    group: GroupFlags,
}

/// What calls the node's ClientApps.
enum Work {
    Native(Box<WorkerOptions>, Option<GroupOptions>),
    Stock(SuperNodeCommand),
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let usage = |error| Status::Usage.because(format!("{error:#}"));
    umbel_host::allow_most_open_files();
    let name = args.name().map_err(usage)?;
    let policy = args.policy.as_deref().map(Policy::read).transpose().map_err(usage)?;
    let files = args.key_file.clone();
    let files = files.map_or_else(|| NodeFiles::in_dir(&args.dir, &name), NodeFiles::with_key);
    let key_file = files.key().to_owned();
    let work = args.work(&key_file).await.map_err(usage)?;
    let locate = args.locate(&work).map_err(usage)?;
    let identity = Identity::open(name, &key_file)?;
    let files = files.created()?;
    let site = args.site(&files, policy, &work).await.map_err(usage)?;
    let env = match &work {
        Work::Native(workers, _) => Some(workers.env.clone()),
        Work::Stock(command) => command.env(),
    };
    let python = env.filter(|_| site.is_some()).map(|env| python_of(&env.bin.join(SERVER_APP)));
    let (in_touch, outages) = watch::channel(true);
    let options = NodeOptions {
        identity,
        labels: args.labels.iter().cloned().collect(),
        join_token: args.join_token_file.as_deref().map(read_token).transpose()?,
        place_in_job: args.in_job,
        site: site.clone(),
        python_version: python.as_deref().and_then(python_version),
        locate: locate.clone(),
        in_touch,
    };
    let (stop, ended) = (stop_signal(args.parent)?, CancellationToken::new());
    // A node that may yet enrol is right to have a key that is not registered.
    let key_file = args.join_token_file.is_none().then_some(key_file.as_path());
    let explaining = doctor::explain_outages(outages, locate, key_file, &ended);
    let working = async {
        let _ended = ended.drop_guard_ref();
        match work {
            Work::Native(workers, group) => {
                let native = args.native(*workers, &files, site)?;
                native::serve(options, native, group, stop.clone()).await
            }
            Work::Stock(command) => supervise(options, command, args.recycle, stop.clone()).await,
        }
    };
    tokio::join!(working, stop.run_until_cancelled(explaining)).0?;
    Ok(Status::Completed)
}

impl Args {
    fn name(&self) -> anyhow::Result<Name> {
        let host = hostname();
        let from_host =
            || host.parse::<Name>().with_context(|| format!("give host {host} a --name"));
        self.name.clone().map_or_else(from_host, Ok)
    }

    async fn work(&self, key_file: &std::path::Path) -> anyhow::Result<Work> {
        let not_stock = "a stock SuperNode cannot enforce a --policy";
        if !self.command.is_empty() {
            ensure!(self.policy.is_none(), "{not_stock}; leave out the command after --");
            return SuperNodeCommand::parse(self.command.clone()).map(Work::Stock);
        }
        let node_config = Overrides::of_node(&self.node_config).map_err(anyhow::Error::msg)?;
        let env = AppEnv::on_path()
            .context("flwr is not on PATH; install it, or activate its environment")?;
        let group = self.group.options()?;
        let runner =
            self.runner.unwrap_or(if group.is_some() { Runner::Warm } else { Runner::Fresh });
        let is_own = |key: &&String| ["partition-id", "num-partitions"].contains(&key.as_str());
        if let Some(key) = node_config.keys().find(is_own).filter(|_| group.is_some()) {
            bail!("--node-config cannot set {key}, which each virtual node has for itself");
        }
        let python = match runner {
            Runner::Stock if group.is_some() => bail!("virtual nodes need --runner warm or fresh"),
            _ if group.is_some() => Some(runner::interpreter(&env).await.map_err(|obstacle| {
                anyhow::anyhow!(
                    "there can be no virtual nodes, because {obstacle}; try --engine ray"
                )
            })?),
            Runner::Stock if self.policy.is_some() => {
                bail!("{not_stock}; leave out --runner stock")
            }
            Runner::Stock => None,
            _ if self.policy.is_some() => {
                Some(runner::interpreter(&env).await.map_err(|obstacle| {
                    anyhow::anyhow!(
                        "{not_stock}, and the runner cannot be used, because {obstacle}"
                    )
                })?)
            }
            Runner::Fresh | Runner::Warm => (runner::interpreter(&env).await)
                .inspect_err(|obstacle| {
                    tracing::warn!("using flower-supernode, because {obstacle}")
                })
                .ok(),
        };
        let Some(python) = python else {
            ensure!(!self.share_output, "--share-output needs --runner fresh or warm");
            let mut command = SuperNodeCommand::parse(self.stock_command())?;
            if self.in_job.is_some() {
                let folder = key_file.with_extension("bin");
                command.stand_ins = write_stand_in(&env, &self.dir, &folder)
                    .context("cannot stand in for flwr-clientapp")?;
            }
            return Ok(Work::Stock(command));
        };
        let workers = WorkerOptions {
            env,
            python,
            lifetime: if runner == Runner::Warm { Lifetime::Warm } else { Lifetime::Fresh },
            shares_output: !self.no_share_output
                && (self.share_output
                    || self.in_job.is_some()
                    || (group.is_some() && self.policy.is_none())),
            seat: Seat::default(),
            confinement: None,
        };
        Ok(Work::Native(workers.into(), group))
    }

    async fn site(
        &self,
        files: &NodeFiles,
        policy: Option<Policy>,
        work: &Work,
    ) -> anyhow::Result<Option<Arc<Site>>> {
        if self.in_job.is_some() {
            return Ok(None);
        }
        let secrets = Vec::from_iter(self.join_token_file.clone());
        let confiner = || Confiner::new(files, &self.dir, secrets, &SECRET_VARIABLES);
        let confiner = match (&policy, work) {
            (Some(policy), Work::Native(workers, _)) => {
                ensure!(
                    policy.max_reply.is_none() || !self.share_output,
                    "with --share-output, an app could send more than the policy's `max-reply`"
                );
                Some(confiner()?.by_policy(policy, &workers.python).await?)
            }
            _ if self.no_confinement => None,
            _ => confiner()?.by_default(self.serves(work))?,
        };
        if let Work::Stock(_) = work {
            tracing::info!("a stock SuperNode's runs and messages are not recorded in the audit");
        }
        Ok(Some(Site::new(files.clone(), policy, confiner).into()))
    }

    fn serves(&self, work: &Work) -> Serves {
        let has_address =
            self.server.is_some() || matches!(work, Work::Stock(it) if it.superlink.is_some());
        let has_accounts = self.join_token_file.is_some() || state_files::has_accounts(&self.dir);
        if has_address || has_accounts { Serves::OtherPeople } else { Serves::ItsOwnUser }
    }

    fn native(
        &self,
        workers: WorkerOptions,
        files: &NodeFiles,
        site: Option<Arc<Site>>,
    ) -> anyhow::Result<NativeOptions> {
        let node_config = Overrides::of_node(&self.node_config).map_err(anyhow::Error::msg)?;
        Ok(NativeOptions {
            workers,
            recycle: self.recycle,
            installs_dependencies: self.allow_runtime_dependency_installation,
            node_config: node_config.into_iter().map(|(key, value)| (key, value.into())).collect(),
            spools: (site.is_some() && !self.state_in_memory).then(|| files.transfers()),
            workplace: match site {
                None => Workplace::WithServerApp(std::path::absolute(&self.dir)?),
                Some(site) if self.state_in_memory => Workplace::Own(site, Archive::in_memory()),
                Some(site) => Workplace::Own(site, Archive::on_disk(files.states())),
            },
        })
    }

    fn stock_command(&self) -> Vec<String> {
        let mut words = vec!["flower-supernode".to_owned()];
        if !self.node_config.is_empty() {
            words.extend(["--node-config".to_owned(), self.node_config.join(" ")]);
        }
        let installs = self.allow_runtime_dependency_installation;
        words.extend(installs.then(|| "--allow-runtime-dependency-installation".to_owned()));
        words
    }

    fn locate(&self, work: &Work) -> anyhow::Result<Locate> {
        let (superlink, is_plaintext) = match work {
            Work::Native(..) => (&None, false),
            Work::Stock(command) => (&command.superlink, command.insecure),
        };
        let address = match (&self.server, superlink) {
            (Some(server), Some(superlink)) if server != superlink => {
                bail!("--server {server} and --superlink {superlink} disagree; give only one")
            }
            (Some(address), _) | (None, Some(address)) => address.clone(),
            (None, None) => {
                let (dir, roots) = (self.dir.clone(), self.root_certificates.clone());
                return Ok(Arc::new(move || published(&dir, roots.as_deref())));
            }
        };
        check_address(&address)?;
        let roots = self.root_certificates.as_deref();
        ensure!(
            roots.is_none() || !is_plaintext,
            "--root-certificates and --insecure disagree; give only one"
        );
        let tls =
            (!self.insecure && !is_plaintext).then(|| ClientTls::trusting(roots)).transpose()?;
        let server = ServerLocation { address, tls };
        Ok(Arc::new(move || Ok(server.clone())))
    }
}

pub fn check_address(address: &str) -> anyhow::Result<()> {
    let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    ensure!(has_port && !address.contains('/'), "{address} is not a HOST:PORT address");
    Ok(())
}

fn published(dir: &std::path::Path, roots: Option<&std::path::Path>) -> io::Result<ServerLocation> {
    let file = ServerFile::read(dir)?;
    Ok(ServerLocation {
        address: file.reach(&file.addresses.fleet),
        tls: file.client_tls(roots).map_err(io::Error::other)?,
    })
}

pub fn stop_signal(parent: Option<u32>) -> io::Result<CancellationToken> {
    let termination = signals::termination_or_warning()?;
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    let orphaned = async move {
        while parent == Some(std::os::unix::process::parent_id()) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::spawn(async move {
        tokio::select! {
            _ = termination => {}
            () = orphaned, if parent.is_some() => {}
        }
        drop(guard);
    });
    Ok(stop)
}
