//! One node's exchange with the server: it takes a message, has it answered, and replies.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
};

use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use umbel_runner::{
    frames::Batch,
    link::Rpc,
    payload::Payload,
    transfer::{self, Announced, Transfer},
    workers::{Addressee, Unanswered},
};
use umbel_wire::{
    flower::{self, Empty, GetFabRequest, GetFabResponse},
    umbel::runner::*,
};

use super::{
    NativeOptions, PAUSE,
    apps::install_app,
    runs::{LiveRun, Runs},
};
use crate::upstream::Upstream;

const TAKE: Rpc<TakeRequest, TakeResponse> = Rpc::new("/umbel.v1.runner.NodeRunner/Take");
const CONFIRM: Rpc<ConfirmRequest, Empty> = Rpc::new("/umbel.v1.runner.NodeRunner/Confirm");
const REPLY: Rpc<ReplyRequest, MissingObjects> = Rpc::large("/umbel.v1.runner.NodeRunner/Reply");
const WATCH: Rpc<WatchRequest, WatchResponse> = Rpc::new("/umbel.v1.runner.NodeRunner/Watch");
const GET_FAB: Rpc<GetFabRequest, GetFabResponse> = Rpc::large("/flwr.proto.Fleet/GetFab");

pub(super) struct Node<'a> {
    id: u64,
    upstream: &'a Upstream,
    options: &'a NativeOptions,
    runs: &'a Runs,
    /// The id of the message that is being answered, and a way to give it up.
    held: Mutex<Option<(String, CancellationToken)>>,
}

impl<'a> Node<'a> {
    pub fn new(
        id: u64,
        upstream: &'a Upstream,
        options: &'a NativeOptions,
        runs: &'a Runs,
    ) -> Self {
        Self { id, upstream, options, runs, held: Mutex::default() }
    }

    /// Works until the server refuses the node, and returns that refusal.
    pub async fn serve(&self) -> Status {
        let Err(refusal) = tokio::try_join!(self.take_messages(), self.take_orders());
        refusal
    }

    fn named(&self) -> Option<flower::Node> {
        Some(flower::Node { node_id: self.id })
    }

    async fn take_orders(&self) -> Result<Infallible, Status> {
        loop {
            let request = WatchRequest { node: self.named(), runs: self.runs.ids() };
            let orders = tokio::select! {
                orders = self.upstream.link.call(&WATCH, request) => orders?,
                () = self.runs.has_grown.notified() => continue,
            };
            orders.ended_runs.into_iter().for_each(|run| self.runs.end(run));
            if let Some(overdue) = orders.overdue_message_id {
                let held = self.held.lock().clone().filter(|(id, _)| *id == overdue);
                held.iter().for_each(|(_, given_up)| given_up.cancel());
                sleep(PAUSE).await;
            }
        }
    }

    async fn take_messages(&self) -> Result<Infallible, Status> {
        loop {
            let request = TakeRequest { node: self.named(), known_runs: self.runs.ids() };
            let TakeResponse { messages, runs } = self.upstream.link.call(&TAKE, request).await?;
            let messages = Announced::all(messages.unwrap_or_default()).unwrap_or_else(|error| {
                tracing::warn!("cannot read what the server sent: {error:#}");
                Vec::new()
            });
            // Another process with this node's key ends its calls at once, and the other way round.
            if messages.is_empty() {
                sleep(PAUSE).await;
            }
            for message in messages {
                let run = runs.iter().find(|run| run.run_id == message.metadata.run_id);
                self.answer(&message, run).await;
            }
        }
    }

    /// `new_run` describes the message's run if the node did not know it.
    async fn answer(&self, message: &Announced, new_run: Option<&flower::Run>) {
        let flower::Metadata { run_id, message_type, message_id, .. } = &message.metadata;
        tracing::debug!("run {run_id}: took a {message_type} message");
        let outcome = match (self.runs.get(*run_id), new_run) {
            (Some(live), _) => Ok(live),
            (None, Some(run)) => self.begin(run).await,
            // The run has ended since the message was offered.
            (None, None) => return,
        };
        let outcome = match outcome {
            Ok(live) => {
                let given_up = live.ended.child_token();
                *self.held.lock() = Some((message_id.clone(), given_up.clone()));
                let outcome = given_up.run_until_cancelled(self.work(&live, message)).await;
                if outcome.is_none() && !live.ended.is_cancelled() {
                    tracing::warn!(
                        "run {run_id}: ending its ClientApp, which has missed a deadline"
                    );
                }
                tokio::spawn(live.prepare_next());
                outcome.unwrap_or(Ok(()))
            }
            Err(unanswered) => Err(unanswered),
        };
        let Err(why) = outcome else { return };
        let name = format!("node {}", self.upstream.identity.name);
        let batch = match self.runs.get(*run_id) {
            Some(live) => live.error_reply(self.addressee(), message, why, &name),
            None => why.error_reply(&message.metadata, &name),
        };
        // If this fails too, the node's next call makes the server answer in its place.
        if let Some((batch, payload)) = batch.zip(Payload::new().ok()) {
            let _ = self.reply(*run_id, batch, payload).await;
        }
    }

    async fn begin(&self, run: &flower::Run) -> Result<Arc<LiveRun>, Unanswered> {
        let fetch = (&*self.upstream.link, &GET_FAB, self.named());
        let project = install_app(self.options, run, fetch).await?;
        let Upstream { identity, link, .. } = self.upstream;
        Ok(self.runs.begin(run.clone().into(), project, Some(&identity.name), link)?)
    }

    fn addressee(&self) -> Addressee {
        Addressee { id: self.id, partition: None }
    }

    async fn work(&self, live: &LiveRun, message: &Announced) -> Result<(), Unanswered> {
        let run_id = message.metadata.run_id;
        let (batch, payload) = self.transfer(run_id).download(message).await?;
        let confirm = |remarks| {
            let message_id = message.metadata.message_id.clone();
            let request = ConfirmRequest { node: self.named(), run_id, message_id, remarks };
            self.upstream.link.call(&CONFIRM, request)
        };
        let is_first = !live.has_named_runner.swap(true, Ordering::Relaxed);
        let runner =
            is_first.then(|| format!("has runner {}", self.options.workers.lifetime.name()));
        let remarks = runner.into_iter().chain(live.forker.take_slowdown()).collect();
        // A refusal leaves the ClientApp to finish, since its context must not be half a step ahead.
        let answer = live.answer(self.addressee(), (message.annotate(batch), payload));
        let (_, reply) = tokio::join!(confirm(remarks), answer);
        live.share_output().await;
        let (batch, payload) = reply?;
        self.reply(run_id, batch, payload).await
    }

    async fn reply(&self, run_id: u64, batch: Batch, payload: Payload) -> Result<(), Unanswered> {
        let (messages, packed) =
            transfer::pack(batch, payload).await.map_err(Unanswered::unsendable)?;
        let request = ReplyRequest { node: self.named(), messages: Some(messages) };
        let missing = self.upstream.link.call(&REPLY, request).await?;
        Ok(self.transfer(run_id).upload(&packed, missing.ids).await?)
    }

    fn transfer(&self, run_id: u64) -> Transfer<'_> {
        Transfer { link: &self.upstream.link, calls: &transfer::FLEET, node_id: self.id, run_id }
    }
}
