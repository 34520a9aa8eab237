//! Which rounds of which attempts make up a run that was resumed.

use umbel_coordinator::{Coordinator, store_fault};
use umbel_results::rounds::{Position, Stretch};
use umbel_run_state::RunId;
use umbel_wire::Fault;

/// Oldest first. The last is the run's own.
pub async fn stretches(coordinator: &Coordinator, run: RunId) -> Result<Vec<Stretch>, Fault> {
    let record = async |id| coordinator.history().run(id).await.map_err(store_fault);
    let (mut all, mut next, mut until) = (Vec::new(), record(run).await?, None);
    while let Some(own) = next {
        let resumed = own.recovery.resumed;
        let after = resumed.map(Position::from);
        all.push(Stretch { run: own.id, after, until });
        until = after;
        next = match resumed {
            Some(from) => record(from.run).await?,
            None => None,
        };
        // The app could name any run here.
        let place = |attempt: &umbel_run_state::Attempt| (attempt.lineage, attempt.number);
        let own = own.options.attempt.as_ref().map(place);
        next = next.filter(|earlier| {
            let pair = earlier.options.attempt.as_ref().map(place).zip(own);
            pair.is_some_and(|(earlier, own)| earlier.0 == own.0 && earlier.1 < own.1)
        });
    }
    all.reverse();
    Ok(all)
}
