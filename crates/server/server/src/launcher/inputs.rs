//! Hashes a campaign's `inputs` when a run begins and when it completes.

use std::{collections::HashMap, io, path::Path};

use parking_lot::Mutex;
use prost::Message;
use tokio::task::spawn_blocking;
use umbel_coordinator::MOST_INPUT_BYTES;
use umbel_host::inputs::Input;
use umbel_run_state::{MISSING, RunRecord, Use};

use crate::launcher::Launcher;

/// The hashes of inputs by their stamps, so that a data set is read once for each change.
pub(super) type InputHashes = Mutex<HashMap<String, String>>;

impl Launcher {
    pub(crate) async fn check_inputs(&self, run: &RunRecord) -> io::Result<()> {
        let Some(campaign) = self.campaign_of(run).await? else { return Ok(()) };
        let (source, Some(submitted)) = (&campaign.source.inputs, campaign.fingerprints.last())
        else {
            return Ok(());
        };
        // The folder may be on another host.
        let Some(folder) = source.folder.as_ref().filter(|it| Path::new(it).is_dir()) else {
            return Ok(());
        };
        let mut uses = Vec::new();
        for (pattern, hash) in &submitted.inputs {
            let stamp = source.stamps.get(pattern).cloned();
            self.input_hashes.lock().extend(stamp.map(|stamp| (stamp, hash.clone())));
            let hash = self.hash_input(run, folder.clone(), pattern.clone()).await;
            let hash = hash.unwrap_or_else(|_| MISSING.to_owned());
            uses.push(Use::Input { pattern: pattern.clone(), hash });
        }
        self.insist(|| self.coordinator.note_usage(run.id, uses.clone())).await;
        Ok(())
    }

    /// Stores a copy of an input that is new and small.
    async fn hash_input(
        &self,
        run: &RunRecord,
        folder: String,
        pattern: String,
    ) -> anyhow::Result<String> {
        let input = spawn_blocking(move || Input::find(folder.as_ref(), &pattern)).await??;
        let stamp = input.stamp();
        if let Some(hash) = self.input_hashes.lock().get(&stamp) {
            return Ok(hash.clone());
        }
        let (hash, files) = spawn_blocking(move || input.read(MOST_INPUT_BYTES)).await??;
        let copy = Vec::from_iter(files.map(|files| (hash.clone(), files.encode_to_vec().into())));
        self.insist(|| self.coordinator.keep_copies(run.id, &copy)).await;
        self.input_hashes.lock().insert(stamp, hash.clone());
        Ok(hash)
    }
}
