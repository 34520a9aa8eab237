//! The Python processes of one run on this host.

use std::{fs::File, mem, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::timeout;
use umbel_runner::{frames::Project, payload::Payload};

use super::{
    NativeOptions,
    fork_server::ForkServer,
    sharing::Sharing,
    worker::{Death, Reply, Task, Worker},
};

/// How long a worker's threads and exit handlers may keep the next message waiting. Flower's newer
/// releases give them as long.
const EXIT_WAIT: Duration = Duration::from_secs(5);

pub(super) enum Failure {
    NotStarted(anyhow::Error),
    Died(Death),
}

pub(super) struct Workers {
    options: Arc<NativeOptions>,
    project: Project,
    sharing: Option<Arc<Sharing>>,
    server: Option<ForkServer>,
    /// Whether the fork server is ready for this run, and owes no answer.
    is_open: bool,
    /// Takes the next message.
    idle: Option<Worker>,
    /// Has a message. It is still here after a call that was given up.
    busy: Option<Worker>,
    /// Has replied to its only message.
    exiting: Option<Worker>,
    /// These have not exited in time. They get until the run's end.
    lingering: Vec<Worker>,
    /// Why libraries are not preloaded, until the run's log has been told.
    obstacle: Option<String>,
}

impl Workers {
    /// `server` may have been used for earlier runs of the same app.
    pub fn new(
        options: Arc<NativeOptions>,
        project: Project,
        server: Option<ForkServer>,
        sharing: Option<Arc<Sharing>>,
    ) -> Self {
        let obstacle = server.as_ref().and_then(|server| server.obstacle.clone());
        let (idle, busy, exiting, lingering) = Default::default();
        Self {
            options,
            project,
            sharing,
            server,
            is_open: false,
            idle,
            busy,
            exiting,
            lingering,
            obstacle,
        }
    }

    pub fn take_obstacle(&mut self) -> Option<String> {
        self.obstacle.take()
    }

    pub async fn call(
        &mut self,
        task: &Task<'_>,
        payload: Payload,
        context: &File,
    ) -> Result<Reply, Failure> {
        self.prepare().await.map_err(Failure::NotStarted)?;
        // A new process would find the files that the last one wrote on its way out.
        self.retire_exiting().await;
        self.busy = self.idle.take();
        let worker = self.busy.as_ref().expect("a worker has been prepared");
        let mut outcome = worker.call(task, payload, context).await;
        if let Some(sharing) = &self.sharing {
            let traceback =
                outcome.as_ref().map_or_else(|death| &death.traceback, |reply| &reply.traceback);
            sharing.add_traceback(task.partition, traceback);
            outcome.iter_mut().for_each(|reply| sharing.add_uses(mem::take(&mut reply.uses)));
        }
        match &mut outcome {
            Ok(reply) => {
                self.server.iter_mut().for_each(|server| server.imports.append(&mut reply.imports));
                let place = if self.options.is_warm { &mut self.idle } else { &mut self.exiting };
                *place = self.busy.take();
            }
            Err(_) => self.end_busy().await,
        }
        outcome.map_err(Failure::Died)
    }

    /// Has a worker wait for the next message. This may be cancelled at any point.
    pub async fn prepare(&mut self) -> anyhow::Result<()> {
        self.end_busy().await;
        let has_server =
            self.is_open && self.server.as_mut().is_some_and(|server| !server.has_ended());
        if has_server && self.idle.as_ref().is_some_and(Worker::is_running) {
            return Ok(());
        }
        if let Some(orphan) = self.idle.take() {
            orphan.end().await;
        }
        let mut server = self.open_server().await?;
        if let Some((sharing, platform)) = self.sharing.as_ref().zip(server.platform.take()) {
            sharing.set_platform(platform);
        }
        let worker = Worker::fork(&mut server, self.options.is_warm, self.sharing.clone()).await?;
        (self.server, self.is_open, self.idle) = (Some(server), true, Some(worker));
        Ok(())
    }

    /// Takes the fork server out, so that one which is left in the middle of a request is dropped.
    async fn open_server(&mut self) -> anyhow::Result<ForkServer> {
        let mut obstacle = self.server.as_ref().and_then(|server| server.obstacle.clone());
        let was_open = mem::take(&mut self.is_open);
        if let Some(mut server) = self.server.take().and_then(|mut s| (!s.has_ended()).then_some(s))
            && (was_open || server.open(&self.project).await?)
        {
            let imports = mem::take(&mut server.imports);
            if imports.is_empty() {
                return Ok(server);
            }
            let (cause, is_spoilt) = match server.preload(&imports).await {
                Ok(preloaded) => (preloaded.obstacle, preloaded.is_spoilt),
                Err(error) => (Some(format!("{error:#}")), true),
            };
            self.obstacle = cause.clone();
            if !is_spoilt {
                return Ok(server);
            }
            obstacle = cause;
            // Its end would be that of the last worker too.
            self.retire_exiting().await;
        }
        let mut server = ForkServer::start(&self.options)?;
        server.obstacle = obstacle;
        server.open(&self.project).await?;
        Ok(server)
    }

    async fn retire_exiting(&mut self) {
        if let Some(worker) = &self.exiting
            && timeout(EXIT_WAIT, worker.wind_down()).await.is_err()
        {
            self.lingering.retain(Worker::is_running);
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

    /// Ends every worker. Returns the fork server, for another run of the same app.
    pub async fn end(mut self) -> Option<ForkServer> {
        self.end_busy().await;
        let orderly = self.idle.iter().chain(&self.exiting).map(async |worker| {
            if timeout(EXIT_WAIT, worker.wind_down()).await.is_err() {
                worker.end().await;
            }
        });
        tokio::join!(join_all(orderly), join_all(self.lingering.iter().map(Worker::end)));
        self.server.iter_mut().for_each(|server| server.may_have_workers = false);
        self.server
    }
}
