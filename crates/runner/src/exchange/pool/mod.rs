//! Where a simulation's messages go: to workers, and not through the server.
//!
//! The pool sends each batch to the [hosts] that have its nodes, keeps [`book`] of the replies and the
//! deadlines, and tells the server through the [`ledger`].

mod book;
pub mod hosts;
mod ledger;

use std::{
    collections::HashSet,
    fs::File,
    future::pending,
    io,
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Context;
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use parking_lot::Mutex;
use prost::Message as _;
use tokio::{
    sync::SetOnce,
    time::{sleep, timeout},
};
use umbel_host::{
    UsageError,
    channel::{Channel, file_with},
};
use umbel_wire::{
    flower::{Empty, PullTaskInputResponse},
    umbel::{
        reports::{Loss, Report},
        runner::{SimulationPlan, SimulationSetup},
    },
};

use self::{
    book::{Book, Collected, Patience},
    hosts::Host,
    ledger::Ledger,
};
use super::Answer;
use crate::{
    attend::files::AppFiles,
    checksums,
    frames::{Batch, MOST_REPLIES},
    link::{Link, Rpc},
    payload::Payload,
    workers::{
        RunFolders,
        host::{Event, Order},
    },
};

pub(crate) const DESCRIBE: Rpc<Empty, SimulationSetup> =
    Rpc::new("/umbel.v1.runner.AppRunner/Describe");
/// For the workers' exit handlers, and the files that they close.
const WIND_DOWN: Duration = Duration::from_secs(10);
const FLUSH_EVERY: Duration = Duration::from_millis(250);
/// After so many flushes, the server is told again what the run waits for.
const WAITS_EVERY: u32 = 4;
const ARRIVAL_PAUSE: Duration = Duration::from_millis(5);

pub(super) struct Pool {
    book: Mutex<Book>,
    /// Several hosts may make the same one.
    remarks: Mutex<HashSet<String>>,
    /// Set once the simulation's settings are in the book.
    is_described: SetOnce<()>,
    hosts: SetOnce<Vec<Host>>,
    has_begun: SetOnce<()>,
    /// The ServerApp has ended, so the end of a host is no loss.
    is_closing: AtomicBool,
    has_ended: SetOnce<()>,
}

impl Pool {
    /// Its workers start while the ServerApp does.
    pub fn start(files: &AppFiles, link: Arc<Link>) -> io::Result<Arc<Self>> {
        umbel_host::process::allow_many_files();
        let ledger = Ledger::new(File::options().append(true).open(files.reports())?);
        let (remarks, is_described, hosts, has_begun, is_closing, has_ended) = Default::default();
        let book = Book::new(ledger).into();
        let pool =
            Arc::new(Self { book, remarks, is_described, hosts, has_begun, is_closing, has_ended });
        let (own, files) = (pool.clone(), files.clone());
        tokio::spawn(async move {
            tokio::select! {
                outcome = own.listen(&files, &link) => if let Err(error) = outcome {
                    let loss = if error.is::<UsageError>() { Loss::Unfit } else { Loss::Broken };
                    own.lose(format!("{error:#}"), loss);
                },
                () = own.keep_flushing() => {}
            }
            own.has_ended.set(())
        });
        Ok(pool)
    }

    async fn listen(&self, files: &AppFiles, link: &Link) -> anyhow::Result<()> {
        let Ok(setup) = link.call(&DESCRIBE, Empty {}).await else { return Ok(()) };
        self.book.lock().ledger.allow_output(setup.log_bytes);
        self.book.lock().setup = setup;
        let (_, plan) = (self.is_described.set(()), setup.plan.unwrap_or_default());
        let (hosts, _team) = hosts::find(files, plan).await?;
        let workers: usize = hosts.iter().map(|host| host.workers).sum();
        let (kind, plural) =
            (if plan.is_warm { "warm" } else { "fresh" }, if workers == 1 { "" } else { "s" });
        let text = format!(
            "the simulation has {} virtual nodes on {workers} {kind} worker{plural}",
            plan.nodes
        );
        self.book.lock().ledger.add(&Report::Remark { text });
        let _ = self.hosts.set(hosts);
        join_all(self.hosts.wait().await.iter().map(|host| self.listen_to(host))).await;
        Ok(())
    }

    async fn listen_to(&self, host: &Host) {
        let name = &host.name;
        loop {
            let Ok((event, files)) = host.channel.receive().await else {
                return self.lose(
                    format!("its workers on host {name} were killed or cut off"),
                    Loss::Broken,
                );
            };
            match event {
                Event::Ready { .. } => {}
                Event::Progress(all) => {
                    let mut book = self.book.lock();
                    all.into_iter().for_each(|(seq, timing)| book.advance(seq, timing));
                }
                Event::Replies(replies) => {
                    let payloads = Vec::from_iter(files.into_iter().flat_map(Payload::of));
                    if payloads.len() != replies.len() {
                        let cause = "it has too many replies open at once".to_owned();
                        return self.lose(cause, Loss::Broken);
                    }
                    let mut book = self.book.lock();
                    replies.into_iter().zip(payloads).for_each(|(it, file)| book.reply(it, file));
                }
                Event::Shared(shared) => self.book.lock().ledger.add_shared(name, shared),
                Event::Remark(text) if !self.remarks.lock().insert(text.clone()) => {}
                Event::Remark(text) => self.book.lock().ledger.add(&Report::Remark { text }),
                Event::Warning(text) => self.book.lock().ledger.add(&Report::Warning { text }),
                Event::Failed(cause) => {
                    return self.lose(format!("on host {name}, {cause}"), Loss::Broken);
                }
                Event::Leaving => {
                    self.lose(format!("interrupted: host {name} got a signal"), Loss::Interrupted)
                }
                Event::Ended => return self.lose(format!("host {name} has left"), Loss::Broken),
            }
        }
    }

    /// Has the server fail the run. Its next attempt goes on from its checkpoint.
    fn lose(&self, cause: String, loss: Loss) {
        if !self.is_closing.swap(true, Ordering::Relaxed) {
            let mut book = self.book.lock();
            book.is_halted = true;
            book.ledger.add(&Report::Lost { cause, loss });
            let _ = book.ledger.flush();
        }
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

    /// Writes the ledger, and sends the hosts what the book has for them.
    async fn flush(&self) -> anyhow::Result<()> {
        let orders = std::mem::take(&mut self.book.lock().orders);
        for (partition, order) in orders {
            let mut hosts = self.hosts.get().into_iter().flatten();
            if let Some(host) = hosts.find(|host| host.partitions.contains(&partition)) {
                let _ = host.channel.send(&order, &[]).await;
            }
        }
        self.book.lock().ledger.flush().context("cannot write the run's ledger")
    }

    /// Returns how much of the reports the server must have read to judge the run.
    pub async fn news_end(&self) -> anyhow::Result<u64> {
        self.flush().await.map(|()| self.book.lock().ledger.news_end)
    }

    /// Tells the hosts of the run, as soon as they are there.
    pub fn begin(
        self: &Arc<Self>,
        files: &AppFiles,
        input: &PullTaskInputResponse,
        installs_dependencies: bool,
    ) -> anyhow::Result<()> {
        let ((folders, states), pool) = (RunFolders::with_server_app(files)?, self.clone());
        let order = serde_json::to_vec(&Order::Begin {
            folders: folders.into(),
            states,
            installs_dependencies,
        })?;
        let input = file_with(&input.encode_to_vec())?;
        tokio::spawn(async move {
            for host in pool.hosts.wait().await {
                let _ = host.channel.send_json(&order, &[input.as_fd()]).await;
            }
            pool.has_begun.set(())
        });
        Ok(())
    }

    pub async fn plan(&self) -> SimulationPlan {
        self.is_described.wait().await;
        self.book.lock().setup.plan.unwrap_or_default()
    }

    pub async fn send(&self, batch: Batch, payload: Payload) -> anyhow::Result<Answer> {
        let (batch, payload) = checksums::identify(batch, payload).await?;
        self.has_begun.wait().await;
        let due = self.book.lock().send(&batch, Instant::now());
        for host in self.hosts.wait().await {
            let own = due.iter().filter(|(.., partition)| host.partitions.contains(partition));
            let (messages, places): (Vec<_>, _) = own
                .map(|&(place, seq, partition)| (batch.messages[place].clone(), (seq, partition)))
                .unzip();
            if !messages.is_empty() {
                let order =
                    Order::Answer(Batch { contents: batch.contents.clone(), messages }, places);
                // The loss of a host is noticed where its events are read.
                let _ = host.channel.send(&order, &[payload.as_fd()]).await;
            }
        }
        let ids = batch.messages.into_iter().map(|it| (it.metadata.message_id, it.arrays_id));
        let (ids, arrays_ids) = ids.unzip();
        Ok(Answer::Sent(ids, arrays_ids))
    }

    /// Hands over each reply for which its node has needed at most `limit`.
    pub async fn collect(
        &self,
        ids: Vec<String>,
        limit: Option<Duration>,
        app: &Channel,
    ) -> anyhow::Result<()> {
        let patience = match limit {
            Some(Duration::ZERO) => Patience::None,
            Some(limit) => Patience::UpTo(limit),
            None => Patience::Endless,
        };
        // An app that waits for several replies at once cannot tell which came first.
        let is_ordered = patience == Patience::None || ids.len() == 1;
        let ids = indexmap::IndexSet::<_>::from_iter(ids);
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
            let (batches, payloads): (Vec<_>, Vec<_>) = group.into_iter().flatten().unzip();
            if !batches.is_empty() {
                let files = Vec::from_iter(payloads.iter().map(AsFd::as_fd));
                let sent = app.send(&Answer::Replies(batches), &files).await;
                sent.context("the app stopped waiting")?;
            }
            if lacks_one && patience != Patience::None {
                self.flush().await?;
            }
        }
        self.flush().await?;
        // The server ends the run when it reads why.
        if self.book.lock().is_halted {
            pending::<()>().await;
        }
        Ok(())
    }

    /// The ServerApp has ended. Returns once the workers have too.
    pub async fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        self.book.lock().ledger.expect_the_end();
        if let Some(hosts) = self.hosts.get() {
            let end = async {
                join_all(hosts.iter().map(|host| host.channel.send(&Order::End, &[]))).await;
                self.has_ended.wait().await;
            };
            let _ = timeout(WIND_DOWN, end).await;
        }
        self.book.lock().abandon();
        let _ = self.book.lock().ledger.flush();
    }
}
