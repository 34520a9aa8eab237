//! Turns objects back into their message, or into several messages that share a payload.

use std::{collections::HashMap, io};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use indexmap::IndexMap;
use parking_lot::Mutex;
use prost::Message as _;
use umbel_wire::flower::{self, object::Head};

use crate::{
    frames::{Array, Batch, Body, Content, Message, Record},
    pack::{ArrayBody, chunk_id},
    payload::{Payload, Span},
    summary::{RecordKind, RecordSummary},
    values,
};

/// About what it takes to know of an object.
const ENTRY_BYTES: u64 = 1024;

#[derive(Clone)]
enum Object {
    /// A piece of an array, which went straight into the payload.
    Chunk(Span),
    Other {
        kind: String,
        children: Vec<String>,
        body: Bytes,
    },
}

pub struct Unpacker {
    objects: Mutex<HashMap<String, Object>>,
    pub(crate) payload: Payload,
}

impl Unpacker {
    pub fn new() -> io::Result<Self> {
        Payload::new().map(Self::with)
    }

    pub(crate) fn with(payload: Payload) -> Self {
        Self { objects: Mutex::default(), payload }
    }

    /// Takes an object whose hash has been checked.
    pub fn add(&self, id: String, bytes: Bytes) -> anyhow::Result<()> {
        let head = Head::parse(&bytes, bytes.len() as u64)?;
        let kind = bytes.split(|&byte| byte == b' ').next().unwrap_or_default();
        let object = match str::from_utf8(kind)? {
            "ArrayChunk" => Object::Chunk(self.payload.append(&bytes[head.len..])?),
            kind => Object::Other {
                kind: kind.to_owned(),
                children: head.children.iter().map(hex::encode).collect(),
                body: bytes.slice(head.len..),
            },
        };
        self.objects.lock().insert(id, object);
        Ok(())
    }

    /// Takes a chunk whose body is in the payload already, if it has that hash there. Blocks.
    pub(crate) fn add_chunk(&self, id: &str, body: Span) -> anyhow::Result<()> {
        let hash = hex::encode(chunk_id(&self.payload, body)?);
        ensure!(hash == id, "its object {id} came with another hash");
        self.objects.lock().insert(hash, Object::Chunk(body));
        Ok(())
    }

    /// Blocks.
    pub(crate) fn copy_chunk(&self, id: &str, from: &Payload, body: Span) -> anyhow::Result<()> {
        self.add_chunk(id, self.payload.copy(from, body)?)
    }

    /// Blocks.
    pub(crate) fn copy(&self, id: &str, from: &Self) -> anyhow::Result<()> {
        match from.get(id)? {
            Object::Chunk(body) => return self.copy_chunk(id, &from.payload, body),
            other => self.objects.lock().insert(id.to_owned(), other),
        };
        Ok(())
    }

    pub(crate) fn has(&self, id: &str) -> bool {
        self.objects.lock().contains_key(id)
    }

    /// About how much of its memory the objects that are `wanted` take, from 0 to 1.
    pub(crate) fn share_of(&self, wanted: impl Fn(&str) -> bool) -> f64 {
        let (mut part, mut all) = (0, self.payload.len());
        for (id, object) in &*self.objects.lock() {
            let (in_payload, beside) = match object {
                Object::Chunk(span) => (span.1, ENTRY_BYTES),
                Object::Other { body, .. } => (0, ENTRY_BYTES + body.len() as u64),
            };
            part += if wanted(id) { in_payload + beside } else { 0 };
            all += beside;
        }
        part as f64 / all.max(1) as f64
    }

    pub fn finish(self, root: &str) -> anyhow::Result<(Batch, Payload)> {
        Ok((self.message(root)?, self.payload))
    }

