//! The exchange with the server. Each *lane* takes a message, has its worker answer it, and replies.
//!
//! A real node has one lane, and a group has one for each seat. A virtual node stays in its lane, so
//! what a warm worker has cached for it is there for its next message.

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use umbel_runner::{
    cache::Download,
    link::Rpc,
    payload::Payload,
    spool::Spool,
    transfer::{self, Announced, Transfer},
    workers::{Addressee, Answer, Partition, Unanswered},
};
use umbel_wire::{
    flower::{self, Empty},
    umbel::runner::*,
};

use super::{
    gate::Heading,
    replies::deliver,
    runs::{LiveRun, Runs},
};
use crate::{
    site::{
        audit::{self, Event},
        review::LOOK,
    },
    upstream::Upstream,
};

const TAKE: Rpc<TakeRequest, TakeResponse> = Rpc::new("/umbel.v1.runner.NodeRunner/Take");
const CONFIRM: Rpc<ConfirmRequest, Empty> = Rpc::new("/umbel.v1.runner.NodeRunner/Confirm");
const WATCH: Rpc<WatchRequest, WatchResponse> = Rpc::new("/umbel.v1.runner.NodeRunner/Watch");
/// After an answer that the same call would get again at once.
const PAUSE: Duration = Duration::from_millis(250);
/// A small reply is spooled only if it took this long, so that the disk costs it next to nothing.
const SLOW: Duration = Duration::from_secs(1);
/// The node's own error replies quote the app, and no policy's `max-reply` applies to them.
const REASON_LETTERS: usize = 4000;

/// A real node, or a group.
pub(super) struct Node<'a> {
    id: u64,
    /// By this, the server tells a group from another process with its key.
    process: u64,
    upstream: &'a Upstream,
    runs: &'a Runs,
    /// For each lane, the id of its latest message and a way to give that up.
    held: Mutex<HashMap<usize, (String, CancellationToken)>>,
}

fn named(node_id: u64) -> Option<flower::Node> {
    Some(flower::Node { node_id })
}

impl<'a> Node<'a> {
    pub fn new(id: u64, upstream: &'a Upstream, runs: &'a Runs) -> Self {
        let process = uuid::Uuid::new_v4().as_u64_pair().1;
        Self { id, process, upstream, runs, held: Mutex::default() }
    }

    /// Works until the server refuses the node, and returns that refusal.
    pub async fn serve(self) -> Status {
        let lanes = try_join_all((0..self.runs.lanes()).map(|lane| self.take_messages(lane)));
        let Err(refusal) = tokio::try_join!(lanes, self.take_orders());
        refusal
    }

    async fn take_orders(&self) -> Result<Infallible, Status> {
        loop {
            let runs = self.runs.spools().into_keys().chain(self.runs.ids());
            let runs = BTreeSet::from_iter(runs).into_iter().collect();
            let request = WatchRequest { node: named(self.id), runs };
            let WatchResponse { ended_runs, overdue_message_ids: overdue } = tokio::select! {
                orders = self.upstream.link.call(&WATCH, request) => orders?,
                () = self.runs.has_grown.notified() => continue,
            };
            for run in ended_runs {
                self.runs.discard_kept(run);
                self.runs.end(run);
            }
            for (_, given_up) in self.held.lock().values().filter(|(id, _)| overdue.contains(id)) {
                given_up.cancel();
            }
            if !overdue.is_empty() {
                sleep(PAUSE).await;
            }
        }
    }

    fn is_paused(&self) -> bool {
        self.upstream.site.as_ref().is_some_and(|site| site.desk.pause().is_some())
    }

    async fn take_messages(&self, lane: usize) -> Result<Infallible, Status> {
        loop {
            while self.is_paused() {
                sleep(LOOK).await;
            }
            let request = TakeRequest {
                node: named(self.id),
                known_runs: self.runs.ids(),
                lane: lane as u32,
                lanes: self.runs.lanes() as u32,
                process: self.process,
            };
            let TakeResponse { messages, runs, partition } =
                self.upstream.link.call(&TAKE, request).await?;
            let messages = Announced::all(messages.unwrap_or_default()).unwrap_or_else(|error| {
                tracing::warn!("cannot read what the server sent: {error:#}");
                Vec::new()
            });
            // Another process with this node's key ends its calls at once, and the other way round.
            let Some(message) = messages.first() else {
                sleep(PAUSE).await;
                continue;
            };
            // A message that is not confirmed comes again with the next call.
            if self.is_paused() {
                continue;
            }
            let partition = (partition.zip(self.runs.group.as_ref()))
                .map(|(id, group)| Partition { id, count: group.all_partitions });
            let to = Addressee { id: message.metadata.dst_node_id, partition };
            Turn {
                node: self,
                lane,
                to,
                message,
                round: OnceLock::new(),
                spooled: OnceLock::new(),
            }
            .answer(runs.iter().find(|run| run.run_id == message.metadata.run_id))
            .await;
        }
    }
}

/// One message in its lane.
struct Turn<'a> {
    node: &'a Node<'a>,
    lane: usize,
    to: Addressee,
    message: &'a Announced,
    round: OnceLock<u32>,
    /// Set once the reply may be in this spool.
    spooled: OnceLock<Arc<Spool>>,
}

