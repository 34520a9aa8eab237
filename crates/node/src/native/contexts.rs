//! Each node's `Context` in one run, between two messages.

use std::{collections::HashMap, fs::File, io, sync::Arc};

use umbel_host::channel::memory_file;

/// A context is a file that only workers can read. A worker never changes the one that it is given,
/// and hands back a new one with its reply. So a worker's death leaves the last context whole.
#[derive(Default)]
pub(super) struct Contexts(HashMap<u64, Arc<File>>);

impl Contexts {
    /// Empty before the node's first reply.
    pub fn get(&self, node_id: u64) -> io::Result<Arc<File>> {
        self.0.get(&node_id).cloned().map_or_else(|| memory_file().map(Arc::new), Ok)
    }

    pub fn put(&mut self, node_id: u64, context: File) {
        self.0.insert(node_id, Arc::new(context));
    }
}
