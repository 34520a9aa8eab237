//! Stores a copy of each file that a campaign's run uses, and gives later attempts those copies.
//!
//! A run reports only hashes, and the server reads the files itself. So no node can put code in
//! front of a ServerApp.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    env, fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use umbel_coordinator::{hash_of, read_used_file};
use umbel_host::python::{environments::AppEnv, flwr, install};
use umbel_run_state::{CampaignRecord, FileName, Fingerprint, RunId, RunRecord, abridge};
use umbel_runner::attend::own_copy;
use umbel_runner::attend::{
    files::{AppFile, AppFiles, SCOPE},
    mirror::Mirror,
};
use umbel_wire::{
    flower::fab,
    state_files::{LINEAGES, checkpoints},
};

use super::{node_uses::NodeUses, small_files};
use crate::launcher::Launcher;

pub(super) const LARGEST_COPY: usize = 1 << 20;

/// Tells a run's processes which files count, and what to call them. `scope.py` reads it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Scope {
    /// In nanoseconds, by the clock of the file system.
    pub began: i64,
    /// The server's own.
    working_dir: PathBuf,
    pub app_folder: Option<PathBuf>,
    campaign_folder: Option<PathBuf>,
    /// Where the FAB is unpacked.
    installed: PathBuf,
    packed: BTreeSet<String>,
    /// The whole mirror, and the places of `working_dir` and of the app in it.
    mirror: Option<PathBuf>,
    mirrored_working_dir: Option<PathBuf>,
    mirrored_app: Option<PathBuf>,
    pub shared: Vec<PathBuf>,
    /// Patterns of files that the server hashes.
    inputs: Vec<PathBuf>,
    /// The campaign file, and where its command prints to.
    #[serde(default)]
    pub command_files: Vec<String>,
    /// Umbel's own folders.
    pub foreign: Vec<PathBuf>,
    /// For each stored module: its hash, and a file that has its source.
    modules: BTreeMap<FileName, (String, PathBuf)>,
}

impl AppFile for Scope {
    const NAME: &str = SCOPE;
}

pub(super) fn change_time(path: &Path) -> io::Result<i64> {
    let meta = path.metadata()?;
    Ok(meta.ctime().saturating_mul(1_000_000_000).saturating_add(meta.ctime_nsec()))
}

impl Scope {
    pub fn is_packed(&self, name: &FileName) -> bool {
        name.in_app().is_some_and(|name| self.packed.contains(name))
    }

    /// The files beside the installed code that are not the FAB's. Blocks.
    fn written_beside_shared_code(&self) -> Vec<String> {
        let written = own_copy::written(&self.installed).into_iter();
        let names = written.map(|name| name.to_string_lossy().into_owned());
        names.filter(|name| !self.packed.contains(name)).collect()
    }

    /// What the real file holds, if that may be stored and has this hash. Blocks.
    fn copy_of(&self, name: &FileName, hash: &str) -> Option<Bytes> {
        let path = name.path(self.app_folder.as_deref(), &self.working_dir)?;
        let is_shared = self.shared.iter().any(|shared| path.starts_with(shared));
        // A link may give a hidden file another name.
        let target = path.canonicalize().ok()?;
        let is_hidden =
            name.is_hidden() || target.file_name()?.as_encoded_bytes().starts_with(b".");
        // The run may have generated it, and then the next one must get its own.
        let is_recent = change_time(&path).ok()? > self.began;
        let is_large = path.metadata().ok()?.len() > LARGEST_COPY as u64;
        if is_shared || is_hidden || is_recent || is_large || self.is_packed(name) {
            return None;
        }
        read_used_file(&path).filter(|content| hash_of(content) == hash).map(Into::into)
    }
}

/// A file of the run's fingerprint that the FAB lacks, as it was when it was first used.
#[derive(Clone)]
pub(crate) struct StoredFile {
    name: FileName,
    pub path: PathBuf,
    pub stored: Bytes,
    /// The real file is different now.
    pub is_edited: bool,
}

pub(crate) fn edited_names(files: &[StoredFile]) -> Option<String> {
    let edited = files.iter().filter(|file| file.is_edited);
    Some(abridge(edited.map(|file| file.name.to_string()).collect())).filter(|it| !it.is_empty())
}

/// The folder may be on another host, where no ServerApp of this server could read it.
fn at_hand(folder: Option<&String>) -> Option<PathBuf> {
    folder.map(PathBuf::from).filter(|folder| folder.is_dir())
}

