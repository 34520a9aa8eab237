//! Messages in Flower's object format, kept so that their receiver can compare every byte.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message as _;
use rand::RngCore;
use umbel_wire::flower::{
    Metadata, ObjectTree,
    object::{
        Digest, Hasher, {self},
    },
    {self},
};

const TAG_BYTES: usize = 32;

pub struct Object {
    digest: Digest,
    pub id: String,
    pub pieces: Vec<Bytes>,
    children: Vec<Arc<Object>>,
}

impl Object {
    fn new(kind: &str, children: Vec<Arc<Self>>, body: &[u8]) -> Arc<Self> {
        let digests: Vec<_> = children.iter().map(|child| child.digest).collect();
        let content = object::encode(kind, &digests, body);
        let digest = object::digest(&content);
        Arc::new(Self { digest, id: hex::encode(digest), pieces: vec![content], children })
    }

    /// A record that holds `child` under one name.
    fn record(kind: &str, child: Arc<Self>) -> Arc<Self> {
        let body = serde_json::json!({ "data": child.id }).to_string();
        Self::new(kind, vec![child], body.as_bytes())
    }

    pub fn len(&self) -> usize {
        self.pieces.iter().map(Bytes::len).sum()
    }

    pub fn tree(&self) -> ObjectTree {
        let children = self.children.iter().map(|child| child.tree()).collect();
        ObjectTree { object_id: self.id.clone(), children }
    }

    /// Its descendants and then itself.
    pub fn all(self: &Arc<Self>) -> Vec<Arc<Self>> {
        self.children.iter().flat_map(Self::all).chain([self.clone()]).collect()
    }
}

/// Chunks that differ only in their last bytes, so that gigabytes of them cost the generator
/// neither memory nor hashing. To the server they are as different as any.
#[derive(Clone)]
pub struct Chunks {
    count: usize,
    start: Bytes,
    hashed_start: Hasher,
}

impl Chunks {
    pub fn new(model_bytes: usize, chunk_bytes: usize) -> Self {
        let count = model_bytes.div_ceil(chunk_bytes).max(1);
        let mut body = vec![0; (model_bytes / count).max(TAG_BYTES)];
        rand::rng().fill_bytes(&mut body);
        let chunk = object::encode("ArrayChunk", &[], &body);
        let start = chunk.slice(..chunk.len() - TAG_BYTES);
        let mut hashed_start = Hasher::default();
        hashed_start.update(&start);
        Self { count, start, hashed_start }
    }

    fn fresh(&self) -> Arc<Object> {
        let tag: [u8; TAG_BYTES] = rand::random();
        let mut hasher = self.hashed_start.clone();
        hasher.update(&tag);
        let digest = hasher.finish();
        let pieces = vec![self.start.clone(), Bytes::copy_from_slice(&tag)];
        Arc::new(Object { digest, id: hex::encode(digest), pieces, children: Vec::new() })
    }
}

/// What messages carry.
#[derive(Clone)]
pub enum Shape {
    /// One config record, which makes three objects per message.
    Small,
    Model(Chunks),
}

impl Shape {
    /// Content that shares no object with any other.
    pub fn fresh(&self) -> Arc<Object> {
        let record = match self {
            Self::Small => {
                let value =
                    flower::config_record::Value { sint64: Some(rand::random()), uint64: None };
                let item = flower::config_record::Item { key: "nonce".into(), value: Some(value) };
                let body = flower::ConfigRecord { items: vec![item] }.encode_to_vec();
                Object::new("ConfigRecord", Vec::new(), &body)
            }
            Self::Model(chunks) => {
                let order: Vec<_> = (0..chunks.count).collect();
                let body = serde_json::json!({ "stype": "raw", "arraychunk_ids": order });
                let chunks = order.iter().map(|_| chunks.fresh()).collect();
                let array = Object::new("Array", chunks, body.to_string().as_bytes());
                Object::record("ArrayRecord", array)
            }
        };
        Object::record("RecordDict", record)
    }
}

pub struct Payload {
    /// With the message id filled in.
    pub metadata: Metadata,
    pub root: Arc<Object>,
}

impl Payload {
    pub fn envelope(&self) -> Bytes {
        let metadata = Some(self.metadata.clone());
        let envelope = flower::Message { metadata, content: Some(Bytes::new()), error: None };
        envelope.encode_to_vec().into()
    }
}

/// The messages that have been sent and not yet received.
#[derive(Default)]
pub struct Ledger(Mutex<HashMap<String, Arc<Payload>>>);

impl Ledger {
    /// Makes a message, and notes it as on its way.
    pub fn write(&self, mut metadata: Metadata, content: Arc<Object>) -> Arc<Payload> {
        metadata.created_at = chrono::Utc::now().timestamp_micros() as f64 / 1e6;
        metadata.message_type = "train".into();
        let body = flower::Message { metadata: Some(metadata.clone()), content: None, error: None };
        let root = Object::new("Message", vec![content], &body.encode_to_vec());
        metadata.message_id = root.id.clone();
        let payload = Arc::new(Payload { metadata, root });
        self.0.lock().insert(payload.root.id.clone(), payload.clone());
        payload
    }

    /// The message that was sent as `envelope` and `tree`. Each can be claimed once.
    pub fn claim(&self, receiver: u64, envelope: Bytes, tree: &ObjectTree) -> Result<Arc<Payload>> {
        let envelope = flower::Message::decode(envelope).context("an envelope is malformed")?;
        ensure!(envelope.error.is_none(), "an error reply arrived: {:?}", envelope.error);
        let metadata = envelope.metadata.context("an envelope has no metadata")?;
        let id = &metadata.message_id;
        let sent = self.0.lock().remove(id);
        let sent = sent.with_context(|| format!("message {id} came twice, or was never sent"))?;
        ensure!(metadata == sent.metadata, "{:?} arrived as {metadata:?}", sent.metadata);
        ensure!(metadata.dst_node_id == receiver, "message {id} went to the wrong node");
        ensure!(*tree == sent.root.tree(), "message {id} arrived with another object tree");
        Ok(sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_made_of_valid_and_distinct_objects() {
        let objects = Shape::Model(Chunks::new(1000, 300)).fresh().all();
        let mut ids = std::collections::HashSet::new();
        for object in &objects {
            let content = object.pieces.concat();
            object::Head::parse(&content, content.len() as u64).unwrap();
            assert_eq!(hex::encode(object::digest(&content)), object.id);
            ids.insert(&object.id);
        }
        assert_eq!(ids.len(), 4 + 3);
    }

    #[test]
    fn a_message_is_claimed_once_and_only_by_its_addressee() {
        let ledger = Ledger::default();
        let send = || {
            ledger.write(Metadata { dst_node_id: 7, ..Default::default() }, Shape::Small.fresh())
        };
        let claim = |node, sent: &Payload| {
            ledger
                .claim(node, sent.envelope(), &sent.root.tree())
                .map(drop)
                .map_err(|e| e.to_string())
        };
        let sent = send();
        assert_eq!(claim(7, &sent), Ok(()));
        assert!(claim(7, &sent).unwrap_err().contains("twice"));
        assert!(claim(8, &send()).unwrap_err().contains("wrong node"));
    }
}
