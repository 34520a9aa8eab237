//! The one connection that changes the database.

use std::time::Duration;

use tokio::time::timeout;
use umbel_run_state::Snapshot;

use crate::{Batch, Database, Error, History, postgres, sqlite, sqlite_thread::SqliteThread};

/// Past this, a Postgres server counts as gone.
const POSTGRES_TIMEOUT: Duration = Duration::from_secs(30);

enum Backend {
    Sqlite(SqliteThread),
    Postgres(postgres::Connection, Box<postgres::Tenure>),
}

pub struct Writer {
    backend: Backend,
    history: History,
}

impl Writer {
    /// Takes the database, creating or upgrading it. One that is in use or not ours is refused.
    pub async fn open(database: &Database) -> Result<Self, Error> {
        let (backend, pool) = match database {
            Database::Sqlite(path) => {
                let (connection, owner) = sqlite::take(path).await?;
                (Backend::Sqlite(SqliteThread::start(connection, owner)), sqlite::readers(path))
            }
            Database::Postgres(url) => {
                let (connection, tenure) = postgres::take(url).await?;
                (Backend::Postgres(connection, Box::new(tenure)), postgres::readers(url)?)
            }
        };
        Ok(Self { backend, history: History { pool } })
    }

    pub fn history(&self) -> History {
        self.history.clone()
    }

    /// After an error the outcome is unknown, and [`Self::recover`] must succeed before the next.
    pub async fn commit(&mut self, batch: &Batch) -> Result<(), Error> {
        match &mut self.backend {
            Backend::Sqlite(thread) => thread.commit(batch.steps()).await,
            Backend::Postgres(connection, _) => {
                let outcome = timeout(POSTGRES_TIMEOUT, connection.commit(batch.steps())).await;
                outcome.map_err(|_| Error::Timeout)?
            }
        }
    }

    /// Ends whatever a failed commit left open, and reads back what the database holds.
    pub async fn recover(&mut self) -> Result<Snapshot, Error> {
        match &mut self.backend {
            // Its thread has rolled back already.
            Backend::Sqlite(_) => {}
            Backend::Postgres(connection, tenure) => {
                let renewed = timeout(POSTGRES_TIMEOUT, tenure.renew()).await;
                *connection = renewed.map_err(|_| Error::Timeout)??;
            }
        }
        self.history.snapshot().await
    }

    pub async fn close(self) {
        self.history.close().await;
        match self.backend {
            Backend::Sqlite(thread) => thread.close().await,
            Backend::Postgres(connection, _) => connection.close().await,
        }
    }
}
