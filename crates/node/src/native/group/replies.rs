//! Sends a lane's replies, several in each call, while its worker goes on.

use std::{mem, sync::Arc, time::Duration};

use prost::Message as _;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Instant, timeout_at},
};
use umbel_runner::{
    frames::Batch,
    pack::Packed,
    payload::Payload,
    transfer::{self, TransferError},
};
use umbel_wire::{
    flower,
    umbel::runner::{INLINE_BYTES, Messages},
};

use super::lane::Lane;
use crate::native::unanswered::Unanswered;

/// How long a reply waits for others to share its call, unless its batch ends first.
const LINGER: Duration = Duration::from_millis(50);
/// The worker waits while so many MiB of replies are on their way.
const UNSENT_MIB: u32 = 64;

pub(super) struct Answer {
    pub to: flower::Metadata,
    pub partition: u32,
    pub outcome: Result<(Batch, Payload), Unanswered>,
}

/// Takes the answers to one batch.
pub(super) struct Outbox {
    queue: mpsc::UnboundedSender<(Answer, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

/// The replies for one call.
#[derive(Default)]
struct Parcel {
    messages: Messages,
    /// Each with the id of the message that it answers.
    replies: Vec<(String, Arc<Packed>, OwnedSemaphorePermit)>,
}

impl Outbox {
    /// The future ends when the outbox has been dropped, and all that it took has been sent.
    pub fn open<'a>(lane: &'a Lane<'a>) -> (Self, impl Future<Output = ()> + 'a) {
        let (queue, mut answers) = mpsc::unbounded_channel();
        let sending = async move {
            let (mut parcel, mut due) = (Parcel::default(), Instant::now());
            loop {
                let next = match parcel.replies.is_empty() {
                    true => Ok(answers.recv().await),
                    false => timeout_at(due, answers.recv()).await,
                };
                match next {
                    Ok(None) => return parcel.send(lane).await,
                    Ok(Some((answer, room))) => {
                        if parcel.replies.is_empty() {
                            due = Instant::now() + LINGER;
                        }
                        if parcel.add(answer, room).await {
                            continue;
                        }
                    }
                    Err(_) => {}
                }
                mem::take(&mut parcel).send(lane).await;
            }
        };
        (Self { queue, room: Arc::new(Semaphore::new(UNSENT_MIB as usize)) }, sending)
    }

    pub async fn post(&self, answer: Answer) {
        let bytes = answer.outcome.as_ref().map_or(0, |(_, payload)| payload.len());
        let mib = (bytes >> 20).min(UNSENT_MIB.into()) as u32;
        if let Ok(room) = self.room.clone().acquire_many_owned(mib).await {
            let _ = self.queue.send((answer, room));
        }
    }
}

impl Parcel {
    /// Returns whether there is room for more.
    async fn add(&mut self, answer: Answer, room: OwnedSemaphorePermit) -> bool {
        let Answer { to, partition, outcome } = answer;
        let packed = match outcome {
            Ok((batch, payload)) => {
                transfer::pack(batch, payload).await.map_err(Unanswered::unsendable)
            }
            Err(unanswered) => Err(unanswered),
        };
        let error_reply = async |why: Unanswered| {
            let batch = why.error_reply(&to, &format!("virtual node {partition}"))?;
            transfer::pack(batch, Payload::new().ok()?).await.ok()
        };
        let packed = match packed {
            Ok(packed) => Some(packed),
            Err(why) => error_reply(why).await,
        };
        let is_small = room.num_permits() == 0;
        if let Some((Messages { envelopes, trees, objects }, packed)) = packed {
            self.messages.envelopes.extend(envelopes);
            self.messages.trees.extend(trees);
            self.messages.objects.extend(objects);
            self.replies.push((to.message_id, packed, room));
        }
        is_small && (self.messages.encoded_len() as u64) < INLINE_BYTES
    }

    async fn send(self, lane: &Lane<'_>) {
        let Self { messages, replies } = self;
        if replies.is_empty() {
            return;
        }
        let delivery = async {
            let mut missing = lane.group.link.call(&lane.group.calls.reply, messages).await?.ids;
            for (answered, packed, _room) in replies {
                let own = missing.extract_if(.., |id| packed.has(id)).collect();
                lane.transfer().upload(&packed, own).await?;
                lane.begun.lock().remove(&answered);
            }
            Ok(())
        };
        let cause = match delivery.await {
            Ok(()) => return,
            Err(TransferError::Refused(status)) => status.message().to_owned(),
            Err(TransferError::Unusable(error)) => format!("{error:#}"),
        };
        lane.remarks.lock().push(format!("could not deliver a reply: {cause}"));
    }
}
