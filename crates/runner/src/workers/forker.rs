//! Forks the workers of seats that are alike, for one run.

use std::{mem, sync::Arc};

use super::{Component, ForkServer, Sharing, WorkerOptions, fork_server::Imports, worker::Worker};
use crate::frames::Project;

pub struct Forker {
    pub(super) options: Arc<WorkerOptions>,
    project: Project,
    pub sharing: Option<Arc<Sharing>>,
    /// What workers have imported, and the fork server has not yet.
    imports: parking_lot::Mutex<Imports>,
    /// Why libraries are not preloaded, until the run's log has been told.
    obstacle: parking_lot::Mutex<Option<String>>,
    first_left: parking_lot::Mutex<Option<String>>,
    servers: tokio::sync::Mutex<Servers>,
}

#[derive(Default)]
struct Servers {
    current: Option<ForkServer>,
    /// Whether that one is ready for this run, and owes no answer.
    is_open: bool,
    /// No more workers are forked from these. Their end would be that of their workers too.
    retired: Vec<ForkServer>,
}

impl Forker {
    /// `server` may have been used for earlier runs of the same app.
    pub fn new(
        options: Arc<WorkerOptions>,
        project: Project,
        mut server: Option<ForkServer>,
        worker: u32,
    ) -> Arc<Self> {
        server.take_if(|server| server.project.as_ref().is_some_and(|known| *known != project));
        Arc::new(Self {
            sharing: options.shares_output.then(|| Sharing::new(worker)),
            imports: server
                .as_mut()
                .map(|it| mem::take(&mut it.imports))
                .unwrap_or_default()
                .into(),
            obstacle: server.as_ref().and_then(|server| server.obstacle.clone()).into(),
            first_left: None.into(),
            servers: Servers { current: server, ..Servers::default() }.into(),
            options,
            project,
        })
    }

    /// A remark on why workers start slowly, unless the run's log has been told.
    pub fn take_slowdown(&self) -> Option<String> {
        let (cause, first_left) = (self.obstacle.lock().take()?, self.first_left.lock().take());
        let which =
            first_left.map_or("libraries".to_owned(), |it| format!("{it} and what follows"));
        Some(format!("imports {which} anew for each worker, because {cause}"))
    }

    pub(super) fn note_imports(&self, mut imports: Imports) {
        self.imports.lock().append(&mut imports);
    }

    /// Imports the ClientApp's libraries before a message needs them. If that fails, the first
    /// message tries again, and its reply says why. This may be cancelled at any point.
    pub(super) async fn warm_up(&self) {
        let servers = &mut *self.servers.lock().await;
        if let Ok(server) = self.open(servers, Some(Component::ClientApp)).await {
            (servers.current, servers.is_open) = (Some(server), true);
        }
    }

    /// This may be cancelled at any point.
    pub(super) async fn fork(&self) -> anyhow::Result<Worker> {
        let servers = &mut *self.servers.lock().await;
        let mut server = self.open(servers, None).await?;
        if let Some((sharing, platform)) = self.sharing.as_ref().zip(server.platform.take()) {
            sharing.set_platform(platform);
        }
        let worker = Worker::fork(&mut server, self.options.lifetime, self.sharing.clone()).await?;
        (servers.current, servers.is_open) = (Some(server), true);
        Ok(worker)
    }

    /// Takes the fork server out, so that one which is left in the middle of a request is dropped.
    async fn open(
        &self,
        servers: &mut Servers,
        first_of: Option<Component>,
    ) -> anyhow::Result<ForkServer> {
        let mut obstacle = servers.current.as_ref().and_then(|server| server.obstacle.clone());
        let was_open = mem::take(&mut servers.is_open);
        servers.current.take_if(|server| server.has_ended());
        if let Some(mut server) = servers.current.take()
            && server.move_to(self.options.confinement.as_ref()).await
            && (was_open || server.open(&self.project).await?)
        {
            let imports = mem::take(&mut *self.imports.lock());
            if imports.is_empty() && first_of.is_none() || obstacle.is_some() {
                return Ok(server);
            }
            let (cause, is_unsafe_to_fork) = match server.preload(&imports, first_of).await {
                Ok(preloaded) => {
                    *self.first_left.lock() = preloaded.first_left;
                    (preloaded.obstacle, preloaded.is_spoilt)
                }
                Err(error) => (Some(format!("{error:#}")), true),
            };
            self.obstacle.lock().clone_from(&cause);
            if !is_unsafe_to_fork {
                return Ok(server);
            }
            obstacle = cause;
            servers.retired.push(server);
        }
        let mut server = ForkServer::start(&self.options)?;
        server.obstacle = obstacle;
        server.open(&self.project).await?;
        Ok(server)
    }

    /// Once all its workers have ended. Returns the fork server, for another run of the same app.
    pub async fn end(&self) -> Option<ForkServer> {
        let mut server = mem::take(&mut *self.servers.lock().await).current?;
        (server.may_have_workers, server.imports) = (false, mem::take(&mut *self.imports.lock()));
        Some(server)
    }
}
