//! What operators ask about runs.

use std::time::Duration;

use bytes::Bytes;
use umbel_run_state::{FabHash, Phase, Refusal, RunId, RunRecord, RunStatus, State, Time, Topic};
use umbel_wire::{Fault, FaultKind};

use crate::{Coordinator, fault, store_fault};

const CACHED_FABS: usize = 2;

pub struct RunView {
    pub record: RunRecord,
    /// Why it ended as it did, or what it waits for.
    pub details: String,
}

impl RunView {
    fn new(record: RunRecord, state: Option<(&State, Time)>) -> Self {
        let details = match (&record.phase, state) {
            (Phase::Finished { details, .. }, _) if details.is_empty() => {
                record.warning.clone().unwrap_or_default()
            }
            (Phase::Finished { details, .. }, _) => details.clone(),
            (_, Some((state, now))) => {
                state.explain().notable_wait(record.id, now).unwrap_or_default()
            }
            (_, None) => "unfinished when its server went away".to_owned(),
        };
        Self { record, details }
    }
}

fn unknown_run(id: RunId) -> Fault {
    Fault::new(FaultKind::UnknownRun, format!("there is no run {id}"))
}

impl Coordinator {
    pub async fn fab(&self, hash: FabHash) -> Result<Bytes, Fault> {
        let mut cache = self.fabs.lock().await;
        if let Some((_, fab)) = cache.iter().find(|(cached, _)| *cached == hash) {
            return Ok(fab.clone());
        }
        let fab = self.history.fab(hash).await.map_err(store_fault)?;
        let fab = fab.ok_or_else(|| {
            Fault::new(FaultKind::BadApp, format!("FAB {hash} is not in the database"))
        })?;
        cache.truncate(CACHED_FABS - 1);
        cache.insert(0, (hash, fab.clone()));
        Ok(fab)
    }

    pub async fn stop(&self, id: RunId, account: Option<&str>) -> Result<(), Fault> {
        match self
            .transact(|state, now| Ok(state.acting_as(account, |state| state.stop(id, now))))
            .await?
        {
            // It has left memory, or never was.
            Err(Refusal::NotRunning(_)) => {
                let outcome =
                    self.run(id).await?.record.outcome().ok_or_else(|| unknown_run(id))?;
                Err(fault(Refusal::AlreadyFinished(id, outcome)))
            }
            other => other.map_err(fault),
        }
    }

    fn view(&self, record: RunRecord, state: &State, now: Time) -> RunView {
        RunView::new(record, self.is_serving().then_some((state, now)))
    }

    pub async fn run(&self, id: RunId) -> Result<RunView, Fault> {
        let live = self
            .read(|state, now| Some(self.view(state.runs().get(id)?.clone(), state, now)))
            .await?;
        match live {
            Some(view) => Ok(view),
            None => {
                let record = self.history.run(id).await.map_err(store_fault)?;
                Ok(RunView::new(record.ok_or_else(|| unknown_run(id))?, None))
            }
        }
    }

    /// Newest first, and as committed. So the listing need not wait for the commit in progress,
    /// which is slow while the disk is busy with blobs.
    pub async fn runs(&self, limit: Option<u64>, skip: u64) -> Result<Vec<RunView>, Fault> {
        self.views(self.history.runs(limit, skip).await.map_err(store_fault)?).await
    }

    /// Newest first, from those submitted before a time.
    pub async fn runs_before(
        &self,
        before: Time,
        status: Option<RunStatus>,
        count: u64,
    ) -> Result<Vec<RunView>, Fault> {
        self.views(self.history.runs_before(before, status, count).await.map_err(store_fault)?)
            .await
    }

    async fn views(&self, stored: Vec<RunRecord>) -> Result<Vec<RunView>, Fault> {
        self.when_readable(|live, now| {
            stored.into_iter().map(|record| self.view(record, &live.state, now)).collect()
        })
        .await
    }

    /// Whether the run has ended, waited for up to `hold`.
    pub async fn has_ended(&self, id: RunId, hold: Duration) -> Result<bool, Fault> {
        let hold = if self.is_serving() { hold } else { Duration::ZERO };
        let ended = self.hold(Topic::Run(id), self.now() + hold, |state, _| {
            Ok(state.runs().unfinished(id).is_err().then_some(()))
        });
        Ok(ended.await?.is_some())
    }

    /// Waits until the run has ended, or its launched ServerApp has reported success. Gives its
    /// phase then, unless it has left memory.
    pub async fn work_ended(&self, id: RunId) -> Result<Option<Phase>, Fault> {
        let ended = |state: &mut State, _| {
            Ok(match state.runs().get(id).map(|run| &run.phase) {
                phase @ (None | Some(Phase::Completing { .. } | Phase::Finished { .. })) => {
                    Some(phase.cloned())
                }
                Some(_) => None,
            })
        };
        loop {
            let until = self.now() + Duration::from_hours(1);
            if let Some(phase) = self.hold(Topic::Run(id), until, ended).await? {
                return Ok(phase);
            }
        }
    }
}
