//! The bytes of objects. Small ones ride in the commit; large ones are files.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, Write},
    sync::Arc,
};

use bytes::Bytes;
use umbel_run_state::{
    Addressing, AppProof, BlobName, Envelope, Need, ObjectId, ObjectLocation, ObjectRecord,
    ObjectSource, ObjectSummary, Party, Refusal, RunId, State, Time, Upload,
};
use umbel_store::Blobs;
use umbel_wire::Fault;

use crate::{Coordinator, NodeCaller, files_fault, store_fault};

/// Objects up to this size are kept in their rows.
pub const ROW_BYTES: usize = 32 << 10;
#[derive(Clone, Copy, Debug)]
pub enum ObjectCaller {
    /// With the run that its request names.
    Node(NodeCaller, RunId),
    App(AppProof),
}

impl ObjectCaller {
    fn admit(self, state: &mut State, now: Time) -> Result<(Party, RunId), Refusal> {
        match self {
            Self::Node(node, run) => Ok((Party::Node(node.answerer(state)?), run)),
            Self::App(proof) => Ok((Party::App, state.admit_app(proof, now)?)),
        }
    }
}

/// A blob that is being written. It deletes itself unless an object comes to refer to it.
pub struct BlobDraft {
    blobs: Blobs,
    name: BlobName,
    file: Option<File>,
}

impl BlobDraft {
    /// Blocks.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(self.blobs.create(self.name)?),
        };
        file.write_all(bytes)
    }
}

impl Drop for BlobDraft {
    fn drop(&mut self) {
        if self.file.take().is_some() {
            self.blobs.delete(self.name);
        }
    }
}

pub enum Content<B> {
    Bytes(Bytes),
    Blob { size: u64, blob: B },
}

/// An uploaded object whose hash and header have been checked.
pub struct CheckedObject {
    pub id: ObjectId,
    pub content: Content<BlobDraft>,
    pub children: Vec<ObjectId>,
    pub addressing: Option<Addressing>,
    pub round: Option<u32>,
    pub summary: Option<ObjectSummary>,
}

/// Space for an upload in progress.
pub struct Reservation<'a> {
    coordinator: &'a Coordinator,
    bytes: u64,
    object: (Party, RunId, ObjectId),
    /// If it is dropped while this is set, the upload has broken off on its way here.
    pub awaits_sender: bool,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.coordinator.live.lock().reserved_bytes -= self.bytes;
        if let (true, (Party::Node(node), run, id)) = (self.awaits_sender, self.object) {
            // Nobody is answered, so nobody waits for the commit.
            drop(self.coordinator.apply(|live, now| {
                live.state.upload_broke_off(node, run, id, now);
                Ok(())
            }));
        }
    }
}

impl Coordinator {
    pub fn draft_blob(&self) -> Result<BlobDraft, Fault> {
        let blobs = self.blobs()?.clone();
        Ok(BlobDraft { name: blobs.new_name(), blobs, file: None })
    }

