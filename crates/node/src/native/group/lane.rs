//! One worker's share of a run: it takes a batch of messages, and answers them one by one.
//!
//! The server queues again what a lane was offered and has not confirmed. So a message that a
//! ClientApp has seen is always either answered or confirmed, and no ClientApp sees one twice.

use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

use chrono::Utc;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use umbel_runner::{
    frames::Batch,
    link::{Rpc, until_answered},
    payload::Payload,
    transfer::{Announced, ObjectCalls, Shelf, Transfer},
    workers::{Addressee, Partition, Unanswered},
};
use umbel_wire::umbel::runner::{LaneRequest, LaneResponse, MOST_AT_ONCE};

use super::{
    Group,
    replies::{Answer, Outbox},
};
use crate::native::{PAUSE, runs::LiveRun};

const TAKE: Rpc<LaneRequest, LaneResponse> = Rpc::new("/umbel.v1.runner.GroupRunner/Take");
const OBJECTS: ObjectCalls = ObjectCalls {
    push: "/umbel.v1.runner.GroupRunner/PushObject",
    pull: "/umbel.v1.runner.GroupRunner/PullObject",
};

/// A batch is sized to take about so long. That keeps the server's view of the nodes recent.
const BATCH_TIME: Duration = Duration::from_millis(250);
/// After so long, the lane confirms its current message and hands back the rest of the batch.
const LONGEST_BATCH: Duration = Duration::from_secs(1);

pub(super) struct Lane<'a> {
    pub group: &'a Group<'a>,
    run_id: u64,
    number: u32,
    lanes: u32,
    /// An error is the answer to every message.
    live: Result<Arc<LiveRun>, Unanswered>,
    shelf: &'a Shelf,
    /// The messages that a ClientApp has seen, until the server has their replies.
    pub begun: Mutex<BTreeSet<String>>,
    /// What the run's log has not been told yet.
    pub remarks: Mutex<Vec<String>>,
}

/// Whether the lane may go on with its batch after a message.
#[derive(PartialEq)]
enum Rest {
    Kept,
    HandedBack,
}

impl<'a> Lane<'a> {
    pub fn new(
        group: &'a Group<'a>,
        run_id: u64,
        (number, lanes): (u32, u32),
        live: Result<Arc<LiveRun>, Unanswered>,
        shelf: &'a Shelf,
    ) -> Self {
        let (nodes, runner) =
            (group.options.partitions.len(), group.native.workers.lifetime.name());
        let plural = if lanes == 1 { "" } else { "s" };
        let size = format!("has {nodes} virtual nodes on {lanes} {runner} worker{plural}");
        let remarks = Vec::from_iter((number == 0).then_some(size)).into();
        Self { group, run_id, number, lanes, live, shelf, begun: Mutex::default(), remarks }
    }

    /// Never returns.
    pub async fn serve(self) {
        let mut most = 1;
        loop {
            // After a refusal, the group will hear that the run or the group itself has ended.
            let Ok(LaneResponse { messages, partitions }) = self.take(most).await else {
                sleep(PAUSE).await;
                continue;
            };
            let messages = Announced::all(messages.unwrap_or_default()).unwrap_or_else(|error| {
                tracing::warn!("cannot read what the server sent: {error:#}");
                Vec::new()
            });
            if messages.is_empty() {
                sleep(PAUSE).await;
                continue;
            }
            let (outbox, sending) = Outbox::open(&self);
            let (each, ()) = tokio::join!(self.answer_all(&messages, &partitions, outbox), sending);
            most = (BATCH_TIME.div_duration_f32(each) as u32).clamp(1, MOST_AT_ONCE);
            if let Ok(live) = &self.live {
                tokio::spawn(live.clone().prepare_next());
            }
            // These have no reply. Once they are confirmed, the next call makes the server fail them.
            if !self.begun.lock().is_empty() {
                let _ = self.take(0).await;
                self.begun.lock().clear();
            }
        }
    }

