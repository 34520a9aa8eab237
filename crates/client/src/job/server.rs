//! The life of a server in this process, with a job's nodes beside it.

use std::{
    fs::{self, Permissions},
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::anyhow;
use tempfile::TempDir;
use umbel_coordinator::{Coordinator, Token};
use umbel_host::{breakpoints, python::runner::Runner, signals::EndSignal};
use umbel_runner::{
    attend::files::{Contact, Trust},
    relay::Relay,
};
use umbel_server::{
    Config, Server,
    state_dir::{
        certificates::issue_certificate,
        secrets::write_private,
        server_file::ServerFile,
        storage::{self, Storage},
    },
};
use umbel_store::Owner;

use super::{
    hosts::Job,
    last_checkpoints::await_last_checkpoints,
    nodes::{Access, JobNodes, NodeSettings},
    slurm::Allocation,
};
use crate::Target;

const JOIN_TOKEN: &str = "join.token";
const BREAKPOINT_LOOK: Duration = Duration::from_millis(100);

type StartLog = Box<dyn FnOnce(&Path) -> anyhow::Result<()>>;

/// What the user has asked of a job's server.
pub struct ServerSetup {
    pub config: Config,
    /// Sends this process's log to the given file.
    pub start_log: StartLog,
}

impl ServerSetup {
    /// Has the nodes' runner call the ServerApp too. A runner that was named for the server wins, so
    /// `--serve-arg=--runner=stock` gives native nodes a stock ServerApp.
    pub(super) fn follow_nodes(&mut self, runner: Runner) {
        if self.config.apps.runner == Runner::default() {
            self.config.apps.runner = runner;
        }
    }
}

/// Why a job stops working.
pub(super) enum JobEnd<T> {
    Done(T),
    Signal(EndSignal),
}

pub(crate) struct JobServer<'a> {
    job: &'a Job,
    target: &'a Target,
    server: Server,
    nodes: JobNodes,
    /// The state directory, as an absolute path.
    dir: PathBuf,
    /// The state directory may be on a file system that has no sockets.
    sockets: TempDir,
    signal: Option<EndSignal>,
}

