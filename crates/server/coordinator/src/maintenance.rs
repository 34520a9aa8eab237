//! Backups, pruning, and the sweep of a bucket.

use std::time::Duration;

use backon::Retryable;
use futures_util::{Stream, TryStreamExt};
use tokio::{sync::OwnedMutexGuard, time::sleep};
use umbel_run_state::{Actor, Incident, RunId, Time};
use umbel_store::{Expired, Original, Removal};
use umbel_wire::retry::pauses;
use umbel_wire::{Fault, FaultKind};

use crate::{Coordinator, files_fault, objects::blobs_of, store_fault};

const RETRY: Duration = Duration::from_secs(30);
/// A prune frees room for its own commits, which the server takes again only after a pause.
const COMMIT_TRIES: usize = 20;
const COMMIT_PAUSE: Duration = Duration::from_millis(250);
const RAREST_PRUNING: Duration = Duration::from_hours(1);
/// About as many rows are removed in one commit, since every caller waits for it.
const ROWS_AT_ONCE: u64 = 10_000;
/// What a run weighs in rows, apart from its messages and its log.
const ROWS_OF_A_RUN: u64 = 200;
const BYTES_OF_A_ROW: u64 = 1000;

pub struct Pruned {
    pub before: Time,
    pub expired: Expired,
    pub output_bytes: u64,
}

impl Coordinator {
    fn take_turn(&self) -> Result<OwnedMutexGuard<()>, Fault> {
        let busy = "a backup or a prune is under way; try again when it has ended";
        let turn = self.files()?.maintenance.clone().try_lock_owned();
        turn.map_err(|_| Fault::new(FaultKind::Conflict, busy))
    }

    /// Commits an event, and with it the removals.
    async fn audit(
        &self,
        account: Option<&str>,
        incident: Incident,
        what: &str,
        removals: Vec<Removal>,
    ) -> Result<(), Fault> {
        let recorded = self.apply(|live, now| {
            live.removals.extend(removals);
            live.state
                .acting_as(account, |state| state.record(incident, Actor::Operator, what, now));
            Ok(())
        });
        recorded.committed().await
    }

    pub async fn back_up(
        &self,
        account: Option<&str>,
    ) -> Result<impl Stream<Item = Result<bytes::Bytes, Fault>> + use<>, Fault> {
        let turn = self.take_turn()?;
        self.audit(account, Incident::Backup, "a backup was begun", Vec::new()).await?;
        let original = Original::of_server(
            self.history.clone(),
            self.blobs()?.clone(),
            self.outputs()?.clone(),
        );
        let failure = |error| Fault::unavailable(format!("the backup failed: {error}"));
        Ok(original.back_up(self.now(), turn).map_err(failure))
    }

    /// What [`Self::prune`] would remove. Without an age, the server's retention counts.
    pub async fn prunable(&self, age: Option<Duration>) -> Result<Pruned, Fault> {
        let no_age = "the server has no --retention, so give --older-than";
        let age = age.or(self.files()?.retention).ok_or_else(|| Fault::malformed(no_age))?;
        let micros = age.as_micros().try_into().unwrap_or(i64::MAX);
        let before = Time(self.now().0.saturating_sub(micros).max(0));
        let expired = self.history.expired(before).await.map_err(store_fault)?;
        let mut output_bytes = 0;
        for run in &expired.runs {
            let listing = self.outputs()?.list(run.id).await.map_err(files_fault)?;
            output_bytes += listing.files.values().sum::<u64>();
        }
        Ok(Pruned { before, expired, output_bytes })
    }

