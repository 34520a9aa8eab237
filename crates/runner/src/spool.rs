//! What a node has on its disk of one run's transfers, so that it goes on with them after a restart.
//!
//! `chunks/ID` has the chunks that it has downloaded of its latest large message. `replies/NODE` has a
//! reply until the server has it: the payload, then JSON, then the length of that. Nothing is synced,
//! since all is hashed before it is used. A file that cannot be written costs only its use.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, ensure};
use umbel_wire::umbel::runner::Messages;

use crate::{
    frames::Batch,
    pack::Packed,
    payload::{Payload, Span},
    transfer::{self, blocking},
    workers::require_room,
};

const CHUNKS: &str = "chunks";
const REPLIES: &str = "replies";
const LENGTH_BYTES: u64 = 8;

pub struct Spool {
    folder: PathBuf,
    is_spent: AtomicBool,
}

/// The entries whose names are such.
fn entries<Name: std::str::FromStr + Ord>(folder: &Path) -> BTreeMap<Name, PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
        .collect()
}

impl Spool {
    /// `parent` has a folder for each run, which is made with its first file.
    pub fn new(parent: &Path, run: u64) -> Arc<Self> {
        Arc::new(Self { folder: parent.join(run.to_string()), is_spent: false.into() })
    }

    /// Those that an earlier process has left, by run.
    pub fn left_in(parent: &Path) -> BTreeMap<u64, Arc<Self>> {
        entries(parent).into_keys().map(|run| (run, Self::new(parent, run))).collect()
    }

    /// Has the folder removed once nothing writes to it any more.
    pub fn discard(&self) {
        self.is_spent.store(true, Ordering::Relaxed);
    }

    fn create(&self, kind: &str, name: &str, bytes: u64) -> io::Result<File> {
        let folder = self.folder.join(kind);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        require_room(&folder, bytes)?;
        File::options().write(true).create(true).truncate(true).mode(0o600).open(folder.join(name))
    }

    /// `id` has been checked. Blocks.
    pub(crate) fn keep_chunk(&self, id: &str, payload: &Payload, body: Span) {
        let file = self.create(CHUNKS, id, body.1);
        let _ = file.and_then(|mut file| payload.each_piece(body, |piece| file.write_all(piece)));
    }

    /// Removes all others. Blocks.
    pub(crate) fn chunks_among(&self, ids: &BTreeSet<String>) -> BTreeMap<String, PathBuf> {
        let mut chunks = entries(&self.folder.join(CHUNKS));
        let others = chunks.extract_if(.., |id, _| !ids.contains(id));
        others.for_each(|(_, path)| _ = fs::remove_file(path));
        chunks
    }

    /// `messages` and `packed` are made of `batch`.
    pub async fn keep_reply(
        &self,
        node: u64,
        batch: &Batch,
        (messages, packed): &(Messages, Arc<Packed>),
    ) -> anyhow::Result<()> {
        let json = serde_json::to_vec(&(batch, hex::encode(messages.envelopes.concat())))?;
        let (packed, all) = (packed.clone(), Span(0, packed.payload.len()));
        // Made on this thread, so that a call which is given up leaves no file to appear later.
        let mut file = self.create(REPLIES, &node.to_string(), all.1)?;
        blocking(move || {
            packed.payload.each_piece(all, |piece| file.write_all(piece))?;
            Ok(file.write_all(&[&json[..], &(json.len() as u64).to_le_bytes()].concat())?)
        })
        .await
    }

    /// The nodes that have one.
    pub fn replies(&self) -> Vec<u64> {
        entries(&self.folder.join(REPLIES)).into_keys().collect()
    }

    fn reply_file(&self, node: u64) -> PathBuf {
        self.folder.join(REPLIES).join(node.to_string())
    }

    pub async fn reply(&self, node: u64) -> anyhow::Result<(Messages, Arc<Packed>)> {
        let payload = Payload::of(File::open(self.reply_file(node))?)?;
        let before = |end: u64, len| {
            let start = end.checked_sub(len).context("its file is cut short")?;
            anyhow::Ok(payload.read_after(&[], Span(start, len))?)
        };
        let len = u64::from_le_bytes(before(payload.len(), LENGTH_BYTES)?[..].try_into()?);
        let json = before(payload.len() - LENGTH_BYTES, len)?;
        let (batch, envelope): (Batch, String) = serde_json::from_slice(&json)?;
        let reply = transfer::pack(batch, payload).await?;
        // The envelope has the hash of all objects, and the version of the node's state.
        ensure!(hex::encode(reply.0.envelopes.concat()) == envelope, "its file is damaged");
        Ok(reply)
    }

    pub async fn forget_reply(&self, node: u64) {
        let _ = tokio::fs::remove_file(self.reply_file(node)).await;
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if *self.is_spent.get_mut() {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}
