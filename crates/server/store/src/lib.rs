//! The durable form of Umbel's state, on SQLite or Postgres.
//!
//! One [`Writer`] owns a database and commits whole batches of changes; what it has committed
//! survives a crash or a power cut. Any number of [`History`] readers may run beside it. Large
//! objects live in [`Blobs`], which survive a killed process and are verified after any start.
//! What ServerApps write is in [`Outputs`]. Both can be kept in a [`Bucket`].

mod backup;
mod db;
mod error;
mod files;
mod owner;
mod system_roots;

use std::path::PathBuf;

pub use backup::{Backup, Manifest, Original, Totals};
pub use db::{
    batch::{Batch, Removal},
    commit_count::CommitCount,
    history::{EventFilter, History},
    lease::{Holder, Lease, LeaseRow},
    lease_table::LeaseTable,
    prune::{Expired, OldRun},
    writer::Writer,
};
pub use error::Error;
pub use files::{
    archive::{Pieces, unpack},
    blob_names::BlobNames,
    blobs::{Blobs, DeletionPause},
    bucket::{Bucket, BucketCredentials},
    bucket_address::BucketAddress,
    bucket_blobs::BucketBlobs,
    checkpoints::{Checkpoints, Model},
    outputs::{FilePiece, Listing, Outputs},
    stores::Stores,
};
pub use owner::Owner;
use percent_encoding::percent_decode_str;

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

    /// The TCP port of a Postgres server.
    pub fn port(&self) -> Option<u16> {
        let Self::Postgres(url) = self else { return None };
        db::postgres_url::port(url)
    }

    /// The passwords in a Postgres URL.
    pub fn passwords(&self) -> Vec<String> {
        let Self::Postgres(url) = self else { return Vec::new() };
        let Ok(url) = url::Url::parse(url) else { return Vec::new() };
        let before_host = url.password().map(|text| percent_decode_str(text).decode_utf8_lossy());
        let in_query = url.query_pairs().filter(|(key, _)| key == "password").map(|pair| pair.1);
        before_host.into_iter().chain(in_query).map(String::from).collect()
    }

    /// It replaces any password in the URL.
    pub fn with_password(self, password: &str) -> Result<Self, Error> {
        let Self::Postgres(url) = self else { return Err(Error::NoUrl) };
        let mut url = url::Url::parse(&url).map_err(|_| Error::NoUrl)?;
        url.query_pairs_mut().append_pair("password", password);
        Ok(Self::Postgres(url.into()))
    }
}
