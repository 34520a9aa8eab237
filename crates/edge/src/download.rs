//! `PullObject`. A large object is read from its file as the peer takes it.

use std::{
    fs::File,
    io::{self, Read},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use prost::{
    Message as _,
    encoding::{self, WireType},
};
use umbel_coordinator::{Content, Coordinator, ObjectCaller};
use umbel_transport::Reply;
use umbel_wire::{Fault, flower::PullObjectResponse};

use crate::object_id;

const CONTENT_FIELD: u32 = 3;
const PIECE_BYTES: u64 = 256 << 10;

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

fn pieces(file: File, size: u64) -> impl Stream<Item = Result<Bytes, Fault>> {
    stream::try_unfold((file, size), |(mut file, left)| async move {
        if left == 0 {
            return Ok(None);
        }
        let read = move || {
            let mut piece = vec![0; left.min(PIECE_BYTES) as usize];
            file.read_exact(&mut piece)?;
            let left = left - piece.len() as u64;
            Ok(Some((piece.into(), (file, left))))
        };
        let piece = tokio::task::spawn_blocking(read).await.map_err(io::Error::other).flatten();
        piece.map_err(|error| Fault::unavailable(format!("the server cannot read a blob: {error}")))
    })
}
