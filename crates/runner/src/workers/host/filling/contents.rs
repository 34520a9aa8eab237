//! Compares what workers have in the same variable.
//!
//! With a fixed number of workers, each sees the run from its first round. An extra worker comes in a
//! later one. It lacks what an earlier message has set, and a "cache" of the first model that a node
//! got would hold another model.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::workers::Globals;

#[derive(Default)]
pub(super) struct Contents {
    /// By cache or entry, the first checksum that counted, and whether that was an extra worker's.
    known: HashMap<String, (u32, bool)>,
    /// The variables that are no caches, as the first workers have left them.
    assigned: BTreeMap<String, u32>,
    /// The lines whose worker was ended for a try that did not count.
    emptied: HashSet<usize>,
    /// Those of them whose new worker has yet to show that it has the variables of the old one.
    unchecked: HashSet<usize>,
}

impl Contents {
    /// Whether the line's worker has missed messages that it would have had with one on each GPU, and
    /// has yet to show that this makes no difference.
    pub fn is_latecomer(&self, line: usize, is_extra: bool) -> bool {
        is_extra || self.unchecked.contains(&line)
    }

    /// A variable in which the line has other values than it would have with one worker on each GPU.
    pub fn differing(&self, line: usize, is_extra: bool, globals: &Globals) -> Option<String> {
        let is_in_doubt = is_extra || self.emptied.contains(&line);
        let cache = globals.contents.iter().find(|&(name, checksum)| {
            let first = self.known.get(name);
            first.is_some_and(|(first, by_extra)| first != checksum && (is_in_doubt || *by_extra))
        });
        let mut expected = self.assigned.iter().filter(|_| self.is_latecomer(line, is_extra));
        let other = expected.find(|&(name, checksum)| globals.assigned.get(name) != Some(checksum));
        cache.or(other)?.0.split(' ').next().map(Into::into)
    }

    pub fn keep(&mut self, line: usize, is_extra: bool, globals: &Globals) {
        for (name, &checksum) in &globals.contents {
            self.known.entry(name.clone()).or_insert((checksum, is_extra));
        }
        if !is_extra {
            self.assigned.extend(globals.assigned.clone());
            self.unchecked.remove(&line);
        }
    }

    pub fn note_emptied(&mut self, line: usize) {
        self.emptied.insert(line);
        self.unchecked.insert(line);
    }
}
