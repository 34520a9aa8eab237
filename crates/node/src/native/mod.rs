//! A node that calls ClientApps itself.
//!
//! `node` talks to the server, or `group` does for many virtual nodes. Neither knows anything of
//! Python. Each gives each message to the `workers`
//! of its run, which know nothing of the server and can work for any node. What a node has of a run
//! between two messages is in `contexts`, and never in a worker. `versions` stores those in an
//! `archive`, for a restart and for checkpoints.

mod apps;
mod archive;
mod capture;
mod contexts;
mod fork_server;
mod group;
mod node;
mod runs;
mod sharing;
mod unanswered;
mod versions;
mod worker;
mod workers;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::bail;
use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use umbel_host::{
    python::{environments::AppEnv, runner::Runner},
    resources::Seat,
};
use umbel_runner::attend::files::{AppFiles, SCOPE};
use umbel_runner::{frames::Values, link::is_refusal};

pub use self::archive::Archive;
pub use self::group::{GroupOptions, STATE_MEMORY, serve_simulation};
use self::{group::Group, node::Node, runs::Runs};
use crate::{
    NodeOptions,
    upstream::{Joiner, Upstream},
};

const RETRY_PAUSE: Duration = Duration::from_millis(500);
const REFUSED_PAUSE: Duration = Duration::from_secs(5);
/// After an answer that the same call would get again at once.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct NativeOptions {
    pub env: AppEnv,
    /// That environment's interpreter.
    pub python: PathBuf,
    /// Whether one worker takes all messages of a run. Otherwise each message has its own.
    pub is_warm: bool,
    /// Whether imported libraries are given up after each run.
    pub recycle: bool,
    pub installs_dependencies: bool,
    /// Whether the server gets what ClientApps print, their files and tracebacks, and their platform.
    pub shares_output: bool,
    pub node_config: Values,
    pub workplace: Workplace,
    pub seat: Seat,
}

impl NativeOptions {
    fn runner(&self) -> Runner {
        if self.is_warm { Runner::Warm } else { Runner::Fresh }
    }

    /// Starts Python for each seat.
    fn pool(&self, seats: &[Seat]) -> Vec<Runs> {
        let on = |seat: &Seat| Runs::new(Arc::new(Self { seat: seat.clone(), ..self.clone() }));
        seats.iter().map(on).collect()
    }
}

async fn end_all(pool: &[Runs]) {
    join_all(pool.iter().map(Runs::end_all)).await;
}

/// Where ClientApps work.
#[derive(Clone)]
pub enum Workplace {
    /// In the node's working directory. Each run's `UMBEL_RUN_DIR` is below this folder.
    Own(PathBuf, Arc<Archive>),
    /// Where their ServerApp does, which the server with this state directory has written down.
    WithServerApp(PathBuf),
    /// This process has the working directory of one run's ServerApp, and these are its folders.
    InRun { outputs: PathBuf, states: PathBuf, scope: PathBuf },
}

impl Workplace {
    /// The file that tells workers which files count for the run's fingerprint, if it has one.
    fn scope(&self, run: u64) -> Option<PathBuf> {
        let path = match self {
            Self::Own(..) => return None,
            Self::WithServerApp(state_dir) => AppFiles::new(state_dir, run).dir.join(SCOPE),
            Self::InRun { scope, .. } => scope.clone(),
        };
        path.canonicalize().ok()
    }
}

/// Works as one node, or as a `group` of virtual ones, until `stop` is cancelled. Fails only if the
/// server refuses the node from the start.
pub async fn serve(
    options: NodeOptions,
    native: NativeOptions,
    group: Option<GroupOptions>,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    // Python starts while the node joins.
    let pool = native
        .pool(group.as_ref().map_or(std::slice::from_ref(&native.seat), |group| &group.seats));
    let partitions = group.as_ref().map(GroupOptions::announced);
    let Some(upstream) = stop.run_until_cancelled(Upstream::new(options)).await else {
        return Ok(());
    };
    let (upstream, mut has_joined) = (upstream?, false);
    let work = async {
        loop {
            let refusal = match upstream
                .attach(native.env.version(), Joiner::Native(partitions))
                .await
            {
                Ok(id) => {
                    has_joined = true;
                    let serve = async {
                        match &group {
                            Some(group) => {
                                Group::standing(&upstream.link, &native, group, &pool).serve().await
                            }
                            None => Node::new(id, &upstream, &native, &pool[0]).serve().await,
                        }
                    };
                    match &native.workplace {
                        Workplace::Own(_, archive) => tokio::select! {
                            refusal = serve => refusal,
                            never = archive.sweep(&upstream.link) => never,
                        },
                        _ => serve.await,
                    }
                }
                Err(status) if is_refusal(&status) => status,
                Err(_) => {
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
            };
            let (name, reason) = (&upstream.identity.name, refusal.message());
            if refusal.code() == tonic::Code::Unimplemented && has_joined {
                bail!("the server is too old for node {name}: upgrade it, or give --runner stock");
            }
            if !has_joined {
                bail!("the server refused node {name}: {reason}");
            }
            tracing::warn!("the server no longer accepts this node, so it joins again: {reason}");
            end_all(&pool).await;
            sleep(REFUSED_PAUSE).await;
        }
    };
    let outcome = stop.run_until_cancelled(work).await;
    let leave = async {
        if has_joined {
            upstream.detach("`umbel node` was told to stop").await;
        }
    };
    tokio::join!(leave, end_all(&pool));
    outcome.unwrap_or(Ok(()))
}
