//! The durable form of Umbel's state, on SQLite or Postgres.
//!
//! One [`Writer`] owns a database and commits whole batches of changes; what it has committed
//! survives a crash or a power cut. Any number of [`History`] readers may run beside it. Large
//! objects live in [`Blobs`], which survive a killed process and are verified after any start.

mod batch;
mod blobs;
mod campaign_rows;
mod error;
mod history;
mod owner;
mod postgres;
mod rows;
mod sql;
mod sqlite;
mod sqlite_thread;
mod writer;

use std::path::PathBuf;

pub use batch::Batch;
pub use blobs::Blobs;
pub use error::Error;
pub use history::{EventFilter, History};
pub use owner::Owner;
pub use writer::Writer;

#[derive(Clone, PartialEq, Eq)]
pub enum Database {
    Sqlite(PathBuf),
    /// A URL, which may hold a password.
    Postgres(String),
}

impl Database {
    pub fn parse(text: &str) -> Result<Self, Error> {
        match text.split_once("://") {
            None => Ok(Self::Sqlite(text.into())),
            Some(("postgres" | "postgresql", _)) => Ok(Self::Postgres(text.to_owned())),
            // As in stock Flower's URLs, a fourth slash starts an absolute path.
            Some(("sqlite", path)) => {
                Ok(Self::Sqlite(path.strip_prefix('/').unwrap_or(path).into()))
            }
            Some((scheme, _)) => Err(Error::Scheme(scheme.to_owned())),
        }
    }
}
