//! Opens a Postgres database.
//!
//! The writing connection holds an advisory lock, so a commit that succeeds was made by the owner.
//! Each owner has a generation of its own. Every transaction checks it, and after a reconnect it
//! tells whether anyone else was the owner in between.

use std::time::Duration;

use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection as _, PgConnection,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::time::{Instant, sleep};

use crate::{
    Error,
    db::{
        batch::Step,
        commit_count::{CommitCount, LastLoss},
        lease::{LEASE_ROW, LeaseRow},
        migrations::{self, FORMAT},
        pooling::refuse_shared_sessions,
        postgres_url::options,
        sql::{Pool, Row, Value, fetch, int, maybe_int, text},
    },
};

const TABLES: &str = "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()";
const LOCK: &str =
    "SELECT pg_try_advisory_lock(hashtext('umbel'), hashtext(current_schema())) AS got";
pub(crate) const LOCK_HOLDERS: &str = "FROM pg_locks JOIN pg_stat_activity USING (pid) \
    WHERE locktype = 'advisory' AND granted AND datname = current_database() AND objsubid = 2 \
    AND classid = hashtext('umbel')::oid AND objid = hashtext(current_schema())::oid";
const LOCKED: &str = "it holds the advisory lock";
/// The session of a server that was just killed takes a moment to end.
const LOCK_TRIES: u32 = 40;
const LOCK_PAUSE: Duration = Duration::from_millis(50);
/// The application name of replicas' sessions.
pub(crate) const REPLICA: &str = "umbel replica";
/// Statements take 1, 2, 4 … rows up to this, so that few distinct ones need preparing.
const MOST_ROWS: usize = 32;

/// The connection that writes.
pub(crate) struct WriteConnection(PgConnection);

impl WriteConnection {
    pub async fn run(&mut self, sql: &str, values: &[Value]) -> Result<Vec<Row>, Error> {
        fetch!(&mut self.0, Row::Postgres, sql, values)
    }

    async fn script(&mut self, sql: &str) -> Result<(), Error> {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut self.0).await?;
        Ok(())
    }

    pub async fn check_commits(&mut self, count: &CommitCount) -> Result<LastLoss, Error> {
        count.check(&mut self.0).await
    }

    /// Returns the transaction's number.
    async fn begin(&mut self, lock: &OwnerLock) -> Result<i64, Error> {
        let begin = "BEGIN; UPDATE commits SET stored = stored + 1 \
            RETURNING stored, expected, (SELECT generation FROM umbel)";
        let rows = sqlx::raw_sql(begin).fetch_all(&mut self.0).await?;
        let rows: Vec<_> = rows.into_iter().map(Row::Postgres).collect();
        let row = only(&rows)?;
        if row.int::<i64>("generation")? != lock.generation {
            return Err(Error::Deposed);
        }
        if LastLoss(row.int("expected")?) != lock.last_loss {
            return Err(Error::Rewound);
        }
        row.int("stored")
    }

    pub async fn commit(&mut self, lock: &OwnerLock, steps: Vec<Step>) -> Result<(), Error> {
        // Postgres may have restarted since the last commit. Nothing is in doubt yet, so no caller
        // need hear of that.
        let number = match self.begin(lock).await {
            Ok(number) => number,
            Err(_) => {
                (*self, _) = lock.reconnect().await?;
                self.begin(lock).await?
            }
        };
        for mut step in steps {
            // Taken from the end, so reversed first: events keep their order.
            step.rows.reverse();
            while !step.rows.is_empty() {
                let count = 1 << step.rows.len().min(MOST_ROWS).ilog2();
                let sql = step.statement(count);
                let cells = step.rows.drain(step.rows.len() - count..).rev().flatten();
                let values: Vec<Value> = cells.map(|(_, value)| value).collect();
                self.run(&sql, &values).await?;
            }
        }
        self.run("COMMIT", &[]).await?;
        lock.commits.raise_to(number);
        Ok(())
    }

    /// All is committed, so a failure to say goodbye loses nothing.
    pub async fn close(self) {
        let _ = self.0.close().await;
    }
}

pub(crate) fn stamp(format: i64) -> String {
    format!("UPDATE umbel SET format = {format}")
}

/// The database as messages name it, without its password.
pub(crate) fn place(options: &PgConnectOptions) -> String {
    let name = options.get_database().unwrap_or(options.get_username());
    format!("database {name} at {}:{}", options.get_host(), options.get_port())
}

