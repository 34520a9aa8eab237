//! Moving objects, which nodes and ServerApps do alike.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint},
};
use umbel_wire::flower::{
    ConfirmMessageReceivedRequest, Empty, Node, PullObjectRequest, PullObjectResponse,
    PushObjectRequest, PushObjectResponse,
};

use crate::{
    channel::{Channel, Failure, Sending, retrying},
    payload::{Object, Payload},
    rpc::{Api, PushObjectEnd, Rpc},
};

/// How many objects a stock client on two cores moves at a time.
pub const WORKERS: usize = 2;

/// Below this, an object goes out in one piece with the rest of its request.
const COPIED_BYTES: usize = 64 << 10;

/// What the server asked for when messages were announced.
pub struct Wanted {
    pub objects: Vec<String>,
    pub session_id: String,
}

pub trait Peer: Sized {
    const API: Api;

    fn id(&self) -> u64;
    fn channel(&self) -> &Channel;
    fn headers(&self) -> HeaderMap;

    fn node(&self) -> Option<Node> {
        Some(Node { node_id: self.id() })
    }

    async fn call<Res: Message + Default>(
        &self,
        name: &'static str,
        request: &impl Message,
    ) -> Result<Res> {
        self.channel().call(Rpc(Self::API, name), || self.headers(), request).await
    }

    async fn upload(&self, run: u64, payloads: &[Arc<Payload>], wanted: Wanted) -> Result<()> {
        let mut missing: HashSet<_> = wanted.objects.into_iter().collect();
        let mut objects = Vec::new();
        for payload in payloads {
            objects.extend(payload.root.all().into_iter().filter(|o| missing.remove(&o.id)));
        }
        ensure!(missing.is_empty(), "the server wants objects that nobody announced: {missing:?}");
        let rpc = Rpc(Self::API, "PushObject");
        let session_id = &wanted.session_id;
        in_parallel(objects, |object| async move {
            let request = push_request(self.id(), run, &object, session_id);
            let answer: PushObjectResponse =
                retrying(rpc, || self.channel().try_call(rpc, self.headers(), &request)).await?;
            ensure!(answer.stored, "the server did not store object {}", object.id);
            Ok(())
        })
        .await
    }

    /// Fetches and compares every object of the message, then confirms it.
    async fn download(&self, payload: &Payload) -> Result<()> {
        let run_id = payload.metadata.run_id;
        let rpc = Rpc(Self::API, "PullObject");
        in_parallel(payload.root.all(), |object| async move {
            while !retrying(rpc, || self.try_pull(run_id, &object)).await? {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            Ok(())
        })
        .await?;
        let message_object_id = payload.root.id.clone();
        let request =
            ConfirmMessageReceivedRequest { node: self.node(), run_id, message_object_id };
        self.call::<Empty>("ConfirmMessageReceived", &request).await.map(drop)
    }

    /// False if the object has been announced but not yet uploaded.
    async fn try_pull(&self, run: u64, object: &Object) -> Result<bool, Failure> {
        let request = [pull_request(self.id(), run, object)];
        let rpc = Rpc(Self::API, "PullObject");
        let response = self.channel().send(rpc, self.headers(), &request, Sending::Whole).await?;
        let mut expected = Expected::answer_with(object);
        let about = || format!("object {}", object.id);
        self.channel().read(response, |piece| expected.compare(piece).with_context(about)).await?;
        Ok(expected.is_complete().with_context(about)?)
    }
}

async fn in_parallel<F: Future<Output = Result<()>>>(
    objects: Vec<Arc<Object>>,
    work: impl FnMut(Arc<Object>) -> F,
) -> Result<()> {
    stream::iter(objects).map(work).buffer_unordered(WORKERS).try_collect().await
}

pub fn pull_request(node_id: u64, run_id: u64, object: &Object) -> Bytes {
    let node = Some(Node { node_id });
    PullObjectRequest { node, run_id, object_id: object.id.clone() }.encode_to_vec().into()
}

pub fn push_request(node_id: u64, run_id: u64, object: &Object, session_id: &str) -> Vec<Bytes> {
    let node = Some(Node { node_id });
    let object_id = object.id.clone();
    let start = PushObjectRequest { node, run_id, object_id, object_content: Bytes::new() };
    let mut pieces = with_content(&start, 4, object);
    if !session_id.is_empty() {
        pieces.push(PushObjectEnd { session_id: session_id.into() }.encode_to_vec().into());
    }
    if object.len() < COPIED_BYTES { vec![pieces.concat().into()] } else { pieces }
}

/// The encoding of `start` with the object as its field number `field`, without copying it.
fn with_content(start: &impl Message, field: u32, object: &Object) -> Vec<Bytes> {
    let mut start = start.encode_to_vec();
    encode_key(field, WireType::LengthDelimited, &mut start);
    encode_varint(object.len() as u64, &mut start);
    [&[start.into()][..], &object.pieces].concat()
}

/// The bytes of a `PullObjectResponse` that are still to come.
struct Expected {
    pieces: VecDeque<Bytes>,
    seen: usize,
}

impl Expected {
    fn answer_with(object: &Object) -> Self {
        let start =
            PullObjectResponse { object_found: true, object_available: true, ..Default::default() };
        Self { pieces: with_content(&start, 3, object).into(), seen: 0 }
    }

    fn compare(&mut self, mut received: &[u8]) -> Result<()> {
        while !received.is_empty() {
            let next = self.pieces.front_mut().context("it is longer than what was sent")?;
            let len = next.len().min(received.len());
            ensure!(next[..len] == received[..len], "it differs from what was sent");
            next.advance(len);
            received.advance(len);
            self.seen += len;
            if next.is_empty() {
                self.pieces.pop_front();
            }
        }
        Ok(())
    }

    /// "Not found" and "not yet available" are the first zero and two bytes of a full answer.
    fn is_complete(&self) -> Result<bool> {
        match self.seen {
            _ if self.pieces.is_empty() => Ok(true),
            0 => bail!("the server does not know it"),
            2 => Ok(false),
            _ => bail!("it is shorter than what was sent"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::payload::{Chunks, Shape};

    #[test]
    fn only_the_very_bytes_that_were_sent_pass() {
        let chunk = Shape::Model(Chunks::new(100, 100)).fresh().all().remove(0);
        let judge = |object_found, object_available, content: &[u8]| {
            let object_content = Bytes::copy_from_slice(content);
            let answer = PullObjectResponse { object_found, object_available, object_content };
            let mut expected = Expected::answer_with(&chunk);
            answer.encode_to_vec().chunks(7).try_for_each(|piece| expected.compare(piece)).ok()?;
            expected.is_complete().ok()
        };
        let mut content = chunk.pieces.concat();
        assert_eq!(judge(true, true, &content), Some(true));
        assert_eq!(judge(true, false, &[]), Some(false));
        assert_eq!(judge(false, false, &[]), None);
        assert_eq!(judge(true, true, &content[1..]), None);
        content[50] ^= 1;
        assert_eq!(judge(true, true, &content), None);
    }
}
