//! Readies a lineage's folder for an attempt, and puts it away afterwards.

use std::time::Duration;

use backon::Retryable;
use tokio::time::sleep;
use umbel_run_state::{Attempt, RunId, RunRecord};
use umbel_runner::attend::{attempt::AttemptFolders, files::AppFiles};
use umbel_runtime_api::describe_attempt;
use umbel_wire::retry::pauses;

use crate::launcher::{Launcher, RETRY};

const POLL: Duration = Duration::from_millis(20);

impl Launcher {
    /// Returns once the previous attempt's processes are gone, and its checkpoints are here.
    pub(crate) async fn fetch_checkpoints(
        &self,
        run: &RunRecord,
        files: &AppFiles,
    ) -> anyhow::Result<AttemptFolders> {
        let checkpoints = self.coordinator.checkpoints()?;
        if let Some(Attempt { lineage, previous: Some(previous), .. }) = run.options.attempt {
            while AppFiles::new(&self.options.dir, previous.0).dir.exists() {
                sleep(POLL).await;
            }
            let fetch = (|| checkpoints.fetch(lineage)).retry(pauses(RETRY, RETRY));
            let id = run.id;
            let fetch = fetch.notify(|error, _| {
                tracing::warn!(
                    "cannot fetch the checkpoints of run {id}, and will try again: {error}"
                );
            });
            fetch.await?;
        }
        let lineage = describe_attempt(run).map(|attempt| {
            let folder = checkpoints.folder(RunId(attempt.lineage));
            (attempt, folder)
        });
        Ok(AttemptFolders::new(files, lineage)?)
    }

    /// For when the run's processes are gone. Trouble costs only what came after its last checkpoint.
    pub(crate) async fn put_checkpoints_away(&self, files: &AppFiles) {
        let Some(attempt) = files.read::<AttemptFolders>().and_then(|own| own.attempt) else {
            return;
        };
        let lineage = RunId(attempt.lineage);
        let put_away = async {
            let checkpoints = self.coordinator.checkpoints()?;
            if self.coordinator.is_spent(lineage).await? {
                return anyhow::Ok(checkpoints.remove(lineage).await?);
            }
            // Another replica may have gone on with the lineage since.
            let last = self.coordinator.history().last_of(lineage).await?;
            let is_latest = last.is_some_and(|last| {
                let number = last.options.attempt.map_or(0, |own| own.number);
                number - u32::from(last.started_at.is_none()).min(number) <= attempt.number
            });
            if is_latest {
                checkpoints.secure(lineage, None).await?;
            }
            // A server that repeats this must not take a half-removed folder for the working copy.
            files.remove::<AttemptFolders>()?;
            Ok(checkpoints.put_away(lineage).await?)
        };
        if let Err(error) = put_away.await {
            tracing::warn!("cannot put away the checkpoints of run {lineage}: {error:#}");
        }
    }
}
