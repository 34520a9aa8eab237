//! The calls that only a simulation makes: those of a script, of a simulated clock, and of a
//! ServerApp that calls the ClientApps itself.

use std::{os::fd::AsFd, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use serde::{Deserialize, Serialize};
use umbel_devices::{Column, Fleet, Micros};
use umbel_host::{channel::Channel, resources};
use umbel_messages::FromProto;
use umbel_run_state::{self as state, Devices, NodeId, RunConfig, SIMULATED};
use umbel_wire::{
    flower::fab,
    umbel::{reports::Report, runner::SimulationPlan},
};

use super::{
    Answer, Pool,
    book::schedule::{Backlog, Schedule, Waited},
};
use crate::{
    frames::Batch,
    payload::Payload,
    workers::host::{Reply, Seq, Timing},
};

const MOST_WRITTEN_DEVICES: u32 = 100_000;
const NOT_REPEATABLE: &str =
    "it is not repeatable, since `slowdown` makes its clock follow this host's speed";

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolRequest {
    /// A script begins a simulation.
    Simulate(Wish),
    EndSimulation {},
    /// Comes before the first message to a device.
    StartClock {
        seed: String,
        backlog: Backlog,
    },
    Online(Micros),
    Backlog {},
    /// Asks for a message to answer.
    Take {},
    /// With a payload.
    Reply {
        seq: Seq,
        seconds: f64,
        batch: Batch,
    },
}

/// What a script has asked Flower for.
#[derive(Deserialize)]
pub struct Wish {
    nodes: u32,
    cpus: u32,
    gpus: f32,
    most_cpus: Option<u32>,
    most_gpus: Option<u32>,
    /// Set if the script has changed `CUDA_VISIBLE_DEVICES`.
    visible_gpus: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolAnswer {
    Simulation(Simulation),
    /// The devices as a CSV file, if any of their numbers are drawn.
    Drawn(Option<String>),
    Waited(Waited),
    /// The partitions, and until when that holds.
    Online(Vec<u32>, Micros),
    Backlog(Backlog),
    /// With a payload.
    Task {
        seq: Seq,
        partition: u32,
        batch: Batch,
    },
}

/// Its nodes have consecutive ids, and are named by their partitions.
#[derive(Serialize)]
pub struct Simulation {
    nodes: u32,
    first_id: u64,
    name_prefix: &'static str,
    /// The bytes that this host has for it.
    memory: u64,
    /// Of each worker.
    threads: usize,
    fills_gpus: bool,
    is_inline: bool,
    has_devices: bool,
    has_availability: bool,
}

impl Pool {
    fn fleet(&self) -> anyhow::Result<Option<Fleet>> {
        let Some(settings) = self.book.lock().setup.devices.clone() else { return Ok(None) };
        let files = fab::device_files(self.fab.get().context("the run has not begun")?)?;
        let fleet = Fleet::read(&Devices(RunConfig::from_proto(settings)?), &files);
        let checked = fleet.and_then(|fleet| fleet.require(self.nodes()).map(|()| fleet));
        checked.map(Some).map_err(|cause| anyhow!(cause))
    }

    /// Of the simulation that goes on, with this plan.
    pub fn describe(&self, plan: SimulationPlan) -> anyhow::Result<Simulation> {
        let fleet = self.fleet()?;
        Ok(Simulation {
            nodes: self.nodes(),
            first_id: NodeId::simulated(0).0,
            name_prefix: SIMULATED,
            memory: resources::memory(),
            threads: resources::Capacity { cpus: resources::cores(), gpus: None }
                .threads_for(&plan),
            fills_gpus: plan.fills_gpus,
            is_inline: self.book.lock().setup.is_inline,
            has_devices: fleet.is_some(),
            has_availability: fleet.is_some_and(|fleet| fleet.has_availability()),
        })
    }

    pub async fn answer(
        self: &Arc<Self>,
        request: PoolRequest,
        payload: Option<Payload>,
        app: &Channel,
    ) -> anyhow::Result<Answer> {
        match request {
            PoolRequest::Simulate(wish) => {
                return self.simulate(wish).await.map(PoolAnswer::Simulation).map(Answer::Pool);
            }
            PoolRequest::EndSimulation {} => self.end_simulation().await,
            PoolRequest::StartClock { seed, backlog } => {
                return self.start_clock(seed, backlog).map(PoolAnswer::Drawn).map(Answer::Pool);
            }
            PoolRequest::Online(now) => {
                let book = self.book.lock();
                let schedule = book.schedule.as_ref().context("the clock has not started")?;
                let (partitions, until) = schedule.online(book.nodes, now);
                return Ok(Answer::Pool(PoolAnswer::Online(partitions, until)));
            }
            PoolRequest::Backlog {} => {
                return Ok(Answer::Pool(PoolAnswer::Backlog(self.book.lock().backlog())));
            }
            PoolRequest::Take {} => {
                let all = std::mem::take(&mut self.book.lock().dispatches);
                for next in all {
                    let mut batch = next.batch.only(next.place);
                    batch.messages[0].clock = next.clock;
                    let task = PoolAnswer::Task { seq: next.seq, partition: next.partition, batch };
                    app.send(&task, &[next.payload.as_fd()]).await?;
                }
            }
            PoolRequest::Reply { seq, seconds, batch } => {
                let payload = payload.context("the frame has no payload")?;
                // No deadline runs, since a debugger may have held the process up.
                let timing =
                    Timing { held: Duration::try_from_secs_f64(seconds).ok(), ..Timing::default() };
                let (batch, payload) = crate::checksums::identify(batch, payload).await?;
                self.book
                    .lock()
                    .reply(Reply { seq, timing, delay: Duration::ZERO, batch }, payload);
            }
        }
        Ok(Answer::Done {})
    }

    async fn simulate(self: &Arc<Self>, wish: Wish) -> anyhow::Result<Simulation> {
        let Wish { nodes, cpus, gpus, most_cpus, most_gpus, visible_gpus } = wish;
        let num_supernodes = Some(nodes.try_into().context("a simulation needs a client")?);
        state::Simulation { num_supernodes, ..Default::default() }
            .check()
            .map_err(|it| anyhow!(it))?;
        self.end_simulation().await;
        let given = self.book.lock().setup.plan.unwrap_or_default();
        let least = |one: Option<u32>, other| one.into_iter().chain(other).min();
        let plan = SimulationPlan {
            nodes,
            cpus,
            gpus: if given.fills_gpus { given.gpus } else { gpus },
            most_cpus: least(given.most_cpus, most_cpus),
            most_gpus: least(given.most_gpus, most_gpus),
            ..given
        };
        self.book.lock().ledger.add(&Report::Simulates { nodes });
        self.book.lock().ledger.flush()?;
        self.open(plan, visible_gpus);
        self.describe(plan)
    }

    fn start_clock(&self, seed: String, backlog: Backlog) -> anyhow::Result<Option<String>> {
        let fleet = self.fleet()?.context("the simulation has no devices")?;
        let (schedule, mut book) = (Schedule::new(fleet, seed, backlog), self.book.lock());
        if schedule.fleet.has(Column::Slowdown) {
            book.ledger.add(&Report::Warning { text: NOT_REPEATABLE.to_owned() });
        }
        let is_wanted = schedule.fleet.is_drawn() && book.nodes <= MOST_WRITTEN_DEVICES;
        let drawn = is_wanted.then(|| schedule.as_csv(book.nodes)).transpose()?;
        book.schedule = Some(schedule);
        Ok(drawn.map(String::from_utf8).transpose()?)
    }
}
