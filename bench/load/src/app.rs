//! The calls of a SuperExec and its ServerApp.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use tokio::time::{sleep, timeout};
use umbel_wire::flower::{
    Empty, Metadata, RunRef, SERVER_NODE_ID, {self},
};

use crate::{
    channel::Channel,
    control::Control,
    fleet::{PULL_PAUSE, Stage},
    payload::{Object, Payload},
    rpc::{Api, AppHeartbeat, AppOutputs, AppPushed},
    target::{Dialect, Target},
    transfer::{Peer, Wanted},
};

const TTL_SECONDS: f64 = 43_200.0;
const HEARTBEAT_PAUSE: Duration = Duration::from_secs(20);

pub struct App {
    pub run: u64,
    channel: Channel,
    token: String,
    headers: HeaderMap,
}

impl Peer for App {
    const API: Api = Api::Runtime;

    fn id(&self) -> u64 {
        SERVER_NODE_ID
    }

    fn channel(&self) -> &Channel {
        &self.channel
    }

    fn headers(&self) -> HeaderMap {
        self.headers.clone()
    }
}

/// Messages that have been sent and are owed replies.
pub struct Round {
    open: HashSet<String>,
    /// The stage's count of replies once every node has answered.
    answered_at: usize,
}

impl App {
    /// Submits a run, plays `script` as its ServerApp, and checks that the run completes.
    pub async fn play<T>(
        target: Target,
        script: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        Self::play_run(target, Control::new(target)?.start_run().await?, script).await
    }

    /// The same for the oldest pending run.
    pub async fn play_run<T>(
        target: Target,
        run: u64,
        script: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let app = Self::claim(target, run).await?;
        let outcome = tokio::select! {
            outcome = script(&app) => outcome?,
            Err(error) = app.beat() => return Err(error),
        };
        app.finish().await?;
        Control::new(target)?.expect_completed(app.run).await?;
        Ok(outcome)
    }

    async fn claim(target: Target, run: u64) -> Result<Self> {
        let channel = Channel::new(target.dialect, target.runtime);
        let mut app = Self { run, channel, token: String::new(), headers: HeaderMap::new() };
        app.token = loop {
            match app.ask_for_token().await? {
                token if token.is_empty() => sleep(Duration::from_millis(50)).await,
                token => break token,
            }
        };
        let input: flower::PullTaskInputResponse = match target.dialect {
            Dialect::Grpc => {
                let request = flower::AppToken { token: app.token.clone() };
                let input = app.call("PullAppInputs", &request).await?;
                app.report("running", "").await?;
                input
            }
            Dialect::Http => {
                app.headers.insert("flwr-task-token", HeaderValue::from_str(&app.token)?);
                app.call("PullTaskInput", &Empty {}).await?
            }
        };
        let claimed = input.run.map(|run| run.run_id);
        ensure!(claimed == Some(run), "submitted run {run}, but was given {claimed:?}");
        Ok(app)
    }

    async fn ask_for_token(&self) -> Result<String> {
        match self.channel.dialect {
            Dialect::Grpc => {
                self.call::<flower::ListAppsToLaunchResponse>("ListAppsToLaunch", &Empty {})
                    .await?;
                Ok(self.call::<flower::AppToken>("RequestToken", &self.run_ref()).await?.token)
            }
            Dialect::Http => {
                let supported_task_types = vec!["flwr-serverapp".into()];
                let request = flower::AcquireTaskRequest { supported_task_types };
                Ok(self.call::<flower::AcquireTaskResponse>("AcquireTask", &request).await?.token)
            }
        }
    }

    async fn beat(&self) -> Result<()> {
        loop {
            let answer: flower::SuccessResponse = match self.channel.dialect {
                Dialect::Grpc => {
                    let request = AppHeartbeat { run_id: self.run, interval: 30.0 };
                    self.call("SendAppHeartbeat", &request).await?
                }
                Dialect::Http => self.call("SendTaskHeartbeat", &Empty {}).await?,
            };
            ensure!(answer.success, "the server refused a heartbeat of run {}", self.run);
            sleep(HEARTBEAT_PAUSE).await;
        }
    }

    async fn finish(&self) -> Result<()> {
        match self.channel.dialect {
            Dialect::Grpc => {
                let (token, context) = (self.token.clone(), Some(Bytes::new()));
                let request = AppOutputs { token, run_id: self.run, context };
                self.call::<Empty>("PushAppOutputs", &request).await?;
                self.report("finished", "completed").await
            }
            Dialect::Http => {
                let sub_status = "completed".into();
                let request = flower::PushTaskOutputRequest { sub_status, details: String::new() };
                self.call::<Empty>("PushTaskOutput", &request).await.map(drop)
            }
        }
    }

