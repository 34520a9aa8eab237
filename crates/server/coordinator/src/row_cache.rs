//! The bytes of the small objects that are kept in their rows.

use std::{collections::HashMap, mem};

use bytes::Bytes;
use umbel_run_state::{Changes, ObjectId, RunId};

/// So much is also kept in memory, to spare downloads a query.
const CACHE_BYTES: usize = 16 << 20;

type Key = (RunId, ObjectId);

#[derive(Default)]
pub(crate) struct RowCache {
    uncommitted: HashMap<Key, Bytes>,
    cache: HashMap<Key, Bytes>,
    cached_bytes: usize,
}

impl RowCache {
    pub fn get(&self, key: Key) -> Option<Bytes> {
        self.cache.get(&key).cloned()
    }

    pub fn insert(&mut self, key: Key, bytes: Bytes) {
        if self.cached_bytes + bytes.len() <= CACHE_BYTES
            && self.cache.insert(key, bytes.clone()).is_none()
        {
            self.cached_bytes += bytes.len();
        }
        self.uncommitted.insert(key, bytes);
    }

    pub fn take_for(&mut self, changes: &Changes) -> HashMap<Key, Bytes> {
        for key in &changes.removed_objects {
            self.cached_bytes -= self.cache.remove(key).map_or(0, |bytes| bytes.len());
        }
        mem::take(&mut self.uncommitted)
    }
}
