//! Transitions under one lock, and the wait for their commit.

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, oneshot};
use umbel_run_state::{CampaignId, FabHash, Refusal, State, Time, Topic};
use umbel_store::{Blobs, Checkpoints, Error, History, Lease, Outputs, Removal};
use umbel_wire::Fault;

use crate::{Clock, contact::ContactFile, fault, row_cache::RowCache, store_fault};

/// Settled when a batch has been committed, or has failed to be.
pub(crate) type Receipt = Arc<SetOnce<Result<(), Fault>>>;

/// How long a read waits for the state to be loaded anew after a failed commit.
const RELOAD_PATIENCE: Duration = Duration::from_secs(5);

/// A cheap handle.
#[derive(Clone)]
pub struct Coordinator(pub(crate) Arc<Shared>);

pub struct Shared {
    pub(crate) live: Mutex<Live>,
    pub(crate) clock: Clock,
    pub(crate) history: History,
    /// Absent where the state is only being read.
    files: Option<Files>,
    /// Where the state is only being read: the outputs that its server left.
    left_outputs: OnceLock<Outputs>,
    pub(crate) has_changes: Notify,
    /// FABs of recent runs, since every node asks for the same one at once.
    pub(crate) fabs: tokio::sync::Mutex<Vec<(FabHash, Bytes)>>,
}

/// What a running server keeps outside its database.
pub(crate) struct Files {
    pub blobs: Blobs,
    pub outputs: Outputs,
    pub checkpoints: Checkpoints,
    pub contact: ContactFile,
    pub retention: Option<Duration>,
    /// Held by a backup or a prune, since a backup must not lose what it has yet to copy.
    pub maintenance: Arc<tokio::sync::Mutex<()>>,
}

impl Deref for Coordinator {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

pub(crate) struct Live {
    pub state: State,
    pub contents: RowCache,
    /// The size of the objects that are being uploaded.
    pub reserved_bytes: u64,
    pub new_fabs: HashMap<FabHash, Bytes>,
    pub new_config_files: Vec<(CampaignId, String, Bytes)>,
    pub removals: Vec<Removal>,
    /// For the changes that are in memory only.
    pub next: Receipt,
    /// For the batch that is being written.
    pub in_flight: Option<Receipt>,
    /// Why memory cannot be changed now, and whether it can still be read.
    pub down: Option<(Fault, Memory)>,
    pub lease: Lease,
    pub waiters: HashMap<Topic, Vec<oneshot::Sender<()>>>,
}

/// How memory stands to the database after a failed commit.
#[derive(Clone)]
pub(crate) enum Memory {
    /// It may be ahead. The cell is set when the first attempt to load it anew has ended.
    Reloading(Arc<SetOnce<()>>),
    /// It has been loaded anew, and only signs of life have changed it since.
    Reloaded,
    /// It may be ahead, and the database cannot be read or the server is shutting down.
    Unreliable,
}

/// Completes when there is reason to look again.
pub(crate) type Wakeup = oneshot::Receiver<()>;

impl Live {
    /// Why no transition may be applied now.
    pub fn trouble(&self) -> Option<Fault> {
        self.down.as_ref().map(|(fault, _)| fault.clone()).or_else(|| self.lapse())
    }

    /// Why not even a read may be answered now.
    pub fn doubt(&self) -> Option<Fault> {
        match self.down {
            None | Some((_, Memory::Reloaded)) => self.lapse(),
            Some((_, Memory::Reloading(_) | Memory::Unreliable)) => self.trouble(),
        }
    }

    fn lapse(&self) -> Option<Fault> {
        (!self.lease.is_valid()).then(|| store_fault(Error::Lapsed))
    }

    /// The commit that will have stored all that is in memory now, unless it is stored already.
    fn receipt(&self) -> Option<Receipt> {
        if self.state.has_changes() { Some(self.next.clone()) } else { self.in_flight.clone() }
    }

    pub fn watch(&mut self, topic: Topic) -> Wakeup {
        let (sender, receiver) = oneshot::channel();
        let waiters = self.waiters.entry(topic).or_default();
        // Those who gave up are dropped whenever the list would otherwise grow.
        if waiters.len() == waiters.capacity() {
            waiters.retain(|waiter| !waiter.is_closed());
        }
        waiters.push(sender);
        receiver
    }

