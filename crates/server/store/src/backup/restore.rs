//! Fills empty stores from a backup.
//!
//! The tables are made in the backup's own format and upgraded afterwards, as any old database is.
//! They are committed last, so a database that exists has all its blobs and outputs.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read, Seek},
    path::Path,
};

use sqlx::ConnectOptions;
use tempfile::NamedTempFile;
use umbel_run_state::{BlobName, RunId};

use super::{
    Backup, MANIFEST, SEAL, TABLES, TOTALS,
    tables::{BackupRow, Schema, Tables},
};
use crate::{
    BlobNames, Blobs, Database, Error, Outputs, Stores, Writer,
    db::{migrations, pooling, postgres, postgres_url, sqlite},
    error::at,
    files::{
        archive::{extract, name_of},
        bucket_blobs, outputs,
    },
};

/// The first format that records whether there are accounts.
const ACCESS_FORMAT: i64 = 5;

impl Backup {
    /// Returns whether the state has accounts. Blocks now and then, so it is for a command and not
    /// for a server.
    pub async fn restore(&self, database: &Database, stores: &Stores) -> Result<bool, Error> {
        let (found, known) = (self.manifest.format, migrations::FORMAT);
        if found > known {
            return Err(Error::Newer { place: self.path.display().to_string(), found, known });
        }
        require_empty(stores).await?;
        let (mut tables, draft) = create(database, found.max(0) as usize).await?;
        let mut files = RestoredFiles {
            blobs: stores.blobs(BlobNames::anonymous())?,
            outputs: stores.outputs(),
            names: Vec::new(),
            runs: Vec::new(),
        };
        if let Err(error) = self.fill(&mut tables, &mut files).await {
            let _ = tables.close().await;
            files.take_back(stores).await;
            return Err(error);
        }
        // Format 4 does not say whether there were accounts, but its rows name them.
        let named = "SELECT id FROM runs WHERE owner IS NOT NULL \
            UNION ALL SELECT id FROM events WHERE account IS NOT NULL LIMIT 1";
        let had_accounts = self.manifest.has_accounts
            || (found < ACCESS_FORMAT && !tables.all(named).await?.is_empty());
        tables.script("COMMIT").await?;
        tables.close().await?;
        if let (Some(draft), Database::Sqlite(path)) = (draft, database) {
            draft.persist_noclobber(path).map_err(|failure| at(path)(failure.error))?;
            File::open(folder_of(path)).and_then(|folder| folder.sync_all()).map_err(at(path))?;
        }
        let mut writer = Writer::open(database).await?;
        let has_accounts = had_accounts || writer.history().has_accounts().await?;
        writer.record_accounts(has_accounts).await?;
        writer.close().await;
        Ok(has_accounts)
    }

    fn invalid(&self, cause: impl ToString) -> Error {
        at(&self.path)(io::Error::other(cause.to_string()))
    }