    /// If this is interrupted, the next one finishes the job.
    pub async fn prune(
        &self,
        age: Option<Duration>,
        account: Option<&str>,
    ) -> Result<Pruned, Fault> {
        let _turn = self.take_turn()?;
        let pruned = self.prunable(age).await?;
        let Expired { runs, fabs, events } = &pruned.expired;

        // Files first: once the rows are gone, nothing leads to them. And all of them before any
        // commit, since a full disk takes none until then.
        for run in runs {
            self.outputs()?.remove(run.id).await.map_err(files_fault)?;
        }
        let (mut batch, mut rows) = (Vec::new(), 0);
        for (index, run) in runs.iter().enumerate() {
            batch.push(run.id);
            rows += ROWS_OF_A_RUN + run.messages + run.log_bytes / BYTES_OF_A_ROW;
            if rows >= ROWS_AT_ONCE || index + 1 == runs.len() {
                self.remove_runs(std::mem::take(&mut batch), account).await?;
                rows = 0;
            }
        }
        self.free_spent_checkpoints().await?;
        for fabs in fabs.chunks(10) {
            let hashes: Vec<_> = fabs.iter().map(|(hash, _)| hash.to_string()).collect();
            let removals = fabs.iter().map(|&(hash, _)| Removal::Fab(hash)).collect();
            self.remove_rows(account, &format!("FABs {}", hashes.join(", ")), removals).await?;
        }
        for done in (0..*events).step_by(ROWS_AT_ONCE as usize) {
            let (before, count) = (pruned.before, ROWS_AT_ONCE.min(events - done));
            let what = format!("{count} events from before {}", before.utc().format("%F %T UTC"));
            self.remove_rows(account, &what, vec![Removal::Events { before, count }]).await?;
        }
        Ok(pruned)
    }

    async fn remove_runs(&self, runs: Vec<RunId>, account: Option<&str>) -> Result<(), Fault> {
        let ids: Vec<_> = runs.iter().map(RunId::to_string).collect();
        let removals = runs.into_iter().map(Removal::Run).collect();
        self.remove_rows(account, &format!("runs {}", ids.join(", ")), removals).await
    }

    async fn remove_rows(
        &self,
        account: Option<&str>,
        what: &str,
        removals: Vec<Removal>,
    ) -> Result<(), Fault> {
        let remove = || self.audit(account, Incident::Pruned, what, removals.clone());
        let tries = pauses(COMMIT_PAUSE, COMMIT_PAUSE).with_max_times(COMMIT_TRIES);
        remove.retry(tries).await.map_err(|fault| {
            Fault::unavailable(format!(
                "the old runs' outputs are removed, but their records remain, because {fault}; prune again when that is fixed"
            ))
        })
    }

    /// Deletes the blobs that earlier servers left in the bucket, and that nothing refers to.
    ///
    /// The commit comes after the listing and proves that no later server had taken over by then.
    /// So a listed blob is an earlier server's, which can no longer commit a reference to it.
    async fn sweep_bucket(&self) -> Result<(), Fault> {
        let blobs = self.blobs()?.clone();
        let Some(bucket) = blobs.bucket() else { return Ok(()) };
        let mut orphans = bucket.of_earlier_servers().await.map_err(files_fault)?;
        let proof = self.transact(|state, now| {
            let needed = blobs_of(state);
            orphans.retain(|name| !needed.contains(name));
            if !orphans.is_empty() {
                let cause = format!("{} blobs that earlier servers left behind", orphans.len());
                state.record(Incident::Swept, Actor::Server, &cause, now);
            }
            Ok(())
        });
        proof.await?;
        self.delete_blobs(orphans);
        Ok(())
    }

    /// Sweeps the bucket once, and prunes and frees checkpoints from time to time. Never returns.
    pub(crate) async fn maintain<T>(&self) -> T {
        let sweeping = async {
            let tries = (|| self.sweep_bucket()).retry(pauses(RETRY, RETRY)).notify(|fault, _| {
                tracing::warn!("cannot sweep the bucket, and will try again: {fault}");
            });
            _ = tries.await;
        };
        let pruning = async {
            while let Some(retention) = self.files().ok().and_then(|files| files.retention) {
                if let Err(fault) = self.prune(None, None).await {
                    tracing::warn!("cannot prune, and will try again: {fault}");
                }
                sleep(retention.clamp(RETRY, RAREST_PRUNING)).await;
            }
        };
        let freeing = async {
            loop {
                if let Err(fault) = self.free_spent_checkpoints().await {
                    tracing::warn!("cannot free checkpoints, and will try again: {fault}");
                }
                sleep(RAREST_PRUNING).await;
            }
        };
        tokio::join!(sweeping, pruning, freeing).2
    }
}
