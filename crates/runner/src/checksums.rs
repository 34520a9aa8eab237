//! The ids of a simulation's messages and replies, by which checkpoints compare two attempts.
//!
//! These never meet Flower's protocol or a stranger, so a CRC does in the place of SHA-256, which
//! would take longer than the training of a large model.

use std::{collections::HashMap, io};

use crc_fast::{CrcAlgorithm, Digest};
use umbel_wire::flower::object::digest;

use crate::{
    frames::{Batch, Body, Content, Record, Value},
    payload::{Payload, Span},
    transfer::blocking,
};

/// Less is read in about the time that it takes to hand it to another thread.
const SMALL_BYTES: u64 = 4 << 20;

struct Checksums<'a> {
    payload: &'a Payload,
    /// Many contents may have the same array.
    known: HashMap<Span, u64>,
}

fn crc() -> Digest {
    Digest::new(CrcAlgorithm::Crc64Nvme)
}

impl Checksums<'_> {
    fn add_span(&mut self, span: Span, to: &mut Digest) -> io::Result<()> {
        if !self.known.contains_key(&span) {
            self.payload.check(span)?;
            let mut own = crc();
            self.payload.each_piece(span, |piece| {
                own.update(piece);
                Ok(())
            })?;
            self.known.insert(span, own.finalize());
        }
        to.update(&self.known[&span].to_le_bytes());
        Ok(())
    }

    /// The id of its arrays, which is empty if it has none, and a checksum of all of it.
    fn of_content(&mut self, content: &Content) -> io::Result<(String, u64)> {
        let (mut of_arrays, mut of_all) = (None, crc());
        for (name, record) in content {
            of_all.update(name.as_bytes());
            match record {
                Record::Arrays(arrays) => {
                    for (key, array) in arrays {
                        let sum = of_arrays.get_or_insert_with(crc);
                        sum.update(&serde_json::to_vec(&(key, &array.dtype, &array.shape))?);
                        array.data.iter().try_for_each(|&span| self.add_span(span, sum))?;
                    }
                }
                Record::Metrics(values) | Record::Config(values) => {
                    of_all.update(&serde_json::to_vec(values)?);
                    let spans = values.iter().flat_map(|(_, value)| match value {
                        Value::Bytes(span) => std::slice::from_ref(span),
                        Value::BytesList(spans) => spans,
                        _ => &[],
                    });
                    spans.copied().try_for_each(|span| self.add_span(span, &mut of_all))?;
                }
            }
        }
        let arrays_id = of_arrays.map(|sum| format!("{:016x}", sum.finalize())).unwrap_or_default();
        of_all.update(arrays_id.as_bytes());
        Ok((arrays_id, of_all.finalize()))
    }
}

/// Gives each message an id that follows from all that is in it, and the id of its arrays.
pub(crate) async fn identify(
    mut batch: Batch,
    payload: Payload,
) -> anyhow::Result<(Batch, Payload)> {
    let is_small = payload.len() <= SMALL_BYTES;
    let work = move || {
        let mut sums = Checksums { payload: &payload, known: HashMap::new() };
        let contents = batch.contents.iter().map(|content| sums.of_content(content));
        let contents = contents.collect::<io::Result<Vec<_>>>()?;
        for message in &mut batch.messages {
            let content = match message.body {
                Body::Content(place) => contents.get(place).cloned(),
                Body::Error(..) => None,
            };
            message.metadata.message_id.clear();
            let error = content.is_none().then_some(&message.body);
            let id = digest(&serde_json::to_vec(&(&message.metadata, &content, error))?);
            message.metadata.message_id = hex::encode(id);
            message.arrays_id = content.unwrap_or_default().0;
        }
        Ok((batch, payload))
    };
    if is_small { work() } else { blocking(work).await }
}
