//! Spares a node or a group the download of objects that it has, in one run.
//!
//! Messages that mostly have the same objects share one payload, so a group has a model in memory
//! once. That payload only grows, and apps can only read it. Whatever is copied into it is hashed there.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;
use umbel_wire::umbel::runner::INLINE_BYTES;

use crate::{
    frames::Batch,
    pack::Packed,
    payload::{Payload, Span},
    spool::Spool,
    summary::RecordSummary,
    transfer::{Announced, Transfer, TransferError, blocking},
    unpack::Unpacker,
};

/// A message that needs less of the payload gets another. Otherwise the layers of earlier rounds would
/// pile up beside those that never change.
const LEAST_SHARE: f64 = 0.8;

/// One message.
pub struct Download {
    pub batch: Batch,
    pub payload: Payload,
    pub records: Vec<RecordSummary>,
}

#[derive(Default)]
pub struct ObjectCache {
    /// Has the latest large message. It stays locked during a download, for which other lanes wait.
    latest: tokio::sync::Mutex<Option<Arc<Unpacker>>>,
    /// The latest large reply, until the next large message.
    reply: Mutex<Option<Arc<Packed>>>,
    pub spool: Option<Arc<Spool>>,
}

impl ObjectCache {
    pub fn new(spool: Option<Arc<Spool>>) -> Self {
        Self { spool, ..Self::default() }
    }

    pub fn note_reply(&self, reply: &Arc<Packed>) {
        if reply.payload.len() > INLINE_BYTES {
            *self.reply.lock() = Some(reply.clone());
        }
    }

    pub async fn download(
        &self,
        transfer: Transfer<'_>,
        message: &Announced,
    ) -> Result<Download, TransferError> {
        let root = &message.tree.object_id;
        if !message.is_large() {
            let unpacker = Arc::new(Unpacker::new().map_err(anyhow::Error::from)?);
            transfer.gather(message, &unpacker, None).await?;
            let batch = unpacker.message(root)?;
            let records = unpacker.summaries(root, &batch)?;
            let Unpacker { payload, .. } =
                Arc::into_inner(unpacker).expect("nothing is downloaded");
            return Ok(Download { batch, payload, records });
        }
        let ids = message.object_ids().into_iter();
        let (small, large) = ids.partition(|id| message.inline.contains_key(id));
        let mut latest = self.latest.lock().await;
        let (old, reply, spool) = (latest.take(), self.reply.lock().take(), self.spool.clone());
        let begin = move || begin(&small, &large, old, reply.as_deref(), spool.as_deref());
        let unpacker = latest.insert(blocking(begin).await?);
        transfer.gather(message, unpacker, self.spool.as_ref()).await?;
        let batch = unpacker.message(root)?;
        let records = unpacker.summaries(root, &batch)?;
        Ok(Download {
            batch,
            payload: unpacker.payload.lend().map_err(anyhow::Error::from)?,
            records,
        })
    }
}

/// An unpacker for the message with these objects, and in it those of the large ones that are at hand.
fn begin(
    small: &BTreeSet<String>,
    large: &BTreeSet<String>,
    mut old: Option<Arc<Unpacker>>,
    reply: Option<&Packed>,
    spool: Option<&Spool>,
) -> anyhow::Result<Arc<Unpacker>> {
    let is_wanted = |id: &str| small.contains(id) || large.contains(id);
    let unpacker = match old.take_if(|old| old.share_of(is_wanted) >= LEAST_SHARE) {
        Some(old) => old,
        None => {
            let useless = old.take_if(|old| !large.iter().any(|id| old.has(id)));
            let spare = useless.and_then(Arc::into_inner).map(|old| old.payload);
            Unpacker::with(Payload::reusing(spare)?).into()
        }
    };
    let spooled = spool.map(|spool| spool.chunks_among(large)).unwrap_or_default();
    for id in large.iter().filter(|id| !unpacker.has(id)) {
        let from_old = || unpacker.copy(id, old.as_ref()?).ok();
        let from_reply = || unpacker.copy_chunk(id, &reply?.payload, reply?.chunk(id)?).ok();
        let from_spool = || {
            let file = Payload::of(std::fs::File::open(spooled.get(id)?).ok()?).ok()?;
            unpacker.copy_chunk(id, &file, Span(0, file.len())).ok()
        };
        // What is damaged or missing everywhere is downloaded.
        from_old().or_else(from_reply).or_else(from_spool);
    }
    Ok(unpacker)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pack::chunk_id;

    const BYTES: u64 = 100_000;

    /// Gives the cache a message with a chunk full of each of these bytes. Returns how many it lacked.
    fn take(latest: &mut Option<Arc<Unpacker>>, layers: &[u8]) -> usize {
        let source = Payload::new().unwrap();
        let chunks = Vec::from_iter(layers.iter().map(|&layer| {
            let body = source.append(&[layer; BYTES as usize]).unwrap();
            (hex::encode(chunk_id(&source, body).unwrap()), body)
        }));
        let large = chunks.iter().map(|(id, _)| id.clone()).collect();
        let unpacker = begin(&BTreeSet::new(), &large, latest.take(), None, None).unwrap();
        let lacking = chunks.iter().filter(|(id, _)| !unpacker.has(id));
        let count = lacking.map(|(id, body)| unpacker.copy_chunk(id, &source, *body).unwrap());
        let count = count.count();
        *latest = Some(unpacker);
        count
    }

    #[test]
    fn the_layers_of_earlier_rounds_do_not_pile_up() {
        let mut latest = None;
        for round in 0..30 {
            let lacked = take(&mut latest, &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9 + round]);
            assert_eq!(lacked, if round == 0 { 10 } else { 1 });
            assert!(latest.as_ref().unwrap().payload.len() <= 13 * BYTES);
        }
    }

    #[test]
    fn a_payload_is_written_over_only_when_no_app_has_it() {
        let mut latest = None;
        let lend = |latest: &Option<Arc<Unpacker>>| latest.as_ref().unwrap().payload.lend();
        take(&mut latest, &[1]);
        let lent = lend(&latest).unwrap();
        assert!(lent.write(&[9], 0).is_err());
        take(&mut latest, &[2]);
        assert_eq!(lent.read_after(&[], Span(0, 1)).unwrap(), [1]);

        let watched = lend(&latest).unwrap();
        rustix::fs::flock(&watched, rustix::fs::FlockOperation::Unlock).unwrap();
        take(&mut latest, &[3]);
        assert_eq!(watched.read_after(&[], Span(0, 1)).unwrap(), [3]);
    }
}
