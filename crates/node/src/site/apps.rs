//! The apps that a node has been sent, each under its whole hash. No ClientApp can change them.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use umbel_host::python::install::install;
use umbel_run_state::FabHash;
use umbel_wire::flower::{
    fab::{self, Manifest},
    object::digest,
};

use super::desk::replace;
use crate::NodeFiles;

#[derive(Clone)]
pub struct Apps(PathBuf);

impl Apps {
    pub fn of(files: &NodeFiles) -> Self {
        Self(files.apps())
    }

    fn file(&self, app: FabHash, kind: &str) -> PathBuf {
        self.0.join(format!("{app}.{kind}"))
    }

    pub fn hashes(&self) -> Vec<FabHash> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries
            .filter_map(|it| it.file_name().to_str()?.strip_suffix(".fab")?.parse().ok())
            .collect()
    }

    /// Fails unless the stored FAB has that hash. Blocks.
    pub fn fab(&self, app: FabHash) -> anyhow::Result<Vec<u8>> {
        let path = self.file(app, "fab");
        let fab = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(digest(&fab) == app.0, "{} is damaged", path.display());
        Ok(fab)
    }

    pub fn manifest(&self, app: FabHash) -> anyhow::Result<Manifest> {
        Ok(Manifest::read(&self.fab(app)?)?)
    }

    /// The files that the node would install.
    pub fn code(&self, app: FabHash) -> anyhow::Result<BTreeMap<PathBuf, Vec<u8>>> {
        let mut files = BTreeMap::new();
        let take = |name: &Path, content: &mut dyn io::Read| {
            let mut bytes = Vec::new();
            content.read_to_end(&mut bytes).map(|_| _ = files.insert(name.to_owned(), bytes))
        };
        fab::each_file(&self.fab(app)?, take)?;
        Ok(files)
    }

    pub(crate) fn store(&self, app: FabHash, fab: &[u8]) -> anyhow::Result<()> {
        Manifest::read(fab)?;
        Ok(replace(&self.file(app, "fab"), fab)?)
    }

    /// Returns its folder. Blocks.
    pub(crate) fn install(&self, app: FabHash) -> anyhow::Result<PathBuf> {
        let folder = self.0.join(app.to_string());
        install(&self.fab(app)?, &folder)?;
        Ok(folder)
    }

    pub(crate) fn signature(&self, app: FabHash) -> Option<String> {
        fs::read_to_string(self.file(app, "sig")).ok()
    }

    pub(crate) fn store_signature(&self, app: FabHash, signature: &str) -> io::Result<()> {
        replace(&self.file(app, "sig"), signature.as_bytes())
    }
}
