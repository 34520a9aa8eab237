//! Keeps a second server off state that is in use.
//!
//! A file lock does that on one host. Some cluster mounts do not share locks between hosts, so the
//! file also names its owner, who keeps rewriting it.

use std::{
    fs::{self, File, TryLockError},
    io::ErrorKind,
    os::unix::fs::FileExt,
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::{Error, error::at};

const BEAT: Duration = Duration::from_secs(2);
/// A record that stays the same for this long was left by a server that is gone.
const WATCH: Duration = Duration::from_secs(10);
/// Readers do not wait, and go by the file's age instead, with room for clocks that differ.
const STALE: Duration = Duration::from_secs(60);

#[derive(PartialEq, Serialize, Deserialize)]
struct Record {
    host: String,
    pid: u32,
    beat: u64,
}

/// Held for as long as the state is in use.
pub struct Owner {
    beating: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

fn this_host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Opens the file anew, which makes NFS fetch its latest content.
fn read(path: &Path) -> Option<Record> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn in_use(guarded: &Path, record: Option<Record>) -> Error {
    let owner =
        record.map_or("just starting".to_owned(), |r| format!("pid {} on {}", r.pid, r.host));
    Error::InUse { place: guarded.display().to_string(), owner }
}

impl Owner {
    /// `path` is the owner file; `guarded` is what it stands for.
    pub async fn claim(path: &Path, guarded: &Path) -> Result<Self, Error> {
        let options = File::options().create(true).write(true).truncate(false).clone();
        let file = options.open(path).map_err(at(path))?;
        // A reader holds the lock for a moment, and so does a server that was just killed.
        let began = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(at(path)(error)),
                Err(TryLockError::WouldBlock) if began.elapsed() > Duration::from_secs(1) => {
                    return Err(in_use(guarded, read(path)));
                }
                Err(TryLockError::WouldBlock) => {
                    tokio::time::sleep(Duration::from_millis(20)).await
                }
            }
        }

        let host = this_host();
        if let Some(found) = read(path).filter(|record| record.host != host) {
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

        let mut record = Record { host, pid: std::process::id(), beat: 0 };
        // Of one length, so that a rewrite needs no truncation and no new disk space.
        let write = |file: &File, record: &Record| {
            file.write_all_at(format!("{:<200}\n", serde_json::to_string(record)?).as_bytes(), 0)?;
            file.sync_data()
        };
        write(&file, &record).map_err(at(path))?;
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
                record.beat += 1;
                // Trouble with the disk shows in the commits, which report it.
                let _ = write(&file, &record);
            }
            let _ = file.set_len(0);
        });
        Ok(Self { beating: Some((stop, thread)) })
    }

    /// For a reader, which must not open state that a server is using.
    pub fn check_absent(path: &Path, guarded: &Path) -> Result<(), Error> {
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            other => other.map_err(at(path))?,
        };
        let record = read(path);
        let age = file.metadata().and_then(|meta| meta.modified()).map_err(at(path))?.elapsed();
        let is_elsewhere = record.as_ref().is_some_and(|record| record.host != this_host());
        let is_locked = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        if is_locked || (is_elsewhere && age.unwrap_or_default() < STALE) {
            return Err(in_use(guarded, record));
        }
        Ok(())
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
