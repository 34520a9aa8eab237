//! What makes the runs of a campaign one experiment, beside each run's own config.
//!
//! A fingerprint grows as its runs use more files. Runs share one as long as they agree on every
//! file that more than one of them has used.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Component, Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::real_files::RealFile;
use crate::{Engine, FabHash, RunRecord, Sightings, Time};

/// Names a file that a run has used: `conf/a.yaml` is in the app, `./splits/a.csv` is elsewhere in
/// the server's working directory, and any other file has its absolute path.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display,
)]
#[display("{}", _0.strip_prefix("./").unwrap_or(_0))]
pub struct FileName(pub String);

impl FileName {
    /// Its path inside the app, if it is the app's.
    pub fn in_app(&self) -> Option<&str> {
        Some(&*self.0).filter(|name| !name.starts_with('/') && !name.starts_with("./"))
    }

    /// `None` for a file of an app whose folder is not at hand.
    pub fn path(&self, app_folder: Option<&Path>, working_dir: &Path) -> Option<PathBuf> {
        match self.in_app() {
            Some(name) => Some(app_folder?.join(name)),
            None => Some(working_dir.join(self.0.strip_prefix("./").unwrap_or(&self.0))),
        }
    }

    /// Such files as `.env` hold secrets, so only their hashes are kept.
    pub fn is_hidden(&self) -> bool {
        self.0.rsplit('/').next().is_some_and(|last| last.starts_with('.'))
    }

    pub(super) fn is_plain(&self) -> bool {
        let mut parts = Path::new(&self.0).components();
        (1..4096).contains(&self.0.len()) && parts.all(|part| part != Component::ParentDir)
    }
}

/// Stands for the hash of a file or an input that is not there.
pub const MISSING: &str = "missing";

/// The versions of imported packages, by the names that they are imported under. The hosts of one
/// run may have different ones. A library that is not installed has its folder for a version.
pub type Versions = BTreeMap<String, BTreeSet<String>>;

/// Which files of the FAB count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Coverage {
    /// All, until a run says which it uses.
    Unknown,
    UsedFiles,
    /// All, since some code of a run has run where Umbel could not see what it used.
    #[default]
    WholeApp,
}

/// What runs have done to a real file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Writing {
    /// As a download is.
    Created,
    Replaced,
}

/// A part that is `None` or missing is not known, and differs from nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Settled when its first run completes. It stays when more becomes known after that.
    pub id: String,
    /// None of its runs has completed, so its id does not yet cover the files that they use.
    #[serde(default)]
    pub is_provisional: bool,
    /// The provisional id, which attempts that ended before the first completed run still have.
    #[serde(default)]
    pub former_id: Option<String>,
    /// The one that was last submitted.
    pub fab: FabHash,
    #[serde(default)]
    pub coverage: Coverage,
    /// The SHA-256 of the FAB's `pyproject.toml`, which every run uses.
    #[serde(default)]
    pub manifest: Option<String>,
    /// The SHA-256 of each file that its runs have used. In a plan: of those files as they are now.
    pub files: BTreeMap<FileName, String>,
    /// Those of `files` that lie under a `shared` path.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub shared: BTreeSet<FileName>,
    /// Those of its completed runs. In a plan: which of those files are there now.
    #[serde(default, skip_serializing_if = "Sightings::is_empty")]
    pub sightings: Sightings,
    /// The real files that its runs have written.
    #[serde(default)]
    pub written: BTreeMap<FileName, Writing>,
    /// What its completed runs have found and left in the real files that are written or large.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub real_files: BTreeMap<FileName, RealFile>,
    /// The size of the copies of its files that the server has stored.
    #[serde(default)]
    pub copied_bytes: u64,
    /// A SHA-256 over the files that each pattern in `inputs` matches.
    pub inputs: BTreeMap<String, String>,
    /// When each file or input was added, if that was later than the rest. Earlier runs may have
    /// found other contents there.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub added_at: BTreeMap<String, i64>,
    /// The sets of packages that its completed runs have imported. They part no runs.
    #[serde(default)]
    pub package_sets: Vec<Versions>,
    /// The release that ServerApps run on.
    pub flwr: Option<String>,
    /// The nodes that Umbel starts or simulates. Those of a standing server are not part of it.
    pub nodes: Option<u32>,
    pub is_simulation: Option<bool>,
    pub engine: Option<Engine>,
    pub node_config: Option<String>,
    /// Whether those nodes keep one process for a run, in which the app's globals and seeds carry on.
    pub is_warm: Option<bool>,
    /// Whether Umbel seeds its runs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_seeds: bool,
    /// The `devices` under `[simulation]`, as JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub devices: Option<String>,
    /// The SHA-256 of each file that those or a sweep over them names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub device_files: BTreeMap<String, String>,
}

impl Fingerprint {
    /// One of which only the app is known.
    pub fn of_app(fab: FabHash) -> Self {
        Self { id: hex::encode(&fab.0[..8]), fab, coverage: Coverage::WholeApp, ..Self::default() }
    }

    /// Copies go by content, and one of another file must not pass for a hidden or a shared one's.
    pub fn may_have_copy(&self, name: &FileName) -> bool {
        !name.is_hidden() && !self.shared.contains(name)
    }

    /// Whether its runs have written the file, a folder above it, or anything in that large folder.
    pub(super) fn is_runs_work(&self, name: &FileName) -> bool {
        let is_written =
            |(folder, entry)| self.written.contains_key(&FileName(format!("{folder}{entry}")));
        let holds_written = || self.written.keys().any(|each| each.0.starts_with(&name.0));
        name.steps().any(is_written) || (name.0.ends_with('/') && holds_written())
    }

