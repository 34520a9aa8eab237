//! The stored objects of all runs, and which messages need each.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    mem,
};

use crate::{
    BlobName, Changes, MessageId, ObjectId, ObjectLocation, ObjectRecord, RunId, Tree, table::Table,
};

#[derive(Debug, Default, PartialEq, Eq)]
struct Demand {
    references: u32,
    /// The messages whose upload lacks it.
    waiting: BTreeSet<MessageId>,
}

#[derive(Default)]
pub(super) struct ObjectPool {
    pub stored: Table<(RunId, ObjectId), ObjectRecord>,
    demand: BTreeMap<(RunId, ObjectId), Demand>,
    freed_blobs: Vec<BlobName>,
    /// The size of all that are stored.
    pub bytes: u64,
}

impl ObjectPool {
    /// Takes a reference to each object of the tree. Returns how many are not stored.
    pub fn pin(&mut self, run: RunId, message: MessageId, tree: &Tree) -> usize {
        let mut missing = 0;
        for &id in tree.objects() {
            let demand = self.demand.entry((run, id)).or_default();
            demand.references += 1;
            if !self.stored.contains_key(&(run, id)) {
                demand.waiting.insert(message);
                missing += 1;
            }
        }
        missing
    }

    pub fn release(&mut self, run: RunId, message: MessageId, tree: &Tree) {
        for &id in tree.objects() {
            let Some(demand) = self.demand.get_mut(&(run, id)) else { continue };
            demand.references -= 1;
            demand.waiting.remove(&message);
            if demand.references == 0 {
                self.demand.remove(&(run, id));
                self.discard(run, id);
            }
        }
    }

    pub fn discard(&mut self, run: RunId, id: ObjectId) {
        let Some(object) = self.stored.remove((run, id)) else { return };
        self.bytes -= object.size;
        if let ObjectLocation::Blob(name) = object.place {
            self.freed_blobs.push(name);
        }
    }

    pub fn is_announced(&self, run: RunId, id: ObjectId) -> bool {
        self.demand.contains_key(&(run, id))
    }

    pub fn waiting(&self, run: RunId, id: ObjectId) -> impl Iterator<Item = MessageId> {
        self.demand.get(&(run, id)).into_iter().flat_map(|demand| &demand.waiting).copied()
    }

    pub fn missing(&self, run: RunId, tree: &Tree) -> impl Iterator<Item = ObjectId> {
        tree.objects().iter().copied().filter(move |&id| !self.stored.contains_key(&(run, id)))
    }

    /// Returns the messages that waited for it.
    pub fn store(&mut self, record: ObjectRecord) -> BTreeSet<MessageId> {
        let key = (record.run, record.id);
        let Some(demand) = self.demand.get_mut(&key) else { return BTreeSet::new() };
        self.bytes += record.size;
        self.stored.insert(key, record);
        mem::take(&mut demand.waiting)
    }

    pub fn get(&self, run: RunId, id: ObjectId) -> Option<&ObjectRecord> {
        self.stored.get(&(run, id))
    }

    pub fn restore(records: Vec<ObjectRecord>) -> Self {
        Self {
            bytes: records.iter().map(|record| record.size).sum(),
            stored: records.into_iter().map(|record| ((record.run, record.id), record)).collect(),
            ..Self::default()
        }
    }

    pub fn indexes(&self) -> impl Debug + PartialEq {
        &self.demand
    }

    pub fn has_changes(&self) -> bool {
        self.stored.is_dirty()
    }

    pub fn take_changes(&mut self, changes: &mut Changes) {
        self.stored.take_changes(&mut changes.objects, &mut changes.removed_objects);
        changes.freed_blobs = mem::take(&mut self.freed_blobs);
    }
}
