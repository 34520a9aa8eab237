//! Starts a server, and takes it down in order.

use std::{ffi::OsString, fs, time::Duration};

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use umbel_coordinator::Coordinator;
use umbel_host::{reaper, signals};
use umbel_store::Writer;

use crate::{
    Config,
    apis::{self, Ports},
    config::{AccountPolicy, Purpose},
    failover,
    instance::Instance,
    launcher::Shutdown,
    listeners::{self, ApiKind},
    ownership::{self, Ownership},
    state_dir::{secrets::Secrets, server_file::ServerFile, storage::Storage},
};

/// For log streams to deliver the line that says why their runs ended.
const LAST_WORDS: Duration = Duration::from_millis(50);

/// Serves until SIGTERM or SIGINT.
pub async fn serve(config: &Config) -> anyhow::Result<()> {
    let termination = signals::termination()?;
    if let Some(replica) = &config.replica {
        return failover::run(config, replica, termination).await;
    }
    let mut server = Server::start(config).await?;
    let signal = tokio::select! {
        signal = termination => signal,
        deposed = server.ownership.deposed() => return deposed,
    };
    let apps_can_go_on = server.storage.is_lasting()
        && !reaper::ends_container()
        && config.purpose == Purpose::Standing;
    match signal == signals::EndSignal::Terminate && apps_can_go_on {
        true => server.stop(signal.into(), Shutdown::Restart).await,
        false => server.shut_down(signal.into()).await,
    }
    Ok(())
}

/// The path of every call that a server answers, so that a test can hold each to a rule.
pub async fn routes(config: &Config) -> anyhow::Result<Vec<String>> {
    let instance = Instance::claim(config).await?;
    let (coordinator, _) =
        ownership::load(&instance, Writer::open(&instance.storage.database).await?).await?;
    let apis = [ApiKind::Fleet, ApiKind::Control, ApiKind::Runtime];
    let mut paths: Vec<_> =
        instance.router(&coordinator, &apis, Ports::new()).paths().map(Into::into).collect();
    paths.sort_unstable();
    Ok(paths)
}

/// A single server, which owns its state from start to end.
pub struct Server {
    pub coordinator: Coordinator,
    /// The variables with its secrets, which nothing that runs an app should inherit.
    pub withheld: Vec<OsString>,
    storage: Storage,
    ownership: Ownership,
    stop_listening: CancellationToken,
}

impl Server {
    pub async fn start(config: &Config) -> anyhow::Result<Self> {
        let mut instance = Instance::claim(config).await?;
        let loading = async {
            let writer = Writer::open(&instance.storage.database).await?;
            let is_decided = instance.security.sign_in.is_some()
                || config.security.accounts == AccountPolicy::Drop;
            if !is_decided && writer.history().has_accounts().await? {
                tracing::info!(
                    "this state has accounts, so they are required; --no-auth drops them"
                );
                Secrets(&config.dir).require_accounts()?;
                instance.security = config.security.load(&config.dir)?;
            }
            ownership::load(&instance, writer).await
        };
        let (coordinator, committer) = loading.await.context("cannot open the database")?;
        let listeners = listeners::bind(&config.addresses, config.apps.isolation)?;
        let role = format!("with its state in {}", config.dir.display());
        let ownership = Ownership::begin(&instance, coordinator, committer, &role).await?;

        let (coordinator, stop_listening) =
            (ownership.coordinator.clone(), CancellationToken::new());
        let ports = apis::ports(&listeners);
        instance.serve(listeners, &stop_listening, |served| {
            instance.router(&coordinator, served, ports.clone())
        })?;
        let withheld = instance.withheld_variables();
        Ok(Self { coordinator, withheld, storage: instance.storage, ownership, stop_listening })
    }

    /// Ends its ServerApps too.
    pub async fn shut_down(self, cause: &str) {
        self.stop(cause, Shutdown::Final(cause.to_owned())).await;
    }

    async fn stop(mut self, cause: &str, shutdown: Shutdown) {
        self.ownership.stop_launching(cause, shutdown).await;
        tokio::time::sleep(LAST_WORDS).await;
        // Closing our listeners says nothing about the nodes, so no more is stored by then.
        self.ownership.close().await;
        self.stop_listening.cancel();
        let _ = fs::remove_file(ServerFile::path(&self.storage.dir));
    }
}
