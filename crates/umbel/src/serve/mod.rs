//! `umbel serve`: wires the parts together, and takes them down in order.

mod apis;
mod flags;
mod health;
mod listeners;
mod probe;
mod replica;
mod security;
mod site;
mod stock_flags;
pub mod storage;
pub mod stores;
mod superlink;
mod tenure;

use std::{fs, time::Duration};

use anyhow::Context;
pub use apis::print_routes;
pub use flags::Flags;
use tokio_util::sync::CancellationToken;
use umbel_coordinator::Coordinator;
use umbel_store::Writer;

use self::{apis::Apis, site::Site, storage::Storage, tenure::Tenure};
use crate::{
    exit::Status,
    logging::{self, LogFormat},
    server_file::ServerFile,
    signals,
};

/// For log streams to deliver the line that says why their runs ended.
const LAST_WORDS: Duration = Duration::from_millis(50);

pub async fn run(flags: Flags) -> anyhow::Result<Status> {
    logging::start(true, flags.log_file.as_deref(), flags.log_format)?;
    // Whoever asked for a file or for JSON may read nothing else.
    let is_log_read = flags.log_file.is_some() || flags.log_format == LogFormat::Json;
    match serve(flags).await {
        Err(error) if is_log_read => {
            tracing::error!("{error:#}");
            Ok(Status::of(&error))
        }
        outcome => outcome,
    }
}

async fn serve(mut flags: Flags) -> anyhow::Result<Status> {
    flags.stock.check()?;

    if flags.as_superlink {
        superlink::apply_defaults(&mut flags)?;
    }
    let termination = signals::termination()?;
    if let Some(address) = &flags.replica.replica_address {
        replica::run(&flags, address, termination).await?;
        return Ok(Status::Completed);
    }
    let mut server = Server::start(&flags).await?;
    tokio::select! {
        signal = termination => server.shut_down(signal).await,
        deposed = server.tenure.deposed() => deposed?,
    }
    Ok(Status::Completed)
}

/// A single server, which owns its state from start to end.
pub struct Server {
    pub coordinator: Coordinator,
    storage: Storage,
    tenure: Tenure,
    stop_listening: CancellationToken,
}

impl Server {
    pub async fn start(flags: &Flags) -> anyhow::Result<Self> {
        let site = Site::claim(flags).await?;
        let loading =
            async { tenure::load(&site, Writer::open(&site.storage.database).await?).await };
        let loaded = loading.await.context("cannot open the database")?;
        let listeners = listeners::bind(&flags.addresses, flags.isolation)?;
        let role = format!("with its state in {}", site.dir.display());
        let tenure = Tenure::begin(&site, loaded, &role).await?;

        let (coordinator, stop_listening) = (tenure.coordinator.clone(), CancellationToken::new());
        let (apis, ports) =
            (Apis { site: &site, coordinator: &coordinator }, probe::ports(&listeners));
        site.serve(listeners, &stop_listening, |served| apis.router(served, ports.clone()))?;
        Ok(Self { coordinator, storage: site.storage, tenure, stop_listening })
    }

    pub async fn shut_down(mut self, cause: &str) {
        self.tenure.end_apps(cause).await;
        tokio::time::sleep(LAST_WORDS).await;
        // Closing our listeners says nothing about the nodes, so no more is stored by then.
        self.tenure.close().await;
        self.stop_listening.cancel();
        let _ = fs::remove_file(ServerFile::path(&self.storage.dir));
    }
}