    fn fire_wakes(&mut self) {
        // Dropping a sender wakes its receiver.
        for topic in self.state.take_wakes() {
            self.waiters.remove(&topic);
        }
    }
}

/// A transition that panics may be half made. The next commit would store that half, whereas a
/// restart loses nothing that was acknowledged.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            std::process::abort();
        }
    }
}

/// A result that may not be shown to anyone until it is [`Self::committed`].
#[must_use]
pub(crate) struct Tentative<T> {
    pub result: Result<T, Fault>,
    receipt: Option<Receipt>,
}

impl<T> Tentative<T> {
    pub async fn committed(self) -> Result<T, Fault> {
        if let Some(receipt) = self.receipt {
            receipt.wait().await.clone()?;
        }
        self.result
    }
}

impl Coordinator {
    pub(crate) fn new(state: State, clock: Clock, history: History, files: Option<Files>) -> Self {
        let live = Live {
            state,
            contents: RowCache::default(),
            reserved_bytes: 0,
            new_fabs: HashMap::new(),
            new_config_files: Vec::new(),
            removals: Vec::new(),
            next: Receipt::default(),
            in_flight: None,
            down: None,
            lease: Lease::default(),
            waiters: HashMap::new(),
        };
        let (live, (left_outputs, has_changes, fabs)) = (Mutex::new(live), Default::default());
        Self(Arc::new(Shared { live, clock, history, files, left_outputs, has_changes, fabs }))
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// Whether a server is behind this state, so that waiting for a change makes sense.
    pub fn is_serving(&self) -> bool {
        self.files.is_some()
    }

    pub(crate) fn files(&self) -> Result<&Files, Fault> {
        self.files.as_ref().ok_or_else(|| Fault::unavailable("no server is running"))
    }

    pub(crate) fn blobs(&self) -> Result<&Blobs, Fault> {
        Ok(&self.files()?.blobs)
    }

    pub fn outputs(&self) -> Result<&Outputs, Fault> {
        self.left_outputs.get().map_or_else(|| Ok(&self.files()?.outputs), Ok)
    }

    /// For a state that is only being read.
    pub fn read_outputs_from(&self, outputs: Outputs) {
        let _ = self.left_outputs.set(outputs);
    }

    pub fn checkpoints(&self) -> Result<&Checkpoints, Fault> {
        Ok(&self.files()?.checkpoints)
    }

    /// Whether calls can be served now.
    pub fn health(&self) -> Result<(), Fault> {
        self.live.lock().trouble().map_or(Ok(()), Err)
    }

    /// For admitting a caller before its request is read. Nothing here can be less than what is
    /// committed, and a caller learns nothing from it but yes or no.
    pub fn peek<T>(
        &self,
        look: impl FnOnce(&State, Time) -> Option<T>,
    ) -> Result<Option<T>, Fault> {
        let live = self.live.lock();
        match (look(&live.state, self.clock.now()), live.trouble()) {
            // A refusal ends a client, so it is not given while memory may be wrong.
            (None, Some(fault)) => Err(fault),
            (found, _) => Ok(found),
        }
    }

    /// For signs of life, which count even while the database is away and need not wait for it.
    pub(crate) fn note<T>(&self, change: impl FnOnce(&mut Live, Time) -> T) -> T {
        let mut live = self.live.lock();
        // Declared after the lock's guard, so that it acts while the lock is still held.
        let _abort = AbortOnPanic;
        let output = change(&mut live, self.clock.now());
        live.fire_wakes();
        if live.state.has_changes() {
            self.has_changes.notify_one();
        }
        output
    }

    pub(crate) fn apply<T>(
        &self,
        transition: impl FnOnce(&mut Live, Time) -> Result<T, Refusal>,
    ) -> Tentative<T> {
        self.note(|live, now| {
            if let Some(fault) = live.trouble() {
                return Tentative { result: Err(fault), receipt: None };
            }
            let result = transition(live, now).map_err(fault);
            Tentative { result, receipt: live.receipt() }
        })
    }

    /// Applies a transition and waits until it and all earlier ones are committed. Reads and
    /// refusals wait too: a retry must not be acknowledged on the strength of its uncommitted first try.
    pub(crate) async fn transact<T>(
        &self,
        transition: impl FnOnce(&mut State, Time) -> Result<T, Refusal>,
    ) -> Result<T, Fault> {
        self.apply(|live, now| transition(&mut live.state, now)).committed().await
    }

    /// Like [`Self::transact`], for a transition that cannot be refused.
    pub(crate) async fn change(
        &self,
        transition: impl FnOnce(&mut State, Time),
    ) -> Result<(), Fault> {
        self.transact(|state, now| {
            transition(state, now);
            Ok(())
        })
        .await
    }

    /// Like [`Self::transact`], for an operator's command. Its events name the account.
    pub(crate) async fn as_operator<T>(
        &self,
        account: Option<&str>,
        command: impl FnOnce(&mut State, Time) -> Result<T, Refusal>,
    ) -> Result<T, Fault> {
        self.transact(|state, now| state.acting_as(account, |state| command(state, now))).await
    }

    /// Like [`Self::read`], for something that may not be there.
    pub async fn find<T>(
        &self,
        look: impl FnMut(&State, Time) -> Result<T, Refusal>,
    ) -> Result<T, Fault> {
        self.read(look).await?.map_err(fault)
    }

    /// Looks at the state, and returns once what was seen is committed. If that commit fails, as
    /// on a full disk, it looks again at the state that the database holds.
    pub async fn read<T>(&self, mut look: impl FnMut(&State, Time) -> T) -> Result<T, Fault> {
        loop {
            let (seen, receipt) = self
                .when_readable(|live, now| {
                    (look(&live.state, now), live.receipt().filter(|_| live.down.is_none()))
                })
                .await?;
            let Some(receipt) = receipt else { return Ok(seen) };
            if receipt.wait().await.is_ok() {
                return Ok(seen);
            }
        }
    }

    /// Looks at memory unless that is in doubt, and first waits for a reload that is under way.
    pub(crate) async fn when_readable<T>(
        &self,
        look: impl FnOnce(&Live, Time) -> T,
    ) -> Result<T, Fault> {
        loop {
            let (doubt, reload) = {
                let live = self.live.lock();
                match (live.doubt(), &live.down) {
                    (None, _) => return Ok(look(&live, self.clock.now())),
                    (Some(doubt), Some((_, Memory::Reloading(reload)))) => (doubt, reload.clone()),
                    (Some(doubt), _) => return Err(doubt),
                }
            };
            tokio::time::timeout(RELOAD_PATIENCE, reload.wait()).await.map_err(|_| doubt)?;
        }
    }

    /// Tries a transition each time that `topic` is woken, until it gives something or `until` passes.
    pub(crate) async fn hold<T>(
        &self,
        topic: Topic,
        until: Time,
        mut attempt: impl FnMut(&mut State, Time) -> Result<Option<T>, Refusal>,
    ) -> Result<Option<T>, Fault> {
        let end = self.clock.moment(until);
        loop {
            let mut wakeup = None;
            let tentative = self.apply(|live, now| {
                let found = attempt(&mut live.state, now)?;
                if found.is_none() && now < self.clock.time_of(end) {
                    // Not to be woken by our own attempt.
                    live.fire_wakes();
                    wakeup = Some(live.watch(topic));
                }
                Ok(found)
            });
            match wakeup {
                Some(wakeup) => self.sleep(wakeup, self.clock.time_of(end)).await,
                // Saying "nothing" promises nothing, so it need not wait for a commit.
                None if matches!(tentative.result, Ok(None)) => return Ok(None),
                None => return tentative.committed().await,
            }
        }
    }

    pub(crate) async fn sleep(&self, wakeup: Wakeup, until: Time) {
        let _ = tokio::time::timeout(until.since(self.now()), wakeup).await;
    }
}

/// Flower reserves the node ids 0 and 1.
pub(crate) fn random_id() -> u64 {
    rand::random_range(2..=u64::MAX)
}