    /// `None` for an object that nobody wants, which takes no space.
    pub async fn reserve(
        &self,
        caller: ObjectCaller,
        id: ObjectId,
        bytes: u64,
    ) -> Result<Option<Reservation<'_>>, Fault> {
        // Small objects are mostly control messages, and asking a network disk takes time.
        let room = if bytes > ROW_BYTES as u64 { self.blobs()?.room() } else { u64::MAX };
        let tentative = self.apply(|live, now| {
            let (party, run) = caller.admit(&mut live.state, now)?;
            if live.state.need(party, run, id)? != Need::Wanted {
                return Ok(None);
            }
            live.state.require_space(run, id, live.reserved_bytes + bytes, room, now)?;
            live.reserved_bytes += bytes;
            let object = (party, run, id);
            Ok(Some(Reservation { coordinator: self, bytes, object, awaits_sender: false }))
        });
        if tentative.result.is_ok() { tentative.result } else { tentative.committed().await }
    }

    /// Whether an upload is worth reading.
    pub async fn need(&self, caller: ObjectCaller, id: ObjectId) -> Result<Need, Fault> {
        let tentative = self.apply(|live, now| {
            let (party, run) = caller.admit(&mut live.state, now)?;
            live.state.need(party, run, id)
        });
        match tentative.result {
            Ok(Need::Wanted) => Ok(Need::Wanted),
            _ => tentative.committed().await,
        }
    }

    pub async fn store_object(
        &self,
        caller: ObjectCaller,
        object: CheckedObject,
    ) -> Result<Need, Fault> {
        let CheckedObject { id, mut content, children, addressing, round, summary } = object;
        let (size, place) = match &content {
            Content::Bytes(bytes) => (bytes.len() as u64, ObjectLocation::Row),
            Content::Blob { size, blob } => {
                blob.blobs.publish(blob.name, *size).await.map_err(|error| {
                    tracing::error!("cannot write a blob: {error}; the caller is told to retry");
                    files_fault(error)
                })?;
                (*size, ObjectLocation::Blob(blob.name))
            }
        };
        let tentative = self.apply(|live, now| {
            let (party, run) = caller.admit(&mut live.state, now)?;
            let summary = summary.filter(|_| live.state.settings().record_metrics).map(Arc::new);
            let record = ObjectRecord { run, id, size, place, round, summary };
            let need =
                live.state.store_object(party, Upload { record, children, addressing }, now)?;
            if let (Need::Wanted, Content::Bytes(bytes)) = (need, &content) {
                live.contents.insert((run, id), bytes.clone());
            }
            Ok(need)
        });
        // The state answers for the blob from here on, even if the commit fails.
        if let (Ok(Need::Wanted), Content::Blob { blob, .. }) = (&tentative.result, &mut content) {
            blob.file = None;
        }
        tentative.committed().await
    }

    /// The size of each object of these messages. One that Umbel has made up counts as empty.
    pub fn object_sizes(
        &self,
        caller: ObjectCaller,
        messages: &[Arc<Envelope>],
    ) -> Result<HashMap<ObjectId, u64>, Fault> {
        let tentative = self.apply(|live, now| {
            let (_, run) = caller.admit(&mut live.state, now)?;
            let size = |id| live.state.messages().object(run, id).map_or(0, |object| object.size);
            let ids = messages.iter().flat_map(|message| message.tree.objects());
            Ok(ids.map(|&id| (id, size(id))).collect())
        });
        tentative.result
    }

    /// `None` if the caller has no such object.
    pub async fn fetch_object(
        &self,
        caller: ObjectCaller,
        id: ObjectId,
    ) -> Result<Option<Content<File>>, Fault> {
        let located = self.apply(|live, now| {
            let (party, run) = caller.admit(&mut live.state, now)?;
            let source = live.state.locate(party, run, id)?;
            Ok((run, source, live.contents.get((run, id))))
        });
        // Bytes that match their id are right whether or not the commit in progress succeeds.
        if let Ok((_, ObjectSource::Stored { .. }, Some(bytes))) = located.result {
            return Ok(Some(Content::Bytes(bytes)));
        }
        let (run, source, _) = located.committed().await?;
        let (size, place) = match source {
            ObjectSource::NotFound => return Ok(None),
            ObjectSource::ErrorReply(bytes) => return Ok(Some(Content::Bytes(bytes))),
            ObjectSource::Stored { size, place } => (size, place),
        };
        let content = match place {
            ObjectLocation::Row => {
                self.history.object(run, id).await.map_err(store_fault)?.map(Content::Bytes)
            }
            ObjectLocation::Blob(name) => {
                let found = self.blobs()?.find(name, id, size).await.map_err(files_fault)?;
                found.map(|blob| Content::Blob { size, blob })
            }
        };
        if content.is_some() {
            return Ok(content);
        }
        // Either it was freed just now, or it is lost. The caller's retry gets the true answer.
        self.give_up(run, id, place).await?;
        Err(Fault::unavailable(format!("object {id} went away while it was being read")))
    }

    /// Whether the blobs of a reply are all there. One that is not makes it an error reply.
    ///
    /// This comes before the reply is handed out, because an older ServerApp dies of an object
    /// that is not found.
    pub(crate) async fn are_intact(&self, wanted: Vec<WantedBlob>) -> Result<bool, Fault> {
        if wanted.is_empty() {
            return Ok(true);
        }
        let blobs = self.blobs()?.clone();
        let absent = tokio::task::spawn_blocking(move || {
            wanted.into_iter().filter(|blob| !blobs.is_here(blob.name, blob.size)).collect()
        });
        let absent: Vec<_> = absent.await.map_err(Fault::unavailable)?;
        let mut are_intact = true;
        for WantedBlob { run, id, name, size } in absent {
            if self.blobs()?.find(name, id, size).await.map_err(files_fault)?.is_none() {
                self.give_up(run, id, ObjectLocation::Blob(name)).await?;
                are_intact = false;
            }
        }
        Ok(are_intact)
    }

    /// Changes nothing if the object was freed just now.
    async fn give_up(&self, run: RunId, id: ObjectId, place: ObjectLocation) -> Result<(), Fault> {
        let damaged = self.transact(|state, now| {
            state.object_damaged(run, id, place, "its bytes are missing or have changed", now);
            Ok(())
        });
        damaged.await
    }
}

pub(crate) struct WantedBlob {
    run: RunId,
    id: ObjectId,
    name: BlobName,
    size: u64,
}

/// The blobs of a reply.
pub(crate) fn blobs_in<'a>(
    state: &'a mut State,
    run: RunId,
    reply: &'a Envelope,
) -> impl Iterator<Item = WantedBlob> {
    reply.tree.objects().iter().filter_map(move |&id| match state.locate(Party::App, run, id) {
        Ok(ObjectSource::Stored { size, place: ObjectLocation::Blob(name) }) => {
            Some(WantedBlob { run, id, name, size })
        }
        _ => None,
    })
}

/// The blobs that the state refers to.
pub(crate) fn blobs_of(state: &State) -> HashSet<BlobName> {
    let names = state.messages().objects().filter_map(|object| match object.place {
        ObjectLocation::Blob(name) => Some(name),
        ObjectLocation::Row => None,
    });
    names.collect()
}