fn in_use(options: &PgConnectOptions, owner: impl Into<String>) -> Error {
    Error::InUse { place: place(options), owner: owner.into() }
}

/// Whether Umbel has set the schema up. One that holds other tables is refused.
fn is_set_up(tables: &[Row], options: &PgConnectOptions) -> Result<bool, Error> {
    let is_ours =
        tables.iter().any(|row| row.get::<String>("tablename").is_ok_and(|t| t == "umbel"));
    if is_ours || tables.is_empty() { Ok(is_ours) } else { Err(Error::Foreign(place(options))) }
}

pub(crate) fn only(rows: &[Row]) -> Result<&Row, Error> {
    rows.first().ok_or_else(|| Error::Row("table umbel is empty".to_owned()))
}

fn format(rows: &[Row], options: &PgConnectOptions) -> Result<i64, Error> {
    match only(rows)?.int("format")? {
        found if found > FORMAT => {
            Err(Error::Newer { place: place(options), found, known: FORMAT })
        }
        found => Ok(found),
    }
}

pub(crate) async fn connect(options: &PgConnectOptions) -> Result<WriteConnection, Error> {
    let mut connection = WriteConnection(options.connect().await?);
    // The keepalives free the lock of a server whose host has vanished. A commit must be on the
    // disk when it is acknowledged, whatever the database's default is.
    let settings = "SET lock_timeout = '5s'; SET tcp_keepalives_idle = 10; \
        SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3; \
        SELECT set_config('synchronous_commit', 'on', false) \
        WHERE current_setting('synchronous_commit') = 'off'";
    connection.script(settings).await?;
    Ok(connection)
}

/// What an owner does with its connection before it writes.
impl WriteConnection {
    async fn format(&mut self, options: &PgConnectOptions) -> Result<i64, Error> {
        match is_set_up(&self.run(TABLES, &[]).await?, options)? {
            true => format(&self.run("SELECT format FROM umbel", &[]).await?, options),
            false => Ok(0),
        }
    }

    async fn lease_row(&mut self) -> Result<LeaseRow, Error> {
        LeaseRow::read(only(&self.run(LEASE_ROW, &[]).await?)?)
    }

    async fn try_lock(&mut self) -> Result<bool, Error> {
        self.run(LOCK, &[]).await?[0].get("got")
    }

    /// Needs the lock.
    async fn upgrade(&mut self, options: &PgConnectOptions) -> Result<(), Error> {
        let found = self.format(options).await?;
        if found < FORMAT {
            let mut transaction = self.0.begin().await?;
            migrations::apply(migrations::POSTGRES, found, &mut *transaction).await?;
            sqlx::raw_sql(AssertSqlSafe(stamp(FORMAT))).execute(&mut *transaction).await?;
            transaction.commit().await?;
        }
        Ok(())
    }

    /// What the row says once no replica's lease can be valid.
    async fn outwait_replicas(&mut self, options: &PgConnectOptions) -> Result<LeaseRow, Error> {
        let (seen, began) = (self.lease_row().await?, Instant::now());
        while let Some(holder) = seen.holder.as_ref().filter(|h| began.elapsed() < h.lease) {
            sleep(LOCK_PAUSE).await;
            if self.lease_row().await? != seen {
                return Err(in_use(options, format!("replica {}", holder.name)));
            }
        }
        Ok(seen)
    }
}

/// Refuses a database that a single server is using, and sets an empty one up.
pub(crate) async fn prepare_for_replicas(options: &PgConnectOptions) -> Result<(), Error> {
    let single = format!("SELECT {LOCK_HOLDERS} AND application_name <> '{REPLICA}'");
    refuse_shared_sessions(options).await?;
    let mut connection = connect(options).await?;
    let mut tries = 0;
    loop {
        if !connection.run(&single, &[]).await?.is_empty() {
            tries += 1;
            if tries == LOCK_TRIES {
                return Err(in_use(options, "one that was started without --replica-address"));
            }
        } else if connection.format(options).await? > 0 {
            connection.check_commits(&CommitCount::default()).await?;
            connection.close().await;
            return Ok(());
        } else if connection.try_lock().await? {
            connection.upgrade(options).await?;
            continue;
        }
        sleep(LOCK_PAUSE).await;
    }
}

