//! How fields appear in JSON, where that differs from their form in the protos. `build.rs` assigns these.

use std::fmt::Display;

use serde::{Serialize, Serializer, ser::Error};

pub fn word<E: TryFrom<i32> + Default + Display, S: Serializer>(
    number: &i32,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&E::try_from(*number).unwrap_or_default())
}

pub fn optional_word<E: TryFrom<i32> + Default + Display, S: Serializer>(
    number: &Option<i32>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match number {
        Some(number) => word::<E, S>(number, serializer),
        None => serializer.serialize_none(),
    }
}

pub fn toml<S: Serializer>(
    table: &Option<impl Serialize>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    table.as_ref().map(toml::to_string).transpose().map_err(S::Error::custom)?.serialize(serializer)
}
