//! `PullObject`. A large object is read from its file through one buffer, which is refilled once the
//! socket has taken it. That buffer is all that a slow or stalled peer holds.

use std::{
    fs::File,
    io, mem,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use prost::{
    Message as _,
    encoding::{self, WireType},
};
use tokio::sync::oneshot;
use umbel_coordinator::{Content, Coordinator, ObjectCaller};
use umbel_net::Reply;
use umbel_wire::{Fault, flower::PullObjectResponse};

use crate::object_id;

const CONTENT_FIELD: u32 = 3;

pub async fn pull_object(
    coordinator: &Coordinator,
    caller: ObjectCaller,
    id: &str,
) -> Result<Reply, Fault> {
    let found = |object_content| PullObjectResponse {
        object_found: true,
        object_available: true,
        object_content,
    };
    Ok(match coordinator.fetch_object(caller, object_id(id)?).await? {
        None => Reply::message(&PullObjectResponse::default()),
        Some(Content::Bytes(bytes)) => Reply::message(&found(bytes)),
        Some(Content::Blob { size, blob }) => {
            let mut start = found(Bytes::new()).encode_to_vec();
            encoding::encode_key(CONTENT_FIELD, WireType::LengthDelimited, &mut start);
            encoding::encode_varint(size, &mut start);
            let len = start.len() as u32 + size as u32;
            Reply::pieces(len, stream::iter([Ok(start.into())]).chain(pieces(blob, size)))
        }
    })
}

/// A new buffer gets an equal share of this, so buffers shrink when downloads are many.
const BUDGET_BYTES: usize = 32 << 20;
const SMALLEST_BYTES: usize = 16 << 10;
const LARGEST_BYTES: usize = 256 << 10;

static BUFFERS: AtomicUsize = AtomicUsize::new(0);

struct Buffer(Vec<u8>);

impl Buffer {
    fn new(blob_size: u64) -> Self {
        let share = BUDGET_BYTES / (BUFFERS.fetch_add(1, Ordering::Relaxed) + 1);
        Self(vec![0; share.clamp(SMALLEST_BYTES, LARGEST_BYTES).min(blob_size as usize)])
    }

    /// Leaves the async thread only for bytes that must come from the disk.
    async fn fill(mut self, file: &Arc<File>, offset: u64) -> io::Result<Self> {
        let cached = umbel_host::disk::read_cached(file, &mut self.0, offset);
        if cached == self.0.len() {
            return Ok(self);
        }
        let file = file.clone();
        let read = move || {
            file.read_exact_at(&mut self.0[cached..], offset + cached as u64).map(|()| self)
        };
        tokio::task::spawn_blocking(read).await?
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        BUFFERS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Sends its buffer back when the transport drops it.
struct BorrowedBuffer(Option<(Buffer, oneshot::Sender<Buffer>)>);

impl AsRef<[u8]> for BorrowedBuffer {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |(buffer, _)| &buffer.0)
    }
}

impl Drop for BorrowedBuffer {
    fn drop(&mut self) {
        if let Some((buffer, give_back)) = mem::take(&mut self.0) {
            // Nobody waits for it after the last piece.
            let _ = give_back.send(buffer);
        }
    }
}

/// The next piece comes only when the previous one has been dropped.
fn pieces(file: File, size: u64) -> impl Stream<Item = Result<Bytes, Fault>> {
    let start = (Arc::new(file), 0, None::<oneshot::Receiver<Buffer>>);
    stream::try_unfold(start, move |(file, offset, returned)| async move {
        if offset == size {
            return io::Result::Ok(None);
        }
        let mut buffer = match returned {
            Some(returned) => returned.await.map_err(io::Error::other)?,
            None => Buffer::new(size),
        };
        buffer.0.truncate((size - offset) as usize);
        let buffer = buffer.fill(&file, offset).await?;
        let next = offset + buffer.0.len() as u64;
        let (give_back, returned) = oneshot::channel();
        Ok(Some((
            Bytes::from_owner(BorrowedBuffer(Some((buffer, give_back)))),
            (file, next, Some(returned)),
        )))
    })
    .map_err(|error| Fault::unavailable(format!("the server cannot read a blob: {error}")))
}

#[cfg(test)]
mod tests {
    use std::{io::Write, pin::pin};

    use futures_util::FutureExt;

    use super::*;

    fn blob(content: &[u8]) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content).unwrap();
        file
    }

    #[tokio::test]
    async fn one_piece_is_out_at_a_time() {
        let content: Vec<u8> = (0..LARGEST_BYTES + 5).map(|index| (index % 251) as u8).collect();
        let mut pieces = pin!(pieces(blob(&content), content.len() as u64));
        let first = pieces.try_next().await.unwrap().unwrap();
        assert!(first == content[..LARGEST_BYTES]);
        assert!(pieces.try_next().now_or_never().is_none());
        drop(first);
        assert_eq!(pieces.try_next().await.unwrap().unwrap(), content[LARGEST_BYTES..]);
        assert_eq!(pieces.try_next().await.unwrap(), None);
    }

    #[tokio::test]
    async fn a_blob_that_ends_early_is_a_fault() {
        let fault = pin!(pieces(blob(b"abc"), 4)).try_next().await.unwrap_err();
        assert!(fault.message.contains("cannot read a blob"), "{fault}");
    }
}
