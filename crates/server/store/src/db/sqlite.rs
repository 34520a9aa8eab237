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
    AssertSqlSafe, ConnectOptions, Connection as _,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};

use crate::{
    Error, Owner,
    db::{
        migrations::{self, FORMAT},
        sql::Pool,
    },
    error::at,
};

const APPLICATION_ID: [u8; 4] = *b"Umbl";
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// This keeps the WAL index in our own memory; cluster file systems cannot share it safely.
pub(crate) fn vfs() -> &'static str {
    super::sqlite_locks::tolerate_their_absence();
    "unix-excl"
}

pub(crate) fn options(path: &Path) -> SqliteConnectOptions {
    SqliteConnectOptions::new()
        .filename(path)
        .vfs(vfs())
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
    if found > FORMAT {
        return Err(Error::Newer { place: path.display().to_string(), found, known: FORMAT });
    }
    Ok(())
}

pub(crate) async fn take(path: &Path) -> Result<(Connection, Owner), Error> {
    check_header(path)?;
    let owner = Owner::claim(&owner_path(path), path).await?;
    File::options().create(true).append(true).mode(0o600).open(path).map_err(at(path))?;

    upgrade(path).await?;

    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags_and_vfs(path, flags, vfs())?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.execute_batch("PRAGMA synchronous = FULL")?;
    // This comes after the upgrade, so that the application id is in the file and not in its WAL.
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16777216")?;
    Ok((connection, owner))
}

/// The statements that mark a file as Umbel's, in this format.
pub(crate) fn stamp(format: i64) -> String {
    let id = i32::from_be_bytes(APPLICATION_ID);
    format!("PRAGMA application_id = {id}; PRAGMA user_version = {format}")
}

/// Brings the file to the current format, in one transaction.
pub(crate) async fn upgrade(path: &Path) -> Result<(), Error> {
    let mut connection = options(path).connect().await?;
    let upgraded = async {
        let found = sqlx::query_scalar("PRAGMA user_version").fetch_one(&mut connection).await?;
        check_format(path, found)?;
        if found < FORMAT {
            let mut transaction = connection.begin().await?;
            migrations::apply(migrations::SQLITE, found, &mut *transaction).await?;
            sqlx::raw_sql(AssertSqlSafe(stamp(FORMAT))).execute(&mut *transaction).await?;
            transaction.commit().await?;
        }
        Ok(())
    };
    let upgraded = upgraded.await;
    connection.close().await?;
    upgraded
}

/// For the process that owns the file. They open it for writing, because a read-only connection would want a shared WAL index.
pub(crate) fn readers(path: &Path) -> Pool {
    let pool = SqlitePoolOptions::new().max_connections(3).test_before_acquire(false);
    Pool::Sqlite(pool.connect_lazy_with(options(path).pragma("query_only", "on")))
}
