//! Finds the hosts that have a simulation's workers.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use umbel_host::{Process, THIS_PROGRAM, channel::Channel, usage_error};
use umbel_wire::umbel::runner::SimulationPlan;

use crate::{
    attend::{confine, files::AppFiles, shim},
    relay::socket_of,
    workers::host::{Door, Event, HostSettings},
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
    pub plan: SimulationPlan,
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

    async fn connect(&self, (place, name): &(u32, String)) -> anyhow::Result<Host> {
        let connect = async {
            loop {
                if let Ok(channel) = Channel::connect(&socket_of(&self.folder, *place))
                    && let Some(host) = Host::greet(name, channel).await?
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
    pub channel: Channel,
    pub workers: usize,
    /// As large a share of the partitions as it has of the workers.
    pub partitions: Range<u32>,
}

impl Host {
    /// `None` if the host has hung up.
    async fn greet(name: &str, channel: Channel) -> anyhow::Result<Option<Self>> {
        match channel.receive().await {
            Ok((Event::Ready { workers }, _)) => {
                Ok(Some(Self { name: name.to_owned(), channel, workers, partitions: 0..0 }))
            }
            Ok((Event::Failed(cause), _)) => Err(usage_error(cause)),
            _ => Ok(None),
        }
    }

    /// Starts one beside the ServerApp, and as confined as that is.
    async fn start(files: &AppFiles, plan: SimulationPlan) -> anyhow::Result<Self> {
        let (door, node_config) = (Door::Input, Vec::new());
        let settings = HostSettings { door, plan, seats: None, node_config, recycle: true };
        let own = [THIS_PROGRAM, "workers", &serde_json::to_string(&settings)?].map(Into::into);
        let command =
            [confine::prefix(files, umbel_host::confine::Preload::Nothing)?, own.into()].concat();
        let (channel, other_end) = Channel::pair()?;
        let output = File::options().create(true).append(true).open(&files.output)?;
        shim::start(&command, other_end.into(), &output)?;
        Self::greet("local", channel).await?.context("the process of its workers did not start")
    }
}

/// Those of the job if it has any for this plan, and otherwise one of the run's own. Also returns
/// what keeps other runs away from them.
pub(super) async fn find(
    files: &AppFiles,
    plan: SimulationPlan,
) -> anyhow::Result<(Vec<Host>, Option<File>)> {
    let is_confined = confine::is_confined(files);
    let job = JobHosts::read(&files.state_dir).filter(|job| job.plan == plan && !is_confined);
    let (mut hosts, lock) = match &job {
        Some(job) => {
            let (lock, team) = job.take_team().await?;
            (try_join_all(team.iter().map(|host| job.connect(host))).await?, Some(lock))
        }
        None => (vec![Host::start(files, plan).await?], None),
    };
    let (all, mut passed) = (hosts.iter().map(|host| host.workers).sum::<usize>(), 0);
    for host in &mut hosts {
        let bound = |workers: usize| (workers * plan.nodes as usize / all) as u32;
        host.partitions = bound(passed)..bound(passed + host.workers);
        passed += host.workers;
    }
    Ok((hosts, lock))
}
