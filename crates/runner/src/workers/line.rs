//! Workers that follow one another. A fresh one takes one message, and a warm one all until it dies.

use std::{fs::File, mem, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{
    Forker, Lifetime, Meter,
    worker::{Death, Reply, Task, Worker},
};
use crate::payload::Payload;

/// How long a worker's threads and exit handlers may keep the next message waiting. Flower's newer
/// releases give them as long.
const EXIT_WAIT: Duration = Duration::from_secs(5);

pub(super) enum Failure {
    NotStarted(anyhow::Error),
    Died(Death),
}

pub struct Line {
    forker: Arc<Forker>,
    pub meter: Meter,
    /// Takes the next message.
    idle: Option<Worker>,
    /// Has a message. It is still here after a call that was given up.
    busy: Option<Worker>,
    /// Has replied to its last message.
    exiting: Option<Worker>,
    /// These have not exited in time. They get until the run's end.
    lingering: Vec<Worker>,
}

impl Line {
    pub fn new(forker: Arc<Forker>) -> Self {
        let (meter, idle, busy, exiting, lingering) = Default::default();
        Self { forker, meter, idle, busy, exiting, lingering }
    }

    pub(super) async fn call(
        &mut self,
        task: &Task<'_>,
        payload: Arc<Payload>,
        context: &File,
    ) -> Result<Reply, Failure> {
        self.prepare().await.map_err(Failure::NotStarted)?;
        // A new process would find the files that the last one wrote on its way out.
        self.retire_exiting().await;
        self.busy = self.idle.take();
        let worker = self.busy.as_ref().expect("a worker has been prepared");
        let mut outcome = worker.call(task, payload, context, &self.meter).await;
        if let Some(sharing) = &self.forker.sharing {
            let traceback =
                outcome.as_ref().map_or_else(|death| &death.traceback, |reply| &reply.traceback);
            sharing.add_traceback(task.partition, traceback);
            outcome.iter_mut().for_each(|reply| sharing.add_uses(mem::take(&mut reply.uses)));
        }
        match &mut outcome {
            Ok(reply) => {
                self.forker.note_imports(mem::take(&mut reply.imports));
                match self.forker.options.lifetime {
                    Lifetime::Warm => self.idle = self.busy.take(),
                    Lifetime::Fresh => self.exiting = self.busy.take(),
                }
            }
            Err(_) => self.end_busy().await,
        }
        outcome.map_err(Failure::Died)
    }

    /// Has a worker wait for the next message. This may be cancelled at any point.
    pub async fn prepare(&mut self) -> anyhow::Result<()> {
        self.end_busy().await;
        if self.idle.as_ref().is_some_and(Worker::is_attached) {
            return Ok(());
        }
        if let Some(orphan) = self.idle.take() {
            orphan.end().await;
        }
        self.idle = Some(self.forker.fork().await?);
        Ok(())
    }

    /// Ends the warm worker in good order. The next message gets a new one.
    pub async fn renew(&mut self) {
        self.retire_exiting().await;
        self.exiting = self.idle.take();
        self.retire_exiting().await;
    }

    async fn retire_exiting(&mut self) {
        if let Some(worker) = &self.exiting
            && timeout(EXIT_WAIT, worker.wind_down()).await.is_err()
        {
            self.lingering.retain(Worker::is_attached);
            self.lingering.extend(self.exiting.take());
        }
        self.exiting = None;
    }

    pub async fn end_busy(&mut self) {
        if let Some(worker) = &self.busy {
            worker.end().await;
        }
        self.busy = None;
    }

    pub async fn end(mut self) {
        self.end_busy().await;
        let orderly = self.idle.iter().chain(&self.exiting).map(async |worker| {
            if timeout(EXIT_WAIT, worker.wind_down()).await.is_err() {
                worker.end().await;
            }
        });
        tokio::join!(join_all(orderly), join_all(self.lingering.iter().map(Worker::end)));
    }
}
