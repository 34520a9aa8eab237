//! Which objects exist, where they are and who needs them. Objects are never shared between runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{BlobName, Gist, MessageId, ObjectId, RunId, Tree, table::Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In the object's own row.
    Row,
    Blob(BlobName),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ObjectRecord {
    pub run: RunId,
    pub id: ObjectId,
    pub size: u64,
    pub place: Place,
    /// The round that a config record names.
    pub round: Option<u32>,
    pub gist: Option<Arc<Gist>>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Demand {
    references: u32,
    /// The messages whose upload lacks it.
    waiting: BTreeSet<MessageId>,
}

#[derive(Default)]
pub(crate) struct Objects {
    pub stored: Table<(RunId, ObjectId), ObjectRecord>,
    pub demand: BTreeMap<(RunId, ObjectId), Demand>,
    pub freed_blobs: Vec<BlobName>,
    /// The size of all that are stored.
    pub bytes: u64,
}

impl Objects {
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

    fn discard(&mut self, run: RunId, id: ObjectId) {
        let Some(object) = self.stored.remove((run, id)) else { return };
        self.bytes -= object.size;
        if let Place::Blob(name) = object.place {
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
        std::mem::take(&mut demand.waiting)
    }
}
