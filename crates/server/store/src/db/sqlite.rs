//! Opens a SQLite file.

use std::{
    fs::File,
    io::{ErrorKind, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rusqlite::{Connection, OpenFlags};
use sqlx::{
    ConnectOptions,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};

use crate::{Error, Owner, db::sql::Pool, error::at};

/// The format is the number of migrations applied. It is kept in `PRAGMA user_version`.
pub(crate) const MIGRATIONS: &[&str] = &[
    include_str!("../../../../../migrations/sqlite/0001_initial.sql"),
    include_str!("../../../../../migrations/sqlite/0002_campaigns.sql"),
    include_str!("../../../../../migrations/sqlite/0003_lease.sql"),
    include_str!("../../../../../migrations/sqlite/0004_releases.sql"),
    include_str!("../../../../../migrations/sqlite/0005_safety.sql"),
];
const KNOWN: i64 = MIGRATIONS.len() as i64;
pub(crate) const APPLICATION_ID: [u8; 4] = *b"Umbl";
/// This keeps the WAL index in our own memory; cluster file systems cannot share it safely.
pub(crate) const VFS: &str = "unix-excl";
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn options(path: &Path) -> SqliteConnectOptions {
    SqliteConnectOptions::new()
        .filename(path)
        .vfs(VFS)
        .busy_timeout(BUSY_TIMEOUT)
        .statement_cache_capacity(200)
        .disable_statement_logging()
}

pub(crate) fn owner_path(path: &Path) -> PathBuf {
    path.with_added_extension("owner")
}

/// Judges the file by its header, since merely opening it with SQLite can change it.
pub(crate) fn check_header(path: &Path) -> Result<(), Error> {
    let mut header = Vec::new();
    match File::open(path) {
        Ok(file) => file.take(100).read_to_end(&mut header).map_err(at(path))?,
        Err(error) if error.kind() == ErrorKind::NotFound => 0,
        Err(error) => return Err(at(path)(error)),
    };
    let field = |offset: usize| header.get(offset..)?.first_chunk::<4>().copied();
    match field(60) {
        _ if header.is_empty() => Ok(()),
        Some(format) if field(68) == Some(APPLICATION_ID) => {
            check_format(path, i32::from_be_bytes(format).into())
        }
        _ => Err(Error::Foreign(path.display().to_string())),
    }
}

pub(crate) fn check_format(path: &Path, found: i64) -> Result<(), Error> {
    if found > KNOWN {
        return Err(Error::Newer { place: path.display().to_string(), found, known: KNOWN });
    }
    Ok(())
}

pub(crate) async fn take(path: &Path) -> Result<(Connection, Owner), Error> {
    check_header(path)?;
    let owner = Owner::claim(&owner_path(path), path).await?;
    File::options().create(true).append(true).mode(0o600).open(path).map_err(at(path))?;

    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags_and_vfs(path, flags, VFS)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.execute_batch("PRAGMA synchronous = FULL")?;
    let found: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    check_format(path, found)?;
    upgrade(&connection, found)?;
    // Only now, so that the application id is in the file itself and not in its WAL.
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16777216")?;
    Ok((connection, owner))
}

pub(crate) fn upgrade(connection: &Connection, found: i64) -> rusqlite::Result<()> {
    let id = i32::from_be_bytes(APPLICATION_ID);
    (1..).zip(MIGRATIONS).filter(|(format, _)| *format > found).try_for_each(
        |(format, migration)| {
            let stamp = format!("PRAGMA application_id = {id}; PRAGMA user_version = {format}");
            connection.execute_batch(&format!("BEGIN; {migration}; {stamp}; COMMIT"))
        },
    )
}

/// For the process that owns the file. They open it for writing, because a read-only connection would want a shared WAL index.
pub(crate) fn readers(path: &Path) -> Pool {
    let pool = SqlitePoolOptions::new().max_connections(3).test_before_acquire(false);
    Pool::Sqlite(pool.connect_lazy_with(options(path).pragma("query_only", "on")))
}
