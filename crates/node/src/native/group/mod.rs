//! Many virtual nodes in one process.
//!
//! For each run, the nodes are dealt out to [`lane`]s, and each lane has one seat's worker. A node
//! stays in its lane, so what a warm worker has cached for it is there for its next message.

mod lane;
mod replies;

use std::{
    collections::{BTreeMap, HashMap},
    future::pending,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use umbel_host::resources::Seat;
use umbel_runner::{
    link::{Link, Rpc},
    transfer::Shelf,
};
use umbel_wire::{
    flower::{self, GetFabRequest, GetFabResponse},
    umbel::{Partitions, runner::*},
};

use self::lane::Lane;
use super::{NativeOptions, PAUSE, apps::install_app, runs::Runs};

const WATCH: Rpc<GroupWatchRequest, GroupWatchResponse> =
    Rpc::new("/umbel.v1.runner.GroupRunner/Watch");
const GET_FAB: Rpc<GetFabRequest, GetFabResponse> =
    Rpc::large("/umbel.v1.runner.GroupRunner/GetFab");

pub struct GroupOptions {
    /// One virtual node for each.
    pub partitions: Range<u32>,
    /// How many there are in all groups together.
    pub all_partitions: u32,
    /// At least one.
    pub seats: Vec<Seat>,
    /// The bytes of `context.state` that are kept in memory for each run. The rest goes to disk.
    pub state_memory: u64,
}

impl GroupOptions {
    pub(super) fn announced(&self) -> Partitions {
        Partitions { first: self.partitions.start, count: self.partitions.len() as u32 }
    }
}

pub(super) struct Group<'a> {
    link: &'a Arc<Link>,
    /// By this, the server tells it from another process with its key.
    process: u64,
    native: &'a NativeOptions,
    options: &'a GroupOptions,
    /// One for each seat.
    pool: &'a [Runs],
    /// The ids of the messages that workers have, each with a way to give it up.
    held: Mutex<HashMap<String, CancellationToken>>,
}

impl<'a> Group<'a> {
    pub fn new(
        link: &'a Arc<Link>,
        native: &'a NativeOptions,
        options: &'a GroupOptions,
        pool: &'a [Runs],
    ) -> Self {
        let process = uuid::Uuid::new_v4().as_u64_pair().1;
        Self { link, process, native, options, pool, held: Mutex::default() }
    }

    /// Works until the server refuses the group, and returns that refusal.
    pub async fn serve(&self) -> Status {
        let (mut known, mut serving) =
            (BTreeMap::<u64, CancellationToken>::new(), FuturesUnordered::new());
        let mut pause = Duration::ZERO;
        loop {
            let request = GroupWatchRequest {
                known_runs: known.keys().copied().collect(),
                process: self.process,
            };
            let watch = async {
                sleep(pause).await;
                self.link.call(&WATCH, request).await
            };
            let work = async {
                while serving.next().await.is_some() {}
                pending().await
            };
            let orders = tokio::select! {
                orders = watch => orders,
                never = work => never,
            };
            let orders = match orders {
                Ok(orders) => orders,
                Err(refusal) => return refusal,
            };

            for run in orders.ended_runs {
                known.remove(&run).inspect(CancellationToken::cancel);
                self.pool.iter().for_each(|runs| runs.end(run));
            }
            for run in orders.new_runs {
                let ended = known.entry(run.run_id).or_default().clone();
                serving.push(ended.run_until_cancelled_owned(self.serve_run(run)));
            }
            let (held, overdue) = (self.held.lock(), orders.overdue_message_ids);
            overdue.iter().filter_map(|id| held.get(id)).for_each(CancellationToken::cancel);
            pause = if overdue.is_empty() { Duration::ZERO } else { PAUSE };
        }
    }

    async fn serve_run(&self, run: flower::Run) {
        let project = install_app(self.native, &run, (self.link, &GET_FAB, None)).await;
        let shelf = Shelf::default();
        let lanes = self.pool.iter().zip(0..).map(|(runs, number)| {
            let live = (project.clone()).and_then(|project| {
                Ok(runs.begin(run.clone().into(), project, None, self.link)?)
            });
            Lane::new(self, run.run_id, (number, self.pool.len() as u32), live, &shelf).serve()
        });
        join_all(lanes).await;
    }
}
