//! Backups: one tar archive, the same for both databases and wherever blobs are kept.
//!
//! | Entry | Holds |
//! |---|---|
//! | `umbel-backup.json` | The [`Manifest`] |
//! | `tables/NAME/N.jsonl` | Rows, one JSON array a line |
//! | `blobs/NAME` | A large object of a live message |
//! | `outputs/RUN/…` | An output of a finished run |
//! | `totals.json` | The [`Totals`] |
//! | `sha256` | The hash of all bytes before this entry's content |
//!
//! Tables and columns are read off the database, so a migration needs no change here.

mod read;
mod restore;
mod tables;
mod write;

use std::collections::BTreeMap;

pub use read::Backup;
use serde::{Deserialize, Serialize};
pub use write::Original;

const MANIFEST: &str = "umbel-backup.json";
const TABLES: &str = "tables";
const TOTALS: &str = "totals.json";
const SEAL: &str = "sha256";
/// Of the archive, as above. The tables have a format of their own.
const LAYOUT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    layout: u32,
    /// The number of migrations that the tables have been through.
    pub format: i64,
    /// Of the Umbel that wrote it.
    pub version: String,
    /// RFC 3339.
    pub created_at: String,
    /// The state directory called for accounts, whether or not the tables say so too.
    #[serde(default)]
    has_accounts: bool,
    /// The columns of each table, in the order of its rows' values.
    tables: BTreeMap<String, Vec<String>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    /// By table.
    pub rows: BTreeMap<String, u64>,
    pub blobs: u64,
    /// Blobs that rows refer to, and that were not to be found.
    pub blobs_missing: u64,
    pub outputs: u64,
    /// Links and the like in output folders.
    pub outputs_left_out: u64,
}
