//! The one task that writes: it commits whatever has piled up, and recovers when that fails.

use std::{mem, sync::Arc, time::Duration};

use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_util::sync::CancellationToken;
use umbel_run_state::BlobName;
use umbel_store::{Batch, Error, Writer};
use umbel_wire::Fault;

use crate::{
    Coordinator,
    format_4::complete_campaigns,
    metrics::METRICS,
    objects::blobs_of,
    store_fault,
    transaction::{Live, Memory, Receipt},
};

const TICK: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_millis(500);

pub struct Committer {
    pub(crate) coordinator: Coordinator,
    pub(crate) writer: Writer,
}

impl Committer {
    /// Commits and applies deadlines until `stop`. Fails only if another server has taken over.
    pub async fn run(mut self, stop: CancellationToken) -> Result<(), Error> {
        let coordinator = self.coordinator.clone();
        let outcome = tokio::select! {
            outcome = self.commit_until(&stop) => outcome,
            never = tick(&coordinator) => never,
            never = coordinator.maintain() => never,
            never = coordinator.record_contact() => never,
        };
        coordinator.go_down(&Fault::unavailable("the server is shutting down"), Memory::Unreliable);
        self.writer.close().await;
        outcome
    }

    async fn commit_until(&mut self, stop: &CancellationToken) -> Result<(), Error> {
        let mut last_trouble = None;
        loop {
            let Some((batch, receipt)) = self.coordinator.take_batch() else {
                match stop.run_until_cancelled(self.coordinator.has_changes.notified()).await {
                    // Calls that are ready to run join this batch rather than wait for the next.
                    Some(()) => tokio::task::yield_now().await,
                    None if self.coordinator.live.lock().state.has_changes() => {}
                    None => return Ok(()),
                }
                continue;
            };
            let began = std::time::Instant::now();
            match self.writer.commit(&batch).await {
                Ok(()) => {
                    METRICS.commit_seconds.observe(began.elapsed().as_secs_f64());
                    self.coordinator.live.lock().in_flight = None;
                    let _ = receipt.set(Ok(()));
                    if last_trouble.take().is_some() {
                        tracing::info!("the database takes writes again");
                    }
                    self.coordinator.observe(&batch.changes);
                    self.coordinator.delete_blobs(batch.changes.freed_blobs);
                }
                Err(error) => {
                    METRICS.commit_failures.inc();
                    let fault = store_fault(error);
                    report(&mut last_trouble, &fault);
                    self.coordinator.go_down(&fault, Memory::Reloading(Arc::default()));
                    let recovery = self.recover(batch.changes.freed_blobs, &mut last_trouble);
                    let Some(outcome) = stop.run_until_cancelled(recovery).await else {
                        return Ok(());
                    };
                    outcome?;
                }
            }
        }
    }

    /// Memory may be ahead of the database, so it is read anew. Changes stay refused for a moment
    /// after that, in which reads are answered. On a full disk, that is nearly all of the time.
    async fn recover(
        &mut self,
        mut doubtful: Vec<BlobName>,
        last_trouble: &mut Option<Fault>,
    ) -> Result<(), Error> {
        let snapshot = loop {
            let history = self.writer.history();
            match async { complete_campaigns(self.writer.recover().await?, &history).await }.await {
                Ok(snapshot) => break snapshot,
                Err(Error::Deposed) => return Err(Error::Deposed),
                Err(error) => report(last_trouble, &store_fault(error)),
            }
            self.coordinator.live.lock().set_memory(Memory::Unreliable);
            sleep(RETRY).await;
        };
        self.coordinator.note(|live, now| {
            doubtful.extend(blobs_of(&live.state));
            doubtful.extend(live.state.take_changes().freed_blobs);
            live.state.reload(snapshot, now);
            let kept = blobs_of(&live.state);
            doubtful.retain(|name| !kept.contains(name));
            live.contents = Default::default();
            live.new_fabs.clear();
            live.new_config_files.clear();
            live.removals.clear();
            live.set_memory(Memory::Reloaded);
        });
        self.coordinator.delete_blobs(doubtful);
        sleep(RETRY).await;
        let live = &mut *self.coordinator.live.lock();
        live.down = None;
        live.waiters.clear();
        Ok(())
    }
}

/// Clients retry without end, so the same trouble is logged once.
fn report(last: &mut Option<Fault>, fault: &Fault) {
    if last.replace(fault.clone()).as_ref() != Some(fault) {
        tracing::error!("{fault}; callers are told to retry");
    }
}

async fn tick<T>(coordinator: &Coordinator) -> T {
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for count in (0..=u8::MAX).cycle() {
        ticks.tick().await;
        coordinator.note(|live, now| {
            match live.trouble() {
                None => match coordinator.clock.correct() {
                    Some(step) => {
                        let seconds = step.0 as f64 / 1e6;
                        tracing::warn!(
                            "this host's clock has moved by {seconds:+.0} s; following it"
                        );
                        live.state.follow_clock(step);
                    }
                    None => live.state.tick(now),
                },
                // A lease lapses unannounced, and held calls must hear of it.
                Some(_) => live.waiters.clear(),
            }
            if count == 0 {
                live.waiters.retain(|_, waiters| waiters.iter().any(|waiter| !waiter.is_closed()));
            }
        });
    }
    unreachable!("the count cycles")
}

impl Live {
    /// Wakes the reads that wait for a reload.
    fn set_memory(&mut self, new: Memory) {
        if let Some((_, memory)) = &mut self.down
            && let Memory::Reloading(reload) = mem::replace(memory, new)
        {
            let _ = reload.set(());
        }
    }
}

impl Coordinator {
    fn take_batch(&self) -> Option<(Batch, Receipt)> {
        let live = &mut *self.live.lock();
        if !live.state.has_changes() {
            return None;
        }
        let changes = live.state.take_changes();
        let contents = live.contents.take_for(&changes);
        let receipt = mem::take(&mut live.next);
        live.in_flight = Some(receipt.clone());
        let (fabs, removals) = (mem::take(&mut live.new_fabs), mem::take(&mut live.removals));
        let config_files = mem::take(&mut live.new_config_files);
        Some((Batch { changes, contents, fabs, config_files, removals }, receipt))
    }

    /// Fails everything that waits for a commit, and whatever comes next.
    fn go_down(&self, fault: &Fault, memory: Memory) {
        let live = &mut *self.live.lock();
        live.set_memory(Memory::Unreliable);
        live.down = Some((fault.clone(), memory));
        for receipt in live.in_flight.take().into_iter().chain([mem::take(&mut live.next)]) {
            let _ = receipt.set(Err(fault.clone()));
        }
        live.waiters.clear();
    }

    /// Those that a replica without a valid lease leaves are swept by the next owner.
    pub(crate) fn delete_blobs(&self, names: Vec<BlobName>) {
        if !self.live.lock().lease.is_valid() {
            return;
        }
        if let Some(blobs) = self.blobs().ok().cloned().filter(|_| !names.is_empty()) {
            tokio::task::spawn_blocking(move || {
                names.into_iter().for_each(|name| blobs.delete(name))
            });
        }
    }
}
