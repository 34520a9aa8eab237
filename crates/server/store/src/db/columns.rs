//! The ways in which a record's field is kept in a row. `rows.rs` says which field is kept how.

use std::{fmt::Display, str::FromStr};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Error,
    db::sql::{Int, Row, Value, maybe_int, maybe_text, text, unreadable},
};

/// A row's columns with their values, the key first.
pub(crate) type Cells = Vec<(&'static str, Value)>;

/// What takes a row, or several columns of one.
pub(crate) trait Record: Sized {
    fn cells(&self) -> Cells;
    fn read(row: &Row) -> Result<Self, Error>;
}

/// How a `T` is kept under a column's name.
pub(crate) trait Format<T> {
    fn write(value: &T, column: &'static str, cells: &mut Cells);
    fn read(row: &Row, column: &str) -> Result<T, Error>;
}

/// Implements [`Record`] from a list of all fields, the key first. `field = "column"` is for a column
/// with another name, and `field as Json` for a [`Format`] other than [`Plain`].
macro_rules! records {
    (@column $field:ident $($column:literal)?) => { [$($column,)? stringify!($field)][0] };
    (@format) => { $crate::db::columns::Plain };
    (@format $format:ty) => { $format };
    ($($record:ident { $($field:ident $(= $column:literal)? $(as $format:ty)?),+ $(,)? })+) => {$(
        impl Record for $record {
            fn cells(&self) -> Cells {
                let mut cells = Cells::new();
                $(<records!(@format $($format)?) as Format<_>>::write(
                    &self.$field, records!(@column $field $($column)?), &mut cells,
                );)+
                cells
            }

            fn read(row: &Row) -> Result<Self, Error> {
                Ok(Self {$(
                    $field: <records!(@format $($format)?) as Format<_>>::read(
                        row, records!(@column $field $($column)?),
                    )?,
                )+})
            }
        }
    )+};
}

pub(crate) use records;

/// What has one obvious form in a column. `None` is NULL.
pub(crate) trait Scalar: Sized {
    fn value(of: Option<&Self>) -> Value;
    fn read(row: &Row, column: &str) -> Result<Option<Self>, Error>;
}

impl<T: Int + Copy> Scalar for T {
    fn value(of: Option<&T>) -> Value {
        maybe_int(of.copied())
    }

    fn read(row: &Row, column: &str) -> Result<Option<T>, Error> {
        row.maybe_int(column)
    }
}

impl Scalar for Bytes {
    fn value(of: Option<&Self>) -> Value {
        Value::Blob(of.cloned())
    }

    fn read(row: &Row, column: &str) -> Result<Option<Self>, Error> {
        row.bytes(column).map(Some)
    }
}

/// Implements [`Scalar`] for types that are stored as they are displayed.
macro_rules! words {
    ($($type:ty),+ $(,)?) => {$(
        impl Scalar for $type {
            fn value(of: Option<&Self>) -> Value {
                maybe_text(of)
            }

            fn read(row: &Row, column: &str) -> Result<Option<Self>, Error> {
                row.maybe_parsed(column)
            }
        }
    )+};
}

pub(crate) use words;

pub(crate) struct Plain;

impl<T: Scalar> Format<T> for Plain {
    fn write(value: &T, column: &'static str, cells: &mut Cells) {
        cells.push((column, T::value(Some(value))));
    }

    fn read(row: &Row, column: &str) -> Result<T, Error> {
        T::read(row, column)?.ok_or_else(|| unreadable(column)("it is NULL"))
    }
}

impl<T: Scalar> Format<Option<T>> for Plain {
    fn write(value: &Option<T>, column: &'static str, cells: &mut Cells) {
        cells.push((column, T::value(value.as_ref())));
    }

    fn read(row: &Row, column: &str) -> Result<Option<T>, Error> {
        T::read(row, column)
    }
}

/// A [`Record`] that has columns of its own in the same row.
pub(crate) struct Flat;

impl<T: Record> Format<T> for Flat {
    fn write(value: &T, _: &'static str, cells: &mut Cells) {
        cells.extend(value.cells());
    }

    fn read(row: &Row, _: &str) -> Result<T, Error> {
        T::read(row)
    }
}

pub(crate) struct Json;

pub(crate) fn json(value: &impl Serialize) -> Value {
    text(serde_json::to_string(value).expect("a map with text keys is JSON"))
}

impl<T: Serialize + DeserializeOwned> Format<T> for Json {
    fn write(value: &T, column: &'static str, cells: &mut Cells) {
        cells.push((column, json(value)));
    }

    fn read(row: &Row, column: &str) -> Result<T, Error> {
        serde_json::from_str(&row.get::<String>(column)?).map_err(unreadable(column))
    }
}

pub(crate) struct Toml;

pub(crate) fn toml_text(table: &impl Serialize) -> String {
    toml::to_string(table).expect("our tables of scalars and lists are TOML")
}

impl<T: Serialize + DeserializeOwned> Format<T> for Toml {
    fn write(value: &T, column: &'static str, cells: &mut Cells) {
        cells.push((column, text(toml_text(value))));
    }

    fn read(row: &Row, column: &str) -> Result<T, Error> {
        toml::from_str(&row.get::<String>(column)?).map_err(unreadable(column))
    }
}

/// TOML, with NULL for the default value, such as `None`.
pub(crate) struct TomlOrNull;

impl<T: Serialize + DeserializeOwned + Default + PartialEq> Format<T> for TomlOrNull {
    fn write(value: &T, column: &'static str, cells: &mut Cells) {
        cells.push((column, maybe_text((*value != T::default()).then(|| toml_text(value)))));
    }

    fn read(row: &Row, column: &str) -> Result<T, Error> {
        let text = row.get::<Option<String>>(column)?;
        text.map_or(Ok(T::default()), |text| toml::from_str(&text).map_err(unreadable(column)))
    }
}

/// A collection, as words with spaces between them.
pub(crate) struct Spaced;

pub(crate) fn spaced(items: impl IntoIterator<Item: Display>) -> Value {
    text(items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" "))
}

impl<C> Format<C> for Spaced
where
    C: Clone
        + IntoIterator<Item: Display + FromStr<Err: Display>>
        + FromIterator<<C as IntoIterator>::Item>,
{
    fn write(items: &C, column: &'static str, cells: &mut Cells) {
        cells.push((column, spaced(items.clone())));
    }

    fn read(row: &Row, column: &str) -> Result<C, Error> {
        let text = row.get::<String>(column)?;
        text.split_whitespace().map(|word| word.parse().map_err(unreadable(column))).collect()
    }
}