impl Turn<'_> {
    /// `new_run` describes the message's run if the node did not know it.
    async fn answer(&self, new_run: Option<&flower::Run>) {
        let Self { node: Node { upstream, runs, held, .. }, lane, to, message, .. } = *self;
        let flower::Metadata { run_id, message_type, message_id, .. } = &message.metadata;
        tracing::debug!("run {run_id}: took a {message_type} message");
        let live = match (runs.get(*run_id), new_run) {
            (Some(live), _) => Ok(live),
            (None, Some(run)) => runs.begin(run, upstream, named(to.id)).await,
            // The run has ended since the message was offered.
            (None, None) => return,
        };
        let outcome = match live {
            Ok(live) => {
                let given_up = live.ended.child_token();
                held.lock().insert(lane, (message_id.clone(), given_up.clone()));
                let outcome = given_up.run_until_cancelled(self.work(&live)).await;
                if outcome.is_none() && !live.ended.is_cancelled() {
                    tracing::warn!(
                        "run {run_id}: ending its ClientApp, which has missed a deadline"
                    );
                }
                tokio::spawn(live.prepare_next(lane));
                // The next message may have the same id, and must not get this reply.
                if let Some(spool) = self.spooled.get() {
                    spool.forget_reply(to.id).await;
                }
                outcome.unwrap_or(Ok(()))
            }
            Err(unanswered) => Err(unanswered),
        };
        let Err(mut why) = outcome else { return };
        if let Unanswered::Error(_, reason) = &mut why {
            reason
                .truncate(reason.char_indices().nth(REASON_LETTERS).map_or(usize::MAX, |it| it.0));
        }
        let name = match to.partition {
            Some(partition) => format!("virtual node {}", partition.id),
            None => format!("node {}", upstream.identity.name),
        };
        let batch = match runs.get(*run_id) {
            Some(live) => live.error_reply(to, message, why, &name),
            None => why.error_reply(&message.metadata, &name),
        };
        // If this fails too, the lane's next call makes the server answer in its place.
        let error = batch.as_ref().and_then(audit::error_of);
        let Some((batch, payload)) = batch.zip(Payload::new().ok()) else { return };
        let Ok(reply) = transfer::pack(batch, payload).await else { return };
        let event = self.heading().reply(&reply.1, error);
        match upstream.site.as_ref().map(|site| site.audit.record(event)) {
            Some(Err(error)) => tracing::warn!("run {run_id}: {error:#}"),
            Some(Ok(_)) | None => _ = deliver(self.transfer(), reply).await,
        }
    }

    fn heading(&self) -> Heading<'_> {
        Heading { message: self.message, to: self.to, round: self.round.get().copied() }
    }

    async fn work(&self, live: &LiveRun) -> Result<(), Unanswered> {
        let Self { lane, to, message, .. } = *self;
        live.gate.as_ref().map(|gate| gate.admit()).transpose()?;
        let download = live.cache.download(self.transfer(), message).await?;
        audit::round_of(&download.batch).map(|round| self.round.set(round));
        let (run_id, remarks) = (message.metadata.run_id, live.take_remarks(lane));
        if let Some(gate) = &live.gate {
            gate.record_message(self.heading(), &download)?;
            if !remarks.is_empty() {
                gate.record(Event::text(run_id, &remarks.concat())).await?;
            }
        }
        let Download { batch, payload, .. } = download;
        let message_id = message.metadata.message_id.clone();
        let request = ConfirmRequest { node: named(to.id), run_id, message_id, remarks };
        let answer = async {
            let began = Instant::now();
            let answer = live.answer(lane, to, (message.annotate(batch), payload)).await;
            live.share_output(lane).await;
            self.reply(live, answer?, began.elapsed()).await
        };
        // A refusal leaves the ClientApp to finish, since its context must not be half a step ahead.
        // A quick reply need not wait for the confirmation's commit.
        tokio::join!(self.node.upstream.link.call(&CONFIRM, request), answer).1
    }

    async fn reply(
        &self,
        live: &LiveRun,
        answer: Answer,
        took: Duration,
    ) -> Result<(), Unanswered> {
        let Answer { batch, payload, has_secrets, .. } = answer;
        // A reply is of use after a restart only if the state that it leaves behind is stored too.
        let note = batch.messages.first().and_then(|message| message.note.as_ref());
        let may_outlast = !has_secrets && note.is_some_and(|note| note.trouble.is_none());
        let spool = live.cache.spool.as_ref().filter(|_| may_outlast);
        let spool = spool.filter(|_| payload.len() > INLINE_BYTES || took >= SLOW);
        let copy = spool.map(|spool| (spool, batch.clone()));
        let (error, mut payload) = (audit::error_of(&batch), payload);
        if let Some(gate) = &live.gate {
            payload = gate.seal(payload).await?;
        }
        let reply = transfer::pack(batch, payload).await.map_err(Unanswered::unsendable)?;
        if let Some(gate) = &live.gate {
            gate.release(self.heading(), &reply.1, error).await?;
        }
        live.cache.note_reply(&reply.1);
        if let Some((spool, batch)) = copy {
            let spool = self.spooled.get_or_init(|| spool.clone());
            if let Err(error) = spool.keep_reply(self.to.id, &batch, &reply).await {
                tracing::warn!("a restart would lose this reply: {error:#}");
            }
        }
        Ok(deliver(self.transfer(), reply).await?)
    }

    fn transfer(&self) -> Transfer<'_> {
        let (link, run_id) = (&self.node.upstream.link, self.message.metadata.run_id);
        Transfer { link, calls: &transfer::FLEET, node_id: self.to.id, run_id }
    }
}
