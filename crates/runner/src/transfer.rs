//! Moves the objects that did not travel with their envelopes.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::Context;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::{
    Message as _,
    encoding::{self, WireType},
};
use tokio::task::spawn_blocking;
use tonic::Status;
use umbel_wire::{
    Fault,
    flower::{self, Node, ObjectTree, PullObjectRequest, PushObjectRequest, object::digest},
    umbel::runner::{EnvelopeNotes, Messages, StateNote},
};

use crate::{
    frames::Batch,
    link::{Link, until_answered},
    pack::{self, Packed},
    payload::{Payload, Span},
    receive::Receiver,
    spool::Spool,
    unpack::Unpacker,
};

/// Enough to keep a long line busy while the server commits an object.
const AT_ONCE: usize = 4;
/// A field number of `PushObjectRequest`.
const CONTENT_FIELD: u32 = 4;

/// The paths of Flower's calls for objects, in one of its APIs.
pub struct ObjectCalls {
    pub push: &'static str,
    pub pull: &'static str,
}

pub const FLEET: ObjectCalls =
    ObjectCalls { push: "/flwr.proto.Fleet/PushObject", pull: "/flwr.proto.Fleet/PullObject" };
pub const RUNTIME: ObjectCalls =
    ObjectCalls { push: "/flwr.proto.Runtime/PushObject", pull: "/flwr.proto.Runtime/PullObject" };

#[derive(Debug)]
pub enum TransferError {
    Refused(Status),
    /// The message is damaged, or this host has no room for it.
    Unusable(anyhow::Error),
}

impl From<Status> for TransferError {
    fn from(status: Status) -> Self {
        Self::Refused(status)
    }
}

impl From<anyhow::Error> for TransferError {
    fn from(error: anyhow::Error) -> Self {
        Self::Unusable(error)
    }
}

/// A message as the server has announced it.
pub struct Announced {
    pub metadata: flower::Metadata,
    pub note: Option<StateNote>,
    seed: Option<(String, u64)>,
    pub(crate) tree: ObjectTree,
    /// The objects that came with its envelope and others, by id.
    pub(crate) inline: Arc<HashMap<String, Bytes>>,
}

impl Announced {
    pub fn all(Messages { envelopes, trees, objects }: Messages) -> anyhow::Result<Vec<Self>> {
        let by_id = objects.into_iter().map(|bytes| (hex::encode(digest(&bytes)), bytes));
        let inline = Arc::new(by_id.collect::<HashMap<_, _>>());
        let all = envelopes.into_iter().zip(trees).map(|(envelope, tree)| {
            let notes = EnvelopeNotes::decode(envelope.clone()).unwrap_or_default();
            let (note, seed) = (notes.state, notes.seed.map(|seed| (seed.run, seed.number)));
            let metadata = flower::Message::decode(envelope)?.metadata;
            let metadata = metadata.context("an envelope has no metadata")?;
            Ok(Self { metadata, note, seed, tree, inline: inline.clone() })
        });
        all.collect()
    }

    /// Adds to the downloaded message what only its envelope and its tree say.
    pub fn annotate(&self, mut batch: Batch) -> Batch {
        let id = pack::arrays_id(&self.tree);
        for message in &mut batch.messages {
            (message.arrays_id, message.seed) = (id.clone(), self.seed.clone());
        }
        batch.with_note(self.note.clone())
    }

    /// Whether some of its objects did not come with its envelope.
    pub(crate) fn is_large(&self) -> bool {
        self.object_ids().iter().any(|id| !self.inline.contains_key(id))
    }

    pub(crate) fn object_ids(&self) -> BTreeSet<String> {
        let (mut ids, mut unseen) = (BTreeSet::new(), vec![&self.tree]);
        while let Some(tree) = unseen.pop() {
            ids.insert(tree.object_id.clone());
            unseen.extend(&tree.children);
        }
        ids
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    spawn_blocking(work).await?
}

/// Hashes a batch, and returns it with the part that goes into the first call.
pub async fn pack(batch: Batch, payload: Payload) -> anyhow::Result<(Messages, Arc<Packed>)> {
    blocking(move || {
        let packed = Packed::new(batch, payload)?;
        Ok((packed.messages()?, Arc::new(packed)))
    })
    .await
}

/// The transfers of one node or ServerApp, for one run.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub link: &'a Link,
    pub calls: &'a ObjectCalls,
    pub node_id: u64,
    pub run_id: u64,
}

