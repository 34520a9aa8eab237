//! `PullObject`. A large object is read from its file as the peer takes it.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use prost::{
    Message as _,
    encoding::{
        WireType, {self},
    },
};
use umbel_coordinator::{Content, Coordinator, ObjectCaller};
use umbel_net::Reply;
use umbel_wire::{Fault, flower::PullObjectResponse};

use crate::{blob_pieces::pieces, object_id};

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
