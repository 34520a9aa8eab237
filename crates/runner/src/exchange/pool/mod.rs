//! Where a simulation's messages go: to workers, and not through the server.
//!
//! The pool sends each batch to the [hosts] that have its nodes, keeps [`book`] of the replies and the
//! deadlines, and tells the server through the [`ledger`].

mod book;
mod calls;
pub mod hosts;
mod ledger;
mod session;

use std::{
    collections::HashSet,
    fs::File,
    future::pending,
    io,
    os::fd::AsFd,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use prost::Message as _;
use tokio::{
    sync::{Notify, SetOnce},
    time::sleep,
};
use umbel_devices::Micros;
use umbel_host::channel::{Channel, file_with};
use umbel_wire::{
    flower::PullTaskInputResponse,
    umbel::{
        reports::{Loss, Report},
        runner::{RunSetup, SimulationPlan},
    },
};

pub(super) use self::calls::{PoolAnswer, PoolRequest, Simulation};
use self::{
    book::{Book, Collected, Patience, schedule::Outlook},
    hosts::Owner,
    ledger::Ledger,
    session::Session,
};
use super::Answer;
use crate::{
    checksums,
    frames::{Batch, MOST_REPLIES},
    payload::Payload,
    workers::{RunFolders, host::Order},
};

const FLUSH_EVERY: Duration = Duration::from_millis(250);
/// After so many flushes, the server is told again what the run waits for.
const WAITS_EVERY: u32 = 4;
const ARRIVAL_PAUSE: Duration = Duration::from_millis(5);

pub(super) struct Pool {
    owner: Owner,
    book: Mutex<Book>,
    /// Several hosts may make the same one.
    remarks: Mutex<HashSet<String>>,
    /// `None` between a script's simulations, and where the ServerApp calls the ClientApps itself.
    session: Mutex<Option<Arc<Session>>>,
    own_host: Mutex<Option<Arc<Channel>>>,
    /// The order that tells a host of the run, as JSON, and the file that goes with it.
    beginning: SetOnce<(Vec<u8>, File)>,
    /// The run's FAB, which has the files of devices.
    fab: SetOnce<bytes::Bytes>,
    has_dispatches: Notify,
    /// Held while messages go out, so that each node gets its own in order.
    dispatching: tokio::sync::Mutex<()>,
    /// Why it has no workers any more.
    pub loss: SetOnce<String>,
}

impl Pool {
    pub fn start(owner: Owner) -> io::Result<Arc<Self>> {
        umbel_host::process::allow_many_files();
        let reports = match &owner {
            Owner::Run(files) => Some(File::options().append(true).open(files.reports())?),
            Owner::Process(_) => None,
        };
        let (remarks, session, own_host, beginning, fab, has_dispatches, dispatching, loss) =
            Default::default();
        let book = Book::new(Ledger::new(reports)).into();
        let pool = Arc::new(Self {
            owner,
            book,
            remarks,
            session,
            own_host,
            beginning,
            fab,
            has_dispatches,
            dispatching,
            loss,
        });
        let own = pool.clone();
        tokio::spawn(async move { tokio::join!(own.keep_flushing(), own.keep_dispatching()) });
        Ok(pool)
    }

    /// An app's workers start now. A script has yet to say how many it wants.
    pub fn set_up(self: &Arc<Self>, setup: &RunSetup) {
        self.book.lock().ledger.allow_output(setup.log_bytes);
        self.book.lock().setup = setup.clone();
        if let Some(plan) = setup.plan.filter(|plan| !plan.is_for_script) {
            self.open(plan, None);
        }
    }

    fn open(self: &Arc<Self>, plan: SimulationPlan, visible_gpus: Option<String>) {
        let mut book = self.book.lock();
        book.nodes = plan.nodes;
        *self.session.lock() =
            (!book.setup.is_inline).then(|| Session::open(self, plan, visible_gpus));
    }

    pub fn nodes(&self) -> u32 {
        self.book.lock().nodes
    }

    /// Has the server fail the run. Its next attempt goes on from its checkpoint.
    fn lose(&self, cause: String, loss: Loss) {
        let (mut book, _) = (self.book.lock(), self.loss.set(cause.clone()));
        book.is_halted = true;
        book.ledger.add(&Report::Lost { cause, loss });
        let _ = book.ledger.flush();
    }

    async fn keep_flushing(&self) {
        for count in (0..WAITS_EVERY).cycle() {
            sleep(FLUSH_EVERY).await;
            if count == 0 {
                self.book.lock().note_waits(FLUSH_EVERY);
            }
            // The ServerApp's next call meets the same trouble.
            let _ = self.flush().await;
        }
    }

    async fn keep_dispatching(&self) {
        loop {
            self.has_dispatches.notified().await;
            self.dispatch().await;
        }
    }

    async fn dispatch(&self) {
        let (_turn, session) = (self.dispatching.lock().await, self.session.lock().clone());
        if let Some(session) = session {
            let all = std::mem::take(&mut self.book.lock().dispatches);
            session.dispatch(all).await;
        }
    }

    /// Writes the ledger, and sends the hosts what the book has for them.
    async fn flush(&self) -> anyhow::Result<()> {
        let (orders, session) =
            (std::mem::take(&mut self.book.lock().orders), self.session.lock().clone());
        for (partition, order) in orders {
            if let Some(session) = &session {
                session.order(partition, &order).await;
            }
        }
        self.book.lock().ledger.flush().context("cannot write the run's ledger")
    }

    /// Returns how much of the reports the server must have read to judge the run.
    pub async fn news_end(&self) -> anyhow::Result<u64> {
        self.flush().await.map(|()| self.book.lock().ledger.news_end)
    }

    /// The hosts are told of the run as soon as they are there. `states` takes the nodes' states.
    pub fn begin(
        &self,
        (folders, states): (RunFolders, PathBuf),
        input: &PullTaskInputResponse,
        installs_dependencies: bool,
    ) -> anyhow::Result<()> {
        let order = Order::Begin { folders: folders.into(), states, installs_dependencies };
        let _ =
            self.beginning.set((serde_json::to_vec(&order)?, file_with(&input.encode_to_vec())?));
        let _ = self.fab.set(input.fab.as_ref().map(|fab| fab.content.clone()).unwrap_or_default());
        Ok(())
    }

    pub async fn send(&self, batch: Batch, payload: Payload) -> anyhow::Result<Answer> {
        let (batch, payload) = checksums::identify(batch, payload).await?;
        let (batch, session) = (Arc::new(batch), self.session.lock().clone());
        if let Some(session) = session {
            session.has_begun.wait().await;
        }
        self.book.lock().send(&batch, &Arc::new(payload), Instant::now());
        self.dispatch().await;
        let ids =
            batch.messages.iter().map(|it| (it.metadata.message_id.clone(), it.arrays_id.clone()));
        let (ids, arrays_ids) = ids.unzip();
        Ok(Answer::Sent(ids, arrays_ids, batch.bytes()))
    }

    /// Hands over each reply for which its node has needed at most `limit`. `now` is the ServerApp's
    /// simulated time, if it has devices.
    pub async fn collect(
        &self,
        ids: Vec<String>,
        limit: Option<Duration>,
        now: Option<Micros>,
        app: &Channel,
    ) -> anyhow::Result<Answer> {
        let patience = match limit {
            Some(Duration::ZERO) => Patience::None,
            Some(limit) => Patience::UpTo(limit),
            None => Patience::Endless,
        };
        let ids = Vec::from_iter(indexmap::IndexSet::<_>::from_iter(ids));
        let answer = match now {
            Some(now) => self.collect_by_schedule(&ids, now, patience, app).await?,
            None => self.collect_as_they_come(&ids, patience, app).await?,
        };
        self.flush().await?;
        // The server ends the run when it reads why.
        if self.book.lock().is_halted {
            pending::<()>().await;
        }
        Ok(answer)
    }

    async fn collect_by_schedule(
        &self,
        ids: &[String],
        now: Micros,
        patience: Patience,
        app: &Channel,
    ) -> anyhow::Result<Answer> {
        loop {
            let outlook = self.book.lock().wait(ids, now, patience);
            match outlook {
                Outlook::NotYet(mut news) => _ = news.changed().await,
                Outlook::Known(mut replies, waited) => {
                    while !replies.is_empty() {
                        let group = replies.split_off(replies.len().saturating_sub(MOST_REPLIES));
                        hand_over(group, app).await?;
                    }
                    return Ok(Answer::Pool(PoolAnswer::Waited(waited)));
                }
            }
        }
    }

    async fn collect_as_they_come(
        &self,
        ids: &[String],
        patience: Patience,
        app: &Channel,
    ) -> anyhow::Result<Answer> {
        // An app that waits for several replies at once cannot tell which came first.
        let is_ordered = patience == Patience::None || ids.len() == 1;
        let replies = FuturesUnordered::from_iter(ids.iter().map(async |id| {
            loop {
                let collected = {
                    let mut book = self.book.lock();
                    let has_order = is_ordered && book.has_slept(id);
                    let clock = has_order.then(|| book.clock(Instant::now()));
                    book.collect(id, patience, clock)
                };
                match collected {
                    Collected::Reply(batch, payload) => return Some((batch, payload)),
                    Collected::Nothing => return None,
                    Collected::NotYet(mut news) => _ = news.changed().await,
                    Collected::NotDue => sleep(ARRIVAL_PAUSE).await,
                }
            }
        }));
        let mut groups = replies.ready_chunks(MOST_REPLIES);
        while let Some(group) = groups.next().await {
            let lacks_one = group.iter().any(Option::is_none);
            hand_over(group.into_iter().flatten().collect(), app).await?;
            if lacks_one && patience != Patience::None {
                self.flush().await?;
            }
        }
        Ok(Answer::Done {})
    }

    /// Returns once the workers of the simulation have ended.
    async fn end_simulation(&self) {
        let session = self.session.lock().take();
        if let Some(session) = session
            && !session.close().await
        {
            self.own_host.lock().take();
        }
        let mut book = self.book.lock();
        book.abandon();
        let _ = book.ledger.flush();
    }

    /// The ServerApp has ended. Returns once the workers have too.
    pub async fn close(&self) {
        self.book.lock().ledger.expect_the_end();
        self.end_simulation().await;
        self.own_host.lock().take().inspect(|host| host.close());
    }
}

async fn hand_over(replies: Vec<(Batch, Payload)>, app: &Channel) -> anyhow::Result<()> {
    let (batches, payloads): (Vec<_>, Vec<_>) =
        replies.into_iter().map(|(batch, payload)| (batch.with_bytes(), payload)).unzip();
    if !batches.is_empty() {
        let files = Vec::from_iter(payloads.iter().map(AsFd::as_fd));
        app.send(&Answer::Replies(batches), &files).await.context("the app stopped waiting")?;
    }
    Ok(())
}
