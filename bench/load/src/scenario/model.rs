use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};

use super::{probe::Probe, stall::Stalled};
use crate::{
    app::App,
    channel::retries,
    fleet::Fleet,
    payload::{Chunks, Shape},
    target::Target,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    size: Size,
    /// Time heartbeats and run listings meanwhile, which adds to the server's CPU time
    #[arg(long)]
    probe: bool,
    /// Further nodes that first stall for good, in downloads and uploads by turns
    #[arg(long, default_value_t = 0)]
    stalled: usize,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Size {
    #[arg(long, default_value_t = 256)]
    pub megabytes: usize,
    #[arg(long, default_value_t = 4)]
    pub nodes: usize,
}

impl Size {
    pub fn model_bytes(self) -> usize {
        self.megabytes * 1_000_000
    }

    /// The model goes in once and out to each node; each reply goes in and out.
    pub fn gigabytes_moved(self) -> f64 {
        (self.megabytes * (1 + 3 * self.nodes)) as f64 / 1e3
    }
}

pub async fn play(Args { target, size, probe, stalled }: Args) -> Result<Value> {
    let meter = target.meter();
    let shape = Shape::Model(Chunks::new(size.model_bytes(), target.dialect.chunk_bytes()));
    let fleet = Fleet::join(target, size.nodes, shape.clone()).await?;
    let script = async |app: &App| {
        let stalled = Stalled::begin(target, app, stalled).await?;
        let probe = if probe { Some(Probe::start(target, app.run).await?) } else { None };
        let (started, cpu_before) = (Instant::now(), meter.cpu_seconds()?);
        let model = shape.fresh();
        app.round(&fleet.stage, &fleet.ids(), || model.clone()).await?;
        Ok(json!({
            "gigabytes_moved": size.gigabytes_moved(),
            "seconds": started.elapsed().as_secs_f64(),
            "cpu_s_per_gb": (meter.cpu_seconds()? - cpu_before) / size.gigabytes_moved(),
            "peak_rss_mb": meter.peak_rss_mb()?,
            "stalled_transfers": stalled.transfers(),
            "probe": probe.map(Probe::finish).transpose()?,
            "retries": retries(),
        }))
    };
    fleet.during(App::play(target, script)).await
}
