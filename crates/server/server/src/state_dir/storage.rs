//! Where a server keeps its state, and how a reader finds it again.

use std::{
    fs::{self},
    io::ErrorKind,
    os::unix::fs::symlink,
    path::{self, Path, PathBuf},
};

use anyhow::Context;
use tempfile::TempDir;
use umbel_store::{Database, Owner};

const IN_MEMORY: [&str; 3] = [":flwr-in-memory:", ":flwr-in-memory-state:", ":memory:"];
const DATABASE: &str = "umbel.db";
/// A symbolic link to a SQLite file that is kept elsewhere.
const LINK: &str = "database";

pub struct Storage {
    pub dir: PathBuf,
    pub database: Database,
    pub blob_dir: PathBuf,
    /// Holds the database of a server that is to keep nothing.
    scratch: Option<TempDir>,
    _owner: Owner,
}

/// Makes the directory owner-only, unless it exists.
pub fn create_dir(dir: &Path) -> anyhow::Result<()> {
    if !dir.is_dir() {
        let created = umbel_host::make_private_dir(dir);
        created
            .and_then(|()| fs::write(dir.join(".gitignore"), "*\n"))
            .with_context(|| format!("cannot create the state directory {}", dir.display()))?;
    }
    Ok(())
}

/// The SQLite database that the directory's last server used, if it used one.
pub fn database_of(dir: &Path) -> Option<Database> {
    let path = fs::read_link(dir.join(LINK)).unwrap_or_else(|_| dir.join(DATABASE));
    path.exists().then_some(Database::Sqlite(path))
}

/// Where blobs go unless --blob-store says otherwise.
pub fn blob_dir(dir: &Path, database: &Database) -> PathBuf {
    match database {
        Database::Sqlite(file) if file.extension().is_some_and(|end| end == "db") => {
            file.with_extension("blobs")
        }
        Database::Sqlite(file) => file.with_added_extension("blobs"),
        Database::Postgres(_) => dir.join("postgres.blobs"),
    }
}

/// Replaces a symbolic link, or removes it.
pub fn relink(link: &Path, target: Option<&Path>) -> std::io::Result<()> {
    match fs::remove_file(link) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => target.map_or(Ok(()), |target| symlink(target, link)),
    }
}

impl Storage {
    pub async fn claim(dir: &Path, database: Option<&str>) -> anyhow::Result<Self> {
        create_dir(dir)?;
        let dir = path::absolute(dir)?;
        let _owner = Owner::claim(&dir.join("owner"), &dir).await?;

        let is_scratch = database.is_some_and(|text| IN_MEMORY.contains(&text));
        let scratch = is_scratch
            .then(TempDir::new)
            .transpose()
            .context("cannot create a temporary directory")?;
        let database = match (&scratch, database) {
            (Some(scratch), _) => Database::Sqlite(scratch.path().join(DATABASE)),
            (None, Some(text)) => Database::parse(text)?,
            (None, None) => Database::Sqlite(dir.join(DATABASE)),
        };
        let blob_dir = blob_dir(&dir, &database);
        Ok(Self { dir, database, blob_dir, scratch, _owner })
    }

    pub fn is_lasting(&self) -> bool {
        self.scratch.is_none()
    }

    /// Lets commands that read find the database through the directory. A Postgres URL may hold a
    /// password, so it is not kept: the link then leads nowhere.
    pub fn leave_trail(&self) -> std::io::Result<()> {
        let target = match &self.database {
            Database::Sqlite(file) if *file == self.dir.join(DATABASE) => None,
            Database::Sqlite(file) => Some(path::absolute(file)?),
            Database::Postgres(_) => Some("postgres://".into()),
        };
        relink(&self.dir.join(LINK), target.as_deref())
    }
}
