//! Gives an attempt the config files that its fingerprint names, even if they have been edited since.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use tokio::task::spawn_blocking;
use umbel_run_state::{RunId, RunRecord};
use umbel_wire::flower::object::digest;

use crate::launcher::Launcher;

const MOST_NAMED: usize = 5;
/// No config file was as large when it was stored.
const MOST_BYTES: u64 = umbel_coordinator::MOST_CONFIG_BYTES as u64;

pub(crate) struct EditedFile {
    /// Inside the app's folder.
    pub name: String,
    pub path: PathBuf,
    pub stored: Bytes,
}

fn has_hash(path: &Path, hash: &str) -> bool {
    path.metadata().is_ok_and(|meta| meta.is_file() && meta.len() <= MOST_BYTES)
        && fs::read(path).is_ok_and(|content| hex::encode(digest(&content)) == hash)
}

impl Launcher {
    /// Those that are no longer as they were when the campaign was submitted.
    pub(crate) async fn edited_config_files(&self, run: &RunRecord) -> io::Result<Vec<EditedFile>> {
        let known = self.coordinator.read(|state, _| {
            let campaign = state.campaigns().named(run.options.campaign.as_ref()?).ok()?;
            let files = state.campaigns().fingerprint_of(run)?.files.clone();
            Some((campaign.id, PathBuf::from(campaign.source.app_folder.as_ref()?), files))
        });
        // The folder may be on another host, where no ServerApp of this server could read it.
        let known = known.await.map_err(io::Error::other)?.filter(|(_, folder, _)| folder.is_dir());
        let Some((campaign, folder, mut files)) = known else { return Ok(Vec::new()) };
        let checked = folder.clone();
        let files = spawn_blocking(move || {
            files.retain(|name, hash| !has_hash(&checked.join(name), hash));
            files
        });
        let mut edited = Vec::new();
        for (name, hash) in files.await? {
            let stored = self
                .coordinator
                .history()
                .config_file(campaign, &hash)
                .await
                .map_err(io::Error::other)?;
            let stored = stored
                .ok_or_else(|| io::Error::other(format!("the stored copy of {name} is missing")))?;
            edited.push(EditedFile { path: folder.join(&name), name, stored });
        }
        Ok(edited)
    }

    /// A ClientApp may read a config file at any time, so an edit during the run matters as well.
    pub(crate) async fn check_config_files(&self, run: RunId) {
        let record = self.coordinator.peek(|state, _| state.runs().get(run).cloned());
        let Some(record) = record.ok().flatten().filter(|record| !record.options.confined) else {
            return;
        };
        let text = match self.edited_config_files(&record).await {
            Ok(edited) if edited.is_empty() => return,
            Ok(edited) => warning(&edited),
            Err(error) => format!("its config files could not be checked: {error}"),
        };
        self.insist(|| self.coordinator.annotate(run, &[], Some(&text))).await;
    }
}

pub(crate) fn warning(edited: &[EditedFile]) -> String {
    let names: Vec<_> = edited.iter().take(MOST_NAMED).map(|file| &*file.name).collect();
    let more = if edited.len() > MOST_NAMED { " and more" } else { "" };
    format!(
        "{}{more} changed after the campaign was submitted, and whatever read the real file since then saw the edit",
        names.join(", ")
    )
}
