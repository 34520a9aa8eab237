use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use tokio::time::sleep;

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
    /// Then measure for this long what the nodes cost without messages, and report the cost less that
    #[arg(long, value_parser = humantime::parse_duration)]
    upkeep: Option<Duration>,
}

pub async fn play(Args { target, nodes, rounds, upkeep }: Args) -> Result<Value> {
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
        let (seconds, cpu_after) = (started.elapsed().as_secs_f64(), meter.cpu_seconds()?);
        let mut upkeep_cores = None;
        if let Some(window) = upkeep {
            sleep(window).await;
            upkeep_cores = Some((meter.cpu_seconds()? - cpu_after) / window.as_secs_f64());
        }
        let messages = nodes * rounds;
        let per_message = |cpu: f64| 1e3 * cpu / messages as f64;
        let cpu = cpu_after - cpu_before;
        Ok(json!({
            "messages": messages,
            "cpu_ms_per_message": per_message(cpu),
            "less_upkeep": upkeep_cores.map(|cores| per_message(cpu - cores * seconds)),
            "seconds_per_round": seconds / rounds as f64,
            "peak_rss_mb": meter.peak_rss_mb()?,
            "retries": retries(),
        }))
    };
    fleet.during(App::play(target, script)).await
}
