//! Files that runs reach outside their mirrors, such as those in a `shared` folder. One run's write is
//! the next one's input there, so a cache must be told from an edit, and from state that is handed on.

use serde::{Deserialize, Serialize};

use crate::RunId;

/// Processes that write one file side by side may report in any order, so more than the last counts.
const MOST_LEFT: usize = 8;

/// The hashes that one run, or the runs of a fingerprint, know a real file by.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RealFile {
    /// What was read before any write.
    pub(super) found: Option<String>,
    /// What was written, with the latest last.
    pub(super) left: Vec<String>,
    /// The hash of all that was last written to a large file. The others cover only samples of it.
    pub(super) whole: Option<String>,
}

impl RealFile {
    fn hashes(&self) -> impl Iterator<Item = &String> {
        self.found.iter().chain(&self.left)
    }

    pub(super) fn leave(&mut self, hash: String) {
        self.left.retain(|known| *known != hash);
        self.left.push(hash);
        self.left.drain(..self.left.len().saturating_sub(MOST_LEFT));
    }

    /// Whether someone other than the runs must have written this content.
    pub(super) fn rules_out(&self, hash: &String) -> bool {
        self.hashes().next().is_some() && self.hashes().all(|known| known != hash)
    }

    pub(super) fn differs_from(&self, other: &Self) -> bool {
        other.hashes().next().is_some() && other.hashes().all(|hash| self.rules_out(hash))
    }
}

/// What one run has done with a real file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Handling {
    pub file: RealFile,
    pub source: Source,
    pub is_read: bool,
    /// The attempt that wrote it first.
    pub writer: Option<RunId>,
}

/// Who had written what a run found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Source {
    #[default]
    User,
    EarlierRun,
    /// That run may not have told yet what it wrote.
    RunBeside,
}

impl Handling {
    /// The run's first read. `known` is what the runs of its fingerprint know.
    pub fn find(&mut self, hash: String, known: Option<&RealFile>, is_recent: bool) {
        if is_recent {
            self.source = Source::RunBeside;
        } else if known.is_some_and(|it| it.found.as_ref() == Some(&hash) || it.rules_out(&hash)) {
            self.source = Source::User;
        }
        self.file.found = Some(hash);
    }

    pub fn is_from_other_run(&self) -> bool {
        self.is_read && self.source != Source::User
    }

    /// Whether the run has read another run's work and changed it.
    pub fn carries_on(&self, known: Option<&RealFile>) -> bool {
        if let Some((own, earlier)) =
            self.file.whole.as_ref().zip(known.and_then(|it| it.whole.as_ref()))
        {
            return self.is_read && own != earlier;
        }
        let is_changed = self.writer.is_some() && self.file.left.last() != self.file.found.as_ref();
        self.is_from_other_run() && is_changed
    }

    pub fn conflicts_with(&self, known: &RealFile) -> bool {
        let found = self.file.found.as_ref().filter(|_| self.source != Source::RunBeside);
        found.is_some_and(|hash| known.rules_out(hash))
    }

    /// For a run that has completed.
    pub fn add_to(&self, known: &mut RealFile) {
        if self.writer.is_some() && self.file.left.is_empty() {
            // The file may hold anything now.
            *known = RealFile::default();
            return;
        }
        match &self.file.found {
            Some(_) if self.source == Source::User && known.found.is_none() => {
                known.found.clone_from(&self.file.found)
            }
            Some(hash) if known.hashes().next().is_none() => known.leave(hash.clone()),
            _ => {}
        }
        self.file.left.iter().for_each(|hash| known.leave(hash.clone()));
        known.whole = self.file.whole.clone().or(known.whole.take());
    }
}
