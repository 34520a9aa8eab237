//! Opens a Postgres database.
//!
//! The writing connection holds an advisory lock, so a commit that succeeds was made by the owner.
//! A generation tells, after a reconnect, whether anyone else was the owner in between.

use std::time::Duration;

use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection as _, PgConnection,
    postgres::{PgConnectOptions, PgPoolOptions},
};

use crate::{
    Error,
    batch::Step,
    sql::{Pool, Row, Value, fetch, text},
};

pub(crate) const MIGRATIONS: &[&str] = &[
    include_str!("../../../migrations/postgres/0001_initial.sql"),
    include_str!("../../../migrations/postgres/0002_campaigns.sql"),
];
const KNOWN: i64 = MIGRATIONS.len() as i64;
const TABLES: &str = "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()";
const LOCK: &str =
    "SELECT pg_try_advisory_lock(hashtext('umbel'), hashtext(current_schema())) AS got";
/// Statements take 1, 2, 4 … rows up to this, so that few distinct ones need preparing.
const MOST_ROWS: usize = 32;

/// The connection that writes.
pub(crate) struct Connection(PgConnection);

impl Connection {
    async fn run(&mut self, sql: &str, values: &[Value]) -> Result<Vec<Row>, Error> {
        fetch!(&mut self.0, Row::Postgres, sql, values)
    }

    async fn script(&mut self, sql: &str) -> Result<(), Error> {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut self.0).await?;
        Ok(())
    }

    pub async fn commit(&mut self, steps: Vec<Step>) -> Result<(), Error> {
        self.run("BEGIN", &[]).await?;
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
        self.run("COMMIT", &[]).await.map(drop)
    }

    /// All is committed, so a failure to say goodbye loses nothing.
    pub async fn close(self) {
        let _ = self.0.close().await;
    }
}

pub(crate) struct Tenure {
    options: PgConnectOptions,
    /// Marks our writing sessions among the server's.
    application: String,
    generation: i64,
}

pub(crate) fn options(url: &str) -> Result<PgConnectOptions, Error> {
    Ok(url.parse::<PgConnectOptions>()?.disable_statement_logging().statement_cache_capacity(200))
}

/// The database as messages name it, without its password.
pub(crate) fn place(options: &PgConnectOptions) -> String {
    let name = options.get_database().unwrap_or(options.get_username());
    format!("database {name} at {}:{}", options.get_host(), options.get_port())
}

/// Whether Umbel has set the schema up. One that holds other tables is refused.
fn is_set_up(tables: &[Row], options: &PgConnectOptions) -> Result<bool, Error> {
    let is_ours =
        tables.iter().any(|row| row.get::<String>("tablename").is_ok_and(|t| t == "umbel"));
    if is_ours || tables.is_empty() { Ok(is_ours) } else { Err(Error::Foreign(place(options))) }
}

fn only<T: crate::sql::Int>(rows: &[Row], column: &str) -> Result<T, Error> {
    rows.first().ok_or_else(|| Error::Row("table umbel is empty".to_owned()))?.int(column)
}

fn format(rows: &[Row], options: &PgConnectOptions) -> Result<i64, Error> {
    match only(rows, "format")? {
        found if found > KNOWN => Err(Error::Newer { place: place(options), found, known: KNOWN }),
        found => Ok(found),
    }
}

async fn connect(options: &PgConnectOptions) -> Result<Connection, Error> {
    let mut connection = Connection(options.connect().await?);
    // The keepalives free the lock of a server whose host has vanished.
    let settings = "SET lock_timeout = '5s'; SET tcp_keepalives_idle = 10; \
        SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3";
    connection.script(settings).await?;
    Ok(connection)
}

async fn lock(connection: &mut Connection, options: &PgConnectOptions) -> Result<(), Error> {
    // The session of a server that was just killed takes a moment to end.
    for _ in 0..20 {
        if connection.run(LOCK, &[]).await?[0].get("got")? {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Err(Error::InUse { place: place(options), owner: "it holds the advisory lock".to_owned() })
}

pub(crate) async fn take(url: &str) -> Result<(Connection, Tenure), Error> {
    let application = format!("umbel {}", uuid::Uuid::new_v4());
    let options = options(url)?.application_name(&application);
    let mut connection = connect(&options).await?;
    lock(&mut connection, &options).await?;

    let found = match is_set_up(&connection.run(TABLES, &[]).await?, &options)? {
        true => format(&connection.run("SELECT format FROM umbel", &[]).await?, &options)?,
        false => 0,
    };
    for (format, migration) in (1..).zip(MIGRATIONS).filter(|(format, _)| *format > found) {
        let stamp = format!("UPDATE umbel SET format = {format}");
        connection.script(&format!("BEGIN; {migration}; {stamp}; COMMIT")).await?;
    }
    let raise = "UPDATE umbel SET generation = generation + 1 RETURNING generation";
    let generation = only(&connection.run(raise, &[]).await?, "generation")?;
    Ok((connection, Tenure { options, application, generation }))
}

impl Tenure {
    /// A new connection. Once it has the lock, the old one's transaction has ended one way or the other.
    pub async fn renew(&self) -> Result<Connection, Error> {
        let mut connection = connect(&self.options).await?;
        let end_old = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
            WHERE application_name = $1 AND pid <> pg_backend_pid()";
        connection.run(end_old, &[text(&self.application)]).await?;
        let locked = lock(&mut connection, &self.options).await;
        let rows = connection.run("SELECT generation FROM umbel", &[]).await?;
        if only::<i64>(&rows, "generation")? != self.generation {
            return Err(Error::Deposed);
        }
        locked.map(|()| connection)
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
    let found = match is_set_up(&pool.run(TABLES, &[]).await?, &options)? {
        true => format(&pool.run("SELECT format FROM umbel", &[]).await?, &options)?,
        false => 0,
    };
    if found < KNOWN { Err(Error::Older { place: place(&options), found }) } else { Ok(pool) }
}