    pub fn has_id(&self, id: &str) -> bool {
        self.id == id || self.former_id.as_deref() == Some(id)
    }

    /// Equal for equal contents on any server, unless one of `others` has that id already.
    pub(super) fn digest(&self, others: &[Self]) -> String {
        let setup = (&self.flwr, self.nodes, self.engine, &self.node_config, self.is_warm);
        let mut contents = serde_json::json!((self.fab, &self.files, &self.inputs, setup));
        if self.has_seeds || self.devices.is_some() {
            contents = serde_json::json!((contents, self.has_seeds, &self.devices));
        }
        let id_of = |salt: usize| {
            let json =
                serde_json::to_vec(&(&contents, salt)).expect("maps with text keys are JSON");
            hex::encode(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &json).as_ref()[..8])
        };
        let is_free = |id: &String| !others.iter().any(|other| other.has_id(id));
        (0..).map(id_of).find(is_free).expect("only so many ids are taken")
    }

    /// The same setup, before any run has used a file with it.
    pub(super) fn unused(&self, id: String) -> Self {
        Self {
            id,
            is_provisional: true,
            former_id: None,
            coverage: Coverage::Unknown,
            real_files: BTreeMap::new(),
            files: BTreeMap::new(),
            sightings: Sightings::default(),
            copied_bytes: 0,
            added_at: BTreeMap::new(),
            package_sets: Vec::new(),
            ..self.clone()
        }
    }

    /// Names what is different in `new`. `in_fab` are the files in which the two FABs differ, as far
    /// as that is known.
    pub fn differences(&self, new: &Self, in_fab: &[String]) -> Vec<String> {
        let mut files: BTreeSet<_> =
            disagreements(&self.files, &new.files).map(FileName::to_string).collect();
        for (name, own) in &self.real_files {
            let differs = new.real_files.get(name).is_some_and(|other| own.differs_from(other));
            files.extend(differs.then(|| name.to_string()));
        }
        let come_or_gone = self.sightings.disagreements(&new.sightings);
        files.extend(come_or_gone.filter(|it| !self.is_runs_work(it)).map(FileName::to_string));
        if self.manifest.as_ref().zip(new.manifest.as_ref()).is_some_and(|(old, new)| old != new) {
            files.insert("pyproject.toml".to_owned());
        }
        if self.coverage != Coverage::UsedFiles && self.fab != new.fab {
            files.extend(in_fab.iter().cloned());
            files.extend(in_fab.is_empty().then(|| "the app's files".to_owned()));
        }
        let inputs =
            self.inputs.iter().filter(|&(pattern, hash)| new.inputs.get(pattern) != Some(hash));
        let inputs = inputs.map(|(pattern, _)| format!("the input {pattern}"));
        let kind = |is_simulation: bool| if is_simulation { "simulated" } else { "real" };
        let warmth = |is_warm: bool| if is_warm { "warm" } else { "not warm" };
        let quoted = |own: &Self| own.node_config.as_ref().map(|config| format!("`{config}`"));
        let others = [
            change("the flwr release", self.flwr.as_ref(), new.flwr.as_ref()),
            change("the kind of nodes", self.is_simulation.map(kind), new.is_simulation.map(kind)),
            change("--engine", self.engine, new.engine),
            change("the number of nodes", self.nodes, new.nodes),
            change("--node-config", quoted(self), quoted(new)),
            change("--runner", self.is_warm.map(warmth), new.is_warm.map(warmth)),
            (self.has_seeds != new.has_seeds).then(|| "whether it has `seeds`".to_owned()),
            (self.devices != new.devices).then(|| "the devices".to_owned()),
        ];
        files.extend(disagreements(&self.device_files, &new.device_files).cloned());
        others.into_iter().flatten().chain(inputs).chain(files).collect()
    }

    /// Without the inputs that were added after the run's submission, and the files that only later
    /// runs have used.
    pub fn as_of(mut self, run: &RunRecord) -> Self {
        let was_known =
            |name: &String, time: Time| self.added_at.get(name).is_none_or(|&at| at <= time.0);
        self.files.retain(|name, _| run.finished_at().is_none_or(|end| was_known(&name.0, end)));
        self.inputs.retain(|pattern, _| was_known(pattern, run.submitted_at));
        self
    }

    /// Fills in what was not known, from a plan that does not differ.
    pub(super) fn learn(&mut self, new: Self, now: Time) {
        let inputs = new.inputs.keys().filter(|&pattern| !self.inputs.contains_key(pattern));
        self.added_at.extend(inputs.map(|name| (name.clone(), now.0)));
        self.inputs.extend(new.inputs);
        self.device_files.extend(new.device_files);
        self.fab = new.fab;
        self.manifest = self.manifest.take().or(new.manifest);
        self.flwr = self.flwr.take().or(new.flwr);
        self.nodes = self.nodes.or(new.nodes);
        self.is_simulation = self.is_simulation.or(new.is_simulation);
        self.engine = self.engine.or(new.engine);
        self.node_config = self.node_config.take().or(new.node_config);
        self.is_warm = self.is_warm.or(new.is_warm);
    }
}

/// The keys that both maps have, with different values.
pub(super) fn disagreements<'a, K: Ord, V: PartialEq>(
    one: &'a BTreeMap<K, V>,
    other: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = &'a K> {
    let differs = |(key, value): &(&K, &V)| other.get(key).is_some_and(|known| known != *value);
    one.iter().filter(differs).map(|(key, _)| key)
}

fn change<T: PartialEq + fmt::Display>(
    what: &str,
    old: Option<T>,
    new: Option<T>,
) -> Option<String> {
    let (old, new) = old.zip(new).filter(|(old, new)| old != new)?;
    Some(format!("{what} ({old}, now {new})"))
}
