//! What a server process keeps from start to end, whether or not it owns the state.

use std::{path::Path, sync::Arc};

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use umbel_host::{hostname, signals};
use umbel_net::{Door, Handler};
use umbel_store::Stores;

use super::{
    Flags,
    flags::Isolation,
    listeners::{
        Api, Listener, {self},
    },
    security::Security,
    storage::Storage,
};
use crate::{exit::Status, server_file::ServerFile};

pub struct Site<'a> {
    pub flags: &'a Flags,
    /// As the user named it.
    pub dir: &'a Path,
    pub security: Security,
    pub storage: Storage,
    pub stores: Stores,
    pub instance: String,
}

impl<'a> Site<'a> {
    pub async fn claim(flags: &'a Flags) -> anyhow::Result<Self> {
        signals::survive_file_size_limit()?;
        // Each node needs a descriptor, and the usual soft limit is 1,024.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

        let dir = flags.dir.as_deref().unwrap_or(Path::new(".umbel"));
        let security = flags
            .security
            .load(dir)
            .map_err(|error| Status::Usage.because(format!("{error:#}")))?;
        let mut storage = Storage::claim(dir, flags.database.as_deref()).await?;
        storage.database = flags.password.apply(storage.database)?;
        let stores = flags.stores.open(&storage.dir, &storage.blob_dir).await?;
        let stores = Stores { retention: flags.retention.0, ..stores };
        Ok(Self {
            flags,
            dir,
            security,
            storage,
            stores,
            instance: uuid::Uuid::new_v4().to_string(),
        })
    }

    /// Accounts always come with a SuperExec secret.
    pub fn trusts(&self, apis: &[Api]) -> bool {
        self.security.executor_secret.is_none()
            || (self.security.trusts_appio && apis == [Api::Runtime])
    }

    /// Opens the doors, and says so in `server.json`.
    pub fn serve<H: Handler>(
        &self,
        listeners: Vec<Listener>,
        stop: &CancellationToken,
        handler: impl Fn(&[Api]) -> H,
    ) -> anyhow::Result<()> {
        let file = ServerFile {
            instance: self.instance.clone(),
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            host: hostname(),
            tls: self.security.tls.is_some(),
            root_certificates: self.security.root_certificates.clone(),
            addresses: listeners::addresses(&listeners),
        };
        let connections = Arc::new(Semaphore::new(self.flags.limits.max_connections as usize));

        for Listener { socket, address, apis } in listeners {
            let tls = match apis[..] {
                [Api::Health] => None,
                // As with stock Flower, since older SuperExecs have no TLS.
                [Api::Runtime] => self.security.appio_tls.clone(),
                _ => self.security.tls.clone(),
            };
            tracing::info!(
                "serving {apis:?} on {address}{}",
                if tls.is_some() { " with TLS" } else { "" }
            );
            if !address.ip().is_loopback() {
                self.warn_of_exposure(&apis, address, tls.is_some());
            }
            let door = Door { tls, connections: Some(connections.clone()) };
            tokio::spawn(door.serve(socket, handler(&apis), stop.clone()));
        }
        let dir = &self.storage.dir;
        (self.storage.leave_trail().and_then(|()| self.flags.stores.leave_trail(dir)))
            .and_then(|()| file.write(dir))
            .with_context(|| format!("cannot write to {}", self.dir.display()))
    }

    fn warn_of_exposure(&self, apis: &[Api], address: std::net::SocketAddr, has_tls: bool) {
        let has_accounts = self.security.sign_in.is_some();
        if apis.contains(&Api::Control) && !has_accounts {
            tracing::warn!(
                "NO ACCOUNTS: anyone who reaches {address} can run code on this server and on all its nodes; `umbel init` or --auth prevents that"
            );
        } else if apis.contains(&Api::Control) && !has_tls {
            tracing::warn!(
                "tokens reach {address} unencrypted, unless a proxy in front of it has TLS"
            );
        }
        if apis.contains(&Api::Runtime)
            && self.flags.isolation == Isolation::Process
            && self.trusts(apis)
        {
            tracing::warn!("anyone who reaches {address} can claim a run and act as its ServerApp");
        }
    }
}
