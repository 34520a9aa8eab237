//! `--local` and `--slurm`: a server and nodes that last as long as the command.

use std::{
    ffi::OsString,
    num::NonZeroU32,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::sleep;
use umbel_coordinator::Coordinator;
use umbel_host::signals;
use umbel_run_state::{Hosting, Placement, Simulation, State, Time};
use umbel_wire::{
    Fault,
    umbel::{Campaign, SubmitCampaignRequest},
};

use super::{
    progress::Progress,
    results,
    run::outcome,
    slurm::{Allocation, SlurmFlags},
};
use crate::{
    client::{Target, answer},
    commands::{follow::Patience, init},
    exit::Status,
    server_file::ServerFile,
    site::{
        Site, {self},
    },
};

/// An administrator may give the job more time.
const ASK_TIME_EVERY: Duration = Duration::from_mins(5);

#[derive(clap::Args)]
#[command(next_help_heading = "A server and nodes for this campaign alone")]
#[command(group = clap::ArgGroup::new("hosted").conflicts_with("server"))]
pub struct HostFlags {
    /// Start a server and N SuperNodes on this host; a [simulation] takes N unless it has a number
    #[arg(long, group = "hosted", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    local: Option<u16>,
    /// Inside an allocation: start a server here, and a SuperNode on each other host
    #[arg(long, group = "hosted")]
    slurm: bool,
    /// Node config beside partition-id and num-partitions, as in 'data="/scratch/x"'; may be repeated
    #[arg(long, requires = "hosted", value_name = "PAIRS")]
    node_config: Vec<String>,
    /// Restart each SuperNode between runs, to free what it leaked
    #[arg(long, requires = "hosted")]
    recycle: bool,
    /// Keep the large objects of messages in this folder on the server's host
    #[arg(long, requires = "hosted", value_name = "FOLDER")]
    scratch: Option<PathBuf>,
    /// A word for `umbel serve`, as in --serve-arg=--answer-timeout=1h; may be repeated
    #[arg(long, requires = "hosted", value_name = "WORD", allow_hyphen_values = true)]
    serve_arg: Vec<OsString>,
    #[command(flatten)]
    slurm_flags: SlurmFlags,
}

pub enum Job {
    Local(usize),
    Slurm(Allocation),
}

/// Why the command ends.
enum Ending {
    Campaign(Status),
    Signal(&'static str),
}

impl Job {
    fn names(&self) -> Vec<String> {
        match self {
            Self::Local(count) => (0..*count).map(site::local_name).collect(),
            Self::Slurm(allocation) => allocation.other_hosts.clone(),
        }
    }

    /// Asks for all the job's nodes unless the placement says otherwise, and refuses one that they
    /// cannot meet: nobody else will come.
    pub fn fit(&self, mut placement: Placement) -> anyhow::Result<Placement> {
        let names = self.names();
        let stranger = placement.nodes.iter().flatten().find(|name| !names.contains(name));
        let wish = match (stranger, placement.min_nodes) {
            (Some(name), _) => format!("node {name}"),
            (_, Some(least)) if least.get() as usize > names.len() => format!("{least} nodes"),
            _ if placement.federation.is_some() => "a federation".to_owned(),
            _ if !placement.labels.is_empty() => "labels".to_owned(),
            _ => {
                let all = NonZeroU32::new(names.len() as u32).filter(|_| placement.nodes.is_none());
                placement.min_nodes = placement.min_nodes.or(all);
                return Ok(placement);
            }
        };
        let names = names.join(", ");
        Err(Status::Usage
            .because(format!("the placement asks for {wish}, but this job has only {names}")))
    }
}

impl HostFlags {
    /// A simulation needs the server alone.
    pub async fn job(&self, simulation: Option<&mut Simulation>) -> anyhow::Result<Option<Job>> {
        let job = match (self.local, simulation) {
            (Some(count), None) => Job::Local(count.into()),
            (Some(count), Some(settings)) => {
                settings.num_supernodes = settings.num_supernodes.or(NonZeroU32::new(count.into()));
                Job::Local(0)
            }
            (None, simulation) if self.slurm => {
                Job::Slurm(Allocation::find(&self.slurm_flags, simulation.is_none()).await?)
            }
            (None, _) => return Ok(None),
        };
        site::require_flwr().map(|()| Some(job))
    }

    pub async fn run(
        &self,
        job: Job,
        target: &Target,
        request: SubmitCampaignRequest,
        patience: Patience,
        signalled: impl Future<Output = &'static str>,
    ) -> anyhow::Result<(Campaign, Status)> {
        let name = request.name.clone();
        let mut site = Site::start(&target.dir, &self.serve_words(&job, target)?).await?;
        let coordinator = site.server.coordinator.clone();
        let mut left_before = 0;
        let work = async {
            change(&coordinator, |state, _| state.host(Hosting::Gathering)).await?;
            let campaign = answer(target.connect().await?.api.submit_campaign(request).await)?;
            left_before = campaign.queued;
            if let Some(status) = outcome(&campaign) {
                return Ok(Ending::Campaign(status));
            }
            let going = self.carry_on(&job, &mut site, &campaign, (target, patience));
            tokio::select! {
                biased;
                signal = signalled => Ok(Ending::Signal(signal)),
                status = going => status.map(Ending::Campaign),
            }
        };
        let ending = work.await;

        let cause = match &ending {
            Ok(Ending::Signal(signal)) => format!("its job got {signal}"),
            _ => "its job ended".to_owned(),
        };
        let stopped = change(&coordinator, |state, now| state.stop_hosting(&cause, now)).await;
        let campaign = results::fetch(target, &name).await;
        site.shut_down(&cause).await;
        let (ending, (), campaign) = (ending?, stopped?, campaign?);
        let status = match (ending, outcome(&campaign)) {
            (Ending::Campaign(status), _) => status,
            (_, Some(ended @ (Status::Completed | Status::Failed))) => ended,
            (Ending::Signal(signals::WARNING), _) => Status::TimedOut,
            (Ending::Signal(_), _) => Status::Stopped,
        };
        eprintln!("state, logs and outputs are in {}", target.dir.display());
        if let (Job::Slurm(allocation), Status::TimedOut) = (&job, status)
            && campaign.status == "suspended"
        {
            allocation.requeue_if_asked(campaign.queued < left_before).await?;
        }
        Ok((campaign, status))
    }

    fn serve_words(&self, job: &Job, target: &Target) -> anyhow::Result<Vec<OsString>> {
        let mut words: Vec<OsString> = match job {
            Job::Local(_) => vec!["--insecure".into()],
            Job::Slurm(allocation) => {
                let (host, advertised) = allocation.addresses();
                if !target.insecure {
                    init::issue_certificate(&target.dir, advertised.into_iter().collect())?;
                }
                let words = ["--host", host];
                words
                    .into_iter()
                    .chain(target.insecure.then_some("--insecure"))
                    .map(Into::into)
                    .collect()
            }
        };
        words.extend(self.scratch.iter().flat_map(|dir| ["--blob-store".into(), dir.into()]));
        Ok([words, self.serve_arg.clone()].concat())
    }

    async fn carry_on(
        &self,
        job: &Job,
        site: &mut Site,
        campaign: &Campaign,
        (target, patience): (&Target, Patience),
    ) -> anyhow::Result<Status> {
        let (names, coordinator) = (job.names(), site.server.coordinator.clone());
        if !names.is_empty() {
            eprintln!(
                "starting {} SuperNodes; their logs are in {}",
                names.len(),
                target.dir.display()
            );
        }
        let reach = match job {
            Job::Local(_) => Vec::new(),
            Job::Slurm(allocation) => directions(&site.dir, allocation)?,
        };
        for (partition, name) in names.iter().enumerate() {
            let mut command = match job {
                Job::Local(_) => site::local_node(&site.dir, name),
                Job::Slurm(allocation) => {
                    allocation.srun(name, site::node_words(&site.dir, name))?
                }
            };
            command.args(&reach).args(self.recycle.then_some("--recycle"));
            command.args(site::supernode_words(partition, names.len(), &self.node_config));
            site.add(name.clone(), command)?;
        }
        site.ready().await?;

        let progress = Progress::new(campaign);
        tokio::select! {
            status = progress.follow(target, patience) => status,
            failure = site.keep_members(|line| progress.say(&line)) => failure,
            failure = keep_time(job, &coordinator, &progress) => failure,
        }
    }
}

async fn change(
    coordinator: &Coordinator,
    change: impl FnOnce(&mut State, Time),
) -> Result<(), Fault> {
    let changed = coordinator.transact(|state, now| {
        change(state, now);
        Ok(())
    });
    changed.await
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

/// Lets the campaign start its runs, and keeps it told of when the job will end.
async fn keep_time<T>(
    job: &Job,
    coordinator: &Coordinator,
    progress: &Progress,
) -> anyhow::Result<T> {
    let mut ends_at = None;
    loop {
        if let Job::Slurm(allocation) = job {
            match allocation.time_left().await {
                Ok(left) => ends_at = left.map(|left| coordinator.now() + left),
                Err(error) => progress.say(&format!("cannot tell the job's time left: {error:#}")),
            }
        }
        // After trouble with the database, the next turn tries again.
        let told = change(coordinator, |state, _| state.host(Hosting::Ready { ends_at })).await;
        sleep(if told.is_ok() { ASK_TIME_EVERY } else { Duration::from_secs(1) }).await;
    }
}
