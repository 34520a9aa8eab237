//! Reads the figures that a search waits for. The rules cannot, since figures are only in the database.

use std::time::Duration;

use umbel_coordinator::Coordinator;
use umbel_results::steps::through_trainings;
use umbel_wire::Fault;

use super::{Extent, read};

const PAUSE: Duration = Duration::from_millis(200);

/// Never returns.
pub async fn keep_scoring(coordinator: Coordinator) {
    loop {
        // After trouble with the database, the next turn tries again.
        let _ = score_all(&coordinator).await;
        tokio::time::sleep(PAUSE).await;
    }
}

async fn score_all(coordinator: &Coordinator) -> Result<(), Fault> {
    let wanted = coordinator.peek(|state, _| {
        let wanted = state.campaigns().unscored().map(|(run, figure)| (run, figure.to_owned()));
        Some(Vec::from_iter(wanted))
    });
    for (run, figure) in wanted?.unwrap_or_default() {
        // This waits until all that the run has reported is stored.
        coordinator.read(|_, _| ()).await?;
        let curves = read(coordinator, run, Extent::Whole).await?.into_curves();
        coordinator.score(run, &figure, &through_trainings(&curves, &figure)).await?;
    }
    Ok(())
}
