//! The files that a campaign's runs have used: what they hold now, and the copies that are stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use umbel_run_state::{CampaignRecord, FileName, MISSING, RunId, Sightings, Use, Witness};
use umbel_wire::{
    Fault, FaultKind,
    flower::{fab, object::digest},
};

use crate::{Coordinator, store_fault};

/// Only a compiled module is larger than a few MiB.
const MOST_FILE_BYTES: u64 = 1 << 30;

/// `None` for what is not a file, or cannot be read.
pub fn read_used_file(path: &Path) -> Option<Vec<u8>> {
    path.metadata().ok().filter(|meta| meta.is_file() && meta.len() <= MOST_FILE_BYTES)?;
    fs::read(path).ok()
}

pub fn hash_of(content: &[u8]) -> String {
    hex::encode(digest(content))
}

/// The app of a campaign that is submitted again.
#[derive(Clone)]
pub(crate) struct SubmittedApp {
    pub fab: Bytes,
    pub folder: Option<PathBuf>,
    /// Whether its runs can see the files of this host.
    pub may_read: bool,
}

/// Blocks. A file that this host cannot know about is left out.
fn hash_all(
    names: BTreeSet<FileName>,
    old_fab: &[u8],
    app: SubmittedApp,
) -> Result<BTreeMap<FileName, String>, Fault> {
    let bad_app = |error| Fault::new(FaultKind::BadApp, error);
    let in_app = || names.iter().filter_map(FileName::in_app);
    let (was_packed, packed) = (
        fab::read_files(old_fab, in_app()).map_err(bad_app)?,
        fab::read_files(&app.fab, in_app()).map_err(bad_app)?,
    );
    let app_folder = app.folder.as_deref().filter(|folder| folder.is_dir());
    let working_dir = env::current_dir().map_err(Fault::unavailable)?;
    let hash = |name: &FileName| {
        match name.in_app() {
            Some(name) if packed.contains_key(name) => return Some(hash_of(&packed[name])),
            Some(name) if was_packed.contains_key(name) => return Some(MISSING.to_owned()),
            _ => {}
        }
        let path = name.path(app_folder, &working_dir).filter(|_| app.may_read)?;
        // Outside the project, a module may be on a node's own disk, or in a cache that was emptied.
        let missing = || Path::new(&name.0).is_relative().then(|| MISSING.to_owned());
        read_used_file(&path).map(|content| hash_of(&content)).or_else(missing)
    };
    Ok(names.iter().filter_map(|name| Some((name.clone(), hash(name)?))).collect())
}

/// Which of the files that runs have looked for are there now. Blocks.
fn look_again(seen: Sightings, app: SubmittedApp) -> Result<Sightings, Fault> {
    let packed = fab::file_names(&app.fab).map_err(|error| Fault::new(FaultKind::BadApp, error))?;
    let working_dir = env::current_dir().map_err(Fault::unavailable)?;
    let mut now = Sightings::default();
    for name in seen.present.union(&seen.absent).filter(|it| Path::new(&it.0).is_relative()) {
        match name.path(app.folder.as_deref().filter(|folder| folder.is_dir()), &working_dir) {
            _ if packed.contains(&name.0) => now.present.insert(name.clone()),
            // Apps make the folders that they write to, so only a run can tell if a new one matters.
            Some(path) if path.is_dir() && !seen.present.contains(name) => continue,
            Some(path) if path.exists() => now.present.insert(name.clone()),
            Some(_) => now.absent.insert(name.clone()),
            None => continue,
        };
    }
    Ok(now)
}

impl Coordinator {
    /// For a campaign whose runs can see the files of this host.
    pub(crate) async fn look_for_used_files(
        &self,
        old: &CampaignRecord,
        app: SubmittedApp,
    ) -> Result<Sightings, Fault> {
        let mut seen = Sightings::default();
        for each in &old.fingerprints {
            seen.present.extend(each.sightings.present.iter().cloned());
            seen.absent.extend(each.sightings.absent.iter().cloned());
        }
        let look = move || look_again(seen, app);
        tokio::task::spawn_blocking(look).await.map_err(Fault::unavailable)?
    }

    /// The hashes that the campaign's used files have now.
    pub(crate) async fn hash_used_files(
        &self,
        old: &CampaignRecord,
        app: SubmittedApp,
    ) -> Result<BTreeMap<FileName, String>, Fault> {
        let names = old.fingerprints.iter().flat_map(|each| each.files.keys()).cloned().collect();
        let old_fab = self.fab(old.app.fab).await?;
        let hash = move || hash_all(names, &old_fab, app);
        tokio::task::spawn_blocking(hash).await.map_err(Fault::unavailable)?
    }

    /// Takes back each change in `hashes` for which the campaign has a stored copy.
    pub(crate) async fn prefer_copies(
        &self,
        old: &CampaignRecord,
        hashes: &mut BTreeMap<FileName, String>,
    ) -> Result<(), Fault> {
        let Some(current) = old.fingerprints.last() else { return Ok(()) };
        for (name, hash) in &current.files {
            if hashes.get(name) != Some(hash)
                && current.may_have_copy(name)
                && self.history.config_file(old.id, hash).await.map_err(store_fault)?.is_some()
            {
                hashes.insert(name.clone(), hash.clone());
            }
        }
        Ok(())
    }

    /// For what the server has found out itself.
    pub async fn note_usage(&self, run: RunId, uses: Vec<Use>) -> Result<(), Fault> {
        self.change(|state, now| state.note_usage(run, Witness::Server, uses, now)).await
    }

    /// Stores contents under their hashes with the run's campaign, unless that has no room for them.
    pub async fn keep_copies(&self, run: RunId, copies: &[(String, Bytes)]) -> Result<(), Fault> {
        let kept = self.apply(|live, _| {
            for (hash, content) in copies {
                let campaign = live.state.admit_copies(run, content.len() as u64);
                live.new_config_files
                    .extend(campaign.map(|id| (id, hash.clone(), content.clone())));
            }
            Ok(())
        });
        kept.committed().await
    }
}
