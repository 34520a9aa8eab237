//! Prints `restart` on a line of its own in the middle of a round. The caller then kills the
//! server, starts it again at the same addresses, and answers with a line on standard input.

use std::time::Instant;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};

use crate::{app::App, channel::retries, fleet::Fleet, payload::Shape, target::Target};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[arg(long)]
    nodes: usize,
}

pub async fn play(Args { target, nodes }: Args) -> Result<Value> {
    let fleet = Fleet::join(target, nodes, Shape::Small).await?;
    let ids = fleet.ids();
    let restart = async {
        let mut replies_sent = fleet.stage.replies_sent.subscribe();
        let answered = *replies_sent.wait_for(|&count| count >= nodes.div_ceil(2)).await?;
        println!("restart");
        let line = BufReader::new(stdin()).lines().next_line().await?;
        line.context("standard input ended before the server was back")?;
        Ok((answered, Instant::now()))
    };
    let script = async |app: &App| {
        let round = app.round(&fleet.stage, &ids, || Shape::Small.fresh());
        let ((answered, restarted), ()) = tokio::try_join!(restart, round)?;
        let seconds = restarted.elapsed().as_secs_f64();
        // The listing alone would also show nodes that the server merely remembers.
        let heartbeats = stream::iter(&fleet.nodes).map(|node| node.heartbeat());
        let back: Vec<()> = heartbeats.buffer_unordered(32).try_collect().await?;
        app.expect_nodes(&ids).await?;
        Ok(json!({
            "nodes_back": back.len(),
            "answered_before_restart": answered,
            "seconds_from_restart_to_last_reply": seconds,
            "retries": retries(),
        }))
    };
    fleet.during(App::play(target, script)).await
}
