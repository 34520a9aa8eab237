//! Runs one after another, while the caller breaks the servers. It learns of each completed run by
//! a line on standard error.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    app::App,
    channel::retries,
    control::Control,
    fleet::Fleet,
    payload::{Chunks, Shape},
    target::{Dialect, Target},
};

/// Large enough for Umbel to keep it as a blob.
const MODEL_BYTES: usize = 40_000;

#[derive(clap::Args)]
pub struct Args {
    /// Its dialect is that of every other node and ServerApp
    #[command(flatten)]
    target: Target,
    #[arg(long, default_value_t = 100)]
    runs: usize,
    #[arg(long, default_value_t = 50)]
    nodes: usize,
    #[arg(long, default_value_t = 1)]
    rounds: usize,
}

pub async fn play(Args { target, runs, nodes, rounds }: Args) -> Result<Value> {
    let mut other = target;
    other.dialect = if target.dialect == Dialect::Grpc { Dialect::Http } else { Dialect::Grpc };
    let targets = [target, other].into_iter().cycle();
    let shape = Shape::Model(Chunks::new(MODEL_BYTES, MODEL_BYTES));
    let fleet = Fleet::join_each(targets.clone().take(nodes), shape.clone()).await?;
    let (ids, control) = (fleet.ids(), Control::new(target)?);

    let script = async |app: &App| {
        // As a strategy does that needs all of them.
        while app.expect_nodes(&ids).await.is_err() {
            sleep(Duration::from_secs(1)).await;
        }
        for _ in 0..rounds {
            let model = shape.fresh();
            app.round(&fleet.stage, &ids, || model.clone()).await?;
        }
        Ok(())
    };
    let campaign = async {
        let mut completed = 0;
        for target in targets {
            // A submission whose answer was lost is made again, and then both runs are played.
            let run = match control.oldest_pending().await? {
                Some(run) => run,
                None if completed < runs => {
                    control.start_run().await?;
                    control.oldest_pending().await?.context("the new run is not pending")?
                }
                None => break,
            };
            App::play_run(target, run, &script).await?;
            completed += 1;
            eprintln!("completed run {run}");
        }
        Ok(json!({ "completed": completed, "retries": retries() }))
    };
    fleet.during(campaign).await
}
