//! Nodes that stop in the middle of large transfers and keep their connections open.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::task::JoinSet;

use crate::{
    app::App,
    channel::Sending,
    fleet::Stage,
    node::Node,
    payload::{Chunks, Shape},
    rpc::{Api, Rpc},
    target::Target,
    transfer::{Peer, WORKERS, pull_request, push_request},
};

const QUIET_WINDOW: Duration = Duration::from_secs(1);
const QUIET_CPU_SECONDS: f64 = 0.1;

pub struct Stalled(JoinSet<()>);

/// The transfers first move gigabytes, and only the server's CPU time shows when they have stopped.
async fn until_quiet(target: Target) -> Result<()> {
    let meter = target.meter();
    loop {
        let before = meter.cpu_seconds()?;
        tokio::time::sleep(QUIET_WINDOW).await;
        if meter.cpu_seconds()? - before < QUIET_CPU_SECONDS {
            return Ok(());
        }
    }
}

impl Stalled {
    pub async fn begin(target: Target, app: &App, nodes: usize) -> Result<Self> {
        let mut transfers = JoinSet::new();
        let chunk_bytes = target.dialect.chunk_bytes();
        let shape = Shape::Model(Chunks::new(WORKERS * chunk_bytes, chunk_bytes));
        let model = shape.fresh();
        let stage = Stage::default();
        for index in 0..nodes {
            let node = Arc::new(Node::join(target).await?);
            app.send(&stage, &[node.id()], || model.clone()).await?;
            let message = node.pull(&stage.ledger).await?.context("a message was not offered")?;
            let requests: Vec<_> = if index % 2 == 0 {
                let pull = |chunk: &Arc<_>| vec![pull_request(node.id(), app.run, chunk)];
                let chunks = &message.root.all()[..WORKERS];
                chunks.iter().map(|chunk| ("PullObject", pull(chunk), Sending::Whole)).collect()
            } else {
                let reply = node.write_reply(&stage.ledger, &message, &shape);
                node.announce(&reply).await?;
                let push = |chunk: &Arc<_>| push_request(node.id(), app.run, chunk, "");
                let chunks = &reply.root.all()[..WORKERS];
                chunks.iter().map(|chunk| ("PushObject", push(chunk), Sending::Stalled)).collect()
            };
            for (name, pieces, sending) in requests {
                let node = node.clone();
                transfers.spawn(async move {
                    let rpc = Rpc(Api::Fleet, name);
                    let unread = node.channel().send(rpc, node.headers(), &pieces, sending).await;
                    // An upload that gets an answer has been refused, and stalls nothing.
                    if let (Ok(_), Sending::Whole) = (&unread, sending) {
                        std::future::pending::<()>().await;
                    }
                });
            }
        }
        if nodes > 0 {
            until_quiet(target).await?;
        }
        Ok(Self(transfers))
    }

    /// How many are still open.
    pub fn transfers(mut self) -> usize {
        while self.0.try_join_next().is_some() {}
        self.0.len()
    }
}
