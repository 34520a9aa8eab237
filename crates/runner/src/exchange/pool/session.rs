//! One simulation's time with its hosts. An app has one, and a script one after another.

use std::{
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{sync::SetOnce, time::timeout};
use umbel_host::UsageError;
use umbel_wire::umbel::{
    reports::{Loss, Report},
    runner::SimulationPlan,
};

use super::{
    Pool,
    book::Dispatch,
    hosts::{self, Host},
};
use crate::{
    frames::{Batch, Message},
    payload::Payload,
    workers::host::{Event, Order},
};

/// For the workers' exit handlers, and the files that they close.
const WIND_DOWN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Session {
    hosts: SetOnce<Vec<Host>>,
    /// The hosts have been told of the run.
    pub has_begun: SetOnce<()>,
    /// The ServerApp has ended, so the end of a host is no loss.
    is_closing: AtomicBool,
    has_ended: SetOnce<()>,
}

impl Session {
    /// Its workers start while the ServerApp does.
    pub fn open(pool: &Arc<Pool>, plan: SimulationPlan, visible_gpus: Option<String>) -> Arc<Self> {
        let session = Arc::<Self>::default();
        let (pool, own) = (pool.clone(), session.clone());
        tokio::spawn(async move {
            if let Err(error) = own.listen(&pool, plan, visible_gpus).await {
                let loss = if error.is::<UsageError>() { Loss::Unfit } else { Loss::Broken };
                own.lose(&pool, format!("{error:#}"), loss);
            }
            own.has_ended.set(())
        });
        session
    }

    async fn listen(
        &self,
        pool: &Pool,
        plan: SimulationPlan,
        visible_gpus: Option<String>,
    ) -> anyhow::Result<()> {
        let (hosts, _team) =
            hosts::find(&pool.owner, &pool.own_host, plan, visible_gpus.as_deref()).await?;
        let workers: usize = hosts.iter().map(|host| host.workers).sum();
        let (kind, plural) =
            (if plan.is_warm { "warm" } else { "fresh" }, if workers == 1 { "" } else { "s" });
        let text = format!(
            "the simulation has {} virtual nodes on {workers} {kind} worker{plural}",
            plan.nodes
        );
        pool.book.lock().ledger.add(&Report::Remark { text });
        let _ = self.hosts.set(hosts);
        let hosts = self.hosts.wait().await;
        let begin = async {
            let (order, input) = pool.beginning.wait().await;
            for host in hosts {
                let _ = host.channel.send_json(order, &[input.as_fd()]).await;
            }
            let _ = self.has_begun.set(());
            std::future::pending().await
        };
        tokio::select! {
            _ = join_all(hosts.iter().map(|host| self.listen_to(pool, host))) => Ok(()),
            never = begin => never,
        }
    }

    async fn listen_to(&self, pool: &Pool, host: &Host) {
        let name = &host.name;
        let cause = loop {
            let Ok((event, files)) = host.channel.receive().await else {
                break format!("its workers on host {name} were killed or cut off");
            };
            let mut book = pool.book.lock();
            match event {
                Event::Ready { .. } => {}
                Event::Progress(all) => all.into_iter().for_each(|(seq, it)| book.advance(seq, it)),
                Event::Replies(replies) => {
                    let payloads = Vec::from_iter(files.into_iter().flat_map(Payload::of));
                    if payloads.len() != replies.len() {
                        break "it has too many replies open at once".to_owned();
                    }
                    replies.into_iter().zip(payloads).for_each(|(it, file)| book.reply(it, file));
                }
                Event::Shared(shared) => book.ledger.add_shared(name, shared),
                Event::Remark(text) if !pool.remarks.lock().insert(text.clone()) => {}
                Event::Remark(text) => book.ledger.add(&Report::Remark { text }),
                Event::Warning(text) => book.ledger.add(&Report::Warning { text }),
                Event::Failed(cause) => break format!("on host {name}, {cause}"),
                Event::Leaving => {
                    drop(book);
                    self.lose(
                        pool,
                        format!("interrupted: host {name} got a signal"),
                        Loss::Interrupted,
                    );
                    continue;
                }
                Event::Ended => break format!("host {name} has left"),
            }
            // A reply may have freed a device for its next message.
            if !book.dispatches.is_empty() {
                pool.has_dispatches.notify_one();
            }
        };
        self.lose(pool, cause, Loss::Broken);
    }

    fn lose(&self, pool: &Pool, cause: String, loss: Loss) {
        if !self.is_closing.swap(true, Ordering::Relaxed) {
            pool.lose(cause, loss);
        }
    }

    /// The loss of a host is noticed where its events are read.
    pub async fn order(&self, partition: u32, order: &Order) {
        let mut hosts = self.hosts.get().into_iter().flatten();
        if let Some(host) = hosts.find(|host| host.partitions.contains(&partition)) {
            let _ = host.channel.send(order, &[]).await;
        }
    }

    pub async fn dispatch(&self, all: Vec<Dispatch>) {
        for alike in all.chunk_by(|one, other| Arc::ptr_eq(&one.batch, &other.batch)) {
            let Dispatch { batch, payload, .. } = &alike[0];
            for host in self.hosts.wait().await {
                let own = alike.iter().filter(|it| host.partitions.contains(&it.partition));
                let message =
                    |it: &Dispatch| Message { clock: it.clock, ..batch.messages[it.place].clone() };
                let (messages, places): (Vec<_>, _) =
                    own.map(|it| (message(it), (it.seq, it.partition))).unzip();
                if !messages.is_empty() {
                    let order =
                        Order::Answer(Batch { contents: batch.contents.clone(), messages }, places);
                    let _ = host.channel.send(&order, &[payload.as_fd()]).await;
                }
            }
        }
    }

    /// Returns whether the workers have ended in time.
    pub async fn close(&self) -> bool {
        self.is_closing.store(true, Ordering::Relaxed);
        let Some(hosts) = self.hosts.get() else { return false };
        let end = async {
            join_all(hosts.iter().map(|host| host.channel.send(&Order::End, &[]))).await;
            self.has_ended.wait().await;
        };
        timeout(WIND_DOWN, end).await.is_ok()
    }
}
