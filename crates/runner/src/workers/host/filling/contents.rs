//! Compares what workers put into the same cache.
//!
//! With a fixed number of workers, each fills its caches in the first round. An extra worker fills
//! them in a later one, so a "cache" of the first model that a node got would hold another model.

use std::collections::{BTreeMap, HashMap, HashSet};

#[derive(Default)]
pub(super) struct Contents {
    /// By cache or entry, the first checksum that counted, and whether that was an extra worker's.
    known: HashMap<String, (u32, bool)>,
    /// The lines whose worker was ended for a try that did not count.
    emptied: HashSet<usize>,
}

impl Contents {
    /// A variable that the line has filled with other values than it had before, unless that would
    /// also have happened with one worker on each GPU.
    pub fn differing<'a>(
        &self,
        line: usize,
        is_extra: bool,
        made: &'a BTreeMap<String, u32>,
    ) -> Option<&'a str> {
        let is_in_doubt = is_extra || self.emptied.contains(&line);
        let (name, _) = made.iter().find(|&(name, checksum)| {
            let first = self.known.get(name);
            first.is_some_and(|(first, by_extra)| first != checksum && (is_in_doubt || *by_extra))
        })?;
        name.split(' ').next()
    }

    pub fn keep(&mut self, is_extra: bool, made: &BTreeMap<String, u32>) {
        for (name, &checksum) in made {
            self.known.entry(name.clone()).or_insert((checksum, is_extra));
        }
    }

    pub fn note_emptied(&mut self, line: usize) {
        self.emptied.insert(line);
    }
}
