//! Copies the runner's reports into the state.
//!
//! As with the log, the offset that has been reached is committed with them, so nothing is lost or
//! doubled wherever the server is killed.

use tokio::{task::spawn_blocking, time::sleep};
use umbel_run_state::RunId;
use umbel_runner::attend::{
    files::AppFiles,
    reports::{self, INCOMPLETE},
};
use umbel_runtime_api::app_reports;
use umbel_wire::{Fault, umbel::reports::MOST_REPORT_BYTES};

use crate::launcher::{Launcher, RETRY};

impl Launcher {
    /// Copies what the file holds now.
    pub(crate) async fn copy_reports(&self, run: RunId, files: &AppFiles) {
        let end = files.reports().metadata().map_or(0, |meta| meta.len()).min(MOST_REPORT_BYTES);
        loop {
            match self.copy_some_reports(run, files, end).await {
                Ok(true) => {}
                Err(_) if !self.shutdown.initialized() => sleep(RETRY).await,
                _ => return,
            }
        }
    }

    fn report_offset(&self, run: RunId) -> Result<Option<u64>, Fault> {
        self.coordinator.peek(|state, _| state.runs().get(run)?.report_offset)
    }

    /// Whether there was anything to copy before `end`.
    async fn copy_some_reports(
        &self,
        run: RunId,
        files: &AppFiles,
        end: u64,
    ) -> Result<bool, Fault> {
        let Some(offset) = self.report_offset(run)?.filter(|&offset| offset < end) else {
            return Ok(false);
        };
        let files = files.clone();
        let read =
            move || reports::read(&files, offset).map(|lines| (app_reports(&lines), lines.len()));
        let Ok((reports, len @ 1..)) = spawn_blocking(read).await.map_err(Fault::unavailable)?
        else {
            return Ok(false);
        };
        self.coordinator.take_reports(run, offset..offset + len as u64, reports).await?;
        Ok(true)
    }

    /// Warns if the reports of a completed run did not all arrive, as when the disk was full.
    pub(crate) async fn check_reports(&self, run: RunId, files: &AppFiles) {
        let Ok(Some(offset)) = self.report_offset(run) else { return };
        if !reports::are_complete(files, offset) {
            self.insist(|| self.coordinator.annotate(run, &[], Some(INCOMPLETE))).await;
        }
    }
}
