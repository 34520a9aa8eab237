//! Has the server keep a lineage's checkpoints. Under an executor, that takes copying them.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io::Write,
    path::Component,
};

use anyhow::{anyhow, bail, ensure};
use bytes::Bytes;
use tokio::sync::Mutex;
use umbel_host::FileVersion;
use umbel_wire::{
    flower::Empty,
    state_files::checkpoints::{is_draft, may_change, upload_stage},
    umbel::runner::*,
};

use crate::{
    attend::attempt::AttemptFolders,
    link::{Link, Rpc, refused},
    pieces,
};

pub const BEGIN: Rpc<Empty, Empty> = Rpc::new("/umbel.v1.runner.Checkpointing/Begin");
pub const TELL: Rpc<News, Empty> = Rpc::new("/umbel.v1.runner.Checkpointing/Tell");
pub const GATHER: Rpc<CheckpointNodes, Gathered> =
    Rpc::large("/umbel.v1.runner.Checkpointing/Gather");
pub const ASSESS: Rpc<Empty, Assessment> = Rpc::new("/umbel.v1.runner.Checkpointing/Assess");
const KEEP: Rpc<KeepRequest, KeepResponse> = Rpc::large("/umbel.v1.runner.Checkpointing/Keep");
const LIST: Rpc<Empty, FileList> = Rpc::large("/umbel.v1.runner.Checkpointing/ListFiles");
const GET: Rpc<Piece, Piece> = Rpc::large("/umbel.v1.runner.Checkpointing/GetPiece");
const PUT: Rpc<Piece, Empty> = Rpc::large("/umbel.v1.runner.Checkpointing/PutPiece");

/// A file has to be sent again if another replica takes over meanwhile.
const MOST_TRIES: u32 = 4;

pub struct Keeper {
    pub folders: AttemptFolders,
    /// The files that may change, as they were when the server last got them.
    sent: Mutex<HashMap<Bytes, FileVersion>>,
}

impl Keeper {
    pub fn new(folders: AttemptFolders) -> Self {
        Self { folders, sent: Mutex::default() }
    }

    /// Fills the copy from the server.
    pub async fn fetch(&self, link: &Link) -> anyhow::Result<()> {
        for file_list::File { name, size } in
            link.call(&LIST, Empty {}).await.map_err(refused)?.files
        {
            let is_plain =
                path(&name).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(is_plain, "{} is no name for a file of a checkpoint", path(&name).display());
            let target = self.folders.folder().join(path(&name));
            fs::create_dir_all(target.with_file_name(""))?;
            let mut file = File::create(target)?;
            for offset in (0..size).step_by(PIECE_BYTES as usize) {
                let piece = Piece { name: name.clone(), size, offset, content: Bytes::new() };
                file.write_all(&link.call(&GET, piece).await.map_err(refused)?.content)?;
            }
        }
        Ok(())
    }

    /// Returns once all that the folder holds now would outlast this host.
    pub async fn keep(&self, link: &Link) -> anyhow::Result<()> {
        let mut sent = self.sent.lock().await;
        for _ in 0..MOST_TRIES {
            let files = self.folders.is_copy.then(|| self.list());
            for (name, meta) in files.iter().flatten().filter(|(name, _)| may_change(path(name))) {
                if sent.get(name) != Some(&FileVersion::of(meta)) {
                    self.send(link, name).await?;
                    sent.insert(name.clone(), FileVersion::of(meta));
                }
            }
            let describe = |(name, meta): (_, Metadata)| file_list::File { name, size: meta.len() };
            let copy = files.map(|all| FileList { files: all.into_iter().map(describe).collect() });
            let KeepResponse { mut missing, trouble } =
                link.call(&KEEP, KeepRequest { copy }).await.map_err(refused)?;
            if missing.is_empty() {
                return trouble.map_or(Ok(()), |cause| Err(anyhow!(cause)));
            }
            missing.sort_by_key(|name| upload_stage(path(name)));
            for name in missing {
                self.send(link, &name).await?;
            }
        }
        bail!("its files did not reach the server whole")
    }

    fn list(&self) -> Vec<(Bytes, Metadata)> {
        pieces::list(self.folders.folder()).filter(|(name, _)| !is_draft(path(name))).collect()
    }

    async fn send(&self, link: &Link, name: &Bytes) -> anyhow::Result<()> {
        for piece in pieces::read(self.folders.folder(), name.clone())? {
            link.call(&PUT, piece?).await.map_err(refused)?;
        }
        Ok(())
    }
}
