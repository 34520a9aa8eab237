use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{
    app::App,
    channel::retries,
    fleet::Stage,
    node::Node,
    payload::{Chunks, Shape},
    target::Target,
    transfer::Peer,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[arg(long, default_value_t = 256)]
    megabytes: usize,
}

pub async fn play(Args { target, megabytes }: Args) -> Result<Value> {
    let shape = Shape::Model(Chunks::new(megabytes * 1_000_000, target.dialect.chunk_bytes()));
    let stage = Stage::default();
    let node = Node::join(target).await?;
    App::play(target, async |app| {
        let round = app.send(&stage, &[node.id()], || Shape::Small.fresh()).await?;
        let message = node.pull(&stage.ledger).await?.context("the message was not offered")?;
        node.download(&message).await?;
        let reply = node.write_reply(&stage.ledger, &message, &shape);
        let started = Instant::now();
        node.send(reply).await?;
        let speed = megabytes as f64 / started.elapsed().as_secs_f64();
        app.collect(&stage, round).await?;
        Ok(json!({ "mb_per_second": speed, "retries": retries() }))
    })
    .await
}
