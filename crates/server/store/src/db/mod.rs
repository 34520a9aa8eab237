//! The rows, in SQLite or Postgres.

pub(crate) mod batch;
pub(crate) mod columns;
pub(crate) mod commit_count;
pub(crate) mod evidence;
pub(crate) mod history;
pub(crate) mod lease;
pub(crate) mod lease_table;
pub(crate) mod migrations;
pub(crate) mod pooling;
pub(crate) mod postgres;
pub(crate) mod postgres_url;
pub(crate) mod prune;
pub(crate) mod rows;
pub(crate) mod sql;
pub(crate) mod sqlite;
pub(crate) mod sqlite_copy;
mod sqlite_locks;
pub(crate) mod sqlite_thread;
pub(crate) mod writer;
