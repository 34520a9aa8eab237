//! Reads a request's one message, whole or piece by piece.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes, BytesMut};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};
use umbel_wire::{Fault, FaultKind};

use crate::{Body, Connection, Pause, Protocol};

/// How long a sender may pause in the middle of a request.
const STALL: Duration = Duration::from_secs(120);

/// How much of a refused request is read and thrown away.
const DISCARD_BYTES: usize = 64 << 20;

/// Requests larger than this share a budget while they are gathered in memory.
const SMALL_BYTES: usize = 256 << 10;
static GATHERING: Semaphore = Semaphore::const_new(512 << 20);

pub struct Incoming {
    body: Body,
    connection: Arc<Connection>,
    ended: bool,
    /// Received, and not yet handed out.
    ahead: Bytes,
    /// Bytes of the message still to hand out. Unknown for a chunked HTTP body.
    left: Option<u64>,
}

impl Incoming {
    /// For a request that is refused unread.
    pub fn discard(connection: Arc<Connection>, body: Body) {
        drop(Self { body, connection, ended: false, ahead: Bytes::new(), left: None });
    }

    pub async fn open(
        protocol: Protocol,
        connection: Arc<Connection>,
        body: Body,
    ) -> Result<Self, Fault> {
        let left = match protocol {
            Protocol::Grpc => None,
            Protocol::Http => body.size_hint().exact(),
        };
        let mut incoming = Self { body, connection, ended: false, ahead: Bytes::new(), left };
        if protocol == Protocol::Grpc {
            let mut prefix = incoming.exactly(5).await?;
            if prefix.get_u8() != 0 {
                return Err(Fault::new(
                    FaultKind::Unsupported,
                    "compressed requests are not served",
                ));
            }
            incoming.left = Some(prefix.get_u32().into());
        }
        Ok(incoming)
    }

    /// For a handler that is busy with what it has read, so that no more piles up meanwhile.
    pub fn pause(&self) -> Pause {
        Pause::new(self.connection.pace.clone())
    }

    /// The next piece of the message, of at most `max` bytes, or `None` at its end.
    pub async fn piece(&mut self, max: usize) -> Result<Option<Bytes>, Fault> {
        if self.left == Some(0) {
            return Ok(None);
        }
        while self.ahead.is_empty() {
            match (self.frame().await?, self.left) {
                (Some(data), _) => self.ahead = data,
                (None, None) => return Ok(None),
                (None, Some(_)) => return Err(truncated()),
            }
        }
        let len = (self.ahead.len().min(max) as u64).min(self.left.unwrap_or(u64::MAX));
        self.left = self.left.map(|left| left - len);
        Ok(Some(self.ahead.split_to(len as usize)))
    }

    async fn frame(&mut self) -> Result<Option<Bytes>, Fault> {
        let frame = timeout(STALL, self.body.frame()).await;
        self.ended = !matches!(frame, Ok(Some(Ok(_))));
        match frame {
            Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
            Ok(None) => Ok(None),
            Ok(Some(Err(error))) => {
                Err(Fault::unavailable(format!("the request broke off: {error}")))
            }
            Err(_) => Err(Fault::unavailable("the request stalled before its end")),
        }
    }

    /// The next `len` bytes.
    pub async fn exactly(&mut self, len: usize) -> Result<Bytes, Fault> {
        let bytes = self.up_to(len).await?;
        if bytes.len() < len { Err(truncated()) } else { Ok(bytes) }
    }

    /// The next `len` bytes, or fewer if the message ends first.
    pub async fn up_to(&mut self, len: usize) -> Result<Bytes, Fault> {
        let mut first = Bytes::new();
        let mut joined = BytesMut::new();
        let mut budget: Option<SemaphorePermit> = None;
        while first.len() + joined.len() < len {
            let Some(piece) = self.piece(len - first.len() - joined.len()).await? else { break };
            if first.is_empty() && joined.is_empty() {
                first = piece;
            } else {
                if joined.len() + piece.len() > SMALL_BYTES {
                    let busy =
                        |_| Fault::unavailable("the server is receiving too many large requests");
                    let more = GATHERING.try_acquire_many(piece.len() as u32).map_err(busy)?;
                    match &mut budget {
                        Some(held) => held.merge(more),
                        None => budget = Some(more),
                    }
                }
                joined.extend_from_slice(&std::mem::take(&mut first));
                joined.extend_from_slice(&piece);
            }
        }
        Ok(if joined.is_empty() { first } else { joined.freeze() })
    }

