//! One Python process that calls a ClientApp. `worker.py` is the other side.

use std::{
    collections::BTreeMap,
    fs::File,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use crate::{
    frames::{Batch, Run, Values},
    payload::Payload,
};
use anyhow::Context;
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::OnceCell, time::timeout};
use umbel_host::{
    Exit, Process,
    channel::{Channel, contents, memory_file},
};

use super::{
    Lifetime,
    capture::Capture,
    fork_server::{ForkServer, Imports},
    sharing::Sharing,
};

/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(3);
/// How long a driver may take to free the GPU of a process that has ended.
const RELEASE_WAIT: Duration = Duration::from_mins(1);

/// One message for one node. A payload and the node's context go with it.
#[derive(Serialize)]
pub(super) struct Task<'a> {
    pub run: &'a Run,
    pub node_id: u64,
    /// Of a virtual node.
    pub partition: Option<u32>,
    /// The bytes that this host has, for a simulated node.
    pub simulation_memory: Option<u64>,
    pub node_config: &'a Values,
    /// `None` leaves the worker in the node's working directory.
    pub working_dir: Option<&'a Path>,
    pub run_dir: &'a Path,
    /// Of a campaign's run on its own nodes: says which files the worker reports.
    pub scope: Option<&'a Path>,
    pub app_variables: &'a BTreeMap<&'static str, PathBuf>,
    pub batch: Batch,
    /// Another worker may have answered messages of this lineage before.
    pub is_successor: bool,
    /// As in the message's `StateNote`.
    pub needs_new_noise: bool,
    pub undoing: Undoing<'a>,
}

/// Where a worker keeps the way back from what its ClientApp writes. `tries.py` reads this.
#[derive(Serialize)]
pub(super) struct Undoing<'a> {
    /// The lineage's record of writes, for a node that shares its ServerApp's files.
    pub writes: Option<&'a Path>,
    /// These two are as in `Tries`, for a node that may restart and get the message again.
    pub tries: Option<&'a Path>,
    pub left_out: &'a [PathBuf],
    /// For the files outside `UMBEL_RUN_DIR` that a second try replaces.
    pub replaced: &'a Path,
    /// Drawn anew by a node that restarts.
    pub process: u64,
}

/// For a message that may be done again. `trial.py` reads this.
#[derive(Serialize)]
pub(super) struct TrialFiles {
    /// Takes the records of what it writes.
    pub records: PathBuf,
    /// That folder has those of an earlier try.
    pub is_repeat: bool,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Assignment<'a> {
    #[serde(flatten)]
    pub task: &'a Task<'a>,
    pub trial: Option<&'a TrialFiles>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Order<'a> {
    Task(Assignment<'a>),
    Exit {},
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Frame {
    /// With a payload and the node's new context. If that has secrets, a copy without them follows.
    Reply {
        batch: Batch,
        imports: Imports,
        uses: Vec<String>,
        traceback: String,
        globals: Box<Globals>,
        gpu: Box<GpuUse>,
    },
    /// A simulated node's worker has imported the app.
    Loaded {},
    /// The app's exit handlers have run. The kernel needs a while more to end the process.
    Exited {
        /// It has opened something that is still open, such as a GPU.
        holds_files: bool,
    },
}

pub(super) struct Reply {
    pub batch: Batch,
    pub payload: Payload,
    pub context: NewContext,
    pub imports: Imports,
    /// What the ClientApp has used, for the server to read.
    pub uses: Vec<String>,
    /// Empty unless the ClientApp has raised.
    pub traceback: String,
    pub globals: Globals,
    pub gpu: GpuUse,
}

/// What a message has done with its worker's GPU. `gpu.py` finds that. All but `failure` is only
/// for a trial.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct GpuUse {
    /// Why the reply must not count.
    pub failure: Option<String>,
    /// Set if it has used PyTorch's own allocator.
    pub memory: Option<GpuMemory>,
    pub allocations: u64,
    /// Also if the app or a library has caught the error.
    pub has_run_out: bool,
    /// A file whose change cannot be undone.
    pub lasting_write: Option<String>,
    pub shared_write: Option<SharedWrite>,
}

/// A file that another node has written to as well.
#[derive(Deserialize)]
pub(super) struct SharedWrite {
    pub path: String,
    pub is_appended: bool,
}

/// In bytes, at the end of a message.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct GpuMemory {
    pub total: u64,
    pub free: u64,
    /// By this worker's PyTorch, and the most that it has been.
    pub reserved: u64,
    pub peak: u64,
}

/// What a simulated node's message has done to the app's global variables. `globals.py` finds that.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Globals {
    /// The variables that it has set or changed, as a cache is filled, each with a checksum of the
    /// arrays in it, or with 0.
    pub filled: BTreeMap<String, u32>,
    /// Only of a trial: a checksum of what it has put into each cache. The name of a node's entry is
    /// its variable's, a space, and what tells it from the others.
    pub contents: BTreeMap<String, u32>,
    /// All variables that this worker's messages have changed and that are no caches, so that another
    /// worker may never get them. In a trial, each has a checksum of its present value.
    pub assigned: BTreeMap<String, u32>,
    /// A variable with an entry for each node.
    pub personal: Option<String>,
    /// Such a variable in which a node's entry has changed, so that it is no cache.
    pub node_state: Option<String>,
    /// Any other variable that messages keep changing.
    pub shared: Option<String>,
    /// The app has kept this node's `UMBEL_RUN_DIR`, so the worker can serve no other node.
    pub binds_worker: bool,
    /// The message that has filled a variable has seeded the generators too, and a later one has not.
    pub seeds_once: bool,
}

