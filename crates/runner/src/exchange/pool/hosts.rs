//! Finds the hosts that have a simulation's workers.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    ops::Range,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use umbel_host::{Process, THIS_PROGRAM, channel::Channel, usage_error};
use umbel_wire::umbel::runner::SimulationPlan;

use crate::{
    attend::{confine, files::AppFiles, shim},
    relay::socket_of,
    workers::host::{Door, Event, HostSettings, Order},
};

/// In a job's state directory.
const FILE: &str = "umbel.hosts";
/// A job starts a host again when it has ended.
const START_LIMIT: Duration = Duration::from_mins(5);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// The hosts that a job keeps for its simulations.
#[derive(Serialize, Deserialize)]
pub struct JobHosts {
    /// The file is of no use once this process has gone.
    pub job: Option<Process>,
    /// Has their sockets.
    pub folder: PathBuf,
    /// One for each run that may go on at once, with each of its hosts' place in the job and name.
    pub teams: Vec<Vec<(u32, String)>>,
}

impl JobHosts {
    pub fn publish(&self, state_dir: &Path) -> io::Result<()> {
        fs::write(state_dir.join(FILE), serde_json::to_vec(self)?)
    }

    fn read(state_dir: &Path) -> Option<Self> {
        let hosts: Self = serde_json::from_slice(&fs::read(state_dir.join(FILE)).ok()?).ok()?;
        hosts.job?.is_running().then_some(hosts)
    }

    /// The team is this run's for as long as the file is open.
    async fn take_team(&self) -> io::Result<(File, &[(u32, String)])> {
        loop {
            for (number, team) in self.teams.iter().enumerate() {
                let lock = File::create(self.folder.join(format!("team-{number}")))?;
                if lock.try_lock().is_ok() {
                    return Ok((lock, team));
                }
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn connect(
        &self,
        (place, name): &(u32, String),
        plan: SimulationPlan,
    ) -> anyhow::Result<Host> {
        let connect = async {
            loop {
                if let Ok(channel) = Channel::connect(&socket_of(&self.folder, *place))
                    && let Some(host) = Host::greet(name, channel.into(), plan).await?
                {
                    return anyhow::Ok(host);
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        timeout(START_LIMIT, connect).await.with_context(|| format!("host {name} did not come"))?
    }
}

pub(super) struct Host {
    pub name: String,
    pub channel: Arc<Channel>,
    pub workers: usize,
    /// As large a share of the partitions as it has of the workers.
    pub partitions: Range<u32>,
}

impl Host {
    /// `None` if the host has hung up.
    async fn greet(
        name: &str,
        channel: Arc<Channel>,
        plan: SimulationPlan,
    ) -> anyhow::Result<Option<Self>> {
        let _ = channel.send(&Order::Plan(plan), &[]).await;
        match channel.receive().await {
            Ok((Event::Ready { workers }, _)) => {
                Ok(Some(Self { name: name.to_owned(), channel, workers, partitions: 0..0 }))
            }
            Ok((Event::Failed(cause), _)) => Err(usage_error(cause)),
            _ => Ok(None),
        }
    }
}

/// Whose simulations a pool has.
pub enum Owner {
    Run(AppFiles),
    /// A Python process that no server has started, with its interpreter.
    Process(PathBuf),
}

impl Owner {
    /// Starts a host beside the ServerApp, and as confined as that is. A script may have chosen
    /// `visible_gpus` for itself.
    fn start_host(
        &self,
        plan: SimulationPlan,
        visible_gpus: Option<&str>,
    ) -> anyhow::Result<Channel> {
        let (prefix, output, python) = match self {
            Self::Run(files) => (
                confine::prefix(files, umbel_host::confine::Preload::Nothing)?,
                File::options().create(true).append(true).open(&files.output)?,
                None,
            ),
            Self::Process(python) => (
                Vec::new(),
                io::stderr().as_fd().try_clone_to_owned()?.into(),
                Some(python.clone()),
            ),
        };
        let (door, node_config, recycle) = (Door::Input, Vec::new(), !plan.is_for_script);
        let settings = HostSettings { door, python, plan, seats: None, node_config, recycle };
        let own = [THIS_PROGRAM, "workers", &serde_json::to_string(&settings)?].map(OsString::from);
        let (channel, other_end) = Channel::pair()?;
        let variables = visible_gpus.map(|list| ("CUDA_VISIBLE_DEVICES", list));
        shim::start(&[prefix, own.into()].concat(), variables, other_end.into(), &output)?;
        Ok(channel)
    }

    fn job(&self) -> Option<JobHosts> {
        let Self::Run(files) = self else { return None };
        JobHosts::read(&files.state_dir).filter(|_| !confine::is_confined(files))
    }
}

/// Those of the job if it has any, and otherwise one of the owner's own, which `own` keeps for its
/// next simulation. Also returns what keeps other runs away from them.
pub(super) async fn find(
    owner: &Owner,
    own: &Mutex<Option<Arc<Channel>>>,
    plan: SimulationPlan,
    visible_gpus: Option<&str>,
) -> anyhow::Result<(Vec<Host>, Option<File>)> {
    let (mut hosts, lock) = match &owner.job() {
        Some(job) => {
            let (lock, team) = job.take_team().await?;
            (try_join_all(team.iter().map(|host| job.connect(host, plan))).await?, Some(lock))
        }
        None => {
            let kept = own.lock().take().filter(|_| visible_gpus.is_none());
            let start = || owner.start_host(plan, visible_gpus).map(Arc::new);
            let channel = kept.map_or_else(start, Ok)?;
            *own.lock() = Some(channel.clone()).filter(|_| visible_gpus.is_none());
            let host = Host::greet("local", channel, plan).await?;
            (vec![host.context("the process of its workers did not start")?], None)
        }
    };
    let (all, mut passed) = (hosts.iter().map(|host| host.workers).sum::<usize>(), 0);
    for host in &mut hosts {
        let bound = |workers: usize| (workers * plan.nodes as usize / all) as u32;
        host.partitions = bound(passed)..bound(passed + host.workers);
        passed += host.workers;
    }
    Ok((hosts, lock))
}
