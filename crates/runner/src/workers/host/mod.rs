//! The workers that one host has for simulations: `umbel workers`.
//!
//! A run's [pool](crate::exchange) connects, sends [`Order`]s and gets [`Event`]s. A host that a run has
//! started for itself ends with that run. A host serves one simulation after another, and keeps the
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
    resources::{Capacity, Seat},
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
    /// Comes first in each simulation, and is answered with `Ready`.
    Plan(SimulationPlan),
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
    /// By default, that of the environment on `PATH`.
    pub python: Option<PathBuf>,
    /// What it expects its simulations to ask for.
    pub plan: SimulationPlan,
    /// Which of the host's seats it has under that plan. By default all.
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

/// The rows of a host, and the plan that they were made for.
type Rows = Option<(SimulationPlan, Vec<Row>)>;

impl HostSettings {
    async fn interpreter(&self) -> anyhow::Result<(AppEnv, PathBuf)> {
        if let Some(python) = &self.python {
            let bin = python.parent().context("the interpreter is in no folder")?.to_owned();
            return Ok((AppEnv { name: String::new(), bin }, python.clone()));
        }
        let is_for_script = self.plan.is_for_script;
        let env = if is_for_script { AppEnv::for_scripts() } else { AppEnv::on_path() };
        let env = env.context("flwr is not on PATH")?;
        let python = match is_for_script {
            true => runner::script_interpreter(&env).await,
            false => runner::interpreter(&env).await,
        };
        Ok((env, python.map_err(|obstacle| anyhow!(obstacle))?))
    }

    /// A job's host takes as large a part of the machine as the job has given it, whatever the size
    /// of the workers.
    fn seats(&self, capacity: &Capacity, plan: SimulationPlan) -> anyhow::Result<Vec<Seat>> {
        let seats_for = |plan| capacity.seats_for(&plan).map_err(|text| anyhow!(text));
        let Some(own) = &self.seats else { return seats_for(plan) };
        let expected = seats_for(SimulationPlan { nodes: u32::MAX, ..self.plan })?.len();
        ensure!(own.start < expected, "this host has less room than the job found");
        let most_cpus = plan.most_cpus.into_iter().chain(self.plan.most_cpus).min();
        let all = seats_for(SimulationPlan { nodes: u32::MAX, most_cpus, ..plan })?;
        let first = own.start * all.len() / expected;
        let end = (own.end.min(expected) * all.len() / expected).max(first + 1);
        Ok(all[first..end].to_vec())
    }

