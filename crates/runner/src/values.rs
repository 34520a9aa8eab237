//! The body of a metric or config record's object, from the values of a frame and back.

use anyhow::Context;
use bytes::Bytes;
use prost::Message;
use umbel_wire::umbel::runner::{
    Record,
    record::{self, Blobs, Bools, Doubles, Item, Sints, Texts, Uints, value::Kind},
};

use crate::{
    frames::{Value, Values},
    payload::Payload,
};

fn all<T: TryFrom<i128>>(numbers: &[i128]) -> Option<Vec<T>> {
    numbers.iter().map(|&number| number.try_into().ok()).collect()
}

pub(crate) fn encode(values: Values, payload: &Payload) -> anyhow::Result<Vec<u8>> {
    let read = |span| payload.read_after(&[], span).map(Bytes::from);
    let items = values.into_iter().map(|(key, value)| {
        let too_large = || format!("`{key}` does not fit into 64 bits");
        let kind = match value {
            Value::Bool(flag) => Kind::Flag(flag),
            Value::Int(number) => (number.try_into().map(Kind::Sint))
                .or_else(|_| number.try_into().map(Kind::Uint))
                .with_context(too_large)?,
            Value::Float(number) => Kind::Double(number.into()),
            Value::Str(text) => Kind::Text(text),
            Value::Bytes(span) => Kind::Blob(read(span)?),
            Value::BoolList(values) => Kind::Flags(Bools { values }),
            Value::IntList(numbers) => (all(&numbers).map(|values| Kind::Sints(Sints { values })))
                .or_else(|| all(&numbers).map(|values| Kind::Uints(Uints { values })))
                .with_context(too_large)?,
            Value::FloatList(numbers) => Kind::Doubles(Doubles { values: converted(numbers) }),
            Value::StrList(values) => Kind::Texts(Texts { values }),
            Value::BytesList(spans) => Kind::Blobs(Blobs {
                values: spans.into_iter().map(read).collect::<Result<_, _>>()?,
            }),
        };
        Ok(Item { key, value: Some(record::Value { kind: Some(kind) }) })
    });
    Ok(Record { items: items.collect::<anyhow::Result<_>>()? }.encode_to_vec())
}

pub(crate) fn decode(body: Bytes, payload: &Payload) -> anyhow::Result<Values> {
    let values = Record::decode(body)?.items.into_iter().map(|Item { key, value }| {
        let kind = value.and_then(|value| value.kind);
        let value = match kind.with_context(|| format!("`{key}` has a value of an unknown type"))? {
            Kind::Flag(flag) => Value::Bool(flag),
            Kind::Sint(number) => Value::Int(number.into()),
            Kind::Uint(number) => Value::Int(number.into()),
            Kind::Double(number) => Value::Float(number.into()),
            Kind::Text(text) => Value::Str(text),
            Kind::Blob(bytes) => Value::Bytes(payload.append(&bytes)?),
            Kind::Flags(list) => Value::BoolList(list.values),
            Kind::Sints(list) => Value::IntList(converted(list.values)),
            Kind::Uints(list) => Value::IntList(converted(list.values)),
            Kind::Doubles(list) => Value::FloatList(converted(list.values)),
            Kind::Texts(list) => Value::StrList(list.values),
            Kind::Blobs(list) => {
                let spans = list.values.iter().map(|bytes| payload.append(bytes));
                Value::BytesList(spans.collect::<Result<_, _>>()?)
            }
        };
        Ok((key, value))
    });
    values.collect()
}

fn converted<T, U: From<T>>(items: Vec<T>) -> Vec<U> {
    items.into_iter().map(U::from).collect()
}
