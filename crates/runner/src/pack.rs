//! Turns a batch of messages into Flower's envelopes and objects.

use std::{collections::HashMap, io, iter, sync::Arc, thread};

use anyhow::Context;
use bytes::Bytes;
use indexmap::{IndexMap, IndexSet};
use parking_lot::Mutex;
use prost::Message as _;
use serde::{Deserialize, Serialize};
use umbel_wire::{
    flower::{
        self, ObjectTree,
        object::{self, Digest, Hasher},
    },
    umbel::runner::{EnvelopeNotes, MessageSeed, Messages, inline},
};

use crate::{
    frames::{Array, Batch, Body, Content, Message, Record},
    payload::{PIECE_BYTES, Payload, Span},
    summary::{RecordKind, RecordSummary},
    values,
};

/// The size into which Flower cuts arrays.
const CHUNK_BYTES: u64 = 5 << 20;
/// More would wait for memory.
const MOST_HASHERS: u64 = 8;

/// The body of an array's object.
#[derive(Serialize, Deserialize)]
pub(crate) struct ArrayBody {
    pub dtype: String,
    pub shape: Vec<i64>,
    pub stype: String,
    /// Places among the object's children.
    pub arraychunk_ids: Vec<usize>,
}

enum Object {
    Whole(Bytes),
    /// A piece of an array, which stays in the payload until it is sent.
    Chunk(Span),
}

pub(crate) fn chunk_head(len: u64) -> String {
    format!("ArrayChunk  {len}\0")
}

/// Blocks.
pub(crate) fn chunk_id(payload: &Payload, span: Span) -> io::Result<Digest> {
    let mut hasher = Hasher::default();
    hasher.update(chunk_head(span.1).as_bytes());
    payload.each_piece(span, |piece| {
        hasher.update(piece);
        Ok(())
    })?;
    Ok(hasher.finish())
}

/// Hashes on several cores. Many messages may have the same array, which is hashed once.
fn chunk_ids(contents: &[Content], payload: &Payload) -> io::Result<HashMap<Span, Digest>> {
    let mut chunks = IndexSet::new();
    for (_, record) in contents.iter().flatten() {
        let Record::Arrays(arrays) = record else { continue };
        for &span in arrays.iter().flat_map(|(_, array)| &array.data) {
            payload.check(span)?;
            chunks.extend(span.pieces(CHUNK_BYTES));
        }
    }
    let hashers = match chunks.iter().map(|span| span.1).sum::<u64>().div_ceil(CHUNK_BYTES) {
        ..2 => 1,
        enough => enough.min(thread::available_parallelism().map_or(1, |n| n.get() as u64)),
    };
    let (left, ids) = (Mutex::new(chunks.into_iter()), Mutex::new(Vec::new()));
    let hash = || {
        for span in iter::from_fn(|| left.lock().next()) {
            let id = chunk_id(payload, span).map(|id| (span, id));
            ids.lock().push(id);
        }
    };
    thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        (1..hashers.min(MOST_HASHERS))
            .for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, hash)));
        hash();
    });
    ids.into_inner().into_iter().collect()
}

/// Equal for messages with equal arrays, and empty for one that has none.
pub(crate) fn arrays_id(message: &ObjectTree) -> String {
    let records = message.children.iter().flat_map(|content| &content.children);
    let arrays = records.filter(|record| !record.children.is_empty());
    arrays.map(|record| &*record.object_id).collect()
}

pub struct Packed {
    envelopes: Vec<Bytes>,
    trees: Vec<ObjectTree>,
    objects: HashMap<Digest, Object>,
    hashed: HashMap<Span, Digest>,
    pub(crate) payload: Payload,
    /// Of all its contents.
    pub records: Vec<RecordSummary>,
}

impl Packed {
    /// Blocks.
    pub fn new(batch: Batch, payload: Payload) -> anyhow::Result<Self> {
        let (envelopes, trees, objects, records) = Default::default();
        let hashed = chunk_ids(&batch.contents, &payload)?;
        let mut packed = Self { envelopes, trees, objects, hashed, payload, records };
        let contents = batch.contents.into_iter().map(|content| packed.add_content(content));
        let contents = contents.collect::<anyhow::Result<Vec<_>>>()?;
        batch
            .messages
            .into_iter()
            .try_for_each(|message| packed.add_message(message, &contents))?;
        Ok(packed)
    }

    /// A message's id is the hash of its root object.
    pub fn message_ids(&self) -> Vec<String> {
        self.trees.iter().map(|tree| tree.object_id.clone()).collect()
    }

    /// All that the server learns from it. Equal arrays count as often as they occur.
    pub fn size(&self) -> u64 {
        let whole = self.objects.values().filter_map(|object| match object {
            Object::Whole(bytes) => Some(bytes),
            Object::Chunk(_) => None,
        });
        let arrays = self.records.iter().filter(|record| record.kind == RecordKind::Arrays);
        let around = whole.chain(&self.envelopes).map(|bytes| bytes.len() as u64);
        around.chain(arrays.map(|record| record.size)).sum()
    }

    pub fn arrays_ids(&self) -> Vec<String> {
        self.trees.iter().map(arrays_id).collect()
    }

    fn get(&self, id: &str) -> Option<&Object> {
        self.objects.get(&<Digest as hex::FromHex>::from_hex(id).ok()?)
    }

    pub(crate) fn chunk(&self, id: &str) -> Option<Span> {
        if let Object::Chunk(span) = self.get(id)? { Some(*span) } else { None }
    }

