//! Keeps a second server off state that is in use.
//!
//! A file lock does that on one host. Some cluster mounts do not share locks between hosts, and
//! some have none, so the file also names its owner, who keeps rewriting it.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use umbel_host::{Process, locks};

use crate::{Error, error::at};

const BEAT: Duration = Duration::from_secs(2);
/// A record that stays the same for this long was left by a server that is gone.
const WATCH: Duration = Duration::from_secs(10);
/// Without a lock, servers that start together each write their record, and the last one wins. This
/// is how long each waits for the others to have written.
const SETTLE: Duration = Duration::from_millis(500);
/// Readers do not wait, and go by the file's age instead, with room for clocks that differ.
const STALE: Duration = Duration::from_secs(60);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct OwnerRecord {
    host: String,
    pid: u32,
    beat: u64,
}

/// Held for as long as the state is in use.
pub struct Owner {
    tenancy: Arc<Tenancy>,
    beating: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

struct Tenancy {
    path: PathBuf,
    record: OwnerRecord,
    is_locked: bool,
    /// By the wall clock, which goes on while the host is suspended.
    confirmed_at: Mutex<SystemTime>,
}

/// Opens the file anew, which makes NFS fetch its latest content.
fn read(path: &Path) -> Option<OwnerRecord> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn in_use(guarded: &Path, record: Option<OwnerRecord>) -> Error {
    let owner =
        record.map_or("just starting".to_owned(), |r| format!("pid {} on {}", r.pid, r.host));
    Error::InUse { place: guarded.display().to_string(), owner }
}

impl Owner {
    /// `path` is the owner file; `guarded` is what it stands for.
    pub async fn claim(path: &Path, guarded: &Path) -> Result<Self, Error> {
        let options = File::options().create(true).write(true).truncate(false).clone();
        let file = options.open(path).map_err(at(path))?;
        // A server that was just killed holds the lock for a moment.
        let began = Instant::now();
        let is_locked = loop {
            match file.try_lock() {
                Ok(()) => break true,
                Err(TryLockError::Error(error)) if locks::are_missing(&error) => break false,
                Err(TryLockError::Error(error)) => return Err(at(path)(error)),
                Err(TryLockError::WouldBlock) if began.elapsed() > Duration::from_secs(1) => {
                    return Err(in_use(guarded, read(path)));
                }
                Err(TryLockError::WouldBlock) => {
                    tokio::time::sleep(Duration::from_millis(20)).await
                }
            }
        };

        let host = umbel_host::hostname();
        if let Some(found) = read(path).filter(|record| !is_locked || record.host != host) {
            tracing::info!(
                "checking that the server on {} no longer uses {}",
                found.host,
                guarded.display()
            );
            while began.elapsed() < WATCH {
                tokio::time::sleep(Duration::from_millis(200)).await;
                if let Some(newer) = read(path).filter(|record| *record != found) {
                    return Err(in_use(guarded, Some(newer)));
                }
            }
        }

        let mut record = OwnerRecord { host, pid: std::process::id(), beat: 0 };
        // Of one length, so that a rewrite needs no truncation and no new disk space.
        let write = |file: &File, record: &OwnerRecord| {
            file.write_all_at(format!("{:<200}\n", serde_json::to_string(record)?).as_bytes(), 0)?;
            file.sync_data()
        };
        write(&file, &record).map_err(at(path))?;
        if !is_locked {
            tokio::time::sleep(SETTLE).await;
            let found = read(path);
            if found.as_ref() != Some(&record) {
                return Err(in_use(guarded, found));
            }
        }
        let tenancy = Arc::new(Tenancy {
            is_locked,
            path: path.to_owned(),
            record: record.clone(),
            confirmed_at: Mutex::new(SystemTime::now()),
        });
        let (stop, stopped) = mpsc::channel();
        let beating = tenancy.clone();
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
                beating.exit_if_lost();
                record.beat += 1;
                // Trouble with the disk shows in the commits, which report it.
                if write(&file, &record).is_ok() {
                    *beating.confirmed_at.lock() = SystemTime::now();
                }
            }
            beating.exit_if_lost();
            let _ = file.set_len(0);
        });
        Ok(Self { tenancy, beating: Some((stop, thread)) })
    }

    /// To be called before each write to the guarded state.
    pub(crate) fn exit_if_lost(&self) {
        self.tenancy.exit_if_lost();
    }

    /// For a reader, so that it does not pass a live server's state off as final. It takes no lock.
    pub fn check_absent(path: &Path, guarded: &Path) -> Result<(), Error> {
        let Some(record) = read(path) else { return Ok(()) };
        let age = path.metadata().and_then(|meta| meta.modified()).map_err(at(path))?.elapsed();
        let has_died = record.host == umbel_host::hostname()
            && (record.pid == std::process::id() || Process::find(record.pid).is_none());
        if has_died || age.unwrap_or_default() > STALE {
            return Ok(());
        }
        Err(in_use(guarded, Some(record)))
    }
}

impl Tenancy {
    /// A server that was suspended may wake up to find that one on another host has taken over.
    /// Even closing the database would then damage it, so the process ends on the spot.
    fn exit_if_lost(&self) {
        // Without a lock, a rival's record may also have been slower than `SETTLE`.
        let trusted = if self.is_locked { WATCH / 2 } else { BEAT / 2 };
        if self.confirmed_at.lock().elapsed().is_ok_and(|silence| silence < trusted) {
            return;
        }
        // A successor that has come and gone leaves the file empty.
        let Ok(bytes) = fs::read(&self.path) else { return };
        let found = serde_json::from_slice::<OwnerRecord>(&bytes).ok();
        let own = &self.record;
        if bytes.is_empty() || found.is_some_and(|r| (&r.host, r.pid) != (&own.host, own.pid)) {
            let path = self.path.display();
            tracing::error!("another server took over {path} while this one stood still");
            std::process::exit(1);
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.beating.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