/// Tells which process has the current message, and since when. Importing the app does not count.
#[derive(Clone, Default)]
pub struct Meter(Arc<Mutex<Option<Reading>>>);

#[derive(Clone, Copy)]
pub struct Reading {
    pub process: Process,
    pub began: Instant,
    /// Set once it has replied. It then waits, and that is no sleep of its node's.
    pub ended: Option<Instant>,
}

impl Meter {
    pub fn read(&self) -> Option<Reading> {
        *self.0.lock()
    }

    pub fn reset(&self) {
        *self.0.lock() = None;
    }
}

pub(super) struct NewContext {
    pub whole: File,
    /// Set if `whole` has keys of secure aggregation, and so must never go to a disk.
    pub without_secrets: Option<File>,
}

/// A worker has ended without a reply.
pub(super) struct Death {
    /// `None` if the fork server has gone, which alone could tell.
    pub exit: Option<Exit>,
    /// Where Python was at a fatal signal.
    pub traceback: String,
}

pub(super) struct Worker {
    channel: Channel,
    /// The fork server tells on this how the worker ended.
    exits: Channel,
    exit: OnceCell<Option<Exit>>,
    traceback: File,
    process: Option<Process>,
    has_loaded: AtomicBool,
    /// Without this, it prints straight to the node's own output.
    capture: Option<Arc<Capture>>,
}

impl Worker {
    pub async fn fork(
        server: &mut ForkServer,
        lifetime: Lifetime,
        sharing: Option<Arc<Sharing>>,
    ) -> anyhow::Result<Self> {
        let ((channel, theirs), (exits, teller)) = (Channel::pair()?, Channel::pair()?);
        let traceback = memory_file()?;
        let (capture, output) = sharing.map(Capture::start).transpose()?.unzip();
        let mut files = vec![theirs.as_fd(), teller.as_fd(), traceback.as_fd()];
        files.extend(output.as_ref().map(AsFd::as_fd));
        let pid = server.fork(lifetime, &files).await?;
        let (process, has_loaded) = (Process::find(pid), false.into());
        Ok(Self { channel, exits, exit: OnceCell::new(), traceback, process, has_loaded, capture })
    }

    /// Whether it runs, and its fork server does too.
    pub fn is_attached(&self) -> bool {
        self.exits.is_silent()
    }

    /// The payload is let go as soon as the worker has it.
    pub async fn call(
        &self,
        assignment: Assignment<'_>,
        payload: Arc<Payload>,
        context: &File,
        meter: &Meter,
    ) -> Result<Reply, Death> {
        self.capture.iter().for_each(|capture| capture.turn_to(assignment.task.partition));
        let outcome = self.exchange(assignment, payload, context, meter).await;
        self.drain();
        outcome
    }

