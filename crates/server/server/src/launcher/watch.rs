//! Attends to one launched ServerApp, and takes its log, reports and verdict into the state.

use std::{collections::HashSet, fs, sync::Arc, time::Duration};

use backon::Retryable;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use umbel_coordinator::Claimed;
use umbel_run_state::{Blame, Outcome, Phase, RunId};
use umbel_runner::attend::{
    confine,
    files::{AppEnding, AppFiles, Processes},
    life::{Fate, Life, Recipient, Shutdown, WorkEnd},
    mirror::Mirror,
    verdict::Verdict,
};
use umbel_wire::retry::pauses;
use umbel_wire::{
    Fault,
    umbel::runner::{AppendRequest, Offsets},
};

use crate::launcher::{Launcher, RETRY, node_uses::NodeUses};

const POLL: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);

struct Launched<'a> {
    launcher: &'a Launcher,
    run: RunId,
    files: &'a AppFiles,
}

impl Recipient for Launched<'_> {
    async fn append(&self, pieces: AppendRequest) -> Option<Offsets> {
        let Self { launcher, run, .. } = *self;
        launcher.insist(|| umbel_runtime_api::append(&launcher.coordinator, run, &pieces)).await
    }

    async fn annotate(&self, remarks: &[String], warning: Option<&str>) {
        let Self { launcher, run, .. } = *self;
        launcher.insist(|| launcher.coordinator.annotate(run, remarks, warning)).await;
    }

    async fn work_ended(&self) -> WorkEnd {
        let ask = || self.launcher.coordinator.work_ended(self.run);
        match ask.retry(pauses(RETRY, RETRY)).await.ok().flatten() {
            Some(Phase::Completing { .. }) => WorkEnd::Completing,
            Some(Phase::Finished { outcome: Outcome::Completed, .. }) => WorkEnd::Completed,
            _ => WorkEnd::Ended,
        }
    }

    async fn shutdown(&self) -> Shutdown {
        match self.launcher.shutdown.wait().await {
            Shutdown::Restart => Shutdown::Restart,
            Shutdown::Final(cause) => {
                Shutdown::Final(format!("the server was shut down ({cause})"))
            }
        }
    }

    async fn conclude(&self, Verdict { blame, details }: Verdict) {
        let Self { launcher, run, files } = *self;
        // An interruption must be stored before the ServerApp can report that it was ended.
        if blame != Some(Blame::Interruption) {
            let mut told = NodeUses::default();
            if let Err(error) = launcher.note_node_uses(run, files, &mut told).await {
                let text = format!("the files that its ClientApps used were not seen: {error}");
                self.annotate(&[], Some(&text)).await;
            }
            launcher.copy_used_files(run, files, &mut HashSet::new()).await;
            if blame.is_none() {
                launcher.check_fingerprint(run, &told).await;
            }
            if let Ok(outputs) = launcher.coordinator.outputs() {
                // Trouble is reported, and outlasted, when the outputs are put away.
                let _ = outputs.secure(run).await;
            }
        }
        launcher.insist(|| launcher.coordinator.conclude(run, blame, &details)).await;
    }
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
            return self.never_started(run, &files).await;
        }
        let Ok(outputs) = self.coordinator.outputs() else { return };
        let launched = Launched { launcher: &self, run, files: &files };
        let life = Life::new(&launched, files.clone(), outputs.folder(run));
        let live = async {
            let stop = CancellationToken::new();
            let _closes_listener = stop.clone().drop_guard();
            match claimed {
                Some(claimed) => life.start(self.start(&claimed, &files, stop)).await,
                None => life.adopt(self.adopt(run, &files, stop).await).await,
            }
        };
        let keep_copying = async {
            let (mut tried, mut told) = (HashSet::new(), NodeUses::default());
            loop {
                sleep(POLL).await;
                // Trouble that lasts is reported when the run concludes.
                let _ = self.note_node_uses(run, &files, &mut told).await;
                self.copy_used_files(run, &files, &mut tried).await;
            }
        };
        let fate = tokio::select! {
            fate = live => fate,
            never = keep_copying => never,
        };
        if fate == Fate::LeftForNextServer {
            return;
        }
        self.put_checkpoints_away(&files).await;
        // These files make the next server take over, until the outputs and the run's end are stored.
        if self.put_outputs_away(run).await
            && self.coordinator.has_ended(run, Duration::ZERO).await == Ok(true)
        {
            let _ = fs::remove_dir_all(&files.dir);
        }
    }

    /// Keeps trying, unless the server shuts down.
    async fn put_outputs_away(self: &Arc<Self>, run: RunId) -> bool {
        let (Ok(outputs), launcher) = (self.coordinator.outputs(), self.clone()) else {
            return false;
        };
        let wait = move |pause| {
            let launcher = launcher.clone();
            async move { _ = timeout(pause, launcher.shutdown.wait()).await }
        };
        let tries = (|| outputs.put_away(run)).retry(pauses(RETRY, LONGEST_PAUSE)).sleep(wait);
        let tries = tries.when(|_| !self.shutdown.initialized()).notify(|error, _| {
            tracing::error!("cannot store the outputs of run {run}, and will try again: {error}");
        });
        tries.await.is_ok()
    }

    /// Looks for the changes during a run that its own processes cannot report.
    async fn check_fingerprint(&self, run: RunId, told: &NodeUses) {
        let record = self.coordinator.peek(|state, _| state.runs().get(run).cloned());
        let Ok(Some(record)) = record else { return };
        if !told.are_watched() {
            self.check_unseen_edits(&record).await;
        }
        if let Err(error) = self.check_inputs(&record).await {
            let text = format!("its inputs could not be checked: {error}");
            self.insist(|| self.coordinator.annotate(run, &[], Some(&text))).await;
        }
    }

    async fn never_started(&self, run: RunId, files: &AppFiles) {
        confine::clean_up(files);
        if let Some(root) = files.read::<Mirror>().as_ref().and_then(Mirror::root) {
            let _ = fs::remove_dir_all(root);
        }
        let _ = fs::remove_dir_all(&files.dir);
        let details = match self.options.is_replica {
            true => "its ServerApp was lost with the replica that had launched it",
            false => "its ServerApp is gone, and the state directory has no record of it",
        };
        self.insist(|| self.coordinator.note_lost_app(run, details)).await;
    }

    /// Repeats a change until it is stored, or the server shuts down.
    pub(crate) async fn insist<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Option<T> {
        attempt.retry(pauses(RETRY, RETRY)).when(|_| !self.shutdown.initialized()).await.ok()
    }
}
