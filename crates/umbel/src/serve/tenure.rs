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
use umbel_server::launcher::{Launcher, Shutdown};
use umbel_store::Writer;

use super::{Site, flags::Isolation, storage::relink};
use crate::secrets::Secrets;

/// The steps of an end get this much each, and stay within 10 s together.
const END_APPS: Duration = Duration::from_millis(7500);
const LAST_COMMIT: Duration = Duration::from_secs(1);

pub struct Tenure {
    pub coordinator: Coordinator,
    launcher: Arc<Launcher>,
    launching: AbortOnDropHandle<()>,
    committing: AbortOnDropHandle<Result<(), umbel_store::Error>>,
    stop_committing: DropGuard,
}

/// Reads the state. Nothing is committed until the tenure begins.
pub async fn load(site: &Site<'_>, mut writer: Writer) -> anyhow::Result<(Coordinator, Committer)> {
    let (had_accounts, has_accounts) =
        (writer.history().has_accounts().await?, site.security.sign_in.is_some());
    ensure!(
        has_accounts || !had_accounts || site.flags.security.no_auth,
        "its state has accounts; give --admin-token-file as for the other replicas, or drop them with --no-auth"
    );
    if had_accounts != has_accounts && !site.flags.is_hosted {
        writer.record_accounts(has_accounts).await?;
    }
    if site.flags.security.no_auth {
        relink(&Secrets(site.dir).accounts_marker(), None)?;
    }
    let settings = site.flags.settings(site.security.listed_keys.is_some());
    Ok(Coordinator::open_with(writer, &site.stores, settings).await?)
}

impl Tenure {
    /// `role` ends the sentence that says who has started.
    pub async fn begin(
        site @ Site { flags, storage, .. }: &Site<'_>,
        (coordinator, committer): (Coordinator, Committer),
        role: &str,
    ) -> anyhow::Result<Self> {
        let stop = CancellationToken::new();
        let committing = AbortOnDropHandle::new(tokio::spawn(committer.run(stop.clone())));
        let (version, pid) = (env!("CARGO_PKG_VERSION"), std::process::id());
        let cause = format!("Umbel {version} on {}, pid {pid}, {role}", hostname());
        record(&coordinator, "started", &cause).await.context("cannot write to the database")?;

        let is_replica = flags.replica.replica_address.is_some();
        // That another replica owned the state does not mean that its batch job has ended.
        if !is_replica {
            let begun = coordinator.transact(|state, now| {
                state.begin_serving(now);
                Ok(())
            });
            begun.await.context("cannot write to the database")?;
        }

        let options = umbel_server::launcher::Options {
            dir: storage.dir.clone(),
            starts_runs: flags.isolation == Isolation::Subprocess,
            app_envs: flags.apps.environments(),
            installation: flags.apps.installation(),
            orphan_timeout: flags.timing.orphan_timeout,
            is_replica,
            withheld: site.withheld_variables(),
            boundary: site.boundary(),
            has_accounts: site.security.sign_in.is_some() && !flags.is_hosted,
        };
        if options.starts_runs && options.app_envs.0.is_empty() && AppEnv::on_path().is_none() {
            tracing::warn!(
                "flwr-serverapp is not on PATH, so runs will fail; install flwr, or use --app-env or --isolation process"
            );
        }
        if let Some(reason) = site.cannot_confine().filter(|_| options.has_accounts) {
            tracing::warn!("{reason}");
        }
        let launcher = Launcher::new(coordinator.clone(), options);
        let launching = AbortOnDropHandle::new(tokio::spawn(launcher.clone().run()));
        Ok(Self {
            coordinator,
            launcher,
            launching,
            committing,
            stop_committing: stop.drop_guard(),
        })
    }

    /// Waits until another server turns out to have taken the database, and returns that error.
    pub async fn deposed(&mut self) -> anyhow::Result<()> {
        Ok((&mut self.committing).await??)
    }

    /// Ends the launched ServerApps, or leaves them. Those of a SuperExec always wait for the next tenure.
    pub async fn stop_launching(&mut self, cause: &str, shutdown: Shutdown) {
        self.launcher.shut_down(shutdown);
        let ending = async {
            tokio::join!(record(&self.coordinator, "stopping", cause), &mut self.launching)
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