    /// Keeps the rows if they suit the plan. Otherwise it starts Python for new ones.
    async fn prepare<'r>(
        &self,
        rows: &'r mut Rows,
        capacity: &Capacity,
        plan: SimulationPlan,
    ) -> anyhow::Result<&'r mut Vec<Row>> {
        let plan = SimulationPlan { nodes: self.seats.as_ref().map_or(plan.nodes, |_| 0), ..plan };
        let suited = match rows.take().filter(|(known, _)| *known == plan) {
            Some((_, known)) => known,
            None => self.rows(capacity, plan).await?,
        };
        Ok(&mut rows.insert((plan, suited)).1)
    }

    async fn rows(&self, capacity: &Capacity, plan: SimulationPlan) -> anyhow::Result<Vec<Row>> {
        let (env, python) = self.interpreter().await?;
        let lifetime = if plan.is_warm { Lifetime::Warm } else { Lifetime::Fresh };
        let mut rows: Vec<Row> = Vec::new();
        for (place, seat) in self.seats(capacity, plan)?.into_iter().enumerate() {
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
    fn remarks(plan: SimulationPlan, capacity: &Capacity) -> impl Iterator<Item = String> {
        let (asked, threads) = (plan.cpus as usize, capacity.threads_for(&plan));
        let cores = (threads < asked).then(|| {
            format!(
                "each virtual node asks for {asked} cores, and gets the {threads} that its host has"
            )
        });
        let gpus = (plan.gpus == 0.0 && capacity.gpu_count() > 0).then(|| {
            "the simulation's workers get none of the GPUs; --node-gpus auto fills them".to_owned()
        });
        cores.into_iter().chain(gpus)
    }

    fn auto(
        plan: SimulationPlan,
        capacity: &Capacity,
        gpus: usize,
    ) -> std::io::Result<Option<Auto>> {
        let by_nodes = (plan.nodes as usize).div_ceil(gpus);
        let most = capacity.workers_per_gpu(&plan).min(by_nodes);
        let auto = || Auto::new(Filling::new(gpus, most, plan.is_warm));
        plan.fills_gpus.then(auto).transpose()
    }

    /// Returns when `stop` is cancelled, or when its only run has ended.
    pub async fn serve(self, stop: CancellationToken) -> anyhow::Result<()> {
        umbel_host::process::allow_many_files();
        let capacity = &Capacity::of_this_process();
        let mut seats = None;
        if !matches!(self.door, Door::Input) {
            self.prepare(&mut seats, capacity, self.plan).await?;
        }
        match &self.door {
            Door::Input => {
                let pool = Channel::new(std::io::stdin().as_fd().try_clone_to_owned()?)?;
                while self.serve_run(&pool, capacity, &mut seats, &stop).await {}
            }
            Door::Socket(path) => {
                let listener = Listener::bind(path)?;
                while let Some(pool) = stop.run_until_cancelled(listener.accept()).await {
                    self.serve_run(&pool?, capacity, &mut seats, &stop).await;
                }
            }
            Door::Relay(dialler) => {
                let link = dialler.link()?;
                while let Some(joined) = stop.run_until_cancelled(dialler.join(&link)).await {
                    let (pool, carrying) = joined?;
                    // The relay goes on until the channel is closed.
                    let (own, seats, stop) = (&self, &mut seats, &stop);
                    let serving = async move { own.serve_run(&pool, capacity, seats, stop).await };
                    tokio::join!(serving, carrying);
                }
            }
        }
        let servers = seats.into_iter().flat_map(|(_, rows)| rows).filter_map(|row| row.server);
        join_all(servers.map(ForkServer::kill)).await;
        Ok(())
    }

    /// Returns whether the pool may ask for another simulation.
    async fn serve_run(
        &self,
        pool: &Channel,
        capacity: &Capacity,
        rows: &mut Rows,
        stop: &CancellationToken,
    ) -> bool {
        let Some(Ok((Order::Plan(plan), _))) = stop.run_until_cancelled(pool.receive()).await
        else {
            return false;
        };
        let serve = async {
            let seats = self.prepare(rows, capacity, plan).await?;
            let workers = seats.iter().map(|row| row.seats.len()).sum();
            pool.send(&Event::Ready { workers }, &[]).await?;
            let Some(order) = stop.run_until_cancelled(pool.receive()).await else {
                return Ok(pool.send(&Event::Leaving, &[]).await?);
            };
            let (Order::Begin { folders, states, installs_dependencies }, files) = order? else {
                return Ok(());
            };
            for text in Self::remarks(plan, capacity) {
                pool.send(&Event::Remark(text), &[]).await?;
            }
            let auto =
                Self::auto(plan, capacity, workers).context("cannot make a temporary folder")?;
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
                () = Work::serve(pool, answerer, &of_seats, plan, auto, stop) => {}
            }
            for (row, forker) in seats.iter_mut().zip(forkers) {
                row.server = forker.end().await.filter(|_| !self.recycle);
            }
            anyhow::Ok(())
        };
        let last =
            serve.await.map_or_else(|why| Event::Failed(format!("{why:#}")), |()| Event::Ended);
        pool.send(&last, &[]).await.is_ok() && !stop.is_cancelled()
    }
}

fn read_input(file: Option<&File>) -> anyhow::Result<(umbel_wire::flower::Run, bytes::Bytes)> {
    let input = PullTaskInputResponse::decode(&contents(file.context("no run came")?)?[..])?;
    input.run.zip(input.fab.map(|fab| fab.content)).context("the run lacks its app")
}
