//! `PushObject`. A large object is hashed and written as it arrives, so a transfer needs the same
//! little memory whatever its size, and a slow peer holds nothing that others wait for.

use std::{io, sync::LazyLock, thread};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use prost::{
    Message as _,
    encoding::{
        DecodeContext, WireType, {self},
    },
};
use tokio::sync::Semaphore;
use umbel_coordinator::{BlobDraft, CheckedObject, Content, Coordinator, ObjectCaller, ROW_BYTES};
use umbel_net::{Incoming, Reply};
use umbel_run_state::{Addressing, Need, NodeId, ObjectId, Party, RunId};
use umbel_wire::{
    Fault, FaultKind,
    flower::{
        Message, PushObjectRequest, PushObjectResponse, SERVER_NODE_ID,
        object::{
            Hasher, Head, Kind, MAX_HEAD_BYTES, {self},
        },
    },
};

use crate::{object_id, summary};

/// Protobuf's own limit, less room for the other fields.
const MAX_OBJECT_BYTES: u64 = i32::MAX as u64 - 1024;
/// Enough for the fields on either side of the content.
const OTHER_FIELDS_BYTES: usize = 1024;
const CONTENT_FIELD: u32 = 4;
/// The most that is gathered for one trip to a blocking thread.
const STRIDE: usize = 512 << 10;

/// One for each core. More would hash no faster, and take the CPU from the threads that answer calls.
static HASHERS: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(thread::available_parallelism().map_or(1, usize::from)));

/// A request that has been read up to its content.
pub struct ObjectPush {
    /// With the content left empty.
    pub request: PushObjectRequest,
    size: u64,
    /// Content that was read with the fields before it.
    ahead: Bytes,
    incoming: Incoming,
}

/// The fields before the content, and the content's length. Leaves `bytes` at the content.
fn split(bytes: &mut Bytes) -> Result<Option<(PushObjectRequest, u64)>, prost::DecodeError> {
    let whole = bytes.clone();
    while bytes.has_remaining() {
        let before = whole.len() - bytes.len();
        match encoding::decode_key(bytes)? {
            (CONTENT_FIELD, WireType::LengthDelimited) => {
                let request = PushObjectRequest::decode(whole.slice(..before))?;
                return Ok(Some((request, encoding::decode_varint(bytes)?)));
            }
            (field, kind) => encoding::skip_field(kind, field, bytes, DecodeContext::default())?,
        }
    }
    Ok(None)
}

impl ObjectPush {
    pub async fn begin(mut incoming: Incoming) -> Result<Self, Fault> {
        let mut ahead = incoming.up_to(OTHER_FIELDS_BYTES).await?;
        let (request, size) = split(&mut ahead)
            .map_err(|error| {
                Fault::malformed(format!(
                    "the request is truncated or not a PushObjectRequest: {error}"
                ))
            })?
            .ok_or_else(|| Fault::malformed("the request has no object content"))?;
        if size > MAX_OBJECT_BYTES {
            let text = format!("the object is {size} bytes; the limit is {MAX_OBJECT_BYTES}");
            return Err(Fault::new(FaultKind::TooLarge, text));
        }
        ahead.truncate(size as usize);
        Ok(Self { request, size, ahead, incoming })
    }

    /// `progress` is called as a long upload goes on.
    pub async fn finish(
        mut self,
        coordinator: &Coordinator,
        caller: ObjectCaller,
        progress: impl Fn(),
    ) -> Result<Reply, Fault> {
        let id = object_id(&self.request.object_id)?;
        let mut space = coordinator.reserve(caller, id, self.size).await?;
        let mut await_sender = |is_waiting| {
            space.iter_mut().for_each(|space| space.awaits_sender = is_waiting);
        };
        let mut left = self.size as usize - self.ahead.len();
        let (digest, start, content) = if self.size <= ROW_BYTES as u64 {
            await_sender(true);
            let bytes = Bytes::from([self.ahead, self.incoming.exactly(left).await?].concat());
            await_sender(false);
            (object::digest(&bytes), bytes.clone(), Content::Bytes(bytes))
        } else {
            let need = coordinator.need(caller, id).await?;
            let blob = (need == Need::Wanted).then(|| coordinator.draft_blob()).transpose()?;
            let mut sink = Sink {
                hasher: Hasher::default(),
                blob,
                start: Vec::new(),
                size: self.size,
                keep: None,
            };
            let mut pieces = vec![self.ahead];
            while left > 0 {
                await_sender(true);
                left -= gather(&mut self.incoming, left, &mut pieces).await?;
                await_sender(false);
                progress();
                let _pause = self.incoming.pause();
                sink = sink.absorb(std::mem::take(&mut pieces)).await?;
            }
            let digest = sink.hasher.finish();
            let Some(blob) = sink.blob else {
                self.incoming.rest(OTHER_FIELDS_BYTES).await?;
                return check_hash(id, digest).map(|()| answer(need));
            };
            (digest, sink.start.into(), Content::Blob { size: self.size, blob })
        };
        self.incoming.rest(OTHER_FIELDS_BYTES).await?;
        check_hash(id, digest)?;

        let object = checked(id, &start, content, caller)?;
        coordinator.store_object(caller, object).await.map(answer)
    }
}

