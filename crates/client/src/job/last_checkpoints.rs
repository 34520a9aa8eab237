//! What a job does about its runs' checkpoints when its time is up.

use std::{collections::BTreeSet, path::Path, time::Duration};

use tokio::time::{sleep, timeout};
use umbel_coordinator::Coordinator;
use umbel_host::signals;
use umbel_run_state::{Hosting, RunId};
use umbel_runner::attend::{attempt::warn_of_the_end, files::AppFiles};

use super::hosts::Job;

/// For ending the job in order, and requeueing it.
const PARTING: Duration = Duration::from_secs(15);
/// Where the job's end is not known.
const USUAL_WAIT: Duration = Duration::from_mins(2);
const POLL: Duration = Duration::from_millis(50);

/// Lets each run take a checkpoint at the end of its round, for as long as the job has time. Another
/// signal ends the wait.
pub async fn await_last_checkpoints(
    job: &Job,
    coordinator: &Coordinator,
    dir: &Path,
) -> anyhow::Result<()> {
    let signalled = signals::termination_or_warning()?;
    coordinator.host(Hosting::Gathering).await?;
    let working = || {
        coordinator.read(|state, _| {
            let runs = state.runs().iter().filter(|run| run.takes_checkpoints());
            runs.map(|run| run.id).collect::<Vec<_>>()
        })
    };
    let runs = working().await?;
    if runs.is_empty() {
        return Ok(());
    }
    eprintln!("the job is about to end, so its runs stop at the end of their rounds");
    let wait = async {
        for run in runs {
            // This fails if the run has just ended.
            let _ = warn_of_the_end(&AppFiles::new(dir, run.0));
        }
        while working().await.is_ok_and(|runs| !runs.is_empty()) {
            sleep(POLL).await;
        }
    };
    let left = match &job.allocation {
        Some(allocation) => allocation.time_to_limit().await.unwrap_or_default(),
        None => None,
    };
    tokio::select! {
        _ = timeout(left.map_or(USUAL_WAIT, |left| left.saturating_sub(PARTING)), wait) => {}
        _ = signalled => {}
    }
    Ok(())
}

/// How far the checkpoints of each unfinished run have got. A job has made progress if this gains an
/// entry.
pub async fn reached(coordinator: &Coordinator) -> anyhow::Result<BTreeSet<(RunId, u32)>> {
    let reached = coordinator.read(|state, _| {
        let points = state.campaigns().iter().flat_map(|own| state.campaigns().points(own.id));
        let begun = points.filter(|point| point.progress > 0);
        begun
            .filter_map(|point| Some((point.next_attempt.as_ref()?.lineage, point.progress)))
            .collect()
    });
    Ok(reached.await?)
}
