//! `--local` and `--slurm`: a server and nodes that last as long as the command.

use crate::commands::run_config::Overrides;
use crate::runner_flag;
use std::{
    ffi::OsString,
    num::{NonZeroU16, NonZeroU32},
    path::Path,
    time::Duration,
};
use umbel_host::python::{environments::AppEnv, runner::Runner};

use anyhow::anyhow;
use umbel_campaign::{
    CampaignFile,
    hosts::{Allocation, Job, NodeSettings, Packing, SlurmOptions, require_flwr},
};
use umbel_host::signals;
use umbel_messages::{ToProto, simulation_plan};
use umbel_run_state::{Hosting, Simulation};
use umbel_server::{
    Config,
    state_dir::{
        server_file::ServerFile,
        storage::{self, Storage},
    },
};
use umbel_store::Owner;
use umbel_wire::umbel::{Campaign, CampaignStatus};

use super::{
    last_checkpoints,
    progress::Progress,
    request::Prepared,
    results::{
        outcome, {self},
    },
};
use crate::{
    client::{Target, answer},
    commands::{follow::WaitLimits, init, serve::flags::Flags},
    durations::duration,
    exit::Status,
    job_server::JobServer,
    simulation_flags::{Defaults, Federation, SimulationFlags},
};

#[derive(clap::Args)]
#[command(next_help_heading = "A server and nodes for this campaign alone")]
#[command(group = clap::ArgGroup::new("hosted").conflicts_with("server"))]
pub struct HostFlags {
    /// Start a server and N nodes on this host; a [simulation] takes N unless it has a number
    #[arg(long, group = "hosted", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    local: Option<u16>,
    /// Inside an allocation: start a server here, and a node on each other host
    #[arg(long, group = "hosted")]
    slurm: bool,
    /// Node config beside partition-id and num-partitions, as in 'data="/scratch/x"'; may be repeated
    #[arg(long, requires = "hosted", value_name = "PAIRS")]
    node_config: Vec<String>,
    /// What calls the app [default: fresh, or warm in a simulation]
    #[arg(long, requires = "hosted", value_parser = runner_flag::parser())]
    runner: Option<Runner>,
    /// Start each node's Python anew between runs, to free what it holds
    #[arg(long, requires = "hosted")]
    recycle: bool,
    /// Keep the large objects of messages in this folder on the server's host
    #[arg(long, requires = "hosted", value_name = "FOLDER")]
    scratch: Option<String>,
    /// A word for `umbel serve`, as in --serve-arg=--answer-timeout=1h; may be repeated
    #[arg(long, requires = "hosted", value_name = "WORD", allow_hyphen_values = true)]
    serve_arg: Vec<OsString>,
    /// For a [simulation]: take the options of this federation in the app's pyproject.toml or
    /// Flower's config.toml
    #[arg(long, value_name = "NAME")]
    federation: Option<String>,
    #[command(flatten)]
    simulation: SimulationFlags,
    #[command(flatten)]
    slurm_flags: SlurmFlags,
}

#[derive(Clone, clap::Args)]
struct SlurmFlags {
    /// Start N nodes on each host, each with its share of the cores; of virtual nodes, N work at once
    #[arg(long, requires = "slurm", value_name = "N")]
    nodes_per_host: Option<NonZeroU16>,
    /// Start nodes on the server's host too
    #[arg(long, requires = "slurm")]
    use_server_host: bool,
    /// A word for each node's srun, as in --srun-arg=--gpus=1; may be repeated
    #[arg(long, requires = "slurm", value_name = "WORD", allow_hyphen_values = true)]
    srun_arg: Vec<OsString>,
    /// The network interface, such as ib0, by which nodes reach the server [default: by host name]
    #[arg(long, requires = "slurm", value_name = "NAME")]
    interface: Option<String>,
    /// Put the job back in SLURM's queue when its time is up and runs are left
    #[arg(long, requires = "slurm")]
    requeue: bool,
    /// Plan no run into the job's last so long, in which the warning signal may come
    /// [default: 3m, or a tenth of the time left if that is less]
    #[arg(long, requires = "slurm", value_name = "TIME", value_parser = duration)]
    time_margin: Option<Duration>,
}

impl From<SlurmFlags> for SlurmOptions {
    fn from(flags: SlurmFlags) -> Self {
        let SlurmFlags { srun_arg, interface, requeue, time_margin, use_server_host, .. } = flags;
        Self {
            srun_words: srun_arg,
            interface,
            requeue,
            time_margin,
            uses_server_host: use_server_host,
        }
    }
}

/// Why the command ends.
enum JobEnd {
    Campaign(Status),
    Signal(&'static str),
}

impl HostFlags {
    pub fn is_asked_for(&self) -> bool {
        self.local.is_some() || self.slurm
    }

