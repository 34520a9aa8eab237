//! The one connection that changes the database.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use sqlx::Connection as _;
use umbel_run_state::{Changes, FabHash, ObjectId, RunId, Snapshot};

use crate::{
    Database, Error, History, Owner, postgres,
    rows::{self, Cells},
    sql::{Connection, Value, blob, int, text},
    sqlite,
};

/// Past this, a Postgres server counts as gone.
const POSTGRES_TIMEOUT: Duration = Duration::from_secs(30);
/// Statements take 1, 2, 4 … rows up to this, so that few distinct ones need preparing.
const MOST_ROWS: usize = 32;

/// What one transaction writes.
#[derive(Default)]
pub struct Batch {
    pub changes: Changes,
    /// The bytes of each new object that is kept in its row.
    pub contents: HashMap<(RunId, ObjectId), Bytes>,
    pub fabs: HashMap<FabHash, Bytes>,
}

enum Tenure {
    Sqlite { _owner: Owner },
    Postgres(Box<postgres::Tenure>),
}

pub struct Writer {
    connection: Connection,
    tenure: Tenure,
    history: History,
}

#[derive(Clone, Copy)]
enum Write {
    Append,
    /// The first so many columns are the key.
    Replace(usize),
    KeepOld,
    Delete,
}

impl Writer {
    /// Takes the database, creating or upgrading it. One that is in use or not ours is refused.
    pub async fn open(database: &Database) -> Result<Self, Error> {
        let (connection, tenure, pool) = match database {
            Database::Sqlite(path) => {
                let (connection, _owner) = sqlite::take(path).await?;
                (connection, Tenure::Sqlite { _owner }, sqlite::readers(path))
            }
            Database::Postgres(url) => {
                let (connection, tenure) = postgres::take(url).await?;
                (connection, Tenure::Postgres(Box::new(tenure)), postgres::readers(url)?)
            }
        };
        Ok(Self { connection, tenure, history: History { pool } })
    }

    pub fn history(&self) -> History {
        self.history.clone()
    }

    /// After an error the outcome is unknown, and [`Self::recover`] must succeed before the next.
    pub async fn commit(&mut self, batch: &Batch) -> Result<(), Error> {
        match self.tenure {
            Tenure::Sqlite { .. } => self.write(batch).await,
            Tenure::Postgres(_) => {
                let outcome = tokio::time::timeout(POSTGRES_TIMEOUT, self.write(batch)).await;
                outcome.map_err(|_| Error::Timeout)?
            }
        }
    }

    /// Ends whatever a failed commit left open, and reads back what the database holds.
    pub async fn recover(&mut self) -> Result<Snapshot, Error> {
        match &self.tenure {
            // This fails where SQLite has rolled back by itself.
            Tenure::Sqlite { .. } => drop(self.connection.script("ROLLBACK").await),
            Tenure::Postgres(tenure) => {
                let renewed = tokio::time::timeout(POSTGRES_TIMEOUT, tenure.renew()).await;
                self.connection = renewed.map_err(|_| Error::Timeout)??;
            }
        }
        self.history.snapshot().await
    }

    pub async fn close(self) {
        self.history.close().await;
        // All is committed, so a failure to say goodbye loses nothing.
        let _ = match self.connection {
            Connection::Sqlite(connection) => connection.close().await,
            Connection::Postgres(connection) => connection.close().await,
        };
    }