impl Transfer<'_> {
    pub fn node(self) -> Option<Node> {
        Some(Node { node_id: self.node_id })
    }

    pub async fn upload(self, packed: &Arc<Packed>, ids: Vec<String>) -> Result<(), TransferError> {
        let upload =
            |id: String| async move { until_answered(|| self.upload_once(packed, &id)).await };
        Ok(stream::iter(ids).map(Ok).try_for_each_concurrent(AT_ONCE, upload).await?)
    }

    /// The answer does not matter: an object that is not stored is one that no message waits for.
    async fn upload_once(self, packed: &Arc<Packed>, id: &str) -> Result<(), Status> {
        let (size, pieces) = (packed.pieces(id)).ok_or_else(|| {
            Status::not_found(format!("the server asks for an unknown object {id:.64}"))
        })?;
        let (node, run_id, object_id) = (self.node(), self.run_id, id.to_owned());
        let mut start =
            PushObjectRequest { node, run_id, object_id, ..Default::default() }.encode_to_vec();
        encoding::encode_key(CONTENT_FIELD, WireType::LengthDelimited, &mut start);
        encoding::encode_varint(size, &mut start);
        let size = u32::try_from(start.len() as u64 + size)
            .map_err(|_| Status::invalid_argument(format!("a config record has {size} bytes")))?;
        let pieces = [Ok(start.into())].into_iter().chain(pieces);
        let message = stream::iter(pieces).map_err(Fault::unavailable);
        self.link.stream_once(self.calls.push, size, message, drop).await
    }

    pub async fn download(
        self,
        message: &Announced,
        spare: Option<Payload>,
    ) -> Result<(Batch, Payload), TransferError> {
        let payload = Payload::reusing(spare).map_err(anyhow::Error::from)?;
        let unpacker = Arc::new(Unpacker::with(payload));
        self.gather(message, &unpacker, None).await?;
        let unpacker = Arc::into_inner(unpacker).expect("each chunk has been checked");
        Ok(unpacker.finish(&message.tree.object_id)?)
    }

    /// Adds what `unpacker` lacks of the message. A chunk is hashed and spooled on another thread,
    /// while the next ones arrive.
    pub(crate) async fn gather(
        self,
        message: &Announced,
        unpacker: &Arc<Unpacker>,
        spool: Option<&Arc<Spool>>,
    ) -> Result<(), TransferError> {
        let mut missing = Vec::new();
        for id in message.object_ids().into_iter().filter(|id| !unpacker.has(id)) {
            match message.inline.get(&id) {
                Some(bytes) => unpacker.add(id, bytes.clone())?,
                None => missing.push(id),
            }
        }
        let check = |(id, body): (String, Option<Span>)| async move {
            let Some(body) = body else { return Ok(()) };
            let (unpacker, spool) = (unpacker.clone(), spool.cloned());
            let check = move || {
                unpacker.add_chunk(&id, body)?;
                spool.inspect(|spool| spool.keep_chunk(&id, &unpacker.payload, body));
                Ok(())
            };
            Ok(blocking(check).await?)
        };
        let downloads = stream::iter(missing).map(|id| self.download_object(id, unpacker));
        downloads.buffer_unordered(AT_ONCE).try_for_each_concurrent(2 * AT_ONCE, check).await
    }

    async fn download_object(
        self,
        id: String,
        unpacker: &Unpacker,
    ) -> Result<(String, Option<Span>), TransferError> {
        let request =
            PullObjectRequest { node: self.node(), run_id: self.run_id, object_id: id.clone() };
        let request = Bytes::from(request.encode_to_vec());
        let attempt = || async {
            let (mut receiver, message) =
                (Receiver::new(unpacker), stream::iter([Ok(request.clone())]));
            let take = |piece: Bytes| receiver.take(&piece);
            self.link.stream_once(self.calls.pull, request.len() as u32, message, take).await?;
            Ok(receiver)
        };
        let body = until_answered(attempt).await?.finish(&id)?;
        Ok((id, body))
    }
}