impl Launcher {
    /// `None` for a run that has no campaign, or cannot see the files of this host.
    pub(crate) async fn campaign_of(&self, run: &RunRecord) -> io::Result<Option<CampaignRecord>> {
        let name = run.options.campaign.as_ref().filter(|_| !run.options.confined);
        let known = self.coordinator.read(|state, _| state.campaigns().named(name?).ok().cloned());
        known.await.map_err(io::Error::other)
    }

    pub(crate) async fn stored_files(&self, run: &RunRecord) -> io::Result<Vec<StoredFile>> {
        let Some(campaign) = self.campaign_of(run).await? else { return Ok(Vec::new()) };
        // A resumed run that has strayed goes on with what it has used, and gets the rest as submitted.
        let own = run.options.fingerprint.as_deref().unwrap_or_default();
        let own = campaign.fingerprints.iter().find(|each| each.has_id(own));
        let both = campaign.fingerprints.last().into_iter().chain(own);
        let copied = |each: &Fingerprint| {
            let mut files = each.files.clone();
            files.retain(|name, _| each.may_have_copy(name));
            files
        };
        let hashes: BTreeMap<_, _> = both.flat_map(copied).collect();

        let fab = self.coordinator.fab(run.app.fab).await.map_err(io::Error::other)?;
        let packed = fab::file_names(&fab).map_err(io::Error::other)?;
        let app_folder = at_hand(campaign.source.app_folder.as_ref());
        let (working_dir, mut files) = (env::current_dir()?, Vec::new());
        for (name, hash) in hashes {
            let Some(path) = name.path(app_folder.as_deref(), &working_dir) else { continue };
            if packed.contains(&name.0) {
                continue;
            }
            let stored = self.coordinator.history().config_file(campaign.id, &hash).await;
            let stored = stored.map_err(io::Error::other)?;
            let file = |stored| StoredFile { name, path, stored, is_edited: false };
            files.extend(stored.map(file));
        }
        let compare = move || {
            for file in &mut files {
                file.is_edited = read_used_file(&file.path).is_none_or(|real| real != file.stored);
            }
            files
        };
        Ok(spawn_blocking(compare).await?)
    }

    /// Call this last, since a file that changes afterwards may be the run's own work.
    pub(crate) async fn write_scope(
        &self,
        run: &RunRecord,
        files: &AppFiles,
        stored: &[StoredFile],
        app_env: &AppEnv,
        mirror: Option<&Mirror>,
    ) -> io::Result<()> {
        let Some(campaign) = self.campaign_of(run).await? else { return Ok(()) };
        let (state_dir, working_dir) = (self.options.dir.canonicalize()?, env::current_dir()?);
        let folder = files.dir.canonicalize()?.join("modules");
        fs::create_dir_all(&folder)?;
        let mut modules = BTreeMap::new();
        for file in stored.iter().filter(|file| file.name.0.ends_with(".py")) {
            let hash = hash_of(&file.stored);
            fs::write(folder.join(&hash), &file.stored)?;
            modules.insert(file.name.clone(), (hash.clone(), folder.join(hash)));
        }
        let fab = self.coordinator.fab(run.app.fab).await.map_err(io::Error::other)?;
        let campaign_folder = at_hand(campaign.source.inputs.folder.as_ref());
        let patterns = campaign.source.inputs.stamps.keys();
        let app = umbel_messages::run(run, String::new());
        let clock = folder.join("began");
        fs::write(&clock, "")?;
        let scope = Scope {
            began: change_time(&clock)?,
            app_folder: at_hand(campaign.source.app_folder.as_ref()),
            installed: install::folder(&flwr::home(app_env.release())?, &app)?,
            packed: fab::file_names(&fab).map_err(io::Error::other)?.into_iter().collect(),
            mirror: mirror.and_then(Mirror::root).map(Into::into),
            mirrored_working_dir: mirror.and_then(Mirror::working_dir),
            mirrored_app: mirror
                .and_then(|it| it.app.as_ref())
                .map(|app| app.folder.clone().into()),
            shared: campaign.policy.shared.iter().map(|path| working_dir.join(&path.0)).collect(),
            inputs: patterns.filter_map(|it| Some(campaign_folder.as_ref()?.join(it))).collect(),
            command_files: campaign.source.inputs.command_files.clone(),
            foreign: ["apps", "outputs", "runs", checkpoints::FOLDER, LINEAGES]
                .map(|name| state_dir.join(name))
                .into(),
            modules,
            campaign_folder,
            working_dir,
        };
        // JSON cannot hold every path. Without a scope, the run's whole app counts.
        if let Err(error) = files.write(&scope) {
            let text = format!("the files that it uses are not in its fingerprint: {error}");
            self.insist(|| self.coordinator.annotate(run.id, &[], Some(&text))).await;
        }
        Ok(())
    }

