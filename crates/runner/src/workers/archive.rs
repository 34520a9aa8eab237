//! The versions of nodes' contexts that a restart or a later attempt may need.
//!
//! A context is stored under its hash, so a damaged one is never taken for whole.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use crate::link::{Link, Rpc};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};
use umbel_host::channel::memory_file;
use umbel_wire::{
    flower::object::Hasher,
    umbel::runner::{Lineages, MOST_LINEAGES},
};

pub const LIST_SPENT: Rpc<Lineages, Lineages> = Rpc::new("/umbel.v1.runner.NodeRunner/ListSpent");
/// A node does not always hear that a lineage is spent. It may have restarted near the run's end, or
/// the run may be pruned. So it asks again, ever more rarely.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const RAREST_SWEEP: Duration = Duration::from_hours(1);
const RESERVE_BYTES: u64 = 1 << 30;
const PIECE_BYTES: u64 = 256 << 10;

/// A lineage, and the id that its apps know a node by.
pub(super) type Owner = (u64, u64);
type ByHash = HashMap<String, Arc<[u8]>>;

pub struct Archive {
    place: Place,
    /// A run has ended, so its lineage may be spent.
    pub is_due: Notify,
}

enum Place {
    /// With a folder for each lineage.
    Disk(PathBuf),
    /// The folder of one lineage's nodes, which the server frees.
    WithCheckpoints(PathBuf),
    Memory(Mutex<HashMap<Owner, ByHash>>),
}

/// Calls `take` with each piece, and leaves the file's offset alone, which a worker shares.
fn each_piece(file: &File, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let len = file.metadata()?.len();
    let mut buffer = vec![0; PIECE_BYTES.min(len) as usize];
    (0..len).step_by(PIECE_BYTES as usize).try_for_each(|offset| {
        let piece = &mut buffer[..PIECE_BYTES.min(len - offset) as usize];
        file.read_exact_at(piece, offset).and_then(|()| take(piece))
    })
}

/// A full disk would hold up the run itself, and a server that shares it.
pub(crate) fn require_room(folder: &Path, bytes: u64) -> io::Result<()> {
    let has_room = umbel_host::disk::space(folder)?
        .is_none_or(|disk| disk.free >= bytes + RESERVE_BYTES.min(disk.total / 10));
    if has_room { Ok(()) } else { Err(io::Error::other("the disk is nearly full")) }
}

pub(super) fn hash(context: &File) -> io::Result<String> {
    let mut hasher = Hasher::default();
    each_piece(context, |piece| {
        hasher.update(piece);
        Ok(())
    })?;
    Ok(hex::encode(&hasher.finish()[..16]))
}

impl Archive {
    fn at(place: Place) -> Arc<Self> {
        Arc::new(Self { place, is_due: Notify::new() })
    }

    pub fn on_disk(folder: PathBuf) -> Arc<Self> {
        Self::at(Place::Disk(folder))
    }

    pub fn in_memory() -> Arc<Self> {
        Self::at(Place::Memory(Mutex::default()))
    }

    pub fn with_checkpoints(folder: PathBuf) -> Arc<Self> {
        Self::at(Place::WithCheckpoints(folder))
    }

    fn folder(&self, (lineage, node): Owner) -> PathBuf {
        match &self.place {
            Place::Disk(folder) => folder.join(format!("{lineage}/{node}")),
            Place::WithCheckpoints(folder) => folder.join(node.to_string()),
            Place::Memory(_) => PathBuf::new(),
        }
    }

    /// Stores the context, and drops the node's others, apart from those in `kept`. Blocks.
    pub(super) fn put(
        &self,
        owner: Owner,
        name: &str,
        context: &File,
        kept: &[&str],
    ) -> io::Result<()> {
        let is_needed = |other: &str| other == name || kept.contains(&other);
        if let Place::Memory(all) = &self.place {
            let bytes = umbel_host::channel::contents(context)?.into();
            let mut all = all.lock();
            let own = all.entry(owner).or_default();
            own.insert(name.to_owned(), bytes);
            own.retain(|other, _| is_needed(other));
            return Ok(());
        }
        let folder = self.folder(owner);
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            for entry in fs::read_dir(&folder)?.flatten() {
                if !entry.file_name().to_str().is_some_and(is_needed) {
                    fs::remove_file(entry.path())?;
                }
            }
            require_room(&folder, context.metadata()?.len())?;
            let (path, draft) = (folder.join(name), folder.join("state.draft"));
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
            each_piece(context, |piece| file.write_all(piece))?;
            fs::rename(draft, path)
        };
        write().map_err(|error| io::Error::other(format!("{}: {error}", folder.display())))
    }

    /// `name` must be hex digits. Blocks.
    pub(super) fn get(&self, owner: Owner, name: &str) -> io::Result<File> {
        let mut copy = memory_file()?;
        match &self.place {
            Place::Memory(all) => {
                let bytes = all.lock().get(&owner).and_then(|own| own.get(name).cloned());
                let lost = || io::Error::other("it is kept in memory, and the node has restarted");
                copy.write_all(&bytes.ok_or_else(lost)?)?;
            }
            _ => _ = io::copy(&mut File::open(self.folder(owner).join(name))?, &mut copy)?,
        }
        if hash(&copy)? == name { Ok(copy) } else { Err(io::Error::other("its file is damaged")) }
    }

    fn lineages(&self) -> Vec<u64> {
        let all: BTreeSet<_> = match &self.place {
            Place::Disk(folder) => {
                let entries = fs::read_dir(folder).into_iter().flatten().flatten();
                entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
            }
            Place::WithCheckpoints(_) => BTreeSet::new(),
            Place::Memory(all) => all.lock().keys().map(|&(lineage, _)| lineage).collect(),
        };
        all.into_iter().collect()
    }

    /// Frees what no attempt will need. Never returns.
    pub async fn sweep<T>(&self, link: &Link) -> T {
        let mut pause = FIRST_PAUSE;
        loop {
            for ids in self.lineages().chunks(MOST_LINEAGES) {
                let spent = link.call(&LIST_SPENT, Lineages { ids: ids.to_vec() }).await;
                for lineage in spent.unwrap_or_default().ids {
                    match &self.place {
                        Place::Disk(folder) => {
                            let _ =
                                tokio::fs::remove_dir_all(folder.join(lineage.to_string())).await;
                        }
                        Place::WithCheckpoints(_) => {}
                        Place::Memory(all) => all.lock().retain(|owner, _| owner.0 != lineage),
                    }
                }
            }
            pause = match timeout(pause, self.is_due.notified()).await {
                Ok(()) => FIRST_PAUSE,
                Err(_) => RAREST_SWEEP.min(pause * 2),
            };
        }
    }
}
