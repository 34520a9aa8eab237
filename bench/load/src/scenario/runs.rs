use std::{fs, path::PathBuf, time::Duration};

use anyhow::Result;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    app::App,
    channel::retries,
    fleet::Fleet,
    payload::{Chunks, Shape},
    target::Target,
};

const SAMPLES: u32 = 10;

/// Large enough for Umbel to keep it in a blob file.
const MODEL_BYTES: usize = 300_000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[arg(long, default_value_t = 1000)]
    runs: u32,
    #[arg(long, default_value_t = 5)]
    nodes: usize,
    /// Spread the runs over this time, so that the server gets to forget the early ones
    #[arg(long, default_value = "75s", value_parser = humantime::parse_duration)]
    over: Duration,
    /// The server's blob directory
    #[arg(long)]
    blobs: PathBuf,
}

pub async fn play(Args { target, runs, nodes, over, blobs }: Args) -> Result<Value> {
    let meter = target.meter();
    let shape = Shape::Model(Chunks::new(MODEL_BYTES, target.dialect.chunk_bytes()));
    let fleet = Fleet::join(target, nodes, shape.clone()).await?;
    let ids = fleet.ids();
    let campaign = async {
        let mut samples = Vec::new();
        let started = Instant::now();
        for done in 1..=runs {
            let model = shape.fresh();
            App::play(target, async |app| app.round(&fleet.stage, &ids, || model.clone()).await)
                .await?;
            tokio::time::sleep_until(started + over * done / runs).await;
            if done % runs.div_ceil(SAMPLES) == 0 {
                samples.push(json!({
                    "runs": done,
                    "rss_mb": meter.rss_mb()?,
                    "descriptors": meter.descriptors()?,
                    "blob_files": fs::read_dir(&blobs)?.count(),
                }));
            }
        }
        Ok(json!({ "samples": samples, "retries": retries() }))
    };
    fleet.during(campaign).await
}
