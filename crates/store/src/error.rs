use std::{io, path::PathBuf};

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
    #[error("the database did not answer in time")]
    Timeout,
    #[error("the database holds a row that Umbel cannot read: {0}")]
    Row(String),
    #[error("{0}")]
    Sql(sqlx::Error),
    #[error("{0}")]
    Sqlite(rusqlite::Error),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

pub(crate) fn at(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::File { path: path.into(), cause }
}
