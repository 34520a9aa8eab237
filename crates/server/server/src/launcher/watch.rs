//! Follows one ServerApp from its start, or its adoption, to its end.

use std::{collections::HashSet, fs, sync::Arc, time::Duration};

use tokio::{
    net::TcpListener,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use umbel_coordinator::Claimed;
use umbel_run_state::{Blame, Outcome, Phase, RunId};
use umbel_runner::attend::{
    confine,
    files::{AppEnding, AppFiles, Processes},
    mirror::{Gathered, Mirror, Pass},
    shim_handle::{Shim, WIND_DOWN},
    verdict::{Culprit, verdict},
};
use umbel_runtime_api::{Runtime, Scope};
use umbel_wire::Fault;

use crate::launcher::{
    Launcher, RETRY, Shutdown,
    start::{adopt, local_processes},
};

/// In the place of [`WIND_DOWN`], when the server is shutting down.
const HASTY_WIND_DOWN: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);

/// What became of a ServerApp that was watched.
#[derive(PartialEq)]
enum Watched {
    Ended,
    LeftForNextServer,
}

impl Launcher {
    /// Starts the run's ServerApp if it has just been claimed, and adopts it otherwise.
    #[tracing::instrument(name = "run", level = "debug", skip_all, fields(id = %run))]
    pub(crate) async fn attend(self: Arc<Self>, run: RunId, claimed: Option<Claimed>) {
        let files = AppFiles::new(&self.options.dir, run.0);
        if claimed.is_none()
            && files.read::<Processes>().is_none()
            && files.read::<AppEnding>().is_none()
        {
            confine::clean_up(&files);
            if let Some(root) = files.read::<Mirror>().as_ref().and_then(Mirror::root) {
                let _ = fs::remove_dir_all(root);
            }
            let _ = fs::remove_dir_all(&files.dir);
            return self.never_started(run).await;
        }
        let found = match claimed {
            Some(claimed) => tokio::select! {
                started = self.start(&claimed, &files) => {
                    started.map_err(|cause| format!("its ServerApp could not be started: {cause}"))
                }
                // Only the preparations take time, and they start nothing.
                _ = self.work_ended(run) => Err(String::new()),
                shutdown = self.shutdown.wait() => match shutdown {
                    Shutdown::Restart => return,
                    Shutdown::Final(cause) => {
                        self.interrupt(run, cause).await;
                        Err(String::new())
                    }
                },
            },
            None => adopt(&files)
                .await
                .map_err(|error| format!("its ServerApp could not be adopted: {error}")),
        };
        match found {
            Ok((shim, listener)) => {
                let watched = tokio::select! {
                    watched = self.watch(run, &files, shim, listener) => watched,
                    never = self.follow_output(run, &files) => never,
                };
                if watched == Watched::LeftForNextServer {
                    return;
                }
            }
            Err(details) => self.conclude(run, Outcome::Failed, details).await,
        }

        // A shim that was killed has left its ServerApp behind.
        if let Some(processes) = local_processes(&files) {
            let _ = spawn_blocking(move || {
                umbel_host::process::end(|| processes.app.tree(), Duration::ZERO)
            })
            .await;
        }
        self.gather(run, &files, Pass::Last).await;
        confine::clean_up(&files);
        self.put_checkpoints_away(&files).await;
        // These files make the next server take over, until the outputs and the run's end are stored.
        if self.put_outputs_away(run).await
            && self.coordinator.has_ended(run, Duration::ZERO).await == Ok(true)
        {
            let _ = fs::remove_dir_all(&files.dir);
        }
    }

    /// Brings what the ServerApp has printed into the log, and what it has written into the outputs.
    async fn gather(&self, run: RunId, files: &AppFiles, pass: Pass) {
        self.copy_output(run, &files.output).await;
        self.copy_reports(run, files).await;
        let (Some(mut mirror), Ok(outputs)) = (files.read::<Mirror>(), self.coordinator.outputs())
        else {
            return;
        };
        let folder = outputs.folder(run);
        let gather = spawn_blocking(move || (mirror.gather(&folder, pass), mirror)).await;
        let Ok((Gathered { remarks, warning }, mirror)) = gather else { return };
        self.insist(|| self.coordinator.annotate(run, &remarks, warning.as_deref())).await;
        // If this fails, the remarks are merely made again.
        let _ = files.write(&mirror);
    }

    /// So that whoever hears of the run's end finds its log and its outputs stored.
    async fn store_results(&self, run: RunId, files: &AppFiles, has_completed: bool) {
        self.gather(run, files, Pass::First { has_completed }).await;
        self.copy_used_files(run, files, &mut HashSet::new()).await;
        if has_completed {
            self.check_reports(run, files).await;
            self.check_fingerprint(run).await;
        }
        if let Ok(outputs) = self.coordinator.outputs() {
            // Trouble is reported, and outlasted, when the outputs are put away.
            let _ = outputs.secure(run).await;
        }
    }

