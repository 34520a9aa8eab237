//! The thread that writes to SQLite.
//!
//! It is handed a whole transaction at once. sqlx would go to its own thread and back for each
//! statement, and those switches cost more than the statements.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::mpsc,
    thread::{self, JoinHandle},
};

use rusqlite::{
    Connection, Statement, ToSql, params_from_iter,
    types::{ToSqlOutput, ValueRef},
};
use tokio::sync::oneshot;

use crate::{
    Error, Owner,
    db::{
        batch::{Step, Write},
        sql::Value,
    },
};

const OUTLIVES: &str = "the thread runs until its handle is dropped";

type CommitJob = (Vec<Step>, oneshot::Sender<rusqlite::Result<()>>);

pub(crate) struct SqliteThread {
    jobs: mpsc::Sender<CommitJob>,
    thread: JoinHandle<()>,
}

impl SqliteThread {
    pub fn start(connection: Connection, owner: Owner) -> Self {
        let (jobs, queue) = mpsc::channel();
        let thread = thread::spawn(move || {
            serve(connection, queue, &owner);
            // Not before the file is closed.
            drop(owner);
        });
        Self { jobs, thread }
    }

    pub async fn commit(&self, steps: Vec<Step>) -> Result<(), Error> {
        let (done, outcome) = oneshot::channel();
        self.jobs.send((steps, done)).expect(OUTLIVES);
        Ok(outcome.await.expect(OUTLIVES)?)
    }

    pub async fn close(self) {
        drop(self.jobs);
        // All is committed, so a failure to close loses nothing.
        let _ = tokio::task::spawn_blocking(|| self.thread.join()).await;
    }
}

fn serve(connection: Connection, queue: mpsc::Receiver<CommitJob>, owner: &Owner) {
    let mut prepared = HashMap::new();
    for (steps, done) in queue {
        owner.exit_if_lost();
        let outcome = write(&connection, &mut prepared, &steps);
        if !connection.is_autocommit() {
            // If this fails too, so does the next BEGIN, and it is tried again.
            let _ = connection.execute_batch("ROLLBACK");
        }
        let _ = done.send(outcome);
    }
    owner.exit_if_lost();
}

fn write<'c>(
    connection: &'c Connection,
    prepared: &mut HashMap<(&'static str, Write), Statement<'c>>,
    steps: &[Step],
) -> rusqlite::Result<()> {
    connection.execute_batch("BEGIN")?;
    for step in steps {
        let statement = match prepared.entry((step.table, step.write)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(connection.prepare(&step.statement(1))?),
        };
        for row in &step.rows {
            statement.execute(params_from_iter(row.iter().map(|(_, value)| value)))?;
        }
    }
    connection.execute_batch("COMMIT")
}

impl ToSql for Value {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        let value = match self {
            Self::Int(int) => int.map(ValueRef::Integer),
            Self::Text(text) => text.as_deref().map(ValueRef::from),
            Self::Blob(bytes) => bytes.as_deref().map(ValueRef::Blob),
        };
        Ok(ToSqlOutput::Borrowed(value.unwrap_or(ValueRef::Null)))
    }
}