    pub fn lacks_allocation(&self) -> bool {
        self.slurm && std::env::var_os("SLURM_JOB_ID").is_none()
    }

    /// Adds what follows from the job's own nodes and environment, and refuses what they cannot meet.
    pub fn complete(&self, prepared: &mut Prepared, job: Option<&Job>) -> anyhow::Result<()> {
        prepared.request.flwr = self.app_env(prepared)?.version();
        let Prepared { request, placement, .. } = prepared;
        if let Some(job) = job {
            request.placement = Some(job.fit(placement.clone())?.to_proto());
            request.nodes = Some(job.node_count());
        }
        Overrides::of_node(&self.node_config).map_err(|text| Status::Usage.because(text))?;
        request.node_config = Some(self.node_config.join(" "));
        request.warm = Some(self.runner == Some(Runner::Warm));
        Ok(())
    }

    /// Completes the file's `[simulation]` from the flags and the app, or refuses flags that need one.
    pub fn settle_simulation(&self, file: &mut CampaignFile) -> anyhow::Result<()> {
        let Some(given) = file.execution.simulation.take() else {
            if self.federation.is_some() {
                let text =
                    "--federation is for a simulation; name one of the server's under [placement]";
                return Err(Status::Usage.because(text));
            }
            return self.simulation.require_none(self.is_asked_for());
        };
        let count = self.local.and_then(|count| NonZeroU32::new(count.into()));
        let given = Simulation { num_supernodes: given.num_supernodes.or(count), ..given };
        let mut defaults = Defaults::find(&file.app, self.federation.as_deref())?;
        defaults.require_flowers()?;
        if let (None, Some(name)) = (&self.federation, &file.placement.federation) {
            defaults.federation = Federation::Servers(name.clone());
        }
        let mut settings = self.simulation.settings(given, self.runner, &defaults)?;
        if self.is_asked_for() {
            settings.engine.get_or_insert(Flags::for_job(&self.serve_arg)?.engine());
        }
        file.execution.simulation = Some(settings);
        Ok(())
    }

    pub async fn job(&self, file: &CampaignFile) -> anyhow::Result<Option<Job>> {
        let allocation = match self.slurm {
            true => Some(Allocation::find(self.slurm_flags.clone().into()).await?),
            false => None,
        };
        let nodes_per_host = self.slurm_flags.nodes_per_host;
        let packing = Packing { nodes_per_host, gpus: self.simulation.node_gpus };
        let job =
            match (file.execution.simulation.as_ref().map(simulation_plan), allocation, self.local)
            {
                (_, None, None) => return Ok(None),
                (Some(plan), allocation, _) if plan.is_for_ray => Job::without_nodes(allocation),
                (Some(plan), allocation, _) => {
                    let runs = file.sweep.configs().map_or(1, |all| all.len().max(1) as u32);
                    let sets = file.policy.concurrency.get().min(runs);
                    Job::simulation(allocation, plan, nodes_per_host, sets).await?
                }
                (None, Some(allocation), _) => Job::slurm(allocation, packing).await?,
                (None, None, Some(count)) => Job::local(count, packing)?,
            };
        require_flwr().map(|()| Some(job))
    }

    fn app_env(&self, Prepared { request, manifest, .. }: &Prepared) -> anyhow::Result<AppEnv> {
        let environments = Config::from(Flags::for_job(&self.serve_arg)?).apps.environments;
        let asked = request.execution.as_ref().and_then(|execution| execution.app_env.as_deref());
        Ok(environments.choose(asked, manifest).map_err(|text| Status::Usage.because(text))?.0)
    }

    fn node_settings(&self, job: &Job, prepared: &Prepared) -> anyhow::Result<NodeSettings> {
        let simulation =
            prepared.request.execution.as_ref().and_then(|all| all.simulation.as_ref());
        let runner = match simulation.map(|settings| settings.warm) {
            None => self.runner.unwrap_or_default(),
            Some(Some(false)) => Runner::Fresh,
            Some(_) => Runner::Warm,
        };
        let mut flags = vec![format!("--runner={runner}").into()];
        flags.extend(self.recycle.then(|| "--recycle".into()));
        // A simulation's ClientApps have the environment of its ServerApp.
        let path = job.has_groups().then(|| anyhow::Ok(self.app_env(prepared)?.path()?));
        Ok(NodeSettings { flags, config: self.node_config.clone(), path: path.transpose()? })
    }

