//! The workers that one host has for simulations: `umbel workers`.
//!
//! A run's [pool](crate::exchange) connects, sends [`Order`]s and gets [`Event`]s. A host that a run has
//! started for itself ends with that run. A job's host serves one run after another, and keeps the
//! libraries that it has imported.

mod dealer;
mod filling;
mod globals;
mod outbox;
mod stopwatch;
mod trials;
mod work;

use std::{fs::File, future::pending, os::fd::AsFd, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use futures_util::{FutureExt, future::join_all};
use prost::Message as _;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use umbel_host::{
    channel::{Channel, Listener, contents},
    python::{environments::AppEnv, flwr, runner},
    resources::Capacity,
};
use umbel_wire::{
    flower::PullTaskInputResponse,
    umbel::runner::{ShareRequest, SimulationPlan},
};

use self::{
    filling::Filling,
    work::{Auto, Work},
};
use super::{
    Answerer, Archive, ForkServer, Forker, Lifetime, RunFolders, STATE_MEMORY, WorkerOptions,
};
use crate::{
    frames::{Batch, Project, Values},
    relay::Dialler,
    transfer::blocking,
};

/// The `seq` of a message: its place among those of its run.
pub type Seq = u64;

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// With a file that holds the run and its FAB, as `PullTaskInputResponse`.
    Begin {
        folders: Box<RunFolders>,
        states: PathBuf,
        installs_dependencies: bool,
    },
    /// With a payload. Each message has its `seq` and its node's partition.
    Answer(Batch, Vec<(Seq, u32)>),
    /// Nobody waits for this reply any more.
    GiveUp(Seq),
    /// The same, and its ClientApp is ended, or never called.
    Withdraw(Seq),
    End,
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    Ready {
        workers: usize,
    },
    /// Of the messages whose time is running.
    Progress(Vec<(Seq, Timing)>),
    /// Each with a payload.
    Replies(Vec<Reply>),
    Shared(ShareRequest),
    /// For the run's log.
    Remark(String),
    /// To be shown beside the run's result.
    Warning(String),
    Failed(String),
    /// It has got a signal, as in a preemption.
    Leaving,
    /// The workers have run their exit handlers.
    Ended,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub seq: Seq,
    pub timing: Timing,
    /// How long the host has kept it back.
    pub delay: Duration,
    pub batch: Batch,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Timing {
    /// How long the node would have had the message by now on a machine of its own.
    pub own: Duration,
    /// How long a worker has had it.
    pub held: Option<Duration>,
    pub has_slept: bool,
}

/// How runs reach a host.
#[derive(Serialize, Deserialize)]
pub enum Door {
    /// One run does, through its standard input.
    Input,
    Socket(PathBuf),
    /// Through the relay of the job's server.
    Relay(Dialler),
}

#[derive(Serialize, Deserialize)]
pub struct HostSettings {
    pub door: Door,
    pub plan: SimulationPlan,
    /// Which of the host's seats it has. By default all.
    pub seats: Option<std::ops::Range<usize>>,
    /// Beside `partition-id` and `num-partitions`.
    pub node_config: Values,
    /// Whether imported libraries are given up after each run.
    pub recycle: bool,
}

/// Seats that are alike. They share a fork server, and so import each library once.
struct Row {
    options: Arc<WorkerOptions>,
    /// Their places among the host's.
    seats: Vec<usize>,
    /// While no run has it.
    server: Option<ForkServer>,
}

impl HostSettings {
    /// Starts Python for them.
    async fn seats(&self, capacity: &Capacity) -> anyhow::Result<Vec<Row>> {
        let env = AppEnv::on_path().context("flwr is not on PATH")?;
        let python = runner::interpreter(&env).await.map_err(|obstacle| anyhow!(obstacle))?;
        let nodes = self.seats.as_ref().map_or(self.plan.nodes, |own| own.end as u32);
        let seats = capacity.seats_for(&SimulationPlan { nodes, ..self.plan });
        let mut seats = seats.map_err(|text| anyhow!(text))?;
        let first = self.seats.as_ref().map_or(0, |own| own.start);
        ensure!(first < seats.len(), "this host has less room than the job found");
        let lifetime = if self.plan.is_warm { Lifetime::Warm } else { Lifetime::Fresh };
        let mut rows: Vec<Row> = Vec::new();
        for (place, seat) in seats.drain(first..).enumerate() {
            if let Some(row) = rows.iter_mut().find(|row| row.options.seat == seat) {
                row.seats.push(place);
                continue;
            }
            let (env, python) = (env.clone(), python.clone());
            let options = WorkerOptions {
                env,
                python,
                lifetime,
                shares_output: true,
                seat,
                confinement: None,
            };
            // If Python cannot start, the first message tries again, and its reply says why.
            let server = ForkServer::start(&options).ok();
            rows.push(Row { options: options.into(), seats: vec![place], server });
        }
        Ok(rows)
    }

    /// On settings that do not suit this host.
    fn remarks(&self, capacity: &Capacity) -> impl Iterator<Item = String> {
        let (asked, threads) = (self.plan.cpus as usize, capacity.threads_for(&self.plan));
        let cores = (threads < asked).then(|| {
            format!(
                "each virtual node asks for {asked} cores, and gets the {threads} that its host has"
            )
        });
        let gpus = (self.plan.gpus == 0.0 && capacity.gpu_count() > 0).then(|| {
            "the simulation's workers get none of the GPUs; --node-gpus auto fills them".to_owned()
        });
        cores.into_iter().chain(gpus)
    }

    fn auto(&self, capacity: &Capacity, gpus: usize) -> std::io::Result<Option<Auto>> {
        let by_nodes = (self.plan.nodes as usize).div_ceil(gpus);
        let most = capacity.workers_per_gpu(&self.plan).min(by_nodes);
        let auto = || Auto::new(Filling::new(gpus, most, self.plan.is_warm));
        self.plan.fills_gpus.then(auto).transpose()
    }

    /// Returns when `stop` is cancelled, or when its only run has ended.
    pub async fn serve(self, stop: CancellationToken) -> anyhow::Result<()> {
        umbel_host::process::allow_many_files();
        let capacity = &Capacity::of_this_process();
        let mut seats = self.seats(capacity).await;
        match &self.door {
            Door::Input => {
                let pool = Channel::new(std::io::stdin().as_fd().try_clone_to_owned()?)?;
                self.serve_run(pool, capacity, &mut seats, &stop).await;
            }
            Door::Socket(path) => {
                seats = Ok(seats?);
                let listener = Listener::bind(path)?;
                while let Some(pool) = stop.run_until_cancelled(listener.accept()).await {
                    self.serve_run(pool?, capacity, &mut seats, &stop).await;
                }
            }
            Door::Relay(dialler) => {
                seats = Ok(seats?);
                let link = dialler.link()?;
                while let Some(joined) = stop.run_until_cancelled(dialler.join(&link)).await {
                    let (pool, carrying) = joined?;
                    tokio::join!(self.serve_run(pool, capacity, &mut seats, &stop), carrying);
                }
            }
        }
        let servers = seats.into_iter().flatten().filter_map(|row| row.server);
        join_all(servers.map(ForkServer::kill)).await;
        Ok(())
    }

    async fn serve_run(
        &self,
        pool: Channel,
        capacity: &Capacity,
        seats: &mut anyhow::Result<Vec<Row>>,
        stop: &CancellationToken,
    ) {
        let serve = async {
            let seats = seats.as_mut().map_err(|error| anyhow!("{error:#}"))?;
            let workers = seats.iter().map(|row| row.seats.len()).sum();
            pool.send(&Event::Ready { workers }, &[]).await?;
            let Some(order) = stop.run_until_cancelled(pool.receive()).await else {
                return Ok(pool.send(&Event::Leaving, &[]).await?);
            };
            let (Order::Begin { folders, states, installs_dependencies }, files) = order? else {
                return Ok(());
            };
            for text in self.remarks(capacity) {
                pool.send(&Event::Remark(text), &[]).await?;
            }
            let auto = self.auto(capacity, workers).context("cannot make a temporary folder")?;
            let release = seats[0].options.env.release();
            let install = move || {
                let (run, fab) = read_input(files.first())?;
                let project = Project::new(&flwr::home(release)?, &run, installs_dependencies)?;
                Ok((run, project.install(&fab)?))
            };
            let (run, project) = blocking(install).await.context("cannot install the app")?;
            let (config, archive) = (self.node_config.clone(), Archive::with_checkpoints(states));
            let answerer = Answerer::new(run.into(), *folders, config, archive, STATE_MEMORY)?;
            let forkers = Vec::from_iter(seats.iter_mut().map(|Row { options, seats, server }| {
                Forker::new(options.clone(), project.clone(), server.take(), seats[0] as u32)
            }));
            let of_seat = |seat| seats.iter().position(|row| row.seats.contains(&seat));
            let of_seats =
                Vec::from_iter((0..workers).filter_map(of_seat).map(|at| forkers[at].clone()));
            let warm_up = join_all(forkers.iter().map(|forker| forker.warm_up()));
            tokio::select! {
                biased;
                _ = warm_up.then(|_| pending::<()>()) => {}
                () = Work::serve(&pool, answerer, &of_seats, self.plan, auto, stop) => {}
            }
            for (row, forker) in seats.iter_mut().zip(forkers) {
                row.server = forker.end().await.filter(|_| !self.recycle);
            }
            anyhow::Ok(())
        };
        let last =
            serve.await.map_or_else(|why| Event::Failed(format!("{why:#}")), |()| Event::Ended);
        let _ = pool.send(&last, &[]).await;
    }
}

fn read_input(file: Option<&File>) -> anyhow::Result<(umbel_wire::flower::Run, bytes::Bytes)> {
    let input = PullTaskInputResponse::decode(&contents(file.context("no run came")?)?[..])?;
    input.run.zip(input.fab.map(|fab| fab.content)).context("the run lacks its app")
}