impl<'a> JobServer<'a> {
    /// Has a server in the target's directory while `life` lasts. Then it ends the nodes and the
    /// server, whatever the result. Runs and logs stay in the directory.
    pub async fn live<T>(
        job: &'a Job,
        target: &'a Target,
        setup: ServerSetup,
        life: impl AsyncFnOnce(&mut Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut own = Self::start(job, target, setup).await.map_err(advise_array)?;
        let result = life(&mut own).await;
        let cause = own.cause_of_end();
        own.nodes.shut_down(&cause).await;
        own.server.shut_down(&cause).await;
        result
    }

    async fn start(job: &'a Job, target: &'a Target, setup: ServerSetup) -> anyhow::Result<Self> {
        let (dir, allocation) = (&target.dir, job.allocation.as_ref());
        let mut config = setup.config.for_job(dir.clone());
        // A second job must fail before it has replaced the certificate of the first.
        storage::create_dir(dir)?;
        let _starting = Owner::claim(&dir.join("starting"), dir).await?;
        match allocation.filter(|_| !target.insecure) {
            Some(Allocation { address, .. }) => {
                drop(Storage::claim(dir, None).await?);
                issue_certificate(dir, address.iter().map(ToString::to_string).collect())?;
            }
            None => config.prefer_plaintext(),
        }
        if let Some(allocation) = allocation {
            config.addresses.host.get_or_insert(allocation.listening_host().into());
        }
        let (token, sockets) = (umbel_auth::new_token(), TempDir::with_prefix("umbel-")?);
        fs::set_permissions(&sockets, Permissions::from_mode(0o700))?;
        if job.simulation.is_some() && allocation.is_some() {
            config.relay = Relay::router(sockets.path().to_owned(), &token.0);
        }
        config.settings.job_nodes = Some(job.node_count());
        (setup.start_log)(&dir.join("server.log"))?;
        let (server, dir) = (Server::start(&config).await?, std::path::absolute(dir)?);

        write_private(&dir.join(JOIN_TOKEN), &token.0)?;
        server.coordinator.admit_job_nodes(Token::hash(token.0.as_bytes())).await?;
        let nodes = JobNodes::new(server.coordinator.clone(), dir.clone(), server.withheld.clone());
        Ok(Self { job, target, server, nodes, dir, sockets, signal: None })
    }

    pub(super) fn coordinator(&self) -> Coordinator {
        self.server.coordinator.clone()
    }

    pub(super) fn cause_of_end(&self) -> String {
        self.signal.map_or("its job ended".to_owned(), |signal| format!("its job got {signal}"))
    }

    /// Starts the nodes, and once all are ready, keeps them running until `work` is done or a signal
    /// comes. After a batch system's warning, runs get the time for a last checkpoint.
    pub(super) async fn work_with_nodes<T>(
        &mut self,
        settings: NodeSettings,
        signalled: impl Future<Output = EndSignal>,
        say: impl Fn(&str),
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<JobEnd<T>> {
        let working = async {
            self.start_nodes(settings).await?;
            tokio::select! {
                result = work => result,
                failure = self.nodes.keep_running(say) => failure,
                never = hold_deadlines_at_breakpoints(&self.server.coordinator) => never,
            }
        };
        let signal = tokio::select! {
            biased;
            signal = signalled => signal,
            result = working => return result.map(JobEnd::Done),
        };
        self.signal = Some(signal);
        if signal == EndSignal::Warning {
            await_last_checkpoints(self.job, &self.server.coordinator, &self.dir).await?;
        }
        Ok(JobEnd::Signal(signal))
    }

    async fn start_nodes(&mut self, settings: NodeSettings) -> anyhow::Result<()> {
        let (count, dir) = (self.job.node_count(), self.target.dir.display());
        if self.job.simulation.is_some_and(|plan| plan.is_for_script) {
            eprintln!("starting workers; their logs and the server's are in {dir}");
        } else if count > 0 {
            let kind = if self.job.simulation.is_some() { "virtual nodes" } else { "nodes" };
            eprintln!("starting {count} {kind}; their logs and the server's are in {dir}");
        }
        let server = self.job.allocation.as_ref().map(|allocation| contact(&self.dir, allocation));
        let (token_file, sockets) = (self.dir.join(JOIN_TOKEN), self.sockets.path().to_owned());
        let access = Access { server: server.transpose()?, token_file, sockets };
        self.nodes.start(self.job, &settings, &access).await
    }
}

/// Never returns.
async fn hold_deadlines_at_breakpoints<T>(coordinator: &Coordinator) -> T {
    loop {
        let before = Instant::now();
        tokio::time::sleep(BREAKPOINT_LOOK).await;
        let running = coordinator.peek(|state, _| {
            Some(Vec::from_iter(
                state.runs().iter().filter(|run| run.is_running()).map(|run| run.id),
            ))
        });
        for run in
            running.into_iter().flatten().flatten().filter(|run| breakpoints::is_at_prompt(run.0))
        {
            let _ = coordinator.hold_deadlines(run, before.elapsed()).await;
        }
    }
}

/// The tasks of a job array all run the same command, and only one can have the campaign.
fn advise_array(error: anyhow::Error) -> anyhow::Error {
    let is_in_use = matches!(error.downcast_ref(), Some(umbel_store::Error::InUse { .. }));
    match is_in_use && std::env::var_os("SLURM_ARRAY_TASK_ID").is_some() {
        true => anyhow!(
            "{error:#}. The tasks of a job array cannot share a campaign at the same time: add %1 to --array so that they take turns, or use one job with more hosts and `concurrency`"
        ),
        false => error,
    }
}

/// How a process on another host finds the server.
fn contact(dir: &Path, allocation: &Allocation) -> anyhow::Result<Contact> {
    // Not through server.json, of which an NFS client may still have the last job's.
    let file = ServerFile::read(dir)?;
    let port = file.addresses.fleet.parse::<SocketAddr>()?.port();
    let address = allocation.server_address(&file.host, port);
    let trust = file.root_certificates.map_or(Trust::Plaintext, |ca| Trust::Authority(ca.into()));
    Ok(Contact { address, trust })
}
