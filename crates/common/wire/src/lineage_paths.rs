//! The paths that all attempts of a lineage see, so that a path which the app has kept stays right.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
};

use crate::state_files::LINEAGES;

pub struct LineagePaths(PathBuf);

impl LineagePaths {
    /// A run that takes no checkpoints is a lineage of its own.
    pub fn new(state_dir: &Path, lineage: u64) -> Self {
        Self(state_dir.join(LINEAGES).join(lineage.to_string()))
    }

    fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }

    /// It ends in the first attempt's id, as that attempt's output folder does.
    fn link(&self) -> PathBuf {
        self.0.join(self.0.file_name().unwrap_or_default())
    }

    /// Where the current attempt has its mirror. The path has no links, like a working directory.
    pub fn mirror(&self) -> io::Result<PathBuf> {
        self.create()?;
        Ok(self.0.canonicalize()?.join("work"))
    }

    /// Returns `UMBEL_RUN_DIR`, which leads to these outputs until the next attempt starts.
    pub fn lead_to(&self, outputs: &Path) -> io::Result<PathBuf> {
        self.create()?;
        let link = self.link();
        let _ = fs::remove_file(&link);
        symlink(std::path::absolute(outputs)?, &link)?;
        std::path::absolute(link)
    }

    /// For when its first attempt is removed. The paths stay if they lead to a later one's outputs.
    pub fn remove_if_unused(&self) {
        let link = self.link();
        if !link.exists() {
            let _ = (fs::remove_file(link), fs::remove_dir(&self.0));
        }
    }
}
