use std::{io, path::PathBuf};

use sqlx::migrate::MigrateError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "`{0}://` is not a kind of database that Umbel knows; give a SQLite path or a postgres:// URL"
    )]
    Scheme(String),
    #[error(
        "{0} is not an Umbel database (stock Flower's, perhaps) and was left untouched; name a new one with --database"
    )]
    Foreign(String),
    #[error(
        "{place} was written by a newer Umbel (format {found}; this one knows up to {known}) and was left untouched"
    )]
    Newer { place: String, found: i64, known: i64 },
    #[error("{place} has the older format {found}; start `umbel serve` on it once to upgrade it")]
    Older { place: String, found: i64 },
    #[error("{place} is in use by another Umbel server ({owner})")]
    InUse { place: String, owner: String },
    #[error("another Umbel server has taken over the database")]
    Deposed,
    #[error("this replica has not been able to renew its lease")]
    Lapsed,
    #[error("the database is not named by a valid postgres:// URL")]
    NoUrl,
    #[error("cannot connect to Postgres as asked: {0}")]
    Settings(String),
    #[error(
        "Postgres declines TLS, which a password or a strict sslmode needs; set `ssl = on` in Postgres, connect through its Unix socket, or, on a network that you trust with the password, put sslmode=disable in the URL"
    )]
    TlsDeclined,
    #[error(
        "Postgres is behind transaction pooling, under which Umbel cannot hold its lock; connect directly, or set pool_mode = session for this database in PgBouncer"
    )]
    TransactionPooling,
    #[error(
        "Postgres lacks the last {missing} of Umbel's commits, as when a standby that lags is promoted; bring back a Postgres that has them, or accept their loss with the SQL `UPDATE commits SET stored = expected`"
    )]
    LostCommits { missing: i64 },
    #[error("Postgres has lost commits, so the state must be read anew")]
    Rewound,
    #[error("the database did not answer in time")]
    Timeout,
    #[error("the database holds a row that Umbel cannot read: {0}")]
    Row(String),
    #[error("{0}")]
    Sql(sqlx::Error),
    #[error("cannot upgrade the database: {0}")]
    Migration(MigrateError),
    #[error("{0}")]
    Sqlite(rusqlite::Error),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{place}: {cause}")]
    Bucket { place: String, cause: String },
    #[error("the receiver has gone, or has taken nothing for a minute")]
    Abandoned,
    #[error(
        "{0} is not empty, and was left untouched; a backup is restored only into empty places"
    )]
    NotEmpty(String),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error {
            // sqlx tells this from other trouble with TLS only by its text.
            sqlx::Error::Tls(cause) if cause.to_string() == "server does not support TLS" => {
                Self::TlsDeclined
            }
            other => Self::Sql(other),
        }
    }
}

impl From<MigrateError> for Error {
    fn from(error: MigrateError) -> Self {
        Self::Migration(error)
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

/// Runs file operations off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

pub(crate) fn at(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::File { path: path.into(), cause }
}
