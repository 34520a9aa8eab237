//! One query text and one set of values for both databases.

use std::{fmt::Display, str::FromStr};

use bytes::Bytes;
use sqlx::{
    AssertSqlSafe, Decode, PgPool, Postgres, Row as _, Sqlite, SqlitePool, Type, postgres::PgRow,
    sqlite::SqliteRow,
};
use umbel_run_state::{CampaignId, FederationId, NodeId, RunId, Time};

use crate::Error;

/// NULLs are typed, because Postgres needs that.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    Int(Option<i64>),
    Text(Option<String>),
    Blob(Option<Bytes>),
}

/// Whatever is stored as a 64-bit integer.
pub(crate) trait Int: Sized {
    fn to_int(self) -> i64;
    fn from_int(int: i64) -> Self;
}

macro_rules! ints {
    ($($type:ty: |$value:ident| $to:expr, |$int:ident| $from:expr;)+) => {$(
        impl Int for $type {
            fn to_int(self) -> i64 { let $value = self; $to }
            fn from_int($int: i64) -> Self { $from }
        }
    )+};
}

ints! {
    i64: |value| value, |int| int;
    u64: |value| value as i64, |int| int as u64;
    u32: |value| value.into(), |int| int as u32;
    bool: |value| value.into(), |int| int != 0;
    Time: |value| value.0, |int| Time(int);
    RunId: |value| value.0 as i64, |int| RunId(int as u64);
    NodeId: |value| value.0 as i64, |int| NodeId(int as u64);
    CampaignId: |value| value.0 as i64, |int| CampaignId(int as u64);
    FederationId: |value| value.0 as i64, |int| FederationId(int as u64);
}

pub(crate) fn int(value: impl Int) -> Value {
    maybe_int(Some(value))
}

pub(crate) fn maybe_int(value: Option<impl Int>) -> Value {
    Value::Int(value.map(Int::to_int))
}

pub(crate) fn text(value: impl Display) -> Value {
    maybe_text(Some(value))
}

/// Postgres refuses NUL in text, and one caller's text must not fail the batch of all the others.
pub(crate) fn maybe_text(value: Option<impl Display>) -> Value {
    let text = value.map(|value| value.to_string());
    Value::Text(
        text.map(|text| if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text }),
    )
}

pub(crate) fn blob(bytes: impl Into<Bytes>) -> Value {
    Value::Blob(Some(bytes.into()))
}

pub(crate) enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

impl Row {
    pub fn get<T>(&self, column: &str) -> Result<T, Error>
    where
        T: for<'r> Decode<'r, Sqlite>
            + Type<Sqlite>
            + for<'r> Decode<'r, Postgres>
            + Type<Postgres>,
    {
        Ok(match self {
            Self::Sqlite(row) => row.try_get(column),
            Self::Postgres(row) => row.try_get(column),
        }?)
    }

    pub fn int<T: Int>(&self, column: &str) -> Result<T, Error> {
        self.get(column).map(T::from_int)
    }

    pub fn maybe_int<T: Int>(&self, column: &str) -> Result<Option<T>, Error> {
        Ok(self.get::<Option<i64>>(column)?.map(T::from_int))
    }

    pub fn parsed<T: FromStr<Err: Display>>(&self, column: &str) -> Result<T, Error> {
        self.get::<String>(column)?.parse().map_err(unreadable(column))
    }

    pub fn maybe_parsed<T: FromStr<Err: Display>>(&self, column: &str) -> Result<Option<T>, Error> {
        let text = self.get::<Option<String>>(column)?;
        text.map(|text| text.parse().map_err(unreadable(column))).transpose()
    }

    pub fn bytes(&self, column: &str) -> Result<Bytes, Error> {
        self.get::<Vec<u8>>(column).map(Bytes::from)
    }
}

pub(crate) fn unreadable<E: Display>(column: &str) -> impl FnOnce(E) -> Error {
    move |error| Error::Row(format!("column {column}: {error}"))
}

/// Runs a statement on either database. Its text is always built from our own constants.
macro_rules! fetch {
    ($executor:expr, $row:path, $sql:expr, $values:expr) => {{
        let mut query = sqlx::query(AssertSqlSafe($sql));
        for value in $values {
            query = match value {
                Value::Int(int) => query.bind(*int),
                Value::Text(text) => query.bind(text.as_deref()),
                Value::Blob(bytes) => query.bind(bytes.as_deref()),
            };
        }
        Ok(query.fetch_all($executor).await?.into_iter().map($row).collect())
    }};
}

pub(crate) use fetch;

#[derive(Clone)]
pub(crate) enum Pool {
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

impl Pool {
    pub async fn run(&self, sql: &str, values: &[Value]) -> Result<Vec<Row>, Error> {
        match self {
            Self::Sqlite(pool) => fetch!(pool, Row::Sqlite, sql, values),
            Self::Postgres(pool) => fetch!(pool, Row::Postgres, sql, values),
        }
    }

    pub async fn close(&self) {
        match self {
            Self::Sqlite(pool) => pool.close().await,
            Self::Postgres(pool) => pool.close().await,
        }
    }
}
