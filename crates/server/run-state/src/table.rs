//! A map that remembers which of its rows need writing.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

#[derive(derive_more::Deref)]
pub(crate) struct Table<K, V> {
    #[deref]
    rows: BTreeMap<K, V>,
    dirty: BTreeSet<K>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), dirty: BTreeSet::new() }
    }
}

/// Collects rows that are already stored.
impl<K: Ord, V> FromIterator<(K, V)> for Table<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(rows: I) -> Self {
        Self { rows: rows.into_iter().collect(), dirty: BTreeSet::new() }
    }
}

impl<K: Ord + Copy, V> Table<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        self.dirty.insert(key);
        self.rows.insert(key, value);
    }

    /// For a change that must be stored. The caller has checked that the row exists.
    #[track_caller]
    pub fn edit(&mut self, key: K) -> &mut V {
        self.dirty.insert(key);
        self.volatile(key)
    }

    /// For a change to the parts of a row that are not stored.
    #[track_caller]
    pub fn volatile(&mut self, key: K) -> &mut V {
        self.rows.get_mut(&key).expect("the caller has checked that the row exists")
    }

    pub fn remove(&mut self, key: K) -> Option<V> {
        let row = self.rows.remove(&key)?;
        self.dirty.insert(key);
        Some(row)
    }

    pub fn is_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    /// Adds each changed row to `written`, and the key of each removed row to `removed`.
    pub fn take_changes(&mut self, written: &mut Vec<V>, removed: &mut Vec<K>)
    where
        V: Clone,
    {
        for (key, row) in self.take_dirty() {
            match row {
                Some(row) => written.push(row.clone()),
                None => removed.push(key),
            }
        }
    }

    /// Each changed key, with its row unless that was removed.
    pub fn take_dirty(&mut self) -> impl Iterator<Item = (K, Option<&V>)> {
        mem::take(&mut self.dirty).into_iter().map(|key| (key, self.rows.get(&key)))
    }
}
