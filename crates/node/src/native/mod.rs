//! A node that calls ClientApps itself.
//!
//! `node` talks to the server, or `group` does for many virtual nodes. Each gives its messages to the
//! runner's workers, which know nothing of the server.

mod apps;
mod group;
mod node;
mod runs;
mod sharing;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::bail;
use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use umbel_host::resources::Seat;
use umbel_runner::{
    frames::Values,
    link::is_refusal,
    workers::{Archive, WorkerOptions},
};

pub use self::group::GroupOptions;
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
    pub workers: WorkerOptions,
    /// Whether imported libraries are given up after each run.
    pub recycle: bool,
    pub installs_dependencies: bool,
    pub node_config: Values,
    pub workplace: Workplace,
}

impl NativeOptions {
    /// Starts Python for each seat.
    fn pool(&self, seats: &[Seat], state_memory: u64) -> Vec<Runs> {
        let on = |(seat, number): (&Seat, _)| {
            let mut options = self.clone();
            options.workers.seat = seat.clone();
            Runs::new(options, number, state_memory / seats.len() as u64)
        };
        seats.iter().zip(0..).map(on).collect()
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
    let pool = match &group {
        Some(group) => native.pool(&group.seats, group.state_memory),
        None => native.pool(&[Seat::default()], u64::MAX),
    };
    let partitions = group.as_ref().map(GroupOptions::announced);
    let Some(upstream) = stop.run_until_cancelled(Upstream::new(options)).await else {
        return Ok(());
    };
    let (upstream, mut has_joined) = (upstream?, false);
    let work = async {
        loop {
            let refusal = match upstream
                .attach(native.workers.env.version(), Joiner::Native(partitions))
                .await
            {
                Ok(id) => {
                    has_joined = true;
                    let serve = async {
                        match &group {
                            Some(group) => {
                                Group::new(&upstream.link, &native, group, &pool).serve().await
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
