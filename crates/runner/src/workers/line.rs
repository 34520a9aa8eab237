//! Workers that follow one another. A fresh one takes one message, and a warm one all until it dies.

use std::{fs::File, mem, sync::Arc, time::Duration};

use futures_util::future::join_all;

use super::{
    Forker, Globals, Lifetime, Meter,
    worker::{Assignment, Death, GpuUse, Reply, Task, TrialFiles, Worker},
};
use crate::{frames::Body, payload::Payload};

/// How long a worker's threads and exit handlers may keep the next message waiting. Flower's newer
/// releases give them as long.
const EXIT_WAIT: Duration = Duration::from_secs(5);

pub(super) enum Failure {
    NotStarted(anyhow::Error),
    Died(Death),
    /// There is a reply, but it must not count.
    Rejected(String),
}

/// How a worker's try of a message has gone.
pub(super) struct Observed<'a> {
    pub error: Option<String>,
    pub has_died: bool,
    pub gpu: &'a GpuUse,
    pub globals: &'a Globals,
}

#[derive(Debug, Default, PartialEq)]
pub(super) enum Verdict {
    #[default]
    Keep,
    /// Its worker is ended, and the node's context stays as it was, so that it can be done again.
    Discard,
    /// The same, but no other try would give the right result.
    Fail(String),
}

/// Makes a message's reply count only if `judge` keeps it.
pub(super) struct Trial {
    pub files: TrialFiles,
    pub judge: Box<dyn FnOnce(&Observed) -> Verdict + Send + Sync>,
}

impl Trial {
    fn verdict(self, outcome: &Result<Reply, Death>) -> Verdict {
        let Ok(Reply { batch, gpu, globals, .. }) = outcome else {
            let (error, gpu, globals) = (Some(String::new()), &<_>::default(), &<_>::default());
            return (self.judge)(&Observed { error, has_died: true, gpu, globals });
        };
        let raised = batch.messages.iter().find_map(|message| match &message.body {
            Body::Error(_, reason) => Some(reason.clone()),
            Body::Content(_) => None,
        });
        let error = gpu.failure.clone().or(raised);
        (self.judge)(&Observed { error, has_died: false, gpu, globals })
    }
}

pub struct Line {
    forker: Arc<Forker>,
    pub meter: Meter,
    /// For the next message.
    pub(super) trial: Option<Trial>,
    /// On the last message.
    pub(super) verdict: Verdict,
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
        let (meter, trial, verdict, idle, busy, exiting, lingering) = Default::default();
        Self { forker, meter, trial, verdict, idle, busy, exiting, lingering }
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
        let assignment = Assignment { task, trial: self.trial.as_ref().map(|it| &it.files) };
        let mut outcome = worker.call(assignment, payload, context, &self.meter).await;
        let failure = outcome.as_ref().ok().and_then(|reply| reply.gpu.failure.clone());
        self.verdict = match self.trial.take().map(|trial| trial.verdict(&outcome)) {
            None | Some(Verdict::Keep) => failure.map_or(Verdict::Keep, Verdict::Fail),
            // A worker that has refused its message knows the cause best.
            Some(Verdict::Fail(cause)) => Verdict::Fail(failure.unwrap_or(cause)),
            Some(Verdict::Discard) => Verdict::Discard,
        };
        if let Some(sharing) = &self.forker.sharing {
            let traceback =
                outcome.as_ref().map_or_else(|death| &death.traceback, |reply| &reply.traceback);
            if self.verdict != Verdict::Discard {
                sharing.add_traceback(task.partition, traceback);
            }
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
        let cause = match &self.verdict {
            Verdict::Keep => return outcome.map_err(Failure::Died),
            Verdict::Discard => "its message is done again".to_owned(),
            Verdict::Fail(cause) => cause.clone(),
        };
        self.clear().await;
        Err(Failure::Rejected(cause))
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
            && !worker.wind_down(EXIT_WAIT).await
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
        self.clear().await;
    }

    /// Ends all its workers.
    async fn clear(&mut self) {
        self.end_busy().await;
        let orderly = self.idle.iter().chain(&self.exiting).map(async |worker| {
            if !worker.wind_down(EXIT_WAIT).await {
                worker.end().await;
            }
        });
        tokio::join!(join_all(orderly), join_all(self.lingering.iter().map(Worker::end)));
        (self.idle, self.exiting, self.lingering) = Default::default();
    }
}