    async fn write(&mut self, batch: &Batch) -> Result<(), Error> {
        use Write::*;
        let Batch { changes, contents, fabs } = batch;
        let fab = |(hash, content): (_, &Bytes)| {
            vec![("hash", text(hash)), ("content", blob(content.clone()))]
        };
        let object = |o: &umbel_run_state::ObjectRecord| {
            rows::object(o, contents.get(&(o.run, o.id)).cloned())
        };
        let by_id = |&(run, id): &(RunId, ObjectId)| vec![("run", int(run)), ("id", text(id))];
        let seats = changes
            .removed_seats
            .iter()
            .map(|&(run, node)| vec![("run", int(run)), ("node", int(node))]);
        let parcels = (changes.removed_parcels.iter()).map(|&(run, seq, role)| {
            vec![("run", int(run)), ("seq", int(seq)), ("role", text(role))]
        });
        let tables: [(_, _, Vec<Cells>); _] = [
            ("fabs", KeepOld, fabs.iter().map(fab).collect()),
            ("nodes", Replace(1), changes.nodes.iter().map(rows::node).collect()),
            ("runs", Replace(1), changes.runs.iter().map(rows::run).collect()),
            ("messages", Replace(2), changes.messages.iter().map(rows::message).collect()),
            ("seats", Delete, seats.collect()),
            ("seats", Replace(2), changes.seats.iter().map(rows::seat).collect()),
            ("parcels", Delete, parcels.collect()),
            ("parcels", Replace(3), changes.parcels.iter().map(rows::parcel).collect()),
            ("objects", Delete, changes.removed_objects.iter().map(by_id).collect()),
            ("objects", Replace(2), changes.objects.iter().map(object).collect()),
            ("notices", Delete, changes.removed_notices.iter().map(by_id).collect()),
            ("notices", Replace(2), changes.notices.iter().map(rows::notice).collect()),
            (
                "tokens",
                Delete,
                changes.removed_credentials.iter().map(|hash| vec![("hash", text(hash))]).collect(),
            ),
            ("tokens", Replace(1), changes.credentials.iter().map(rows::credential).collect()),
            ("events", Append, changes.events.iter().map(rows::event).collect()),
            ("logs", Append, changes.logs.iter().map(rows::log).collect()),
        ];

        self.connection.run("BEGIN", &[]).await?;
        for (table, write, mut rows) in tables {
            // Taken from the end, so reversed first: events keep their order.
            rows.reverse();
            while let Some(first) = rows.last() {
                let count = 1 << rows.len().min(MOST_ROWS).ilog2();
                let sql = self.statement(table, write, first, count);
                let cells = rows.drain(rows.len() - count..).rev().flatten();
                let values: Vec<Value> = cells.map(|(_, value)| value).collect();
                self.connection.run(&sql, &values).await?;
            }
        }
        self.connection.run("COMMIT", &[]).await.map(drop)
    }

    fn statement(&self, table: &str, write: Write, cells: &Cells, count: usize) -> String {
        let columns: Vec<_> = cells.iter().map(|&(column, _)| column).collect();
        let mut number = 0;
        // SQLite takes `$1` for a name, and looks names up one by one.
        let mut placeholder = || {
            number += 1;
            match self.connection {
                Connection::Sqlite(_) => "?".to_owned(),
                Connection::Postgres(_) => format!("${number}"),
            }
        };
        let mut each_row = |cell: fn(&str, String) -> String, within, between| {
            let rows = (0..count).map(|_| {
                let cells: Vec<_> =
                    columns.iter().map(|column| cell(column, placeholder())).collect();
                format!("({})", cells.join(within))
            });
            rows.collect::<Vec<_>>().join(between)
        };
        let on_conflict = match write {
            Write::Delete => {
                let keys = each_row(|column, value| format!("{column} = {value}"), " AND ", " OR ");
                return format!("DELETE FROM {table} WHERE {keys}");
            }
            Write::Append => String::new(),
            Write::KeepOld => "ON CONFLICT DO NOTHING".to_owned(),
            Write::Replace(keys) => {
                let (key, rest) = columns.split_at(keys);
                let set: Vec<_> = rest.iter().map(|c| format!("{c} = excluded.{c}")).collect();
                format!("ON CONFLICT ({}) DO UPDATE SET {}", key.join(", "), set.join(", "))
            }
        };
        let values = each_row(|_, value| value, ", ", ", ");
        format!("INSERT INTO {table} ({}) VALUES {values} {on_conflict}", columns.join(", "))
    }
}
