use std::time::Instant;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::{control::Control, target::Target};

const AT_ONCE: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// How many runs to submit and stop
    #[arg(long)]
    runs: usize,
}

pub async fn play(Args { target, runs }: Args) -> Result<Value> {
    let control = Control::new(target)?;
    let started = Instant::now();
    stream::repeat_with(|| async { control.stop_run(control.start_run().await?).await })
        .take(runs)
        .buffer_unordered(AT_ONCE)
        .try_collect::<()>()
        .await?;
    Ok(json!({ "runs": runs, "seconds": started.elapsed().as_secs_f64() }))
}
