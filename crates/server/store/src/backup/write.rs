//! Makes a backup, while commits go on.

use std::{path::Path, time::SystemTime};

use aws_lc_rs::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use futures_util::TryStreamExt;
use serde::Serialize;
use tempfile::TempDir;
use umbel_run_state::{RunId, Time};

use super::{
    LAYOUT, MANIFEST, Manifest, SEAL, TABLES, TOTALS, Totals,
    tables::{BackupCell, Tables},
};
use crate::{
    BlobNames, Blobs, Database, Error, History, Outputs, Pieces, Stores,
    db::{
        postgres,
        sql::{Int, unreadable},
        sqlite_copy::PrivateCopy,
    },
    error::at,
    files::{
        archive::{FileStream, Packer, pack},
        bucket_blobs, outputs,
    },
};

/// An entry's size comes before it, so rows are gathered up to about this much.
const CHUNK_BYTES: usize = 1 << 20;

/// What a backup is made of.
pub struct Original {
    history: History,
    blobs: Blobs,
    outputs: Outputs,
    has_accounts: bool,
    /// What a reader has to keep while it reads: its copy of the database, and a bucket's cache.
    _scratch: (Option<PrivateCopy>, Option<TempDir>),
}

fn json(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("maps have text keys");
    line.push(b'\n');
    line
}

impl Original {
    pub fn of_server(history: History, blobs: Blobs, outputs: Outputs) -> Self {
        Self { history, blobs, outputs, has_accounts: false, _scratch: (None, None) }
    }

    /// State that no server is using, which is only read. An older format is taken as it is, so
    /// that there can be a backup from before the upgrade.
    pub async fn visit(
        database: &Database,
        stores: &Stores,
        has_accounts: bool,
    ) -> Result<Self, Error> {
        let (pool, copy) = match database {
            Database::Sqlite(path) => {
                PrivateCopy::of(path).map(|copy| (copy.readers(), Some(copy)))?
            }
            Database::Postgres(url) => match postgres::visit(url).await {
                Err(Error::Older { found: 1.., .. }) => (postgres::readers(url)?, None),
                other => (other?, None),
            },
        };
        let cache = stores.bucket.as_ref().map(|_| TempDir::new()).transpose();
        let cache = cache.map_err(at(std::env::temp_dir()))?;
        let blob_dir = cache.as_ref().map_or(&*stores.blob_dir, TempDir::path);
        let blobs = Blobs::new(blob_dir, BlobNames::anonymous(), stores.bucket.clone());
        let (history, outputs) = (History { pool }, stores.outputs());
        Ok(Self { history, blobs, outputs, has_accounts, _scratch: (copy, cache) })
    }

    /// The archive. `turn` is held until it has been read or given up; it must keep other backups
    /// and pruning away.
    pub fn back_up(self, now: Time, turn: impl Send + 'static) -> Pieces {
        pack(async move |mut packer| {
            let _turn = turn;
            packer.hasher = Some(Context::new(&SHA256));
            let mut job = BackupJob { original: self, packer, now, totals: Totals::default() };
            job.add_state().await?;
            job.seal().await
        })
    }
}

struct BackupJob {
    original: Original,
    packer: Packer,
    now: Time,
    totals: Totals,
}

impl BackupJob {
    fn time(&self) -> SystemTime {
        self.now.utc().into()
    }

    async fn add(&mut self, name: &str, content: Vec<u8>) -> Result<(), Error> {
        self.packer.add(name, FileStream::bytes(content, self.time())).await
    }

    async fn add_state(&mut self) -> Result<(), Error> {
        // Before the snapshot: a blob in it is freed by a later commit, and so it stays.
        let pause = self.original.blobs.postpone_deletions();
        let mut tables = Tables::connect(&self.original.history.pool).await?;
        let manifest = Manifest {
            layout: LAYOUT,
            format: tables.freeze().await?,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            created_at: self.now.utc().to_rfc3339(),
            has_accounts: self.original.has_accounts,
            tables: tables.schema().await?,
        };
        self.add(MANIFEST, json(&manifest)).await?;
        for (table, columns) in &manifest.tables {
            self.add_table(&mut tables, table, columns).await?;
        }
        let objects =
            tables.all("SELECT blob, id, size FROM objects WHERE blob IS NOT NULL").await?;
        let finished = "SELECT id FROM runs WHERE status IN ('completed', 'failed', 'stopped')";
        let runs = tables.all(finished).await?;
        tables.close().await?;

        for object in objects {
            if let [BackupCell::Text(name), BackupCell::Text(id), BackupCell::Int(size)] =
                &object[..]
            {
                self.add_blob(name, id, *size as u64).await?;
            }
        }
        drop(pause);
        for run in runs {
            if let [BackupCell::Int(run)] = run[..] {
                self.add_outputs(RunId::from_int(run)).await?;
            }
        }
        Ok(())
    }

    async fn add_table(
        &mut self,
        tables: &mut Tables,
        table: &str,
        columns: &[String],
    ) -> Result<(), Error> {
        let mut rows = tables.read(table, columns);
        let (mut chunk, mut count) = (Vec::new(), 0);
        loop {
            let row = rows.try_next().await?;
            if chunk.len() >= CHUNK_BYTES || (row.is_none() && !chunk.is_empty()) {
                self.add(&format!("{TABLES}/{table}/{count}.jsonl"), std::mem::take(&mut chunk))
                    .await?;
            }
            let Some(row) = row else { break };
            chunk.extend(json(&row));
            count += 1;
        }
        self.totals.rows.insert(table.to_owned(), count);
        Ok(())
    }

    async fn add_blob(&mut self, name: &str, id: &str, size: u64) -> Result<(), Error> {
        let (name, id) =
            (name.parse().map_err(unreadable("blob"))?, id.parse().map_err(unreadable("id"))?);
        let blobs = &self.original.blobs;
        let Some(file) = blobs.find(name, id, size).await? else {
            self.totals.blobs_missing += 1;
            return Ok(());
        };
        self.totals.blobs += 1;
        let source = FileStream::file(file, blobs.path(name))?;
        self.packer.add(format!("{}/{name}", bucket_blobs::FOLDER), source).await
    }

    async fn add_outputs(&mut self, run: RunId) -> Result<(), Error> {
        let listing = self.original.outputs.list(run).await?;
        self.totals.outputs += listing.files.len() as u64;
        self.totals.outputs_left_out += listing.left_out.len() as u64;
        let within = Path::new(outputs::FOLDER).join(run.to_string());
        self.original.outputs.pack_into(&mut self.packer, &within, run, &listing).await
    }

    async fn seal(mut self) -> Result<(), Error> {
        self.add(TOTALS, json(&self.totals)).await?;
        let time = self.time();
        self.packer.begin(SEAL.as_ref(), 2 * SHA256_OUTPUT_LEN as u64, time).await?;
        let digest = self.packer.hasher.take().map(|hasher| hex::encode(hasher.finish()));
        self.packer.fill(FileStream::bytes(digest.unwrap_or_default(), time)).await?;
        self.packer.finish().await
    }
}