    /// The envelopes, with the objects that travel with them.
    pub fn messages(&self) -> io::Result<Messages> {
        let sizes = self.objects.values().map(|object| match object {
            Object::Whole(bytes) => (object, bytes.len() as u64),
            Object::Chunk(span) => (object, chunk_head(span.1).len() as u64 + span.1),
        });
        let objects = inline(sizes).into_iter().map(|object| self.read(object));
        let objects = objects.collect::<io::Result<_>>()?;
        Ok(Messages { envelopes: self.envelopes.clone(), trees: self.trees.clone(), objects })
    }

    /// An object's size, and its bytes in pieces that are read only when they are asked for.
    pub(crate) fn pieces(
        self: &Arc<Self>,
        id: &str,
    ) -> Option<(u64, impl Iterator<Item = io::Result<Bytes>> + use<>)> {
        let (start, rest) = match *self.get(id)? {
            Object::Whole(ref bytes) => (bytes.clone(), Span(0, 0)),
            Object::Chunk(span) => (chunk_head(span.1).into(), span),
        };
        let (size, packed) = (start.len() as u64 + rest.1, self.clone());
        let read = move |span| packed.payload.read_after(&[], span).map(Bytes::from);
        Some((size, [Ok(start)].into_iter().chain(rest.pieces(PIECE_BYTES).map(read))))
    }

    fn read(&self, object: &Object) -> io::Result<Bytes> {
        match *object {
            Object::Whole(ref bytes) => Ok(bytes.clone()),
            Object::Chunk(span) => {
                self.payload.read_after(chunk_head(span.1).as_bytes(), span).map(Bytes::from)
            }
        }
    }

    fn add_message(&mut self, message: Message, contents: &[ObjectTree]) -> anyhow::Result<()> {
        let (children, error) = match message.body {
            Body::Content(place) => {
                (vec![contents.get(place).context("a message has no content")?.clone()], None)
            }
            Body::Error(code, reason) => (Vec::new(), Some(flower::Error { code, reason })),
        };
        let metadata = flower::Metadata { message_id: String::new(), ..message.metadata.into() };
        let root = flower::Message { metadata: Some(metadata.clone()), content: None, error };
        let tree = self.add("Message", children, &root.encode_to_vec())?;
        let envelope = flower::Message {
            metadata: Some(flower::Metadata { message_id: tree.object_id.clone(), ..metadata }),
            content: root.error.is_none().then(Bytes::new),
            ..root
        };
        let seed = message.seed.map(|(run, number)| MessageSeed { run, number });
        let notes = EnvelopeNotes { state: message.note, seed }.encode_to_vec();
        self.envelopes.push([envelope.encode_to_vec(), notes].concat().into());
        self.trees.push(tree);
        Ok(())
    }

    fn add_content(&mut self, content: Content) -> anyhow::Result<ObjectTree> {
        self.add_map("RecordDict", content, |packed, name, record| {
            let (object, kind, values) = match record {
                Record::Arrays(arrays) => {
                    let chunks = |span: Span| {
                        span.pieces(CHUNK_BYTES).map(|it| packed.hashed[&it]).collect()
                    };
                    packed.records.push(RecordSummary::of_arrays(name, &arrays, chunks));
                    return packed
                        .add_map("ArrayRecord", arrays, |packed, _, it| packed.add_array(it));
                }
                Record::Metrics(values) => ("MetricRecord", RecordKind::Metrics, values),
                Record::Config(values) => ("ConfigRecord", RecordKind::Config, values),
            };
            let body = values::encode(values, &packed.payload)?;
            let tree = packed.add(object, Vec::new(), &body)?;
            packed.records.push(RecordSummary::of_values(name, kind, &tree.object_id, &body));
            Ok(tree)
        })
    }

    /// Its body maps each key to the id of a child. Equal values are one child.
    fn add_map<T>(
        &mut self,
        kind: &str,
        entries: Vec<(String, T)>,
        add_value: impl Fn(&mut Self, &str, T) -> anyhow::Result<ObjectTree>,
    ) -> anyhow::Result<ObjectTree> {
        let (mut ids, mut children) = (IndexMap::new(), IndexMap::new());
        for (key, value) in entries {
            let child = add_value(self, &key, value)?;
            ids.insert(key, child.object_id.clone());
            children.insert(child.object_id.clone(), child);
        }
        self.add(kind, children.into_values().collect(), &serde_json::to_vec(&ids)?)
    }

    fn add_array(
        &mut self,
        Array { dtype, shape, stype, data }: Array,
    ) -> anyhow::Result<ObjectTree> {
        let (mut chunks, mut arraychunk_ids) = (IndexSet::new(), Vec::new());
        for span in data.into_iter().flat_map(|span| span.pieces(CHUNK_BYTES)) {
            self.objects.insert(self.hashed[&span], Object::Chunk(span));
            arraychunk_ids.push(chunks.insert_full(self.hashed[&span]).0);
        }
        let leaf = |id| ObjectTree { object_id: hex::encode(id), children: Vec::new() };
        let body = serde_json::to_vec(&ArrayBody { dtype, shape, stype, arraychunk_ids })?;
        self.add("Array", chunks.into_iter().map(leaf).collect(), &body)
    }

    fn add(
        &mut self,
        kind: &str,
        children: Vec<ObjectTree>,
        body: &[u8],
    ) -> anyhow::Result<ObjectTree> {
        let ids = children.iter().map(|child| hex::FromHex::from_hex(&child.object_id));
        let bytes = object::encode(kind, &ids.collect::<Result<Vec<Digest>, _>>()?, body);
        let id = object::digest(&bytes);
        self.objects.insert(id, Object::Whole(bytes));
        Ok(ObjectTree { object_id: hex::encode(id), children })
    }
}
