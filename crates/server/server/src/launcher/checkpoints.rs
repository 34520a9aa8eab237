//! Readies a lineage's folder for an attempt, and puts it away afterwards.

use std::{io, time::Duration};

use tokio::time::sleep;
use umbel_run_state::{RunId, RunRecord};
use umbel_runner::attend::{attempt::AttemptFolders, files::AppFiles};
use umbel_runtime_api::describe_attempt;

use crate::launcher::{Launcher, RETRY};

const POLL: Duration = Duration::from_millis(20);

impl Launcher {
    /// Returns once the previous attempt's processes are gone, and its checkpoints are here.
    pub(crate) async fn fetch_checkpoints(&self, run: &RunRecord) -> Result<(), String> {
        let Some((lineage, previous)) =
            run.options.attempt.as_ref().and_then(|own| Some((own.lineage, own.previous?)))
        else {
            return Ok(());
        };
        while AppFiles::new(&self.options.dir, previous.0).dir.exists() {
            sleep(POLL).await;
        }
        let checkpoints = self.coordinator.checkpoints().map_err(|fault| fault.message)?;
        while let Err(error) = checkpoints.fetch(lineage).await {
            tracing::warn!(
                "cannot fetch the checkpoints of run {}, and will try again: {error}",
                run.id
            );
            sleep(RETRY).await;
        }
        Ok(())
    }

    pub(crate) fn make_attempt_folders(
        &self,
        run: &RunRecord,
        files: &AppFiles,
    ) -> io::Result<AttemptFolders> {
        let checkpoints = self.coordinator.checkpoints().map_err(io::Error::other)?;
        let lineage = describe_attempt(run).map(|attempt| {
            let folder = checkpoints.folder(RunId(attempt.lineage));
            (attempt, folder)
        });
        AttemptFolders::new(files, lineage)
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
