//! Reads a SQLite database that this process does not own, through a private copy.
//!
//! Opening the real file would lock it against the next server, and closing it would delete its
//! write-ahead log, even under a live server on a host that does not see our locks.

use std::{
    env,
    fs::{self, File},
    io::{self, ErrorKind, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rusqlite::{Connection, OpenFlags};
use sqlx::sqlite::SqlitePoolOptions;
use tempfile::TempDir;

use crate::{
    Error, Owner,
    db::{sql::Pool, sqlite},
    error::at,
};

const TRIES: usize = 5;
/// Backed by memory, for when the disk is full.
const SPARE_FOLDER: &str = "/dev/shm";
const WAL_HEADER_BYTES: u64 = 32;

pub(crate) struct PrivateCopy {
    folder: TempDir,
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// A copy is whole if this was the same before and after it was made.
#[derive(PartialEq)]
enum Version {
    /// Until this header changes, the log has every page that is being moved into the main file.
    Wal(Vec<u8>),
    /// With no log, the main file must not change at all.
    File { inode: u64, size: u64, changed: (i64, i64) },
}

fn version(path: &Path) -> io::Result<Version> {
    let mut header = Vec::new();
    match File::open(with_suffix(path, "-wal")) {
        Ok(wal) => _ = wal.take(WAL_HEADER_BYTES).read_to_end(&mut header)?,
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    if !header.is_empty() {
        return Ok(Version::Wal(header));
    }
    // Opening the file makes NFS fetch its latest attributes.
    let meta = File::open(path)?.metadata()?;
    let changed = (meta.ctime(), meta.ctime_nsec());
    Ok(Version::File { inode: meta.ino(), size: meta.size(), changed })
}

fn copy_into(parent: &Path, path: &Path) -> io::Result<TempDir> {
    for _ in 0..TRIES {
        let folder = TempDir::with_prefix_in("umbel-read-", parent)?;
        fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        let before = version(path)?;
        for suffix in ["", "-wal", "-journal"] {
            let mut original = match File::open(with_suffix(path, suffix)) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                other => other?,
            };
            // Not `fs::copy`, which would make the copy of a read-only file read-only.
            io::copy(&mut original, &mut File::create(with_suffix(&file_in(&folder), suffix))?)?;
        }
        if version(path)? == before {
            return Ok(folder);
        }
    }
    Err(io::Error::other("it keeps changing, so a server is using it"))
}

fn file_in(folder: &TempDir) -> PathBuf {
    folder.path().join("copy.db")
}

impl PrivateCopy {
    /// In the format that the original has. Blocks.
    pub fn of(path: &Path) -> Result<Self, Error> {
        Owner::check_absent(&sqlite::owner_path(path), path)?;
        sqlite::check_header(path)?;
        // SQLite keeps the log beside the file that a link leads to.
        let real = path.canonicalize().map_err(at(path))?;
        let temporary = env::temp_dir();
        let copied = copy_into(&temporary, &real).or_else(|error| {
            let cause = format!("cannot copy it to {} (TMPDIR): {error}", temporary.display());
            copy_into(SPARE_FOLDER.as_ref(), &real).map_err(|_| io::Error::other(cause))
        });
        let copy = Self { folder: copied.map_err(at(path))? };
        let connection = copy.connect()?;
        // This moves the log into the copy, which is then one file.
        connection.execute_batch("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")?;
        let format = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        sqlite::check_format(path, format)?;
        Ok(copy)
    }

    fn connect(&self) -> rusqlite::Result<Connection> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE;
        Connection::open_with_flags_and_vfs(file_in(&self.folder), flags, sqlite::vfs())
    }

    /// For as long as the copy lives.
    pub fn readers(&self) -> Pool {
        sqlite::readers(&file_in(&self.folder))
    }

    /// Upgrades the copy and keeps it open without a name, so that even a killed reader leaves
    /// nothing behind.
    pub async fn into_current(self) -> Result<Pool, Error> {
        sqlite::upgrade(&file_in(&self.folder)).await?;
        let pool =
            SqlitePoolOptions::new().max_connections(1).idle_timeout(None).max_lifetime(None);
        Ok(Pool::Sqlite(pool.connect_with(sqlite::options(&file_in(&self.folder))).await?))
    }
}
