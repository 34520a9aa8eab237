//! A record without its values, for a node's audit.

use std::io::{self, Write};

use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};
use serde_json::ser::{Formatter, Serializer};
use umbel_wire::flower::object::{self, Digest};

use crate::{frames::Array, pack::ArrayBody, payload::Span};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordSummary {
    pub name: String,
    pub kind: RecordKind,
    /// The bytes of its arrays, or of its encoded values.
    pub size: u64,
    /// What flwr gives as the record's `object_id`: a SHA-256 that covers all that it holds.
    pub hash: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RecordKind {
    Arrays,
    Metrics,
    Config,
}

/// The style of Python's `json.dumps`. Umbel's own objects have compact JSON, and so other ids.
struct AsPython;

impl Formatter for AsPython {
    fn begin_array_value<W: ?Sized + Write>(&mut self, to: &mut W, first: bool) -> io::Result<()> {
        to.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, to: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(to, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(b": ")
    }

    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        to: &mut W,
        text: &str,
    ) -> io::Result<()> {
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => to.write_all(&[unit as u8]),
            _ => write!(to, "\\u{unit:04x}"),
        })
    }
}

fn object_id(kind: &str, children: IndexSet<Digest>, body: &impl Serialize) -> Digest {
    let mut json = Vec::new();
    body.serialize(&mut Serializer::with_formatter(&mut json, AsPython)).expect("it is plain data");
    object::digest(&object::encode(kind, &Vec::from_iter(children), &json))
}

impl RecordSummary {
    /// `chunks` gives the ids of the chunks that a span of an array consists of.
    pub(crate) fn of_arrays(
        name: &str,
        arrays: &[(String, Array)],
        chunks: impl Fn(Span) -> Vec<Digest>,
    ) -> Self {
        let id_of = |Array { dtype, shape, stype, data }: &Array| {
            let mut children = IndexSet::new();
            let all = data.iter().flat_map(|&span| chunks(span));
            let arraychunk_ids = all.map(|id| children.insert_full(id).0).collect();
            let (dtype, shape, stype) = (dtype.clone(), shape.clone(), stype.clone());
            object_id("Array", children, &ArrayBody { dtype, shape, stype, arraychunk_ids })
        };
        let ids: IndexMap<_, _> = arrays.iter().map(|(key, array)| (key, id_of(array))).collect();
        let body: IndexMap<_, _> = ids.iter().map(|(key, id)| (key, hex::encode(id))).collect();
        let hash = object_id("ArrayRecord", ids.values().copied().collect(), &body);
        let size = arrays.iter().flat_map(|(_, array)| &array.data).map(|span| span.1).sum();
        Self { name: name.to_owned(), kind: RecordKind::Arrays, size, hash: hex::encode(hash) }
    }

    /// `id` and `body` are those of its object.
    pub(crate) fn of_values(name: &str, kind: RecordKind, id: &str, body: &[u8]) -> Self {
        Self { name: name.to_owned(), kind, size: body.len() as u64, hash: id.to_owned() }
    }
}
