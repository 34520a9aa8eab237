//! All that runs only while this process owns the state: once in a single server, and any number of
//! times in a replica.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use tokio::time::timeout;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::AbortOnDropHandle,
};
use umbel_coordinator::{Committer, Coordinator};
use umbel_host::{hostname, python::environments::AppEnv};
use umbel_run_state::{Incident, Settings};
use umbel_runner::attend::start::StartOptions;
use umbel_store::Writer;

use crate::{
    config::{AccountPolicy, Isolation, Purpose},
    instance::Instance,
    launcher::{Launcher, LauncherOptions, Shutdown},
    state_dir::{secrets::Secrets, storage::relink},
};

/// The steps of an end get this much each, and stay within 10 s together.
const END_APPS: Duration = Duration::from_millis(7500);
const LAST_COMMIT: Duration = Duration::from_secs(1);

pub struct Ownership {
    pub coordinator: Coordinator,
    launcher: Arc<Launcher>,
    launching: AbortOnDropHandle<()>,
    _scoring: AbortOnDropHandle<()>,
    committing: AbortOnDropHandle<Result<(), umbel_store::Error>>,
    stop_committing: DropGuard,
}

/// Reads the state. Nothing is committed until [`Ownership::begin`].
pub async fn load(
    instance: &Instance<'_>,
    mut writer: Writer,
) -> anyhow::Result<(Coordinator, Committer)> {
    let config = instance.config;
    let drops_accounts = config.security.accounts == AccountPolicy::Drop;
    let (had_accounts, has_accounts) =
        (writer.history().has_accounts().await?, instance.security.sign_in.is_some());
    ensure!(
        has_accounts || !had_accounts || drops_accounts,
        "its state has accounts; give --admin-token-file as for the other replicas, or drop them with --no-auth"
    );
    // A job's one account only keeps the host's other users out, so the data need not keep it.
    if had_accounts != has_accounts && config.purpose != Purpose::Job {
        writer.record_accounts(has_accounts).await?;
    }
    if drops_accounts {
        relink(&Secrets(&config.dir).accounts_marker(), None)?;
    }
    let settings =
        Settings { node_auth: instance.security.listed_keys.is_some(), ..config.settings.clone() };
    Ok(Coordinator::open(writer, &instance.stores, settings).await?)
}

impl Ownership {
    /// `role` ends the sentence that says who has started.
    pub async fn begin(
        instance @ Instance { config, storage, .. }: &Instance<'_>,
        coordinator: Coordinator,
        committer: Committer,
        role: &str,
    ) -> anyhow::Result<Self> {
        let stop = CancellationToken::new();
        let committing = AbortOnDropHandle::new(tokio::spawn(committer.run(stop.clone())));
        let (version, pid) = (env!("CARGO_PKG_VERSION"), std::process::id());
        let cause = format!("Umbel {version} on {}, pid {pid}, {role}", hostname());
        coordinator
            .record_server_event(Incident::Started, &cause)
            .await
            .context("cannot write to the database")?;

        let is_replica = config.replica.is_some();
        // That another replica owned the state does not mean that its batch job has ended.
        if !is_replica {
            coordinator.begin_serving().await.context("cannot write to the database")?;
        }

        let options = LauncherOptions {
            dir: storage.dir.clone(),
            starts_runs: config.apps.isolation == Isolation::Subprocess,
            app_envs: config.apps.environments.clone(),
            start: StartOptions {
                runner: config.apps.runner,
                installation: config.apps.installation,
                orphan_timeout: config.orphan_timeout(),
                withheld: instance.withheld_variables(),
                boundary: instance.boundary(),
            },
            is_replica,
            has_accounts: instance.security.sign_in.is_some() && config.purpose != Purpose::Job,
        };
        if options.starts_runs && options.app_envs.0.is_empty() && AppEnv::on_path().is_none() {
            tracing::warn!(
                "flwr-serverapp is not on PATH, so runs will fail; install flwr, or use --app-env or --isolation process"
            );
        }
        if let Some(reason) = instance.cannot_confine().filter(|_| options.has_accounts) {
            tracing::warn!("{reason}");
        }
        let launcher = Launcher::new(coordinator.clone(), options);
        let launching = AbortOnDropHandle::new(tokio::spawn(launcher.clone().run()));
        let scoring = tokio::spawn(umbel_control_api::keep_scoring(coordinator.clone()));
        Ok(Self {
            coordinator,
            launcher,
            launching,
            _scoring: AbortOnDropHandle::new(scoring),
            committing,
            stop_committing: stop.drop_guard(),
        })
    }

    /// Waits until another server turns out to have taken the database, and returns that error.
    pub async fn deposed(&mut self) -> anyhow::Result<()> {
        Ok((&mut self.committing).await??)
    }

    /// Ends the launched ServerApps, or leaves them. Those of a SuperExec always wait for the next owner.
    pub async fn stop_launching(&mut self, cause: &str, shutdown: Shutdown) {
        self.launcher.shut_down(shutdown);
        let ending = async {
            tokio::join!(
                self.coordinator.record_server_event(Incident::Stopping, cause),
                &mut self.launching
            )
        };
        if timeout(END_APPS, ending).await.is_err() {
            tracing::warn!("shutting down before everything was ended and stored");
        }
    }

    /// Commits what is left, and lets go of the database.
    pub async fn close(self) {
        drop(self.stop_committing);
        if !self.committing.is_finished() {
            let _ = timeout(LAST_COMMIT, self.committing).await;
        }
    }
}
