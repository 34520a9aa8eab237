//! Times small calls from a thread of its own, so that the generator's transfers do not delay them.

use std::{
    thread::{
        JoinHandle, {self},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use serde::Serialize;
use tokio::sync::oneshot;

use crate::{control::Control, node::Node, target::Target};

const PAUSE: Duration = Duration::from_millis(10);

#[derive(Serialize)]
pub struct Latencies {
    heartbeat: Percentiles,
    list_runs: Percentiles,
}

#[derive(Serialize)]
struct Percentiles {
    calls: usize,
    median_ms: f64,
    p99_ms: f64,
    max_ms: f64,
}

impl Percentiles {
    fn of(mut times: Vec<Duration>) -> Self {
        times.sort();
        let ms =
            |percent: usize| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3;
        Self { calls: times.len(), median_ms: ms(50), p99_ms: ms(99), max_ms: ms(100) }
    }
}

pub struct Probe {
    /// Dropped to stop the thread.
    running: oneshot::Receiver<()>,
    thread: JoinHandle<Result<Latencies>>,
}

impl Probe {
    pub async fn start(target: Target, run: u64) -> Result<Self> {
        let (running_sender, running) = oneshot::channel();
        let (joined_sender, joined) = oneshot::channel::<()>();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let measure = async move {
            let (node, control) = (Node::join(target).await?, Control::new(target)?);
            drop(joined_sender);
            let (heartbeat, list_runs) = tokio::try_join!(
                time(&running_sender, || node.heartbeat()),
                time(&running_sender, || control.list(run)),
            )?;
            Ok(Latencies { heartbeat, list_runs })
        };
        let thread = thread::spawn(move || runtime.block_on(measure));
        let _ = joined.await;
        Ok(Self { running, thread })
    }

    pub fn finish(self) -> Result<Latencies> {
        drop(self.running);
        self.thread.join().map_err(|_| anyhow!("the probe panicked"))?
    }
}

/// A slow answer also counts for the calls that would have been made meanwhile, or one long
/// stall would be a single sample among thousands.
async fn time<F: Future<Output = Result<()>>>(
    running: &oneshot::Sender<()>,
    call: impl Fn() -> F,
) -> Result<Percentiles> {
    let mut times = Vec::new();
    loop {
        let started = Instant::now();
        call().await?;
        times
            .extend(std::iter::successors(Some(started.elapsed()), |time| time.checked_sub(PAUSE)));
        if running.is_closed() {
            return Ok(Percentiles::of(times));
        }
        tokio::time::sleep_until((started + PAUSE).into()).await;
    }
}