    /// Confirms what has been begun, hands back what has not, and waits for at most `most` messages.
    async fn take(&self, most: u32) -> Result<LaneResponse, Status> {
        let slowdown = self.live.as_ref().ok().and_then(|live| live.forker.take_slowdown());
        let mut remarks = mem::take(&mut *self.remarks.lock());
        remarks.extend(slowdown.filter(|_| self.number == 0));
        let request = LaneRequest {
            run_id: self.run_id,
            lane: self.number,
            lanes: self.lanes,
            most_messages: most,
            begun_message_ids: self.begun.lock().iter().cloned().collect(),
            remarks,
            process: self.group.process,
            sent_micros: 0,
        };
        let stamped =
            || LaneRequest { sent_micros: Utc::now().timestamp_micros(), ..request.clone() };
        until_answered(|| self.group.link.call_once(&TAKE, stamped())).await
    }

    /// Returns how long a message took on average.
    async fn answer_all(
        &self,
        messages: &[Announced],
        partitions: &[u32],
        outbox: Outbox,
    ) -> Duration {
        let (began, mut count) = (Instant::now(), 0);
        let confirm_at = if messages.len() == 1 { began } else { began + LONGEST_BATCH };
        for (message, &partition) in messages.iter().zip(partitions) {
            let (id, given_up) = (&message.metadata.message_id, CancellationToken::new());
            self.group.held.lock().insert(id.clone(), given_up.clone());
            let _held = Held(self.group, id);
            let mut rest = Rest::Kept;
            let count_of_all = self.group.options.all_partitions;
            let to = Addressee {
                id: message.metadata.dst_node_id,
                partition: Some(Partition { id: partition, count: count_of_all }),
            };
            let work = self.work(message, to, (confirm_at, &mut rest));
            let outcome = given_up.run_until_cancelled(work).await;
            count += 1;
            let Some(outcome) = outcome else {
                tracing::warn!(
                    "run {}: ending a ClientApp that has missed a deadline",
                    self.run_id
                );
                break;
            };
            self.begun.lock().insert(id.clone());
            let name = format!("virtual node {partition}");
            let refuse = |why: Unanswered| {
                let batch = match &self.live {
                    Ok(live) => live.error_reply(to, message, why, &name),
                    Err(_) => why.error_reply(&message.metadata, &name),
                };
                batch.zip(Payload::new().ok())
            };
            if let Some(reply) = outcome.map_or_else(refuse, Some) {
                outbox.post(Answer { to: message.metadata.clone(), reply }).await;
            }
            if rest == Rest::HandedBack {
                break;
            }
        }
        began.elapsed() / count.max(1)
    }

    async fn work(
        &self,
        message: &Announced,
        to: Addressee,
        (confirm_at, rest): (Instant, &mut Rest),
    ) -> Result<(Batch, Payload), Unanswered> {
        let live = self.live.as_ref().map_err(Clone::clone)?;
        // This comes first, since the server lets go of a confirmed message's objects.
        let (batch, payload) = self.transfer().download_once(message, self.shelf).await?;
        self.begun.lock().insert(message.metadata.message_id.clone());
        let mut call = std::pin::pin!(live.answer(to, (message.annotate(batch), payload)));
        tokio::select! {
            biased;
            reply = &mut call => reply,
            () = sleep_until(confirm_at) => {
                *rest = Rest::HandedBack;
                tokio::join!(self.take(0), call).1
            }
        }
    }

    pub async fn share_output(&self) {
        if let Ok(live) = &self.live {
            live.share_output().await;
        }
    }

    pub fn transfer(&self) -> Transfer<'_> {
        Transfer { link: self.group.link, calls: &OBJECTS, node_id: 0, run_id: self.run_id }
    }
}

/// Takes a message off the group's list, however its work ends.
struct Held<'a>(&'a Group<'a>, &'a str);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.held.lock().remove(self.1);
    }
}
