//! The objects that travel with their envelopes, between the server and Umbel's own runner.

use std::{collections::HashSet, io, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use futures_util::future::{join, join_all};
use tokio::task::spawn_blocking;
use umbel_coordinator::{CheckedObject, Content, Coordinator, ObjectCaller, ROW_BYTES};
use umbel_run_state::{Envelope, ObjectId};
use umbel_wire::{
    Fault, FaultKind,
    flower::object::digest,
    umbel::runner::{INLINE_BYTES, Messages, MissingObjects, inline},
};

use crate::{
    outgoing,
    upload::{cannot_write, checked},
};

/// Lets `announce` name the objects that it lacks, and stores those of them that have come along.
pub async fn announce_with_objects(
    coordinator: &Coordinator,
    caller: ObjectCaller,
    objects: Vec<Bytes>,
    announce: impl Future<Output = Result<Vec<ObjectId>, Fault>>,
) -> Result<MissingObjects, Fault> {
    if objects.iter().map(|object| object.len() as u64).sum::<u64>() > INLINE_BYTES {
        let text =
            format!("at most {INLINE_BYTES} bytes of objects may travel with their envelopes");
        return Err(Fault::new(FaultKind::TooLarge, text));
    }
    let handle = coordinator.clone();
    let check_all = move || -> Result<Vec<_>, Fault> {
        objects
            .iter()
            .map(|bytes| Ok((check(&handle, caller, bytes)?, bytes.len() as u64)))
            .collect()
    };
    let objects = spawn_blocking(check_all).await.map_err(Fault::unavailable)??;
    let stores = objects.into_iter().map(async |(object, size): (CheckedObject, _)| {
        let id = object.id;
        if let Some(_space) = coordinator.reserve(caller, id, size).await? {
            coordinator.store_object(caller, object).await?;
        }
        Ok(id)
    });
    // Each makes its transition when it is first polled, so one commit takes them all.
    let (missing, stored) = join(announce, join_all(stores)).await;
    let (missing, stored) = (missing?, stored.into_iter().collect::<Result<HashSet<_>, Fault>>()?);
    let missing = missing.iter().filter(|id| !stored.contains(id));
    Ok(MissingObjects { ids: missing.map(ToString::to_string).collect() })
}

/// Blocks.
fn check(
    coordinator: &Coordinator,
    caller: ObjectCaller,
    bytes: &[u8],
) -> Result<CheckedObject, Fault> {
    let content = if bytes.len() <= ROW_BYTES {
        // A slice would keep the whole request in memory.
        Content::Bytes(Bytes::copy_from_slice(bytes))
    } else {
        let mut blob = coordinator.draft_blob()?;
        blob.append(bytes).map_err(cannot_write)?;
        Content::Blob { size: bytes.len() as u64, blob }
    };
    checked(ObjectId(digest(bytes)), bytes, content, caller)
}

/// An object that cannot be read is left out. The caller then asks for it, and is told why.
pub async fn outgoing_with_objects(
    coordinator: &Coordinator,
    caller: ObjectCaller,
    messages: Vec<Arc<Envelope>>,
) -> Messages {
    let ids = inline(coordinator.object_sizes(caller, &messages).unwrap_or_default());
    let reads = ids.into_iter().map(async |id| {
        match coordinator.fetch_object(caller, id).await.ok()?? {
            Content::Bytes(bytes) => Some(bytes),
            Content::Blob { size, blob } => {
                let mut bytes = vec![0; size as usize];
                let read = move || {
                    io::Result::Ok(blob.read_exact_at(&mut bytes, 0).map(|()| bytes)?.into())
                };
                spawn_blocking(read).await.ok()?.ok()
            }
        }
    });
    let objects = join_all(reads).await.into_iter().flatten().collect();
    let (envelopes, trees) = outgoing(messages);
    Messages { envelopes, trees, objects }
}
