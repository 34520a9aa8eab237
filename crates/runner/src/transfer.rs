//! Moves the objects that did not travel with their envelopes.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message as _;
use tokio::{sync::Semaphore, task::spawn_blocking};
use tonic::Status;
use umbel_wire::{
    flower::{
        self, Node, ObjectTree, PullObjectRequest, PullObjectResponse, PushObjectRequest,
        PushObjectResponse, object::digest,
    },
    umbel::runner::Messages,
};

use crate::{
    frames::Batch,
    link::{Link, Rpc},
    pack::Packed,
    payload::Payload,
    unpack::Unpacker,
};

/// An object is in memory while it moves, and one that Flower made can have 20 MiB.
const AT_ONCE: usize = 3;
/// For all transfers of this process together.
static TURNS: Semaphore = Semaphore::const_new(AT_ONCE);

/// Flower's calls for objects, in one of its APIs.
pub struct ObjectCalls {
    push: Rpc<PushObjectRequest, PushObjectResponse>,
    pull: Rpc<PullObjectRequest, PullObjectResponse>,
}

pub const FLEET: ObjectCalls = ObjectCalls {
    push: Rpc::large("/flwr.proto.Fleet/PushObject"),
    pull: Rpc::large("/flwr.proto.Fleet/PullObject"),
};

pub const RUNTIME: ObjectCalls = ObjectCalls {
    push: Rpc::large("/flwr.proto.Runtime/PushObject"),
    pull: Rpc::large("/flwr.proto.Runtime/PullObject"),
};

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
    tree: ObjectTree,
    /// The objects that came with its envelope and others, by id.
    inline: Arc<HashMap<String, Bytes>>,
}

impl Announced {
    pub fn all(Messages { envelopes, trees, objects }: Messages) -> anyhow::Result<Vec<Self>> {
        let by_id = objects.into_iter().map(|bytes| (hex::encode(digest(&bytes)), bytes));
        let inline = Arc::new(by_id.collect::<HashMap<_, _>>());
        let all = envelopes.into_iter().zip(trees).map(|(envelope, tree)| {
            let metadata = flower::Message::decode(envelope)?.metadata;
            let metadata = metadata.context("an envelope has no metadata")?;
            Ok(Self { metadata, tree, inline: inline.clone() })
        });
        all.collect()
    }

    fn object_ids(&self) -> BTreeSet<String> {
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
    fn node(self) -> Option<Node> {
        Some(Node { node_id: self.node_id })
    }

    pub async fn upload(self, packed: &Arc<Packed>, ids: Vec<String>) -> Result<(), TransferError> {
        let upload = |object_id: String| async move {
            let _turn = TURNS.acquire().await;
            let (packed, id) = (packed.clone(), object_id.clone());
            let object_content = blocking(move || packed.object(&id)).await?;
            let request = PushObjectRequest {
                node: self.node(),
                run_id: self.run_id,
                object_id,
                object_content,
            };
            // An object that is not stored is one that no message waits for any more.
            self.link.call(&self.calls.push, request).await?;
            Ok(())
        };
        stream::iter(ids).map(Ok).try_for_each_concurrent(AT_ONCE, upload).await
    }

    pub async fn download(self, message: &Announced) -> Result<(Batch, Payload), TransferError> {
        let unpacker = Arc::new(Unpacker::new().map_err(anyhow::Error::from)?);
        let mut missing = Vec::new();
        for id in message.object_ids() {
            match message.inline.get(&id) {
                Some(bytes) => unpacker.add(id, bytes.clone())?,
                None => missing.push(id),
            }
        }
        let download = |id| self.download_object(id, unpacker.clone());
        stream::iter(missing).map(Ok).try_for_each_concurrent(AT_ONCE, download).await?;
        let unpacker = Arc::into_inner(unpacker).expect("every download has ended");
        Ok(unpacker.finish(&message.tree.object_id)?)
    }

    async fn download_object(
        self,
        id: String,
        unpacker: Arc<Unpacker>,
    ) -> Result<(), TransferError> {
        let _turn = TURNS.acquire().await;
        let request =
            PullObjectRequest { node: self.node(), run_id: self.run_id, object_id: id.clone() };
        let answer = self.link.call(&self.calls.pull, request).await?;
        if !answer.object_available {
            return Err(anyhow!("the server no longer has its object {id}").into());
        }
        let add = move || {
            let bytes = answer.object_content;
            ensure!(hex::encode(digest(&bytes)) == id, "its object {id} came with another hash");
            unpacker.add(id, bytes)
        };
        Ok(blocking(add).await?)
    }
}
