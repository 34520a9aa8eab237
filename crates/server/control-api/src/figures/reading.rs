//! Reads a run's figures from the store.

use std::{collections::HashMap, sync::LazyLock};

use parking_lot::Mutex;
use umbel_coordinator::{Coordinator, store_fault};
use umbel_results::{
    costs::Clock,
    rounds::{Position, Rounds, Stretch},
    series::{Extent, Figures, Means},
};
use umbel_run_state::{RunId, RunRecord};
use umbel_wire::Fault;

use super::attempts::stretches;

pub(super) const ROWS_AT_ONCE: u64 = 5000;
/// Past so many sums, all are dropped and read anew.
const MOST_KEPT: usize = 200_000;

/// Keeps what is summed, so that a page that asks again and again costs only the new replies.
static KEPT: LazyLock<Mutex<HashMap<RunId, Means>>> = LazyLock::new(Mutex::default);

pub async fn read(coordinator: &Coordinator, run: RunId, extent: Extent) -> Result<Figures, Fault> {
    let history = coordinator.history();
    // In this order, no figure is of a training that is not yet known.
    let own = history.figures(run).await.map_err(store_fault)?;
    let mut stretches = stretches(coordinator, run).await?;
    let last = stretches.pop().unwrap_or(Stretch { run, after: None, until: None });
    let mut means = means_of(coordinator, &last, extent).await?;
    for stretch in &stretches {
        means.splice(means_of(coordinator, stretch, extent).await?, stretch);
    }
    let record = history.run(run).await.map_err(store_fault)?;
    let settings = record.and_then(|record| record.options.execution.simulation);
    let clock = settings.and_then(|it| it.devices).map_or(Clock::Real, |_| Clock::Simulated);
    Ok(means.into_figures(own, clock))
}

/// The rounds of all messages that the run has sent so far.
pub async fn rounds(coordinator: &Coordinator, run: &RunRecord) -> Result<Rounds, Fault> {
    let after = run.recovery.resumed.map(Position::from);
    let stretch = Stretch { run: run.id, after, until: None };
    Ok(means_of(coordinator, &stretch, Extent::Bounded).await?.rounds)
}

async fn means_of(
    coordinator: &Coordinator,
    stretch: &Stretch,
    extent: Extent,
) -> Result<Means, Fault> {
    let (history, run, resumed) = (coordinator.history(), stretch.run, stretch.after);
    let unsettled = coordinator.read(|state, _| {
        let next = state.runs().unfinished(run).map_or(u64::MAX, |run| run.messages);
        state.messages().first_uncollected(run).unwrap_or(next)
    });
    let unsettled = unsettled.await?;
    let trainings = history.trainings(run).await.map_err(store_fault)?;

    let fresh = Means::new(trainings, resumed, extent);
    let kept = KEPT.lock().get(&run).filter(|kept| kept.agrees_with(&fresh)).cloned();
    let mut means = kept.unwrap_or(fresh);
    let (known, mut from, mut pending) = (means.next_seq, means.next_seq, Vec::new());
    loop {
        let replies = history.messages_from(run, from, ROWS_AT_ONCE).await.map_err(store_fault)?;
        let is_last = (replies.len() as u64) < ROWS_AT_ONCE;
        let mut messages = replies.into_iter().peekable();
        while let Some(message) = messages.next() {
            let seq = message.metrics.seq;
            from = seq + 1;
            // A simulation stores each message when it ends, so those around this one may yet come.
            let is_batch_known = !message.is_alone
                || unsettled == u64::MAX
                || messages.peek().is_some_and(|next| next.metrics.seq == from);
            match seq < unsettled && seq == means.next_seq && is_batch_known {
                true => means.add(&message),
                false => pending.push(message),
            }
        }
        if is_last {
            break;
        }
    }
    if means.next_seq > known && extent == Extent::Bounded {
        let mut kept = KEPT.lock();
        if kept.values().map(Means::size).sum::<usize>() > MOST_KEPT {
            kept.clear();
        }
        kept.insert(run, means.clone());
    }
    pending.iter().for_each(|reply| means.add(reply));
    Ok(means)
}