    pub async fn run(
        &self,
        job: Job,
        target: &Target,
        prepared: Prepared,
        limits: WaitLimits,
        signalled: impl Future<Output = &'static str>,
    ) -> anyhow::Result<(Campaign, Status)> {
        let (nodes, request) = (self.node_settings(&job, &prepared)?, prepared.request);
        let name = request.name.clone();
        let mut server = self.start_server(&job, target).await.map_err(advise_array)?;
        let coordinator = server.coordinator();
        let (mut left_before, reached_before) = (0, last_checkpoints::reached(&coordinator).await?);
        let work = async {
            coordinator.host(Hosting::Gathering).await?;
            let campaign = answer(target.connect().await?.api.submit_campaign(request).await)?;
            left_before = campaign.queued;
            if let Some(status) = outcome(&campaign) {
                return Ok(JobEnd::Campaign(status));
            }
            let going = carry_on((&job, nodes), &mut server, &campaign, (target, limits));
            tokio::select! {
                biased;
                signal = signalled => Ok(JobEnd::Signal(signal)),
                status = going => status.map(JobEnd::Campaign),
            }
        };
        let mut ending = work.await;
        if let Ok(JobEnd::Signal(signals::WARNING)) = ending {
            ending =
                last_checkpoints::await_them(&job, &coordinator, &server.dir).await.and(ending);
        }

        let cause = match &ending {
            Ok(JobEnd::Signal(signal)) => format!("its job got {signal}"),
            _ => "its job ended".to_owned(),
        };
        let stopped = coordinator.stop_hosting(&cause).await;
        let campaign = results::fetch(target, &name).await;
        let reached = last_checkpoints::reached(&coordinator).await;
        server.shut_down(&cause).await;
        let (ending, (), campaign) = (ending?, stopped?, campaign?);
        let status = match (ending, outcome(&campaign)) {
            (JobEnd::Campaign(status), _) => status,
            (_, Some(ended @ (Status::Completed | Status::Failed))) => ended,
            (JobEnd::Signal(signals::WARNING), _) => Status::TimedOut,
            (JobEnd::Signal(_), _) => Status::Stopped,
        };
        eprintln!("state, logs and outputs are in {}", target.dir.display());
        if let (Some(allocation), Status::TimedOut) = (&job.allocation, status)
            && campaign.status() == CampaignStatus::Suspended
        {
            let has_new_rounds = !reached?.is_subset(&reached_before);
            allocation.requeue_if_asked(campaign.queued < left_before || has_new_rounds).await?;
        }
        Ok((campaign, status))
    }

    async fn start_server(&self, job: &Job, target: &Target) -> anyhow::Result<JobServer> {
        let (host, advertised) = job.allocation.as_ref().map(Allocation::addresses).unzip();
        let has_tls = host.is_some() && !target.insecure;
        // A second job must fail before it has replaced the certificate of the first.
        storage::create_dir(&target.dir)?;
        let _starting = Owner::claim(&target.dir.join("starting"), &target.dir).await?;
        if has_tls {
            drop(Storage::claim(&target.dir, None).await?);
            init::issue_certificate(&target.dir, advertised.into_iter().flatten().collect())?;
        }
        JobServer::start(&target.dir, &self.serve_arg, self.runner.unwrap_or_default(), |config| {
            config.addresses.host = config.addresses.host.take().or(host.map(Into::into));
            config.stores.blob_store = self.scratch.clone().or(config.stores.blob_store.take());
            config.settings.job_sets = job.sets;
            config.settings.job_nodes = Some(job.node_count());
            if !has_tls {
                config.prefer_plaintext();
            }
        })
        .await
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

async fn carry_on(
    (job, mut nodes): (&Job, NodeSettings),
    server: &mut JobServer,
    campaign: &Campaign,
    (target, limits): (&Target, WaitLimits),
) -> anyhow::Result<Status> {
    let (count, coordinator) = (job.node_count(), server.coordinator());
    if count > 0 {
        let kind = if job.has_groups() { "virtual nodes" } else { "nodes" };
        eprintln!("starting {count} {kind}; their logs are in {}", target.dir.display());
    }
    if let Some(allocation) = &job.allocation {
        nodes.flags.extend(directions(&server.dir, allocation)?);
    }
    server.start_nodes(job, nodes).await?;

    let progress = Progress::new(campaign);
    tokio::select! {
        status = progress.follow(target, limits) => status,
        failure = server.nodes.keep_running(|line| progress.say(&line)) => failure,
        never = job.keep_time(&coordinator, |line| progress.say(&line)) => never,
    }
}

/// The flags with which `umbel node` on another host finds the server.
fn directions(dir: &Path, allocation: &Allocation) -> anyhow::Result<Vec<OsString>> {
    // Not through server.json, of which an NFS client may still have the last job's.
    let file = ServerFile::read(dir)?;
    let port = file.addresses.fleet.parse::<std::net::SocketAddr>()?.port();
    let address = allocation.server_address(&file.host, port);
    let mut words: Vec<OsString> = vec!["--server".into(), address.into()];
    match file.root_certificates {
        Some(ca) => words.extend(["--root-certificates".into(), ca.into()]),
        None => words.push("--insecure".into()),
    }
    Ok(words)
}