    /// Looks for the changes during a run that its own processes cannot report.
    async fn check_fingerprint(&self, run: RunId) {
        let record = self.coordinator.peek(|state, _| state.runs().get(run).cloned());
        let Ok(Some(record)) = record else { return };
        self.check_unseen_edits(&record).await;
        if let Err(error) = self.check_inputs(&record).await {
            let text = format!("its inputs could not be checked: {error}");
            self.insist(|| self.coordinator.annotate(run, &[], Some(&text))).await;
        }
    }

    /// Keeps trying, unless the server shuts down.
    async fn put_outputs_away(&self, run: RunId) -> bool {
        let Ok(outputs) = self.coordinator.outputs() else { return false };
        let mut pause = RETRY;
        while let Err(error) = outputs.put_away(run).await {
            tracing::error!("cannot store the outputs of run {run}, and will try again: {error}");
            if timeout(pause, self.shutdown.wait()).await.is_ok() {
                return false;
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        true
    }

    async fn never_started(&self, run: RunId) {
        let details = match self.options.is_replica {
            true => "its ServerApp was lost with the replica that had launched it",
            false => "its ServerApp is gone, and the state directory has no record of it",
        };
        self.insist(|| self.coordinator.note_lost_app(run, details)).await;
    }

    async fn watch(
        &self,
        run: RunId,
        files: &AppFiles,
        mut shim: Shim,
        listener: Option<TcpListener>,
    ) -> Watched {
        let stop = CancellationToken::new();
        let _closes_listener = stop.clone().drop_guard();
        if let Some(listener) = listener {
            let scope = Scope::Private {
                run,
                port: listener.local_addr().map_or(0, |address| address.port()),
                shim: shim.process.filter(|_| self.options.has_accounts),
            };
            let runtime = Runtime { coordinator: self.coordinator.clone(), scope };
            tokio::spawn(umbel_net::serve(listener, runtime.router(), stop));
        }

        let phase = tokio::select! {
            biased;
            phase = self.work_ended(run) => phase,
            () = shim.gone() => {
                let verdict = verdict(files);
                self.store_results(run, files, verdict.is_ok()).await;
                match verdict {
                    Ok(details) => self.conclude(run, Outcome::Completed, details).await,
                    Err((Culprit::App, details)) => self.fail(run, Blame::App, details).await,
                    Err((Culprit::Infrastructure, details)) => {
                        self.fail(run, Blame::Infrastructure, details).await;
                    }
                }
                return Watched::Ended;
            }
            shutdown = self.shutdown.wait() => {
                let Shutdown::Final(cause) = shutdown else { return Watched::LeftForNextServer };
                tokio::join!(self.interrupt(run, cause), shim.end());
                return Watched::Ended;
            }
        };
        if matches!(phase, Some(Phase::Completing { .. })) {
            self.store_results(run, files, true).await;
            self.conclude(run, Outcome::Completed, String::new()).await;
        }
        if let Some(
            Phase::Completing { .. } | Phase::Finished { outcome: Outcome::Completed, .. },
        ) = phase
        {
            tokio::select! {
                _ = timeout(WIND_DOWN, shim.gone()) => {}
                () = async { self.shutdown.wait().await; sleep(HASTY_WIND_DOWN).await } => {}
            }
        }
        shim.end().await;
        Watched::Ended
    }

    /// The run's phase once it has no more work to do, unless it has left memory since.
    async fn work_ended(&self, run: RunId) -> Option<Phase> {
        loop {
            match self.coordinator.work_ended(run).await {
                Ok(phase) => return phase,
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    async fn conclude(&self, run: RunId, outcome: Outcome, details: String) {
        self.insist(|| self.coordinator.conclude(run, outcome, &details)).await;
    }

    async fn fail(&self, run: RunId, blame: Blame, details: String) {
        self.insist(|| self.coordinator.fail(run, blame, &details)).await;
    }

    async fn interrupt(&self, run: RunId, cause: &str) {
        let details = format!("interrupted: the server was shut down ({cause})");
        self.fail(run, Blame::Interruption, details).await;
    }

    /// Repeats a change until it is stored, or the server shuts down.
    pub(crate) async fn insist<F: Future<Output = Result<(), Fault>>>(
        &self,
        attempt: impl Fn() -> F,
    ) {
        while attempt().await.is_err() && !self.shutdown.initialized() {
            sleep(RETRY).await;
        }
    }
}
