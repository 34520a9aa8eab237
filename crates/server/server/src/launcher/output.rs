//! Copies a ServerApp's output file into its run's log.
//!
//! The offset that has been reached is committed with the text, so nothing is lost or doubled
//! wherever the server is killed.

use std::{collections::HashSet, path::Path, time::Duration};

use tokio::{task::spawn_blocking, time::sleep};
use umbel_host::read_chunk;
use umbel_run_state::RunId;
use umbel_runner::attend::files::AppFiles;
use umbel_wire::Fault;

use crate::launcher::{Launcher, RETRY};

const POLL: Duration = Duration::from_millis(200);

impl Launcher {
    /// Copies what the file holds now. An app that goes on printing does not keep this waiting.
    pub(crate) async fn copy_output(&self, run: RunId, path: &Path) {
        let end = path.metadata().map_or(0, |meta| meta.len());
        loop {
            match self.copy_chunk(run, path, end).await {
                Ok(true) => {}
                Err(_) if !self.shutdown.initialized() => sleep(RETRY).await,
                _ => return,
            }
        }
    }

    /// Whether there was anything to copy before `end`.
    async fn copy_chunk(&self, run: RunId, path: &Path, end: u64) -> Result<bool, Fault> {
        let offset = self.coordinator.peek(|state, _| state.output_wanted_from(run))?;
        let Some(offset) = offset.filter(|&offset| offset < end) else { return Ok(false) };
        let file = path.to_owned();
        let read = spawn_blocking(move || read_chunk(&file, offset)).await;
        let bytes = read.map_err(Fault::unavailable)?.unwrap_or_else(|error| {
            tracing::error!("cannot read {}: {error}", path.display());
            Vec::new()
        });
        if bytes.is_empty() {
            return Ok(false);
        }
        let (range, text) =
            (offset..offset + bytes.len() as u64, String::from_utf8_lossy(&bytes).into_owned());
        self.coordinator.append_output(run, range, text).await.map(|()| true)
    }

    pub(crate) async fn follow_output<T>(&self, run: RunId, files: &AppFiles) -> T {
        let mut tried = HashSet::new();
        loop {
            self.copy_output(run, &files.output).await;
            self.copy_reports(run, files).await;
            self.copy_used_files(run, files, &mut tried).await;
            sleep(POLL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_character_waits_for_its_other_half_and_a_stray_byte_does_not() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            read_chunk(file.path(), 1).unwrap()
        };
        assert_eq!(read(&"ab€".as_bytes()[..4]), b"b");
        assert_eq!(read("ab€".as_bytes()), "b€".as_bytes());
        assert_eq!(read(b"ab\xff"), b"b\xff");
    }
}
