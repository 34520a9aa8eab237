//! The calls of one SuperNode, with a key and connections of its own.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::HeaderMap;
use parking_lot::Mutex;
use prost::Message;
use umbel_wire::flower::{
    Metadata, SERVER_NODE_ID, object,
    signature::{GRPC_HEADERS, HTTP_HEADERS, Signer},
    {self},
};

use crate::{
    channel::{Channel, Failure, retrying},
    payload::{Ledger, Payload, Shape},
    rpc::{Api, NodePushed, Rpc},
    target::{Dialect, Target},
    transfer::{Peer, Wanted},
};

const HEARTBEAT_INTERVAL: f64 = 30.0;
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);

/// Signing every call would make the generator the bottleneck, and neither server remembers a
/// signature that it has checked. From 5 s on, Umbel would record the node's clock as wrong.
const SIGNATURE_LIFE: Duration = Duration::from_secs(4);

pub struct Node {
    id: u64,
    channel: Channel,
    signer: Signer,
    signed: Mutex<Option<(Instant, HeaderMap)>>,
}

impl Peer for Node {
    const API: Api = Api::Fleet;

    fn id(&self) -> u64 {
        self.id
    }

    fn channel(&self) -> &Channel {
        &self.channel
    }

    fn headers(&self) -> HeaderMap {
        let mut signed = self.signed.lock();
        signed.take_if(|(since, _)| since.elapsed() > SIGNATURE_LIFE);
        signed.get_or_insert_with(|| (Instant::now(), self.sign())).1.clone()
    }
}

impl Node {
    pub async fn join(target: Target) -> Result<Self> {
        let channel = Channel::new(target.dialect, target.fleet);
        let mut node =
            Self { id: 0, channel, signer: Signer::generate(), signed: Mutex::default() };
        let heartbeat_interval = HEARTBEAT_INTERVAL;
        let joined: flower::Node = match target.dialect {
            Dialect::Grpc => {
                let request = flower::CreateNodeRequest { heartbeat_interval };
                let answer: flower::CreateNodeResponse = node.call("CreateNode", &request).await?;
                answer.node.context("the server created no node")?
            }
            Dialect::Http => {
                let public_key = Bytes::from(node.signer.public_pem().to_owned());
                let request = flower::RegisterNodeFleetRequest { public_key: public_key.clone() };
                node.call::<flower::Node>("RegisterNode", &request).await?;
                let request = flower::ActivateNodeRequest { public_key, heartbeat_interval };
                node.call("ActivateNode", &request).await?
            }
        };
        node.id = joined.node_id;
        Ok(node)
    }

    fn sign(&self) -> HeaderMap {
        let names = match self.channel.dialect {
            Dialect::Grpc => GRPC_HEADERS,
            Dialect::Http => HTTP_HEADERS,
        };
        let mut headers = self.signer.headers(names, chrono::Utc::now());
        // Keeps them out of HTTP/2's header table, as grpcio does: the server decodes them anew.
        headers.values_mut().for_each(|value| value.set_sensitive(true));
        headers
    }

    pub async fn heartbeat(&self) -> Result<()> {
        let rpc = Rpc(Api::Fleet, "SendNodeHeartbeat");
        let heartbeat_interval = HEARTBEAT_INTERVAL;
        let request = flower::SendNodeHeartbeatRequest { node: self.node(), heartbeat_interval };
        let request = [request.encode_to_vec().into()];
        let answer: flower::SuccessResponse = retrying(rpc, || async {
            let attempt = self.channel.try_call(rpc, self.headers(), &request);
            let timed = tokio::time::timeout(HEARTBEAT_TIMEOUT, attempt).await;
            timed.map_err(|late| Failure::Retryable(late.to_string()))?
        })
        .await?;
        ensure!(answer.success, "the server refused a heartbeat of node {}", self.id);
        Ok(())
    }

    pub async fn pull(&self, ledger: &Ledger) -> Result<Option<Arc<Payload>>> {
        let request = flower::PullMessagesRequest { node: self.node() };
        let answer: flower::PullMessagesResponse = self.call("PullMessages", &request).await?;
        let Some(envelope) = answer.messages_list.first() else { return Ok(None) };
        let tree = answer.message_object_trees.first().context("a message came without a tree")?;
        ledger.claim(self.id, envelope.clone(), tree).map(Some)
    }

    /// What a node does at its first message of a run.
    pub async fn fetch_app(&self, run_id: u64) -> Result<()> {
        let request = flower::GetRunRequest { node: self.node(), run_id };
        let answer: flower::GetRunResponse = self.call("GetRun", &request).await?;
        let hash_str = answer.run.context("the server does not know the run")?.fab_hash;
        let request = flower::GetFabRequest { node: self.node(), hash_str, run_id };
        let answer: flower::GetFabResponse = self.call("GetFab", &request).await?;
        let content = answer.fab.context("the server sent no FAB")?.content;
        ensure!(hex::encode(object::digest(&content)) == request.hash_str, "the FAB is damaged");
        Ok(())
    }

    pub fn write_reply(&self, ledger: &Ledger, asked: &Payload, shape: &Shape) -> Arc<Payload> {
        let metadata = Metadata {
            run_id: asked.metadata.run_id,
            src_node_id: self.id,
            dst_node_id: SERVER_NODE_ID,
            reply_to_message_id: asked.root.id.clone(),
            group_id: asked.metadata.group_id.clone(),
            ttl: asked.metadata.ttl / 2.0,
            ..Default::default()
        };
        ledger.write(metadata, shape.fresh())
    }

    pub async fn announce(&self, reply: &Payload) -> Result<Wanted> {
        let request = flower::PushMessagesRequest {
            node: self.node(),
            messages_list: vec![reply.envelope()],
            message_object_trees: vec![reply.root.tree()],
        };
        let NodePushed { objects_to_push, session_id } =
            self.call("PushMessages", &request).await?;
        Ok(Wanted { objects: objects_to_push, session_id })
    }

    pub async fn send(&self, reply: Arc<Payload>) -> Result<()> {
        let wanted = self.announce(&reply).await?;
        self.upload(reply.metadata.run_id, &[reply], wanted).await
    }
}
