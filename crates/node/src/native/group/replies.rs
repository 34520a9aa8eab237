//! Sends a lane's replies, several in each call, while its worker goes on.

use std::{mem, sync::Arc, time::Duration};

use prost::Message as _;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Instant, timeout_at},
};
use umbel_runner::{
    frames::Batch,
    link::Rpc,
    pack::Packed,
    payload::Payload,
    transfer::{self, TransferError},
    workers::Unanswered,
};
use umbel_wire::{
    flower,
    umbel::runner::{INLINE_BYTES, Messages, MissingObjects},
};

use super::lane::Lane;

const REPLY: Rpc<Messages, MissingObjects> = Rpc::large("/umbel.v1.runner.GroupRunner/Reply");
/// How long a reply waits for others to share its call, unless its batch ends first.
const LINGER: Duration = Duration::from_millis(50);
/// The worker waits while so many MiB of replies are on their way.
const UNSENT_MIB: u32 = 64;

pub(super) struct Answer {
    pub to: flower::Metadata,
    pub reply: (Batch, Payload),
}

/// Takes the answers to one batch.
pub(super) struct Outbox {
    queue: mpsc::UnboundedSender<(Answer, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

/// The replies for one call.
#[derive(Default)]
struct ReplyBatch {
    messages: Messages,
    /// Each with the id of the message that it answers.
    replies: Vec<(String, Arc<Packed>, OwnedSemaphorePermit)>,
}

impl Outbox {
    /// The future ends when the outbox has been dropped, and all that it took has been sent.
    pub fn open<'a>(lane: &'a Lane<'a>) -> (Self, impl Future<Output = ()> + 'a) {
        let (queue, mut answers) = mpsc::unbounded_channel::<(Answer, OwnedSemaphorePermit)>();
        let sending = async move {
            let (mut batch, mut due) = (ReplyBatch::default(), Instant::now());
            loop {
                let next = match batch.replies.is_empty() {
                    true => Ok(answers.recv().await),
                    false => timeout_at(due, answers.recv()).await,
                };
                let (answer, room) = match next {
                    Ok(Some(next)) => next,
                    Ok(None) => return batch.send(lane).await,
                    Err(_) => {
                        mem::take(&mut batch).send(lane).await;
                        continue;
                    }
                };
                let answered = answer.to.message_id.clone();
                let Some((messages, packed)) = answer.pack().await else { continue };
                if (batch.messages.encoded_len() + messages.encoded_len()) as u64 > INLINE_BYTES {
                    mem::take(&mut batch).send(lane).await;
                }
                if batch.replies.is_empty() {
                    due = Instant::now() + LINGER;
                }
                let is_large = room.num_permits() > 0;
                batch.messages.envelopes.extend(messages.envelopes);
                batch.messages.trees.extend(messages.trees);
                batch.messages.objects.extend(messages.objects);
                batch.replies.push((answered, packed, room));
                if is_large {
                    mem::take(&mut batch).send(lane).await;
                }
            }
        };
        (Self { queue, room: Arc::new(Semaphore::new(UNSENT_MIB as usize)) }, sending)
    }

    pub async fn post(&self, answer: Answer) {
        let mib = (answer.reply.1.len() >> 20).min(UNSENT_MIB.into()) as u32;
        if let Ok(room) = self.room.clone().acquire_many_owned(mib).await {
            let _ = self.queue.send((answer, room));
        }
    }
}

impl Answer {
    /// `None` if the server wants no reply, or not even an error reply can be made.
    async fn pack(self) -> Option<(Messages, Arc<Packed>)> {
        let (batch, payload) = self.reply;
        let note = batch.messages.first().and_then(|message| message.note.clone());
        let why = match transfer::pack(batch, payload).await {
            Ok(packed) => return Some(packed),
            Err(error) => Unanswered::unsendable(error),
        };
        let batch = why.error_reply(&self.to, "a virtual node")?;
        transfer::pack(batch.with_note(note), Payload::new().ok()?).await.ok()
    }
}

impl ReplyBatch {
    async fn send(self, lane: &Lane<'_>) {
        let Self { messages, replies } = self;
        if replies.is_empty() {
            return;
        }
        lane.share_output().await;
        let delivery = async {
            let mut missing = lane.group.link.call(&REPLY, messages).await?.ids;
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
