//! `umbel serve`: wires the parts together, and takes them down in order.

mod apis;
mod app_access;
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

use std::{ffi::OsString, fs, time::Duration};

use anyhow::Context;
pub use apis::print_routes;
pub use flags::Flags;
use tokio_util::sync::CancellationToken;
use umbel_coordinator::Coordinator;
use umbel_host::{reaper, signals};
use umbel_server::launcher::Shutdown;
use umbel_store::Writer;

use self::{apis::Apis, site::Site, storage::Storage, tenure::Tenure};
use crate::{
    exit::Status,
    logging::{
        LogFormat, {self},
    },
    secrets::Secrets,
    server_file::ServerFile,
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
        signal = termination => {
            // Scripts that were written for `flower-superlink` count on its ending everything.
            let can_be_outlived = server.storage.is_lasting() && !reaper::ends_container() && !flags.as_superlink;
            match signal == signals::TERMINATE && can_be_outlived {
                true => server.stop(signal, Shutdown::Restart).await,
                false => server.shut_down(signal).await,
            }
        }
        deposed = server.tenure.deposed() => deposed?,
    }
    Ok(Status::Completed)
}

/// A single server, which owns its state from start to end.
pub struct Server {
    pub coordinator: Coordinator,
    /// The variables with its secrets, which nothing that runs an app should inherit.
    pub withheld: Vec<OsString>,
    storage: Storage,
    tenure: Tenure,
    stop_listening: CancellationToken,
}

impl Server {
    pub async fn start(flags: &Flags) -> anyhow::Result<Self> {
        let mut site = Site::claim(flags).await?;
        let loading = async {
            let writer = Writer::open(&site.storage.database).await?;
            let is_decided = site.security.sign_in.is_some() || flags.security.no_auth;
            if !is_decided && writer.history().has_accounts().await? {
                tracing::info!(
                    "this state has accounts, so they are required; --no-auth drops them"
                );
                Secrets(site.dir).require_accounts()?;
                site.security = flags.security.load(site.dir)?;
            }
            tenure::load(&site, writer).await
        };
        let loaded = loading.await.context("cannot open the database")?;
        let listeners = listeners::bind(&flags.addresses, flags.isolation)?;
        let role = format!("with its state in {}", site.dir.display());
        let tenure = Tenure::begin(&site, loaded, &role).await?;

        let (coordinator, stop_listening) = (tenure.coordinator.clone(), CancellationToken::new());
        let (apis, ports) =
            (Apis { site: &site, coordinator: &coordinator }, probe::ports(&listeners));
        site.serve(listeners, &stop_listening, |served| apis.router(served, ports.clone()))?;
        let withheld = site.withheld_variables();
        Ok(Self { coordinator, withheld, storage: site.storage, tenure, stop_listening })
    }

    /// Ends its ServerApps too.
    pub async fn shut_down(self, cause: &str) {
        self.stop(cause, Shutdown::Final(cause.to_owned())).await;
    }

    async fn stop(mut self, cause: &str, shutdown: Shutdown) {
        self.tenure.stop_launching(cause, shutdown).await;
        tokio::time::sleep(LAST_WORDS).await;
        // Closing our listeners says nothing about the nodes, so no more is stored by then.
        self.tenure.close().await;
        self.stop_listening.cancel();
        let _ = fs::remove_file(ServerFile::path(&self.storage.dir));
    }
}