/// For a single server.
pub(crate) async fn take(url: &str) -> Result<(WriteConnection, OwnerLock), Error> {
    let application = format!("umbel {}", uuid::Uuid::new_v4());
    let options = options(url)?.application_name(&application);
    refuse_shared_sessions(&options).await?;
    let mut connection = connect(&options).await?;
    let seen = match connection.format(&options).await? {
        0 => None,
        _ => Some(connection.outwait_replicas(&options).await?),
    };
    let mut tries = 1..LOCK_TRIES;
    while !connection.try_lock().await? {
        tries.next().ok_or_else(|| in_use(&options, LOCKED))?;
        sleep(LOCK_PAUSE).await;
    }
    connection.upgrade(&options).await?;
    let commits = CommitCount::default();
    let last_loss = connection.check_commits(&commits).await?;

    let raise = "UPDATE umbel SET generation = generation + 1, holder = NULL, contact = NULL \
        WHERE holder IS NULL OR (generation = $1 AND renewals = $2) RETURNING generation";
    let seen = seen.unwrap_or_default();
    let raised = connection.run(raise, &[int(seen.generation), maybe_int(seen.renewals())]).await?;
    let generation =
        raised.first().ok_or_else(|| in_use(&options, "a replica"))?.int("generation")?;
    Ok((connection, OwnerLock { options, rivals: application, generation, commits, last_loss }))
}

/// For the replica that has claimed `generation`.
pub(crate) async fn take_over(
    url: &str,
    generation: i64,
    commits: CommitCount,
) -> Result<(WriteConnection, OwnerLock), Error> {
    let options = options(url)?.application_name(REPLICA);
    let (rivals, last_loss) = (REPLICA.to_owned(), LastLoss::default());
    let mut lock = OwnerLock { options, rivals, generation, commits, last_loss };
    let mut connection = lock.renew().await?;
    connection.upgrade(&lock.options).await?;
    Ok((connection, lock))
}

/// What an owner needs to take the lock again after it has lost its connection.
pub(crate) struct OwnerLock {
    options: PgConnectOptions,
    /// The application name of the sessions that may be ended for the lock: a single server's own,
    /// or those of all replicas.
    rivals: String,
    generation: i64,
    commits: CommitCount,
    /// As of when the owner read its state.
    last_loss: LastLoss,
}

impl OwnerLock {
    /// A new connection, for an owner that is about to read its state.
    pub async fn renew(&mut self) -> Result<WriteConnection, Error> {
        let connection;
        (connection, self.last_loss) = self.reconnect().await?;
        Ok(connection)
    }

    /// Once it has the lock, the last holder's transaction has ended one way or
    /// the other.
    async fn reconnect(&self) -> Result<(WriteConnection, LastLoss), Error> {
        let mut connection = connect(&self.options).await?;
        let last_loss = connection.check_commits(&self.commits).await?;
        // One statement, so that a deposed owner that wakes up here cannot end its successor.
        let evict = format!(
            "SELECT pg_terminate_backend(pid) {LOCK_HOLDERS} AND application_name = $1 \
            AND (SELECT generation FROM umbel) = $2"
        );
        for _ in 0..LOCK_TRIES {
            connection.run(&evict, &[text(&self.rivals), int(self.generation)]).await?;
            let is_locked = connection.try_lock().await?;
            if connection.lease_row().await?.generation != self.generation {
                return Err(Error::Deposed);
            }
            if is_locked {
                return Ok((connection, last_loss));
            }
            sleep(LOCK_PAUSE).await;
        }
        Err(in_use(&self.options, LOCKED))
    }
}

pub(crate) fn readers(url: &str) -> Result<Pool, Error> {
    let pool = PgPoolOptions::new()
        .max_connections(4)
        .acquire_timeout(Duration::from_secs(5))
        .after_connect(|connection, _| {
            Box::pin(async move {
                sqlx::query("SET lock_timeout = '5s'").execute(connection).await.map(drop)
            })
        });
    Ok(Pool::Postgres(pool.connect_lazy_with(options(url)?)))
}

pub(crate) async fn visit(url: &str) -> Result<Pool, Error> {
    let (pool, options) = (readers(url)?, options(url)?);
    refuse_shared_sessions(&options).await?;
    let found = match is_set_up(&pool.run(TABLES, &[]).await?, &options)? {
        true => format(&pool.run("SELECT format FROM umbel", &[]).await?, &options)?,
        false => 0,
    };
    if found < FORMAT { Err(Error::Older { place: place(&options), found }) } else { Ok(pool) }
}
