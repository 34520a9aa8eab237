//! Makes a backup, while commits go on.

use std::{path::Path, time::SystemTime};

use aws_lc_rs::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use futures_util::TryStreamExt;
use serde::Serialize;
use umbel_run_state::{RunId, Time};

use super::{
    LAYOUT, MANIFEST, Manifest, SEAL, TABLES, TOTALS, Totals,
    tables::{Cell, Tables},
};
use crate::{
    Blobs, Database, Error, History, Outputs, Pieces, Stores,
    archive::{Packer, Source, pack},
    bucket_blobs, outputs, postgres,
    sql::{Int, unreadable},
    sqlite,
};

/// An entry's size comes before it, so rows are gathered up to about this much.
const CHUNK_BYTES: usize = 1 << 20;

/// What a backup is made of.
pub struct Original {
    pub history: History,
    pub blobs: Blobs,
    pub outputs: Outputs,
}

fn json(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("maps have text keys");
    line.push(b'\n');
    line
}

impl Original {
    /// State that no server is using. An older format is taken as it is, so that there can be a
    /// backup from before the upgrade.
    pub async fn visit(database: &Database, stores: &Stores) -> Result<Self, Error> {
        let history = match (History::open(database).await, database) {
            (Err(Error::Older { found: 1.., .. }), Database::Sqlite(path)) => {
                History { pool: sqlite::readers(path) }
            }
            (Err(Error::Older { found: 1.., .. }), Database::Postgres(url)) => {
                History { pool: postgres::readers(url)? }
            }
            (other, _) => other?,
        };
        Ok(Self { history, blobs: stores.blobs()?, outputs: stores.outputs() })
    }

    /// The archive. `turn` is held until it has been read or given up; it must keep other backups
    /// and pruning away.
    pub fn back_up(self, now: Time, turn: impl Send + 'static) -> Pieces {
        pack(async move |mut packer| {
            let _turn = turn;
            packer.hasher = Some(Context::new(&SHA256));
            let mut job = Job { original: self, packer, now, totals: Totals::default() };
            job.add_state().await?;
            job.seal().await
        })
    }
}

struct Job {
    original: Original,
    packer: Packer,
    now: Time,
    totals: Totals,
}

impl Job {
    fn time(&self) -> SystemTime {
        self.now.utc().into()
    }

    async fn add(&mut self, name: &str, content: Vec<u8>) -> Result<(), Error> {
        self.packer.add(name, Source::bytes(content, self.time())).await
    }

    async fn add_state(&mut self) -> Result<(), Error> {
        // Before the snapshot: a blob in it is freed by a later commit, and so it stays.
        let reprieve = self.original.blobs.postpone_deletions();
        let mut tables = Tables::connect(&self.original.history.pool).await?;
        let manifest = Manifest {
            layout: LAYOUT,
            format: tables.freeze().await?,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            created_at: self.now.utc().to_rfc3339(),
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
            if let [Cell::Text(name), Cell::Text(id), Cell::Int(size)] = &object[..] {
                self.add_blob(name, id, *size as u64).await?;
            }
        }
        drop(reprieve);
        for run in runs {
            if let [Cell::Int(run)] = run[..] {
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
        let source = Source::file(file, blobs.path(name))?;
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
        self.packer.fill(Source::bytes(digest.unwrap_or_default(), time)).await?;
        self.packer.finish().await
    }
}
