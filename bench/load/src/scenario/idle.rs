use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{app::App, channel::retries, fleet::Fleet, payload::Shape, target::Target};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[arg(long)]
    nodes: usize,
    /// The pause between the last node's joining and the measurement
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    settle: Duration,
    /// How long to measure. It should span whole cycles of heartbeats and pulls
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    window: Duration,
}

pub async fn play(Args { target, nodes, settle, window }: Args) -> Result<Value> {
    let meter = target.meter();
    let fleet = Fleet::join(target, nodes, Shape::Small).await?;
    let heartbeats = || *fleet.stage.heartbeats.borrow();
    let measure = async {
        sleep(settle).await;
        let (cpu_before, heartbeats_before) = (meter.cpu_seconds()?, heartbeats());
        sleep(window).await;
        let report = json!({
            "nodes": nodes,
            "cores": (meter.cpu_seconds()? - cpu_before) / window.as_secs_f64(),
            "heartbeats_per_second": (heartbeats() - heartbeats_before) as f64 / window.as_secs_f64(),
            "descriptors": meter.descriptors()?,
            "peak_rss_mb": meter.peak_rss_mb()?,
            "retries": retries(),
        });
        App::play(target, async |app| app.expect_nodes(&fleet.ids()).await).await?;
        Ok(report)
    };
    fleet.during(measure).await
}