    async fn report(&self, status: &str, sub_status: &str) -> Result<()> {
        let (status, sub_status) = (status.into(), sub_status.into());
        let run_status = Some(flower::RunStatus { status, sub_status, details: String::new() });
        let request = flower::UpdateRunStatusRequest { run_id: self.run, run_status };
        self.call::<Empty>("UpdateRunStatus", &request).await.map(drop)
    }

    fn run_ref(&self) -> RunRef {
        RunRef { run_id: self.run }
    }

    /// Fails unless the server offers all of `nodes` to the run.
    pub async fn expect_nodes(&self, nodes: &[u64]) -> Result<()> {
        let answer: flower::GetNodesResponse = match self.channel.dialect {
            Dialect::Grpc => self.call("GetNodes", &self.run_ref()).await?,
            Dialect::Http => self.call("GetNodes", &Empty {}).await?,
        };
        let offered: HashSet<_> = answer.nodes.iter().map(|node| node.node_id).collect();
        let absent = nodes.iter().filter(|node| !offered.contains(node)).count();
        ensure!(absent == 0, "the server does not list {absent} of {} nodes", nodes.len());
        Ok(())
    }

    /// A message to each node, and each node's reply.
    pub async fn round(
        &self,
        stage: &Stage,
        nodes: &[u64],
        content: impl FnMut() -> Arc<Object>,
    ) -> Result<()> {
        self.expect_nodes(nodes).await?;
        let round = self.send(stage, nodes, content).await?;
        self.collect(stage, round).await
    }

    pub async fn send(
        &self,
        stage: &Stage,
        nodes: &[u64],
        mut content: impl FnMut() -> Arc<Object>,
    ) -> Result<Round> {
        let answered_at = *stage.replies_sent.borrow() + nodes.len();
        let write = |&dst_node_id: &u64| {
            let (run_id, src_node_id, ttl) = (self.run, SERVER_NODE_ID, TTL_SECONDS);
            let metadata = Metadata { run_id, src_node_id, dst_node_id, ttl, ..Default::default() };
            stage.ledger.write(metadata, content())
        };
        let payloads: Vec<_> = nodes.iter().map(write).collect();
        let AppPushed { message_ids, objects_to_push, session_id } =
            self.announce(&payloads).await?;
        let accepted = message_ids.iter().eq(payloads.iter().map(|payload| &payload.root.id));
        ensure!(accepted, "the server did not accept every message");
        self.upload(self.run, &payloads, Wanted { objects: objects_to_push, session_id }).await?;
        stage.rounds_sent.send_replace(());
        Ok(Round { open: message_ids.into_iter().collect(), answered_at })
    }

    async fn announce(&self, payloads: &[Arc<Payload>]) -> Result<AppPushed> {
        let messages_list = payloads.iter().map(|payload| payload.envelope()).collect();
        let message_object_trees = payloads.iter().map(|payload| payload.root.tree()).collect();
        match self.channel.dialect {
            Dialect::Grpc => {
                let run_id = self.run;
                let request =
                    flower::PushRunMessagesRequest { messages_list, run_id, message_object_trees };
                self.call("PushMessages", &request).await
            }
            Dialect::Http => {
                let request =
                    flower::PushAppMessagesRequest { messages_list, message_object_trees };
                self.call("PushMessages", &request).await
            }
        }
    }

    pub async fn collect(&self, stage: &Stage, mut round: Round) -> Result<()> {
        let mut replies_sent = stage.replies_sent.subscribe();
        loop {
            let answer = self.pull(round.open.iter().cloned().collect()).await?;
            let mut trees = answer.message_object_trees.iter();
            for envelope in answer.messages_list {
                let tree = trees.next().context("a reply came without a tree")?;
                let reply = stage.ledger.claim(SERVER_NODE_ID, envelope, tree)?;
                let asked = &reply.metadata.reply_to_message_id;
                ensure!(round.open.remove(asked), "a reply to {asked} came unasked");
                self.download(&reply).await?;
            }
            if round.open.is_empty() {
                return Ok(());
            }
            let all_answered = replies_sent.wait_for(|&count| count >= round.answered_at);
            let _ = timeout(PULL_PAUSE, all_answered).await;
        }
    }

    async fn pull(&self, message_ids: Vec<String>) -> Result<flower::PullAppMessagesResponse> {
        match self.channel.dialect {
            Dialect::Grpc => {
                let request = flower::PullRunMessagesRequest { message_ids, run_id: self.run };
                self.call("PullMessages", &request).await
            }
            Dialect::Http => {
                self.call(
                    "PullMessages",
                    &flower::PullAppMessagesRequest { wanted: Default::default(), message_ids },
                )
                .await
            }
        }
    }
}