/// Reads what the state keeps of an object. `start` is its first bytes, or all of it.
pub(crate) fn checked(
    id: ObjectId,
    start: &[u8],
    content: Content<BlobDraft>,
    caller: ObjectCaller,
) -> Result<CheckedObject, Fault> {
    let size = match &content {
        Content::Bytes(bytes) => bytes.len() as u64,
        Content::Blob { size, .. } => *size,
    };
    let head = Head::parse(start, size).map_err(Fault::malformed)?;
    let body = (start.len() as u64 == size).then(|| &start[head.len..]);
    Ok(CheckedObject {
        id,
        content,
        children: head.children.into_iter().map(ObjectId).collect(),
        addressing: body.filter(|_| head.kind == Kind::Message).and_then(addressing),
        round: body.filter(|_| head.kind == Kind::ConfigRecord).and_then(object::server_round),
        // The config of a message to a node is no result.
        summary: (head.kind != Kind::ConfigRecord || matches!(caller, ObjectCaller::Node(..)))
            .then(|| summary::of(head.kind, body))
            .flatten(),
    })
}

pub(crate) fn cannot_write(error: io::Error) -> Fault {
    tracing::error!("cannot write a blob: {error}; the caller is told to retry");
    Fault::unavailable(format!("the server cannot write a blob: {error}"))
}

/// Waits for one piece and adds those that have already arrived, so that nothing is held while the
/// sender stalls. Returns how many bytes it took, of at most `left`.
async fn gather(
    incoming: &mut Incoming,
    left: usize,
    pieces: &mut Vec<Bytes>,
) -> Result<usize, Fault> {
    let mut taken = 0;
    let mut next = Some(incoming.piece(left).await);
    while let Some(piece) = next.take() {
        let piece = piece?.ok_or_else(|| {
            Fault::malformed("the request is truncated: it ends within the object")
        })?;
        taken += piece.len();
        pieces.push(piece);
        if taken < left.min(STRIDE) {
            next = incoming.piece(left - taken).now_or_never();
        }
    }
    Ok(taken)
}

fn answer(need: Need) -> Reply {
    Reply::message(&PushObjectResponse { stored: need != Need::Unannounced })
}

fn check_hash(id: ObjectId, digest: object::Digest) -> Result<(), Fault> {
    match ObjectId(digest) {
        actual if actual == id => Ok(()),
        actual => {
            Err(Fault::malformed(format!("the object's SHA-256 hash is {actual}, not its id {id}")))
        }
    }
}

fn addressing(body: &[u8]) -> Option<Addressing> {
    let metadata = Message::decode(body).ok()?.metadata?;
    let party = |id| if id == SERVER_NODE_ID { Party::App } else { Party::Node(NodeId(id)) };
    let answers = match metadata.reply_to_message_id.as_str() {
        "" => None,
        id => Some(id.parse().ok()?),
    };
    let (from, to) = (party(metadata.src_node_id), party(metadata.dst_node_id));
    Some(Addressing { run: RunId(metadata.run_id), from, to, answers })
}

struct Sink {
    hasher: Hasher,
    /// Absent when the object is only checked, because it is not needed.
    blob: Option<BlobDraft>,
    size: u64,
    /// The first bytes: the header, and the body too where that will be read.
    start: Vec<u8>,
    /// How many of them, once the header has told.
    keep: Option<usize>,
}

impl Sink {
    async fn absorb(mut self, pieces: Vec<Bytes>) -> Result<Self, Fault> {
        let turn = HASHERS.acquire().await;
        let work = move || {
            let _turn = turn;
            for piece in &pieces {
                self.keep_start(piece);
                self.hasher.update(piece);
                self.blob.as_mut().map(|blob| blob.append(piece)).transpose()?;
            }
            Ok(self)
        };
        tokio::task::spawn_blocking(work)
            .await
            .map_err(io::Error::other)
            .flatten()
            .map_err(cannot_write)
    }

    fn keep_start(&mut self, piece: &[u8]) {
        if self.start.len() >= self.keep.unwrap_or(MAX_HEAD_BYTES) {
            return;
        }
        self.start.extend_from_slice(piece);
        if self.keep.is_none() && piece.contains(&0) {
            let is_read =
                Head::parse(&self.start, self.size).is_ok_and(|head| head.kind != Kind::Opaque);
            self.keep = Some(if is_read { MAX_HEAD_BYTES } else { 0 });
        }
    }
}
