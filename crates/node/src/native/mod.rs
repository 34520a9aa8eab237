//! A node that calls ClientApps itself.
//!
//! `node` talks to the server, and knows nothing of Python. It gives each message to the `workers`
//! of its run, which know nothing of the server and can work for any node. What a node has of a run
//! between two messages is in `contexts`, and never in a worker.

mod contexts;
mod fork_server;
mod node;
mod runs;
mod worker;
mod workers;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::bail;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use umbel_host::python::environments::AppEnv;
use umbel_runner::{frames::Values, link::is_refusal};

use self::{node::Node, runs::Runs};
use crate::{NodeOptions, upstream::Upstream};

const RETRY_PAUSE: Duration = Duration::from_millis(500);
const REFUSED_PAUSE: Duration = Duration::from_secs(5);

pub struct NativeOptions {
    pub env: AppEnv,
    /// That environment's interpreter.
    pub python: PathBuf,
    /// Whether one worker takes all messages of a run. Otherwise each message has its own.
    pub is_warm: bool,
    /// Whether imported libraries are given up after each run.
    pub recycle: bool,
    pub installs_dependencies: bool,
    pub node_config: Values,
    pub workplace: Workplace,
}

/// Where ClientApps work.
pub enum Workplace {
    /// In the node's working directory. Each run's `UMBEL_RUN_DIR` is below this folder.
    Own(PathBuf),
    /// Where their ServerApp does, which the server with this state directory has written down.
    WithServerApp(PathBuf),
}

/// Works until `stop` is cancelled. Fails only if the server refuses the node from the start.
pub async fn serve(
    options: NodeOptions,
    native: NativeOptions,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let native = Arc::new(native);
    // Python starts while the node joins.
    let runs = Runs::new(native.clone());
    let Some(upstream) = stop.run_until_cancelled(Upstream::new(options)).await else {
        return Ok(());
    };
    let (upstream, mut has_joined) = (upstream?, false);
    let work = async {
        loop {
            let refusal = match upstream.attach(native.env.version(), false).await {
                Ok(id) => {
                    has_joined = true;
                    Node::new(id, &upstream, &native, &runs).serve().await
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
