//! Which rounds of which attempts make up a run that was resumed.

use umbel_coordinator::{Coordinator, store_fault};
use umbel_run_state::{Resumed, RunId};
use umbel_wire::Fault;

/// A training and a round in it.
pub type Position = (u32, u32);

/// The part of a run's rounds that one attempt has done.
pub struct Stretch {
    pub run: RunId,
    /// The checkpoint that it went on from.
    pub after: Option<Position>,
    /// The checkpoint that the next went on from. Its later rounds were done again.
    pub until: Option<Position>,
}

impl Stretch {
    /// Messages that come before a training are sent again by each attempt, and count in the first.
    pub fn has(&self, position: Position) -> bool {
        self.after.is_none_or(|after| position > after)
            && self.until.is_none_or(|until| position <= until)
    }
}

/// Oldest first. The last is the run's own.
pub async fn stretches(coordinator: &Coordinator, run: RunId) -> Result<Vec<Stretch>, Fault> {
    let record = async |id| coordinator.history().run(id).await.map_err(store_fault);
    let (mut all, mut next, mut until) = (Vec::new(), record(run).await?, None);
    while let Some(own) = next {
        let resumed = own.recovery.resumed;
        let after = resumed.map(|Resumed { training, round, .. }| (training, round));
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
