//! The row in Postgres through which replicas agree on an owner.
//!
//! No call opens a transaction, so a replica that freezes holds no lock here. No clocks are compared:
//! the holder counts its renewals, and the others time how long the count stands still.

use std::time::Duration;

use sqlx::postgres::PgConnectOptions;
use tokio::time::timeout;

use crate::{
    CommitCount, Error,
    db::{
        lease::{LEASE_ROW, LeaseRow},
        migrations::FORMAT,
        postgres::{self, LOCK_HOLDERS, REPLICA, WriteConnection},
        postgres_url,
        sql::{Row, Value, int, maybe_int, maybe_text, text},
    },
};

/// One replica's connection to the row.
pub struct LeaseTable {
    options: PgConnectOptions,
    connection: Option<WriteConnection>,
    name: String,
    lease: Duration,
    commits: CommitCount,
}

impl LeaseTable {
    /// Sets the database up if it is new. One that is not ours, or that a single server is using, is
    /// refused.
    pub async fn open(url: &str, name: String, lease: Duration) -> Result<Self, Error> {
        let options = postgres_url::options(url)?.application_name(REPLICA);
        postgres::prepare_for_replicas(&options).await?;
        Ok(Self { options, connection: None, name, lease, commits: CommitCount::default() })
    }

    /// What this replica has seen of the database's commits, for when it becomes the owner.
    pub fn commits(&self) -> CommitCount {
        self.commits.clone()
    }

    /// Gives up in time for a second try, on a new connection, within one lease. No replica
    /// takes or keeps the lease of a database that has lost commits.
    async fn run(&mut self, sql: &str, values: &[Value]) -> Result<Vec<Row>, Error> {
        let attempt = async {
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => postgres::connect(&self.options).await?,
            };
            connection.check_commits(&self.commits).await?;
            let rows = connection.run(sql, values).await?;
            self.connection = Some(connection);
            Ok(rows)
        };
        timeout(self.lease / 2, attempt).await.map_err(|_| Error::Timeout)?
    }

    pub async fn read(&mut self) -> Result<LeaseRow, Error> {
        LeaseRow::read(postgres::only(&self.run(LEASE_ROW, &[]).await?)?)
    }

    /// Begins the next generation and returns it, unless the row has changed since it was `seen`,
    /// a single server is using the database, or a newer Umbel has upgraded it.
    pub async fn claim(&mut self, seen: &LeaseRow) -> Result<Option<i64>, Error> {
        let sql = format!(
            "UPDATE umbel SET generation = generation + 1, holder = $1, lease_millis = $2, contact = NULL \
            WHERE generation = $3 AND (holder IS NULL OR renewals = $4) AND format <= $5 \
            AND NOT EXISTS (SELECT {LOCK_HOLDERS} AND application_name <> '{REPLICA}') \
            RETURNING generation"
        );
        let values = [
            text(&self.name),
            int(self.lease.as_millis() as u64),
            int(seen.generation),
            maybe_int(seen.renewals()),
            int(FORMAT),
        ];
        self.run(&sql, &values).await?.first().map(|row| row.int("generation")).transpose()
    }

    /// False if another has taken over.
    pub async fn renew(&mut self, generation: i64, contact: Option<&str>) -> Result<bool, Error> {
        let sql = "UPDATE umbel SET renewals = renewals + 1, contact = $3 \
            WHERE generation = $1 AND holder = $2 RETURNING generation";
        let values = [int(generation), text(&self.name), maybe_text(contact)];
        Ok(!self.run(sql, &values).await?.is_empty())
    }

    /// Lets another take over at once.
    pub async fn release(&mut self, generation: i64) -> Result<(), Error> {
        let sql = "UPDATE umbel SET holder = NULL, contact = NULL WHERE generation = $1";
        self.run(sql, &[int(generation)]).await.map(drop)
    }
}
