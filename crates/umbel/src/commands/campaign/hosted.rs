//! `--local` and `--slurm`: a server and nodes that last as long as the command.

use crate::commands::run_config::Overrides;
use crate::runner_flag;
use std::{ffi::OsString, num::NonZeroU32, path::Path, time::Duration};
use umbel_host::python::runner::Runner;

use umbel_campaign::hosts::{Allocation, Job, NodeSettings, SlurmOptions, require_flwr};
use umbel_host::signals;
use umbel_messages::ToProto;
use umbel_run_state::{Hosting, Simulation};
use umbel_server::{Config, state_dir::server_file::ServerFile};
use umbel_wire::umbel::{Campaign, CampaignStatus, SubmitCampaignRequest};

use super::{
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
    /// What calls the app [default: fresh]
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
    #[command(flatten)]
    slurm_flags: SlurmFlags,
}

#[derive(Clone, clap::Args)]
struct SlurmFlags {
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
    fn from(SlurmFlags { srun_arg, interface, requeue, time_margin }: SlurmFlags) -> Self {
        Self { srun_words: srun_arg, interface, requeue, time_margin }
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
    pub fn complete(
        &self,
        Prepared { request, manifest, placement, .. }: &mut Prepared,
        job: Option<&Job>,
    ) -> anyhow::Result<()> {
        if let Some(job) = job {
            request.placement = Some(job.fit(placement.clone())?.to_proto());
            request.nodes = Some(job.names().len() as u32);
        }
        Overrides::of_node(&self.node_config).map_err(|text| Status::Usage.because(text))?;
        request.node_config = Some(self.node_config.join(" "));
        request.warm = Some(self.runner == Some(Runner::Warm));
        let environments = Config::from(Flags::for_job(&self.serve_arg)?).apps.environments;
        let asked = request.execution.as_ref().and_then(|execution| execution.app_env.as_deref());
        let (chosen, _) =
            environments.choose(asked, manifest).map_err(|text| Status::Usage.because(text))?;
        request.flwr = chosen.version();
        Ok(())
    }

    /// A simulation needs the server alone.
    pub async fn job(&self, simulation: Option<&mut Simulation>) -> anyhow::Result<Option<Job>> {
        let job = match (self.local, simulation) {
            (Some(count), None) => Job::Local(count.into()),
            (Some(count), Some(settings)) => {
                settings.num_supernodes = settings.num_supernodes.or(NonZeroU32::new(count.into()));
                Job::Local(0)
            }
            (None, simulation) if self.slurm => Job::Slurm(
                Allocation::find(self.slurm_flags.clone().into(), simulation.is_none()).await?,
            ),
            (None, _) => return Ok(None),
        };
        require_flwr().map(|()| Some(job))
    }

    pub async fn run(
        &self,
        job: Job,
        target: &Target,
        request: SubmitCampaignRequest,
        limits: WaitLimits,
        signalled: impl Future<Output = &'static str>,
    ) -> anyhow::Result<(Campaign, Status)> {
        let name = request.name.clone();
        let mut server = self.start_server(&job, target).await?;
        let coordinator = server.coordinator();
        let mut left_before = 0;
        let work = async {
            coordinator.host(Hosting::Gathering).await?;
            let campaign = answer(target.connect().await?.api.submit_campaign(request).await)?;
            left_before = campaign.queued;
            if let Some(status) = outcome(&campaign) {
                return Ok(JobEnd::Campaign(status));
            }
            let going = self.carry_on(&job, &mut server, &campaign, (target, limits));
            tokio::select! {
                biased;
                signal = signalled => Ok(JobEnd::Signal(signal)),
                status = going => status.map(JobEnd::Campaign),
            }
        };
        let ending = work.await;

        let cause = match &ending {
            Ok(JobEnd::Signal(signal)) => format!("its job got {signal}"),
            _ => "its job ended".to_owned(),
        };
        let stopped = coordinator.stop_hosting(&cause).await;
        let campaign = results::fetch(target, &name).await;
        server.shut_down(&cause).await;
        let (ending, (), campaign) = (ending?, stopped?, campaign?);
        let status = match (ending, outcome(&campaign)) {
            (JobEnd::Campaign(status), _) => status,
            (_, Some(ended @ (Status::Completed | Status::Failed))) => ended,
            (JobEnd::Signal(signals::WARNING), _) => Status::TimedOut,
            (JobEnd::Signal(_), _) => Status::Stopped,
        };
        eprintln!("state, logs and outputs are in {}", target.dir.display());
        if let (Job::Slurm(allocation), Status::TimedOut) = (&job, status)
            && campaign.status() == CampaignStatus::Suspended
        {
            allocation.requeue_if_asked(campaign.queued < left_before).await?;
        }
        Ok((campaign, status))
    }

    async fn start_server(&self, job: &Job, target: &Target) -> anyhow::Result<JobServer> {
        let (host, advertised) = match job {
            Job::Local(_) => None,
            Job::Slurm(allocation) => Some(allocation.addresses()),
        }
        .unzip();
        let has_tls = host.is_some() && !target.insecure;
        if has_tls {
            init::issue_certificate(&target.dir, advertised.into_iter().flatten().collect())?;
        }
        JobServer::start(&target.dir, &self.serve_arg, self.runner.unwrap_or_default(), |config| {
            config.addresses.host = config.addresses.host.take().or(host.map(Into::into));
            config.stores.blob_store = self.scratch.clone().or(config.stores.blob_store.take());
            if !has_tls {
                config.prefer_plaintext();
            }
        })
        .await
    }

    async fn carry_on(
        &self,
        job: &Job,
        server: &mut JobServer,
        campaign: &Campaign,
        (target, limits): (&Target, WaitLimits),
    ) -> anyhow::Result<Status> {
        let (names, coordinator) = (job.names(), server.coordinator());
        if !names.is_empty() {
            eprintln!("starting {} nodes; their logs are in {}", names.len(), target.dir.display());
        }
        let mut flags = match job {
            Job::Local(_) => Vec::new(),
            Job::Slurm(allocation) => directions(&server.dir, allocation)?,
        };
        flags.extend(self.recycle.then(|| "--recycle".into()));
        server.start_nodes(job, NodeSettings { flags, config: self.node_config.clone() }).await?;

        let progress = Progress::new(campaign);
        tokio::select! {
            status = progress.follow(target, limits) => status,
            failure = server.nodes.keep_running(|line| progress.say(&line)) => failure,
            never = job.keep_time(&coordinator, |line| progress.say(&line)) => never,
        }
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
