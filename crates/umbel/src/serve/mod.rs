//! `umbel serve`: wires the parts together, and takes them down in order.

mod apis;
mod flags;
mod health;
mod listeners;
mod probe;
mod security;
mod stock_flags;
pub mod storage;
pub mod stores;
mod superlink;

use std::{fs, path::Path, sync::Arc, time::Duration};

use anyhow::Context;
pub use apis::print_routes;
pub use flags::Flags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;
use umbel_coordinator::Coordinator;
use umbel_launcher::Launcher;
use umbel_store::{Stores, Writer};

use self::{apis::Apis, flags::Isolation, storage::Storage};
use crate::{
    exit::Status,
    logging,
    server_file::{ServerFile, this_host},
    signals,
};

/// The steps of a shutdown get this much each, and stay within 10 s together.
const END_APPS: Duration = Duration::from_millis(7500);
const LAST_COMMIT: Duration = Duration::from_secs(1);
/// For log streams to deliver the line that says why their runs ended.
const LAST_WORDS: Duration = Duration::from_millis(50);

pub async fn run(mut flags: Flags) -> anyhow::Result<Status> {
    logging::start(true, flags.log_file.as_deref())?;
    flags.stock.check()?;

    if flags.as_superlink {
        superlink::apply_defaults(&mut flags)?;
    }
    let termination = signals::termination()?;
    let mut server = Server::start(&flags).await?;
    tokio::select! {
        signal = termination => server.shut_down(signal).await,
        ended = &mut server.committer => ended??,
    }
    Ok(Status::Completed)
}

pub struct Server {
    pub coordinator: Coordinator,
    storage: Storage,
    launcher: Arc<Launcher>,
    launching: JoinHandle<()>,
    committer: JoinHandle<Result<(), umbel_store::Error>>,
    stop_committing: CancellationToken,
    stop_listening: CancellationToken,
}

impl Server {
    pub async fn start(flags: &Flags) -> anyhow::Result<Self> {
        signals::survive_file_size_limit()?;
        // Each node needs a descriptor, and the usual soft limit is 1,024.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

        let dir = flags.dir.as_deref().unwrap_or(Path::new(".umbel"));
        let security = flags
            .security
            .load(dir)
            .map_err(|error| Status::Usage.because(format!("{error:#}")))?;
        let storage = Storage::claim(dir, flags.database.as_deref()).await?;
        let stores = flags.stores.open(&storage.dir, &storage.blob_dir).await?;
        let stores = Stores { retention: flags.retention.0, ..stores };
        let writer = Writer::open(&storage.database).await.context("cannot open the database")?;
        let settings = flags.settings(security.listed_keys.is_some());
        let opened = Coordinator::open_with(writer, &stores, settings);
        let (coordinator, committer) = opened.await.context("cannot open the database")?;
        let listeners = listeners::bind(&flags.addresses, flags.isolation)?;
        let (stop_committing, stop_listening) =
            (CancellationToken::new(), CancellationToken::new());
        let committer = tokio::spawn(committer.run(stop_committing.clone()));

        let file = ServerFile {
            instance: uuid::Uuid::new_v4().to_string(),
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            host: this_host(),
            tls: security.tls.is_some(),
            root_certificates: security.root_certificates.clone(),
            addresses: listeners::addresses(&listeners),
        };
        let cause = format!(
            "Umbel {} on {}, pid {}, with its state in {}",
            file.version,
            file.host,
            file.pid,
            dir.display()
        );
        record(&coordinator, "started", &cause).await.context("cannot write to the database")?;
        let begun = coordinator.transact(|state, now| {
            state.begin_serving(now);
            Ok(())
        });
        begun.await.context("cannot write to the database")?;
        Apis { flags, security: &security, coordinator: &coordinator, instance: &file.instance }
            .serve(listeners, &stop_listening);
        (storage.leave_trail().and_then(|()| flags.stores.leave_trail(&storage.dir)))
            .and_then(|()| file.write(&storage.dir))
            .with_context(|| format!("cannot write to {}", dir.display()))?;

        let options = umbel_launcher::Options {
            dir: storage.dir.clone(),
            starts_runs: flags.isolation == Isolation::Subprocess,
            install_dependencies: !flags.disable_runtime_dependency_installation,
            orphan_timeout: flags.timing.orphan_timeout,
        };
        if options.starts_runs && umbel_launcher::find_on_path("flwr-serverapp").is_none() {
            tracing::warn!(
                "flwr-serverapp is not on PATH, so runs will fail; install flwr, or use --isolation process"
            );
        }
        let launcher = Launcher::new(coordinator.clone(), options);
        let launching = tokio::spawn(launcher.clone().run());
        Ok(Self {
            coordinator,
            storage,
            launcher,
            launching,
            committer,
            stop_committing,
            stop_listening,
        })
    }

    /// Launched ServerApps end with the server. Those of a SuperExec wait for the next one.
    pub async fn shut_down(self, cause: &str) {
        self.launcher.shut_down(cause);
        let ending =
            async { tokio::join!(record(&self.coordinator, "stopping", cause), self.launching) };
        if timeout(END_APPS, ending).await.is_err() {
            tracing::warn!("shutting down before everything was ended and stored");
        }
        tokio::time::sleep(LAST_WORDS).await;
        // Closing our listeners says nothing about the nodes, so no more is stored by then.
        self.stop_committing.cancel();
        let _ = timeout(LAST_COMMIT, self.committer).await;
        self.stop_listening.cancel();
        let _ = fs::remove_file(ServerFile::path(&self.storage.dir));
    }
}

async fn record(
    coordinator: &Coordinator,
    kind: &str,
    cause: &str,
) -> Result<(), umbel_wire::Fault> {
    let recorded = coordinator.transact(|state, now| {
        state.server_event(kind, cause, now);
        Ok(())
    });
    recorded.await
}