    /// Stores the files of the run's fingerprint that have no copy yet. `tried` has the hashes that
    /// earlier calls have dealt with.
    pub(crate) async fn copy_used_files(
        &self,
        run: RunId,
        files: &AppFiles,
        tried: &mut HashSet<String>,
    ) -> Option<()> {
        let new = self.coordinator.peek(|state, _| {
            let (campaigns, run) = (state.campaigns(), state.runs().get(run)?);
            let used = campaigns.fingerprint_of(run)?.files.iter();
            let new = used.filter(|&(_, hash)| !tried.contains(hash));
            let new: Vec<_> = new.map(|(name, hash)| (name.clone(), hash.clone())).collect();
            Some((campaigns.of_run(run)?.id, new))
        });
        let (campaign, new) = new.ok()?.filter(|(_, new)| !new.is_empty())?;
        let (scope, mut wanted) = (files.read::<Scope>()?, Vec::new());
        for (name, hash) in new.iter().filter(|(name, _)| !scope.is_packed(name)) {
            if self.coordinator.history().config_file(campaign, hash).await.ok()?.is_none() {
                wanted.push((name.clone(), hash.clone()));
            }
        }
        let read = move || {
            let copy = |(name, hash): (_, String)| scope.copy_of(&name, &hash).map(|it| (hash, it));
            wanted.into_iter().filter_map(copy).collect::<Vec<_>>()
        };
        self.coordinator.keep_copies(run, &spawn_blocking(read).await.ok()?).await.ok()?;
        tried.extend(new.into_iter().map(|(_, hash)| hash));
        Some(())
    }

    /// Takes in what the ClientApps that flwr calls have told since the last call.
    pub(crate) async fn note_node_uses(
        &self,
        run: RunId,
        files: &AppFiles,
        told: &mut NodeUses,
    ) -> io::Result<()> {
        let uses = told.read(files)?;
        if !uses.is_empty() && files.read::<Scope>().is_some() {
            self.insist(|| self.coordinator.note_usage(run, uses.clone())).await;
        }
        Ok(())
    }

    async fn count_small_files(&self, run: &RunRecord) -> Option<()> {
        let files = AppFiles::new(&self.options.dir, run.id.0);
        let scope = files.read::<Scope>()?;
        let known = self.coordinator.peek(|state, _| {
            Some(state.campaigns().fingerprint_of(run)?.files.keys().cloned().collect())
        });
        let known = known.ok()??;
        let look = move || (small_files::find(&scope, known), scope.written_beside_shared_code());
        let (found, beside) = spawn_blocking(look).await.ok()?;
        self.insist(|| self.coordinator.note_usage(run.id, found.uses.clone())).await;
        self.copy_used_files(run.id, &files, &mut HashSet::new()).await;
        let doubts = [
            (
                found.recent,
                "changed while a ClientApp that Umbel does not call itself may have been reading it",
            ),
            (
                beside,
                "was written to the copy of the app that flwr installs, which all runs on stock SuperNodes share",
            ),
        ];
        for (names, what) in doubts.into_iter().filter(|(names, _)| !names.is_empty()) {
            let text = format!("{} {what}", abridge(names));
            self.insist(|| self.coordinator.annotate(run.id, &[], Some(&text))).await;
        }
        Some(())
    }

    /// A ClientApp that Umbel cannot see into gets no stored copies, and tells of no edit.
    pub(crate) async fn check_unseen_edits(&self, run: &RunRecord) {
        let is_unseen =
            self.coordinator.peek(|state, _| Some(state.campaigns().has_unseen_code(run)));
        if is_unseen != Ok(Some(true)) && !run.is_on_ray() {
            return;
        }
        self.count_small_files(run).await;
        let text = match self.stored_files(run).await.as_deref().map(edited_names) {
            Ok(None) => return,
            Ok(Some(names)) => format!(
                "{names} changed after its first use, and a ClientApp that Umbel does not call itself saw the edit"
            ),
            Err(error) => format!("the files that it used could not be checked: {error}"),
        };
        self.insist(|| self.coordinator.annotate(run.id, &[], Some(&text))).await;
    }
}
