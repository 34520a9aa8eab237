use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};

use crate::{app::App, channel::retries, fleet::Fleet, payload::Shape, target::Target};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[arg(long, default_value_t = 10)]
    nodes: usize,
    /// How many rounds are measured. One more comes first, in which the nodes fetch the app
    #[arg(long, default_value_t = 10)]
    rounds: usize,
}

pub async fn play(Args { target, nodes, rounds }: Args) -> Result<Value> {
    let meter = target.meter();
    let fleet = Fleet::join(target, nodes, Shape::Small).await?;
    let ids = fleet.ids();
    let script = async |app: &App| {
        let round = || app.round(&fleet.stage, &ids, || Shape::Small.fresh());
        round().await?;
        let (started, cpu_before) = (Instant::now(), meter.cpu_seconds()?);
        for _ in 0..rounds {
            round().await?;
        }
        let messages = nodes * rounds;
        Ok(json!({
            "messages": messages,
            "cpu_ms_per_message": 1e3 * (meter.cpu_seconds()? - cpu_before) / messages as f64,
            "seconds_per_round": started.elapsed().as_secs_f64() / rounds as f64,
            "peak_rss_mb": meter.peak_rss_mb()?,
            "retries": retries(),
        }))
    };
    fleet.during(App::play(target, script)).await
}
