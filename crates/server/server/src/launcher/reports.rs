//! Copies the runner's reports into the state.
//!
//! As with the log, the offset that has been reached is committed with them, so nothing is lost or
//! doubled wherever the server is killed.

use tokio::{task::spawn_blocking, time::sleep};
use umbel_host::{
    app::files::AppFiles,
    python::runner::{
        Figure, Report, {self},
    },
};
use umbel_run_state::{AppReport, Metric, RunId, limited};
use umbel_wire::Fault;

use crate::launcher::{Launcher, RETRY};

const MOST_REPORT_BYTES: u64 = 256 << 20;
const MOST_TEXT_BYTES: usize = 1000;
const INCOMPLETE: &str = "its last figures may be missing";

/// The app can write to the file too, so nothing in it is taken on trust.
fn checked(report: Report) -> Option<AppReport> {
    let clipped = |text: String| text[..text.floor_char_boundary(MOST_TEXT_BYTES)].to_owned();
    let metric = |figure| match figure {
        Figure::One(text) => text.parse().ok().map(Metric::One),
        Figure::Many(texts) => {
            texts.iter().map(|text| text.parse().ok()).collect::<Option<_>>().map(Metric::Many)
        }
    };
    Some(match report {
        Report::Training { number, first_message } => AppReport::Training { number, first_message },
        Report::Figures { training, source, round, values } => {
            let values = limited(
                values.into_iter().filter_map(|(key, figure)| Some((key, metric(figure)?))),
            );
            AppReport::Figures { training, source: clipped(source), round, values }
        }
        Report::GaveUp { ids, count } => {
            AppReport::GaveUp { messages: ids.iter().flat_map(|id| id.parse()).collect(), count }
        }
        Report::Reply { message_type, error } => {
            AppReport::Reply { message_type: clipped(message_type), error: error.map(clipped) }
        }
        Report::Warning { text } => AppReport::Warning(clipped(text)),
        Report::Returned => return None,
    })
}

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
        let read = spawn_blocking(move || runner::read_reports(&files, offset)).await;
        let Ok((reports, next)) = read.map_err(Fault::unavailable)? else { return Ok(false) };
        if next > offset {
            let reports = reports.into_iter().filter_map(checked).collect();
            self.coordinator.take_reports(run, offset..next, reports).await?;
        }
        Ok(next > offset)
    }

    /// Warns if the reports of a completed run did not all arrive, as when the disk was full.
    pub(crate) async fn check_reports(&self, run: RunId, files: &AppFiles) {
        let Ok(Some(offset)) = self.report_offset(run) else { return };
        let size = files.reports().metadata().map_or(0, |meta| meta.len());
        if offset < size || !runner::has_returned(files) {
            self.insist(|| self.coordinator.annotate(run, &[], Some(INCOMPLETE))).await;
        }
    }
}
