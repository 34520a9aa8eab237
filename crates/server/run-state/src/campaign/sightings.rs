//! Which files runs have found to be there, and which not. A file that has appeared or gone parts
//! runs as one that was edited does, but only if they have looked for it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::fingerprint::disagreements;
use crate::{ConfigValue, FileName, RunConfig};

const MOST_NAMES: usize = 20_000;

/// What a run has seen. A folder's name ends with a slash, and that of the app's folder is empty.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sighting {
    Present(FileName),
    Absent(FileName),
    /// It says only that all other names are absent. The entries that matter come as `Present`.
    Listed(FileName, BTreeSet<String>),
    /// A hash over the names in a folder that has too many to keep.
    Digested(FileName, String),
    /// Nothing shows which entries of this listed folder matter.
    Skimmed(FileName),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sightings {
    pub present: BTreeSet<FileName>,
    pub absent: BTreeSet<FileName>,
    listings: BTreeMap<FileName, BTreeSet<String>>,
    digests: BTreeMap<FileName, String>,
    skimmed: BTreeSet<FileName>,
}

impl FileName {
    /// Each folder on the way to the file, with the name of its entry on that way.
    pub(super) fn steps(&self) -> impl Iterator<Item = (&str, &str)> {
        let starts = self.0.match_indices('/').map(|(at, _)| at + 1);
        let step = |at| (&self.0[..at], self.0[at..].split('/').next().unwrap_or_default());
        std::iter::once(0).chain(starts).map(step).filter(|step| !["", "."].contains(&step.1))
    }

    /// Whether a text in the config has the name of this file or folder, with or without its
    /// extension, as a word.
    fn is_named_by(entry: &str, config: &RunConfig) -> bool {
        let stem = entry.rsplit_once('.').map_or(entry, |(stem, _)| stem);
        let has_it = |text: &str| {
            let mut words = text.split(['/', ' ', ',', '=']);
            words.any(|word| !word.is_empty() && [entry, stem].contains(&word))
        };
        config.values().any(|value| matches!(value, ConfigValue::Text(text) if has_it(text)))
    }

    /// Whether it came with new runs, whose configs name it or its folder as no old run's does.
    pub(super) fn is_for(&self, new: &[&RunConfig], old: &[&RunConfig]) -> bool {
        let is_named = |entry, by: &[&RunConfig]| by.iter().any(|it| Self::is_named_by(entry, it));
        self.steps().any(|(_, entry)| is_named(entry, new) && !is_named(entry, old))
    }
}

impl Sightings {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn is_full(&self) -> bool {
        let listed: usize = self.listings.values().map(|names| names.len() + 1).sum();
        let others = self.digests.len() + self.skimmed.len();
        self.present.len() + self.absent.len() + listed + others >= MOST_NAMES
    }

    /// Of several listings of a folder, the first counts.
    pub(super) fn add(&mut self, sighting: Sighting) {
        match sighting {
            Sighting::Present(name) => self.present.extend(name.is_plain().then_some(name)),
            Sighting::Absent(name) => self.absent.extend(name.is_plain().then_some(name)),
            Sighting::Listed(folder, names) => _ = self.listings.entry(folder).or_insert(names),
            Sighting::Digested(folder, hash) => _ = self.digests.entry(folder).or_insert(hash),
            Sighting::Skimmed(folder) => _ = self.skimmed.insert(folder),
        }
    }

    /// Takes in those of a later run.
    pub(super) fn extend(&mut self, later: Self) {
        if !self.is_full() {
            self.present.extend(later.present);
            self.absent.extend(later.absent);
            self.skimmed.extend(later.skimmed);
            self.digests.extend(later.digests);
            for (folder, names) in later.listings {
                self.listings.entry(folder).or_insert(names);
            }
        }
    }

    fn lacks(&self, name: &FileName) -> bool {
        let is_ruled_out = |(folder, entry): (&str, &str)| {
            let inner = FileName(format!("{folder}{entry}"));
            let listing = self.listings.get(&FileName(folder.to_owned()));
            !self.present.contains(&inner)
                && (self.absent.contains(&inner) || listing.is_some_and(|it| !it.contains(entry)))
        };
        self.absent.contains(name)
            || (!self.present.contains(name) && name.steps().any(is_ruled_out))
    }

    /// The files that one side has and the other lacks, and the large folders that differ.
    pub(super) fn disagreements<'a>(&'a self, new: &'a Self) -> impl Iterator<Item = &'a FileName> {
        let gone = self.present.iter().filter(|name| new.lacks(name));
        let come = new.present.iter().filter(|name| self.lacks(name));
        gone.chain(come).chain(disagreements(&self.digests, &new.digests))
    }

    /// What has come or gone in the folders that both have skimmed. A module matters only if it is
    /// imported, and that is seen.
    pub(super) fn doubts(&self, new: &Self) -> Vec<FileName> {
        let mut doubts = Vec::new();
        for folder in self.skimmed.intersection(&new.skimmed) {
            let both = self.listings.get(folder).zip(new.listings.get(folder));
            let differing = both.into_iter().flat_map(|(old, new)| old.symmetric_difference(new));
            let shown = differing.filter(|name| !name.starts_with('.') && !name.ends_with(".py"));
            doubts.extend(shown.map(|name| FileName(format!("{}{name}", folder.0))));
        }
        doubts
    }
}