    pub(crate) fn message(&self, root: &str) -> anyhow::Result<Batch> {
        let (children, body) = self.expect(root, "Message")?;
        // As with Flower, the app sees the metadata in the object, and not that of the envelope.
        let flower::Message { metadata, error, .. } = flower::Message::decode(body)?;
        let metadata = metadata.context("it has no metadata")?;
        let metadata = flower::Metadata { message_id: root.to_owned(), ..metadata }.into();
        let (contents, body) = match (error, children.first()) {
            (Some(error), _) => (Vec::new(), Body::Error(error.code, error.reason)),
            (None, Some(content)) => (vec![self.content(content)?], Body::Content(0)),
            (None, None) => bail!("it has neither content nor an error"),
        };
        Ok(Batch { contents, messages: vec![Message::new(metadata, body)] })
    }

    /// `batch` is the message with this root.
    pub(crate) fn summaries(
        &self,
        root: &str,
        batch: &Batch,
    ) -> anyhow::Result<Vec<RecordSummary>> {
        let Some(records) = batch.contents.first() else { return Ok(Vec::new()) };
        let content = self.expect(root, "Message")?.0.swap_remove(0);
        let ids = self.map(&self.expect(&content, "RecordDict")?.1, |_, id| Ok(id.to_owned()))?;
        let chunk = |(id, object): (&String, &Object)| match object {
            Object::Chunk(span) => Some((*span, hex::FromHex::from_hex(id).ok()?)),
            Object::Other { .. } => None,
        };
        let chunks: HashMap<_, _> = self.objects.lock().iter().filter_map(chunk).collect();
        let summaries = ids.iter().zip(records).map(|((name, id), (_, record))| {
            let Object::Other { body, .. } = self.get(id)? else { bail!("{id} is no record") };
            Ok(match record {
                Record::Arrays(arrays) => {
                    RecordSummary::of_arrays(name, arrays, |span| vec![chunks[&span]])
                }
                Record::Metrics(_) => {
                    RecordSummary::of_values(name, RecordKind::Metrics, id, &body)
                }
                Record::Config(_) => RecordSummary::of_values(name, RecordKind::Config, id, &body),
            })
        });
        summaries.collect()
    }

    fn get(&self, id: &str) -> anyhow::Result<Object> {
        self.objects
            .lock()
            .get(id)
            .cloned()
            .with_context(|| format!("object {id:.64} is not in its tree"))
    }

    /// The children and the body of an object of this type.
    fn expect(&self, id: &str, wanted: &str) -> anyhow::Result<(Vec<String>, Bytes)> {
        match self.get(id)? {
            Object::Other { kind, children, body } if kind == wanted => Ok((children, body)),
            _ => bail!("object {id} is no {wanted}"),
        }
    }

    fn map<T>(
        &self,
        body: &[u8],
        read: impl Fn(&Self, &str) -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<(String, T)>> {
        let ids: IndexMap<String, String> = serde_json::from_slice(body)?;
        ids.into_iter().map(|(key, id)| Ok((key, read(self, &id)?))).collect()
    }

    fn content(&self, id: &str) -> anyhow::Result<Content> {
        self.map(&self.expect(id, "RecordDict")?.1, Self::record)
    }

    fn record(&self, id: &str) -> anyhow::Result<Record> {
        let Object::Other { kind, body, .. } = self.get(id)? else { bail!("{id} is no record") };
        Ok(match &*kind {
            "ArrayRecord" => Record::Arrays(self.map(&body, Self::array)?),
            "MetricRecord" => Record::Metrics(values::decode(body, &self.payload)?),
            "ConfigRecord" => Record::Config(values::decode(body, &self.payload)?),
            _ => bail!("object {id} is a record of the unknown type {kind:.40}"),
        })
    }

    fn array(&self, id: &str) -> anyhow::Result<Array> {
        let (children, body) = self.expect(id, "Array")?;
        let ArrayBody { dtype, shape, stype, arraychunk_ids } = serde_json::from_slice(&body)?;
        let chunks = arraychunk_ids.into_iter().map(|place| {
            ensure!(place < children.len(), "array {id} names a chunk that it does not have");
            match self.get(&children[place])? {
                Object::Chunk(span) => Ok(span),
                Object::Other { .. } => bail!("a child of array {id} is no ArrayChunk"),
            }
        });
        Ok(Array { dtype, shape, stype, data: chunks.collect::<anyhow::Result<_>>()? })
    }
}
