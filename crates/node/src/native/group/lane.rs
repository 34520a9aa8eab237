//! One worker's share of a run: it takes a batch of messages, and answers them one by one.
//!
//! The server queues again what a lane was offered and has not confirmed. So a message that a
//! ClientApp has seen is always either answered or confirmed, and no ClientApp sees one twice.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    sync::Arc,
    time::Duration,
};

use anyhow::anyhow;
use chrono::Utc;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use umbel_runner::{
    frames::{Batch, Value},
    link::until_answered,
    payload::Payload,
    transfer::{Announced, Shelf, Transfer},
};
use umbel_wire::umbel::runner::{LaneRequest, LaneResponse, MOST_AT_ONCE};

use super::{
    Group,
    replies::{Answer, Outbox},
    states::States,
};
use crate::native::{
    PAUSE,
    runs::LiveRun,
    unanswered::{Unanswered, bare_reply},
    versions::Turn,
    worker::Task,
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
    states: Mutex<States>,
    /// The id of each partition's last message.
    last_seen: Mutex<HashMap<u32, String>>,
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
        let states = States::new(group.options.state_memory / u64::from(lanes)).into();
        let (nodes, runner) = (group.options.partitions.len(), group.native.runner());
        let plural = if lanes == 1 { "" } else { "s" };
        let size = format!("has {nodes} virtual nodes on {lanes} {runner} worker{plural}");
        let remarks = Vec::from_iter((number == 0).then_some(size)).into();
        let (last_seen, begun) = Default::default();
        Self { group, run_id, number, lanes, live, shelf, states, last_seen, begun, remarks }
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
        let slowdown = self.live.as_ref().ok().and_then(|live| live.take_slowdown());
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
        until_answered(|| self.group.link.call_once(&self.group.calls.take, stamped())).await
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
            let work = self.work(message, partition, (confirm_at, &mut rest));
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
            let (live, node) =
                (self.live.as_ref().ok(), self.group.mask.node(message.metadata.dst_node_id));
            let note = live
                .zip(message.note.as_ref())
                .and_then(|(live, note)| live.versions.note(node, note));
            outbox.post(Answer { to: message.metadata.clone(), partition, note, outcome }).await;
            if rest == Rest::HandedBack {
                break;
            }
        }
        began.elapsed() / count.max(1)
    }

    async fn work(
        &self,
        message: &Announced,
        partition: u32,
        (confirm_at, rest): (Instant, &mut Rest),
    ) -> Result<(Batch, Payload), Unanswered> {
        let (live, mask) = (self.live.as_ref().map_err(Clone::clone)?, self.group.mask);
        // This comes first, since the server lets go of a confirmed message's objects.
        let (batch, payload) = self.transfer().download_once(message, self.shelf).await?;
        let own =
            [("partition-id", partition), ("num-partitions", self.group.options.all_partitions)];
        let own = own.map(|(key, number)| (key.to_owned(), Value::Int(number.into())));
        let node_id = mask.node(message.metadata.dst_node_id);
        let node_config = &[&own[..], &self.group.native.node_config].concat();
        let turn = message.note.as_ref().map(|note| Turn { node_id, node_config, note });
        if let Some(turn) = turn {
            if turn.note.is_probe {
                let note = live.versions.probe(turn).await;
                return Ok((bare_reply(&message.metadata, None).with_note(Some(note)), payload));
            }
            live.versions
                .recall(turn, |context| self.states.lock().put(partition, context))
                .await?;
        }
        let task = Task {
            run: &live.run,
            node_id,
            partition: Some(partition),
            node_config,
            working_dir: live.working_dir.as_deref(),
            scope: live.scope.as_deref(),
            run_dir: &live.dir_of(partition)?,
            app_variables: &live.app_variables,
            batch: mask.batch(batch),
            is_successor: turn.is_some_and(Turn::is_continued),
            needs_new_noise: turn.is_some_and(|turn| turn.note.needs_new_noise),
            undoing: live.undoing(turn),
        };
        let context = self.states.lock().get(partition)?;

        let id = &message.metadata.message_id;
        // Should the server ever queue an answered message again, that must not go unnoticed.
        if self.last_seen.lock().insert(partition, id.clone()).as_ref() == Some(id) {
            return Err(
                anyhow!("the ClientApp has had this message, and its reply was lost").into()
            );
        }
        self.begun.lock().insert(id.clone());
        let mut call = std::pin::pin!(live.call(&task, payload, &context));
        let mut reply = tokio::select! {
            biased;
            reply = &mut call => reply,
            () = sleep_until(confirm_at) => {
                *rest = Rest::HandedBack;
                tokio::join!(self.take(0), call).1
            }
        }?;
        if let Some(turn) = turn {
            live.versions.record(turn, &reply.context).await?;
            reply.batch = reply.batch.with_note(live.versions.note(node_id, turn.note));
        }
        match reply.context.without_secrets {
            Some(_) => self.states.lock().put_in_memory(partition, &reply.context.whole)?,
            None => self.states.lock().put(partition, reply.context.whole)?,
        }
        Ok((mask.batch(reply.batch), reply.payload))
    }

    pub async fn share_output(&self) {
        if let Ok(live) = &self.live {
            live.share_output().await;
        }
    }

    pub fn transfer(&self) -> Transfer<'_> {
        let Group { link, calls, .. } = self.group;
        Transfer { link, calls: &calls.objects, node_id: 0, run_id: self.run_id }
    }
}

/// Takes a message off the group's list, however its work ends.
struct Held<'a>(&'a Group<'a>, &'a str);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.held.lock().remove(self.1);
    }
}
