//! What a server process keeps from start to end, whether or not it owns the state.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Context;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use umbel_host::{hostname, signals, usage_error};
use umbel_net::{Handler, ListenerConfig};
use umbel_store::Stores;

use crate::{
    Config,
    config::Isolation,
    listeners::{self, ApiKind, Listener},
    security::Security,
    state_dir::{secrets::with_password, server_file::ServerFile, storage::Storage},
};

pub struct Instance<'a> {
    pub config: &'a Config,
    pub security: Security,
    pub storage: Storage,
    pub stores: Stores,
    /// Tells this process from any other at the same address.
    pub id: String,
}

impl<'a> Instance<'a> {
    pub async fn claim(config: &'a Config) -> anyhow::Result<Self> {
        signals::survive_file_size_limit()?;
        // Each node needs a descriptor, and the usual soft limit is 1,024.
        umbel_host::allow_most_open_files();

        let dir = &config.dir;
        let security =
            config.security.load(dir).map_err(|error| usage_error(format!("{error:#}")))?;
        let mut storage = Storage::claim(dir, config.database.as_deref()).await?;
        storage.database =
            with_password(storage.database, config.database_password_file.as_deref())?;
        let stores = config.stores.open(&storage.dir, &storage.blob_dir).await?;
        let stores = Stores { retention: config.retention, ..stores };
        Ok(Self { config, security, storage, stores, id: uuid::Uuid::new_v4().to_string() })
    }

    /// Whether callers of the Runtime API need no credential on a listener that serves these APIs.
    /// Accounts always come with a SuperExec secret.
    pub fn trusts(&self, apis: &[ApiKind]) -> bool {
        self.security.executor_secret.is_none()
            || (self.security.trusts_runtime_listener && apis == [ApiKind::Runtime])
    }

    /// Starts to serve on the listeners, and says so in `server.json`.
    pub fn serve<H: Handler>(
        &self,
        listeners: Vec<Listener>,
        stop: &CancellationToken,
        handler: impl Fn(&[ApiKind]) -> H,
    ) -> anyhow::Result<()> {
        let file = ServerFile {
            instance: self.id.clone(),
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            host: hostname(),
            tls: self.security.tls.is_some(),
            root_certificates: self.security.root_certificates.clone(),
            addresses: listeners::addresses(&listeners),
        };
        let connections = Arc::new(Semaphore::new(self.config.max_connections as usize));

        for Listener { socket, address, apis } in listeners {
            let tls = match apis[..] {
                [ApiKind::Health] => None,
                // As with stock Flower, since older SuperExecs have no TLS.
                [ApiKind::Runtime] => self.security.runtime_tls.clone(),
                _ => self.security.tls.clone(),
            };
            tracing::info!(
                "serving {apis:?} on {address}{}",
                if tls.is_some() { " with TLS" } else { "" }
            );
            let listener = ListenerConfig { tls, connections: Some(connections.clone()) };
            if !address.ip().is_loopback() {
                self.warn_of_exposure(&apis, address, &listener);
            }
            tokio::spawn(listener.serve(socket, handler(&apis), stop.clone()));
        }
        let dir = &self.storage.dir;
        (self.storage.leave_trail().and_then(|()| self.config.stores.leave_trail(dir)))
            .and_then(|()| file.write(dir))
            .with_context(|| format!("cannot write to {}", self.config.dir.display()))
    }

    fn warn_of_exposure(&self, apis: &[ApiKind], address: SocketAddr, listener: &ListenerConfig) {
        let has_accounts = self.security.sign_in.is_some();
        if apis.contains(&ApiKind::Control) && !has_accounts {
            tracing::warn!(
                "NO ACCOUNTS: anyone who reaches {address} can run code on this server and on all its nodes; `umbel init` or --auth prevents that"
            );
        } else if apis.contains(&ApiKind::Control) && listener.tls.is_none() {
            tracing::warn!(
                "tokens reach {address} unencrypted, unless a proxy in front of it has TLS"
            );
        }
        if apis.contains(&ApiKind::Runtime)
            && self.config.apps.isolation == Isolation::Process
            && self.trusts(apis)
        {
            tracing::warn!("anyone who reaches {address} can claim a run and act as its ServerApp");
        }
    }
}