    /// All that is left of the message, if that is at most `limit` bytes.
    pub async fn rest(mut self, limit: usize) -> Result<Bytes, Fault> {
        let too_large = || {
            let message = format!("the request is larger than this call's limit of {limit} bytes");
            Err(Fault::new(FaultKind::TooLarge, message))
        };
        if self.left.is_some_and(|left| left > limit as u64) {
            return too_large();
        }
        let bytes = self.up_to(limit + 1).await?;
        if bytes.len() > limit {
            return too_large();
        }
        // A body dropped before its end resets the HTTP/2 stream, which can cost the answer.
        while self.ahead.is_empty() {
            let Some(extra) = self.frame().await? else { return Ok(bytes) };
            self.ahead = extra;
        }
        Err(Fault::malformed("the request holds more than one message"))
    }

    pub async fn decode<M: prost::Message + Default>(self, limit: usize) -> Result<M, Fault> {
        M::decode(self.rest(limit).await?).map_err(|error| {
            Fault::malformed(format!(
                "the request is truncated or not the expected protobuf: {error}"
            ))
        })
    }
}

/// An HTTP/1 client sends its whole request before it reads the answer. Closing on it would look
/// like a network fault, which it retries for good without ever seeing the refusal.
impl Drop for Incoming {
    fn drop(&mut self) {
        if self.ended || self.body.is_end_stream() {
            return;
        }
        let mut body = std::mem::take(&mut self.body);
        tokio::spawn(timeout(STALL, async move {
            let mut read = 0;
            while let (true, Some(Ok(frame))) = (read < DISCARD_BYTES, body.frame().await) {
                read += frame.data_ref().map_or(0, Bytes::len);
            }
        }));
    }
}

fn truncated() -> Fault {
    Fault::malformed("the request is truncated: it ends in the middle of its message")
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http_body::Frame;
    use http_body_util::StreamBody;

    use super::*;

    async fn read(
        protocol: Protocol,
        frames: &[&'static [u8]],
        limit: usize,
    ) -> Result<Bytes, FaultKind> {
        let frames: Vec<_> =
            frames.iter().map(|f| Ok(Frame::data(Bytes::from_static(f)))).collect();
        let body = StreamBody::new(stream::iter(frames)).boxed_unsync();
        let connection = Connection::new(([127, 0, 0, 1], 0).into());
        let message = async { Incoming::open(protocol, connection, body).await?.rest(limit).await };
        message.await.map_err(|fault| fault.kind)
    }

    #[tokio::test]
    async fn a_message_may_be_split_anywhere() {
        let frames: &[&[u8]] = &[b"\0\0", b"", b"\0\0\x03a", b"b", b"c"];
        assert_eq!(read(Protocol::Grpc, frames, 3).await.unwrap(), "abc");
        assert_eq!(read(Protocol::Http, &[b"a", b"bc"], 3).await.unwrap(), "abc");
    }

    #[tokio::test]
    async fn short_long_and_doubled_messages_are_refused() {
        use FaultKind::*;
        use Protocol::*;
        assert_eq!(read(Grpc, &[b"\0\0\0\0\x03ab"], 9).await, Err(Malformed));
        assert_eq!(read(Grpc, &[b"\0\0"], 9).await, Err(Malformed));
        assert_eq!(read(Grpc, &[b"\0\xff\xff\xff\xff"], 9).await, Err(TooLarge));
        assert_eq!(read(Http, &[b"ab", b"cd"], 3).await, Err(TooLarge));
        assert_eq!(read(Grpc, &[b"\0\0\0\0\x01a", b"\0"], 9).await, Err(Malformed));
    }
}