    fn drain(&self) {
        self.capture.iter().for_each(|capture| capture.drain());
    }

    async fn exchange(
        &self,
        assignment: Assignment<'_>,
        payload: Arc<Payload>,
        context: &File,
        meter: &Meter,
    ) -> Result<Reply, Death> {
        let exchange = async {
            self.channel
                .send(&Order::Task(assignment), &[payload.as_fd(), context.as_fd()])
                .await?;
            drop(payload);
            self.reply(meter).await
        };
        // The channel alone does not show a death: the app's own children may keep it open.
        let exit = tokio::select! {
            biased;
            reply = exchange => match reply {
                Ok(reply) => return Ok(reply),
                Err(_) => match timeout(GRACE, self.exit()).await {
                    Ok(exit) => exit,
                    Err(_) => self.end().then(|()| self.exit()).await,
                },
            },
            exit = self.exit() => exit,
        };
        // A fresh worker exits right after its reply, which may have been noticed second.
        if let Ok(Ok(reply)) = timeout(Duration::from_millis(10), self.reply(meter)).await {
            return Ok(reply);
        }
        let traceback = contents(&self.traceback).unwrap_or_default();
        Err(Death { exit, traceback: String::from_utf8_lossy(&traceback).into_owned() })
    }

    async fn reply(&self, meter: &Meter) -> anyhow::Result<Reply> {
        loop {
            if self.has_loaded.load(Ordering::Relaxed) && meter.read().is_none() {
                *meter.0.lock() = self.process.map(|process| Reading {
                    process,
                    began: Instant::now(),
                    ended: None,
                });
            }
            match self.channel.receive().await? {
                (Frame::Loaded {}, _) => self.has_loaded.store(true, Ordering::Relaxed),
                (Frame::Exited { .. }, _) => anyhow::bail!("the worker has exited"),
                (Frame::Reply { batch, imports, uses, traceback, globals, gpu }, files) => {
                    meter
                        .0
                        .lock()
                        .iter_mut()
                        .for_each(|reading| reading.ended = Some(Instant::now()));
                    let mut files = files.into_iter();
                    let (payload, whole) =
                        files.next().zip(files.next()).context("a reply lacks its files")?;
                    let context = NewContext { whole, without_secrets: files.next() };
                    let payload = Payload::of(payload)?;
                    return Ok(Reply {
                        batch,
                        payload,
                        context,
                        imports,
                        uses,
                        traceback,
                        globals: *globals,
                        gpu: *gpu,
                    });
                }
            }
        }
    }

    async fn exit(&self) -> Option<Exit> {
        let told = async || self.exits.receive().await.ok().map(|(exit, _)| exit);
        *self.exit.get_or_init(told).await
    }

    /// Returns whether the app's threads and exit handlers were done in time. If so, it has also let
    /// go of its GPU.
    pub async fn wind_down(&self, limit: Duration) -> bool {
        let handlers = async {
            // A fresh worker that has replied is on its way already.
            let _ = self.channel.send(&Order::Exit {}, &[]).await;
            tokio::select! {
                biased;
                frame = self.channel.receive() => {
                    !matches!(frame, Ok((Frame::Exited { holds_files: false }, _)))
                }
                _ = self.exit() => true,
            }
        };
        let Ok(may_hold_files) = timeout(limit, handlers).await else { return false };
        if may_hold_files {
            // Only then has the kernel closed them. Its children have inherited them.
            let _ = timeout(RELEASE_WAIT, self.exit()).await;
            self.end().await;
        }
        self.drain();
        true
    }

    /// Ends the process and all that it has started.
    pub async fn end(&self) {
        if let Some(process) = self.process {
            let end = move || umbel_host::process::end(|| process.tree(), GRACE);
            let _ = tokio::task::spawn_blocking(end).await;
            // Its other threads may outlast the first, and keep its GPU until they have ended too.
            let _ = timeout(GRACE, self.exit()).await;
        }
        self.drain();
    }
}