    async fn fill(&self, tables: &mut Tables, files: &mut RestoredFiles) -> Result<(), Error> {
        let sorted = |mut schema: Schema| {
            schema.values_mut().for_each(|columns| columns.sort());
            schema
        };
        if sorted(tables.schema().await?) != sorted(self.manifest.tables.clone()) {
            return Err(self.invalid("its tables are not those of its format"));
        }
        // A migration may have put rows in, which the backup has too.
        for table in self.manifest.tables.keys() {
            tables.clear(table).await?;
        }

        (&self.file).rewind().map_err(at(&self.path))?;
        let mut archive = tar::Archive::new(BufReader::new(&self.file));
        for entry in archive.entries().map_err(at(&self.path))? {
            let mut entry = entry.map_err(at(&self.path))?;
            let name = name_of(&entry).map_err(at(&self.path))?;
            let stray =
                || self.invalid(format!("it holds {name:?}, which has no place in a backup"));
            let mut parts = name.iter();
            let mut next = || parts.next().and_then(|part| part.to_str()).unwrap_or_default();
            match (next(), next()) {
                (MANIFEST | TOTALS | SEAL, "") => {}
                (TABLES, table) => {
                    let columns = self.manifest.tables.get(table).ok_or_else(stray)?;
                    let rows = serde_json::Deserializer::from_reader(BufReader::new(entry));
                    let rows: Vec<BackupRow> =
                        rows.into_iter().collect::<Result<_, _>>().map_err(|e| self.invalid(e))?;
                    tables.insert(table, columns, &rows).await?;
                }
                (bucket_blobs::FOLDER, blob) => {
                    files.add_blob(blob.parse().map_err(|_| stray())?, &mut entry).await?;
                }
                (outputs::FOLDER, run) => {
                    let (run, inside) = (run.parse().map_err(|_| stray())?, parts.as_path());
                    files.add_output(run, inside, &mut entry).await?;
                }
                _ => return Err(stray()),
            }
        }
        files.put_last_run_away().await?;
        tables.advance_sequences().await
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

async fn require_empty(stores: &Stores) -> Result<(), Error> {
    for folder in [&stores.blob_dir, &stores.dir.join(outputs::FOLDER)] {
        if fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(Error::NotEmpty(folder.display().to_string()));
        }
    }
    match &stores.bucket {
        Some(bucket) if !bucket.is_empty().await? => Err(Error::NotEmpty(bucket.url().to_owned())),
        _ => Ok(()),
    }
}

/// Makes the tables of a format, in an open transaction. SQLite's are in a file that has yet to be
/// moved into place.
async fn create(
    database: &Database,
    format: usize,
) -> Result<(Tables, Option<NamedTempFile>), Error> {
    let (mut tables, draft, scripts, stamp) = match database {
        Database::Sqlite(path) => {
            // SQLite would apply a stray WAL to the new file.
            let wal = format!("{}-wal", path.display());
            if let Some(taken) = [path, Path::new(&wal)].iter().find(|path| path.exists()) {
                return Err(Error::NotEmpty(taken.display().to_string()));
            }
            let draft = NamedTempFile::new_in(folder_of(path)).map_err(at(path))?;
            let tables = Tables::Sqlite(sqlite::options(draft.path()).connect().await?);
            (tables, Some(draft), migrations::SQLITE, sqlite::stamp(format as i64))
        }
        Database::Postgres(url) => {
            let options = postgres_url::options(url)?;
            pooling::refuse_shared_sessions(&options).await?;
            let mut tables = Tables::connect(&postgres::readers(url)?).await?;
            if !tables.all_columns().await?.is_empty() {
                return Err(Error::NotEmpty(postgres::place(&options)));
            }
            (tables, None, migrations::POSTGRES, postgres::stamp(format as i64))
        }
    };
    tables.script(&format!("BEGIN; {}; {stamp}", scripts[..format].join(";\n"))).await?;
    Ok((tables, draft))
}

/// The blobs and outputs that have been restored so far.
struct RestoredFiles {
    blobs: Blobs,
    outputs: Outputs,
    names: Vec<BlobName>,
    runs: Vec<RunId>,
}

impl RestoredFiles {
    async fn add_blob(
        &mut self,
        name: BlobName,
        entry: &mut tar::Entry<'_, impl Read>,
    ) -> Result<(), Error> {
        self.names.push(name);
        let path = self.blobs.path(name);
        extract(entry, &path).and_then(|()| File::open(&path)?.sync_all()).map_err(at(path))?;
        if self.blobs.bucket().is_some() {
            self.blobs.publish(name, entry.size()).await?;
            self.blobs.delete_file(name);
        }
        Ok(())
    }

    async fn add_output(
        &mut self,
        run: RunId,
        name: &Path,
        entry: &mut tar::Entry<'_, impl Read>,
    ) -> Result<(), Error> {
        // On their way to a bucket, the outputs of only one run are on the disk.
        if self.runs.last() != Some(&run) {
            self.put_last_run_away().await?;
            self.runs.push(run);
        }
        let path = self.outputs.folder(run).join(name);
        self.outputs.create(run).and_then(|_| extract(entry, &path)).map_err(at(path))
    }

    async fn put_last_run_away(&self) -> Result<(), Error> {
        let Some(&run) = self.runs.last() else { return Ok(()) };
        self.outputs.put_away(run).await
    }

    /// Leaves the stores empty for another try. What cannot be removed is named by that try.
    async fn take_back(self, stores: &Stores) {
        self.names.iter().for_each(|&name| self.blobs.delete_file(name));
        if let Some(bucket) = &stores.bucket {
            let keys = self.names.iter().map(|&name| bucket_blobs::key(bucket, name));
            let _ = bucket.delete(keys.collect()).await;
        }
        for run in self.runs {
            let _ = self.outputs.remove(run).await;
        }
    }
}
