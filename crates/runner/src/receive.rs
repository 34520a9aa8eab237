//! Reads the answer to Flower's `PullObject` as it comes. A chunk of an array goes straight into the
//! payload, so it takes no memory of this process.

use anyhow::{Context, ensure};
use bytes::{Bytes, BytesMut};
use prost::{Message, encoding::decode_varint};
use umbel_wire::flower::{
    PullObjectResponse,
    object::{Head, digest},
};

use crate::{pack::chunk_head, payload::Span, unpack::Unpacker};

const GRPC_PREFIX_BYTES: usize = 5;
/// How the server encodes that the object is found and available, and that its content follows.
const FOUND: &[u8] = b"\x08\x01\x10\x01\x1a";
/// Enough for all of that, and the header of a chunk.
const START_BYTES: usize = 64;

pub(crate) struct Receiver<'a> {
    unpacker: &'a Unpacker,
    stage: Stage,
}

enum Stage {
    /// Any other object is gathered whole.
    Gathering(BytesMut),
    Chunk {
        body: Span,
        written: u64,
    },
    Failed(anyhow::Error),
}

impl<'a> Receiver<'a> {
    pub fn new(unpacker: &'a Unpacker) -> Self {
        Self { unpacker, stage: Stage::Gathering(BytesMut::new()) }
    }

    pub fn take(&mut self, piece: &[u8]) {
        if let Err(error) = self.try_take(piece) {
            self.stage = Stage::Failed(error);
        }
    }

    fn try_take(&mut self, piece: &[u8]) -> anyhow::Result<()> {
        match &mut self.stage {
            Stage::Gathering(gathered) => {
                let was_short = gathered.len() < START_BYTES;
                gathered.extend_from_slice(piece);
                if was_short
                    && gathered.len() >= START_BYTES
                    && let Some((size, rest)) = split_chunk(gathered)
                {
                    let (body, rest) = (self.unpacker.payload.reserve(size), rest.to_vec());
                    self.stage = Stage::Chunk { body, written: 0 };
                    return self.try_take(&rest);
                }
            }
            Stage::Chunk { body, written } => {
                ensure!(*written + piece.len() as u64 <= body.1, "a chunk is longer than it says");
                self.unpacker.payload.write(piece, body.0 + *written)?;
                *written += piece.len() as u64;
            }
            Stage::Failed(_) => {}
        }
        Ok(())
    }

    /// Returns the body of a chunk, for another thread to hash. Any other object is checked against
    /// its id here, and added to the message.
    pub fn finish(self, id: &str) -> anyhow::Result<Option<Span>> {
        match self.stage {
            Stage::Gathering(gathered) => {
                ensure!(gathered.len() >= GRPC_PREFIX_BYTES, "the server's answer is empty");
                let answer =
                    PullObjectResponse::decode(Bytes::from(gathered).slice(GRPC_PREFIX_BYTES..))?;
                let content = Some(answer.object_content).filter(|_| answer.object_available);
                let content =
                    content.with_context(|| format!("the server no longer has its object {id}"))?;
                let hash = hex::encode(digest(&content));
                ensure!(hash == id, "its object {id} came with another hash");
                self.unpacker.add(hash, content).map(|()| None)
            }
            Stage::Chunk { body, .. } => Ok(Some(body)),
            Stage::Failed(error) => Err(error),
        }
    }
}

/// If the answer holds a chunk: the size of its body, and what has come of that.
fn split_chunk(answer: &[u8]) -> Option<(u64, &[u8])> {
    let mut object = answer[GRPC_PREFIX_BYTES..].strip_prefix(FOUND)?;
    let size = decode_varint(&mut object).ok().filter(|&size| size <= u32::MAX.into())?;
    let head = object.starts_with(b"ArrayChunk ").then(|| Head::parse(object, size).ok())??;
    let size = size.checked_sub(head.len as u64)?;
    Some((size, object.strip_prefix(chunk_head(size).as_bytes())?))
}

#[cfg(test)]
mod tests {
    use umbel_wire::flower::object::encode;

    use super::*;

    fn answer(content: &Bytes) -> Vec<u8> {
        let (object_found, object_available, object_content) = (true, true, content.clone());
        let message = PullObjectResponse { object_found, object_available, object_content };
        [&[0; GRPC_PREFIX_BYTES], &message.encode_to_vec()[..]].concat()
    }

    fn receive(answer: &[u8], piece_bytes: usize, id: String) -> anyhow::Result<Unpacker> {
        let unpacker = Unpacker::new()?;
        let mut receiver = Receiver::new(&unpacker);
        answer.chunks(piece_bytes).for_each(|piece| receiver.take(piece));
        receiver.finish(&id)?.map(|body| unpacker.add_chunk(&id, body)).transpose()?;
        Ok(unpacker)
    }

    #[test]
    fn a_chunk_reaches_the_payload_however_it_is_cut() {
        for (size, piece_bytes) in
            [0, 1, 45, 300].into_iter().flat_map(|n| [1, 7, 64, 999].map(|p| (n, p)))
        {
            let body: Vec<_> = (0..size).map(|at| at as u8).collect();
            let chunk = encode("ArrayChunk", &[], &body);
            let unpacker =
                receive(&answer(&chunk), piece_bytes, hex::encode(digest(&chunk))).unwrap();
            assert_eq!(unpacker.payload.read_after(&[], Span(0, size)).unwrap(), body);
        }
    }

    #[test]
    fn a_changed_shortened_or_lengthened_object_is_refused() {
        for kind in ["ArrayChunk", "ConfigRecord"] {
            let object = encode(kind, &[], &[7; 300]);
            let whole = answer(&object);
            let changed = [&whole[..whole.len() - 1], &[8]].concat();
            for damaged in [&changed, &whole[..200], &[&whole[..], &[7]].concat(), &[]] {
                assert!(receive(damaged, 50, hex::encode(digest(&object))).is_err());
            }
        }
    }
}
