//! A message comes out of Flower's objects as it went in, and nothing else gets past.

use std::{collections::BTreeMap, io::Write, os::fd::AsFd};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use umbel_host::channel::{contents, memory_file};
use umbel_runner::{
    frames::*,
    pack::Packed,
    payload::{Payload, Span},
    unpack::Unpacker,
};
use umbel_wire::flower::{self, object::digest};

const PAYLOAD_BYTES: u64 = 256;

fn payload() -> Payload {
    let mut file = memory_file().unwrap();
    file.write_all(&Vec::from_iter(0..=u8::MAX)).unwrap();
    Payload::of(file).unwrap()
}

fn span() -> impl Strategy<Value = Span> {
    (0..PAYLOAD_BYTES / 2, 0..PAYLOAD_BYTES / 2).prop_map(|(offset, len)| Span(offset, len))
}

/// With distinct keys, in no particular order.
fn map<T: Clone + std::fmt::Debug>(
    values: impl Strategy<Value = T>,
) -> impl Strategy<Value = Vec<(String, T)>> {
    let sorted = proptest::collection::btree_map(".{0,3}", values, 0..4);
    sorted.prop_map(|map: BTreeMap<_, _>| Vec::from_iter(map)).prop_shuffle()
}

fn value() -> impl Strategy<Value = Value> {
    let float = || any::<u64>().prop_map(|bits| Float::from(f64::from_bits(bits)));
    prop_oneof![
        any::<bool>().prop_map(Value::Bool),
        (i128::from(i64::MIN)..=u64::MAX.into()).prop_map(Value::Int),
        float().prop_map(Value::Float),
        ".*".prop_map(Value::Str),
        span().prop_map(Value::Bytes),
        vec(any::<bool>(), 0..3).prop_map(Value::BoolList),
        vec(any::<i64>().prop_map_into(), 0..3).prop_map(Value::IntList),
        vec(any::<u64>().prop_map_into(), 0..3).prop_map(Value::IntList),
        vec(float(), 0..3).prop_map(Value::FloatList),
        vec(".*", 0..3).prop_map(Value::StrList),
        vec(span(), 0..3).prop_map(Value::BytesList),
    ]
}

fn record() -> impl Strategy<Value = Record> {
    let array = (".{0,3}", vec(any::<i64>(), 0..3), vec(span(), 0..3))
        .prop_map(|(dtype, shape, data)| Array { dtype, shape, stype: "s".into(), data });
    prop_oneof![
        map(array).prop_map(Record::Arrays),
        map(value()).prop_map(Record::Metrics),
        map(value()).prop_map(Record::Config),
    ]
}

fn batch(content: Content) -> Batch {
    let metadata = flower::Metadata { ttl: 0.1, ..Default::default() }.into();
    Batch { contents: vec![content], messages: vec![Message::new(metadata, Body::Content(0))] }
}

/// The content as text, with bytes in the place of spans.
fn spelt_out(content: &Content, payload: &Payload) -> String {
    let all = contents(&payload.as_fd().try_clone_to_owned().unwrap().into()).unwrap();
    let bytes = |&Span(offset, len): &Span| all[offset as usize..][..len as usize].to_vec();
    let value = |(key, value): &(String, Value)| match value {
        Value::Bytes(span) => format!("{key:?} {:?}", bytes(span)),
        Value::BytesList(spans) => format!("{key:?} {:?}", Vec::from_iter(spans.iter().map(bytes))),
        other => format!("{key:?} {other:?}"),
    };
    let array = |(key, Array { dtype, shape, stype, data }): &(String, Array)| {
        format!(
            "{key:?} {dtype:?} {shape:?} {stype} {:?}",
            Vec::from_iter(data.iter().flat_map(bytes))
        )
    };
    let records = content.iter().map(|(name, record)| match record {
        Record::Arrays(arrays) => (name, "arrays", Vec::from_iter(arrays.iter().map(array))),
        Record::Metrics(values) => (name, "metrics", values.iter().map(value).collect()),
        Record::Config(values) => (name, "config", values.iter().map(value).collect()),
    });
    format!("{:?}", Vec::from_iter(records))
}

#[test]
fn chunks_that_several_threads_hash_keep_their_order() {
    let bytes = Vec::from_iter((0..5).flat_map(|chunk| vec![chunk; 5 << 20]));
    let (dtype, shape, stype) = Default::default();
    let array = Array { dtype, shape, stype, data: vec![Span(0, bytes.len() as u64)] };
    let content = vec![("name".into(), Record::Arrays(vec![("key".into(), array)]))];
    let payload = Payload::of(umbel_host::channel::file_with(&bytes).unwrap()).unwrap();
    let trees = Packed::new(batch(content), payload).unwrap().messages().unwrap().trees;
    let chunks = &trees[0].children[0].children[0].children[0].children;
    let id = |chunk| hex::encode(digest(&flower::object::encode("ArrayChunk", &[], chunk)));
    let expected = Vec::from_iter(bytes.chunks(5 << 20).map(id));
    assert_eq!(Vec::from_iter(chunks.iter().map(|chunk| chunk.object_id.clone())), expected);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..<_>::default()
    })]

    #[test]
    fn a_message_keeps_its_values_and_their_order(content in map(record())) {
        let packed = Packed::new(batch(content.clone()), payload()).unwrap();
        let unpacker = Unpacker::new().unwrap();
        for object in packed.messages().unwrap().objects {
            unpacker.add(hex::encode(digest(&object)), object).unwrap();
        }
        let (unpacked, filled) = unpacker.finish(&packed.message_ids()[0]).unwrap();
        prop_assert_eq!(spelt_out(&unpacked.contents[0], &filled), spelt_out(&content, &payload()));
    }

    #[test]
    fn a_message_that_lacks_an_object_is_refused(content in map(record()), lost: prop::sample::Index) {
        let packed = Packed::new(batch(content), payload()).unwrap();
        let (unpacker, mut objects) = (Unpacker::new().unwrap(), packed.messages().unwrap().objects);
        objects.remove(lost.index(objects.len()));
        for object in objects {
            unpacker.add(hex::encode(digest(&object)), object).unwrap();
        }
        prop_assert!(unpacker.finish(&packed.message_ids()[0]).is_err());
    }

    #[test]
    fn a_span_outside_the_payload_is_refused(offset: u64, len in PAYLOAD_BYTES + 1..) {
        let config = Record::Config(vec![("key".into(), Value::Bytes(Span(offset, len)))]);
        let (dtype, shape, stype) = Default::default();
        let array = Array { dtype, shape, stype, data: vec![Span(offset, len)] };
        for record in [config, Record::Arrays(vec![("key".into(), array)])] {
            prop_assert!(Packed::new(batch(vec![("name".into(), record)]), payload()).is_err());
        }
    }
}
