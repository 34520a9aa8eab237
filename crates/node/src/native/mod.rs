//! A node that calls ClientApps itself.
//!
//! `node` talks to the server, for one real node or for a group of virtual ones. It gives each message
//! to the runner's workers, which know nothing of the server.

pub(crate) mod apps;
mod gate;
mod node;
mod replies;
mod runs;
mod sharing;

use std::{ops::Range, path::PathBuf, sync::Arc, time::Duration};

use anyhow::bail;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use umbel_host::resources::Seat;
use umbel_runner::{
    frames::Values,
    link::is_refusal,
    workers::{Archive, WorkerOptions},
};
use umbel_wire::umbel::Partitions;

use self::{node::Node, runs::Runs};
use crate::{
    NodeOptions,
    site::{Site, review},
    upstream::{Joiner, Upstream},
};

const RETRY_PAUSE: Duration = Duration::from_millis(500);
const REFUSED_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct NativeOptions {
    pub workers: WorkerOptions,
    /// Whether imported libraries are given up after each run.
    pub recycle: bool,
    pub installs_dependencies: bool,
    pub node_config: Values,
    pub workplace: Workplace,
    /// Where transfers outlast a restart. A job's node has no such folder: it would be on the server's
    /// file system, where a copy costs as much as the transfer.
    pub spools: Option<PathBuf>,
}

impl NativeOptions {
    fn site(&self) -> Option<&Arc<Site>> {
        match &self.workplace {
            Workplace::Own(site, _) => Some(site),
            Workplace::WithServerApp(_) => None,
        }
    }
}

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

/// Where ClientApps work.
#[derive(Clone)]
pub enum Workplace {
    /// In the node's working directory. Each run's `UMBEL_RUN_DIR` is among the site's files.
    Own(Arc<Site>, Arc<Archive>),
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
    let partitions = group.as_ref().map(|GroupOptions { partitions, .. }| Partitions {
        first: partitions.start,
        count: partitions.len() as u32,
    });
    // Python starts while the node joins.
    let runs = Runs::new(native.clone(), group);
    let Some(upstream) = stop.run_until_cancelled(Upstream::new(options)).await else {
        return Ok(());
    };
    let (upstream, mut has_joined) = (upstream?, false);
    let work = async {
        loop {
            replies::deliver_left(&upstream.link, runs.spools()).await;
            let refusal = match upstream
                .attach(native.workers.env.version(), Joiner::Native(partitions))
                .await
            {
                Ok(id) => {
                    has_joined = true;
                    let serve = Node::new(id, &upstream, &runs).serve();
                    match &native.workplace {
                        Workplace::Own(_, archive) => tokio::select! {
                            refusal = serve => refusal,
                            never = archive.sweep(&upstream.link) => never,
                            never = review::keep_up(&upstream, id) => match never {},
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
            runs.end_all().await;
            sleep(REFUSED_PAUSE).await;
        }
    };
    let outcome = stop.run_until_cancelled(work).await;
    let leave = async {
        if has_joined {
            upstream.detach("`umbel node` was told to stop").await;
        }
    };
    tokio::join!(leave, runs.end_all());
    outcome.unwrap_or(Ok(()))
}
