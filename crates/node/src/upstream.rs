//! How a node joins and leaves the server.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use chrono::Utc;
use http::HeaderMap;
use tokio::{sync::watch, time::timeout};
use tonic::Status;
use umbel_net::Protocol;
use umbel_runner::link::{CONNECT_LIMIT, Link, Locate, Rpc, first_address};
use umbel_wire::{
    flower::signature::{GRPC_HEADERS, HTTP_HEADERS},
    umbel::{runner::GROUP_REVISION, *},
};

use crate::{Identity, site::Site};

const ATTACH: Rpc<AttachRequest, AttachResponse> = Rpc::new("/umbel.v1.Supervision/Attach");
const WATCH: Rpc<WatchRequest, WatchResponse> = Rpc::new("/umbel.v1.Supervision/Watch");
const REPORT_FAULT: Rpc<ReportFaultRequest, ReportFaultResponse> =
    Rpc::new("/umbel.v1.Supervision/ReportFault");
const DETACH: Rpc<DetachRequest, DetachResponse> = Rpc::new("/umbel.v1.Supervision/Detach");

/// For calls that the server answers at once.
const CALL_LIMIT: Duration = Duration::from_secs(10);
const WATCH_LIMIT: Duration = Duration::from_secs(60);

pub struct NodeOptions {
    pub identity: Identity,
    pub labels: BTreeMap<String, String>,
    pub join_token: Option<String>,
    /// Its partition, if a job has started it.
    pub place_in_job: Option<u32>,
    pub site: Option<Arc<Site>>,
    /// Of the interpreter that calls its ClientApps.
    pub python_version: Option<String>,
    pub locate: Locate,
    /// Changes when calls to the server begin to fail, and when they succeed again.
    pub in_touch: watch::Sender<bool>,
}

pub(crate) struct Upstream {
    pub link: Arc<Link>,
    pub identity: Arc<Identity>,
    pub site: Option<Arc<Site>>,
    python_version: Option<String>,
    labels: BTreeMap<String, String>,
    join_token: Option<String>,
    place_in_job: Option<u32>,
}

/// What joins the server.
#[derive(Clone, Copy)]
pub(crate) enum Joiner {
    /// With `recycle`, the server orders a restart after each run.
    SuperNode { recycle: bool },
    /// With partitions, it is a group of virtual nodes.
    Native(Option<Partitions>),
}

impl Upstream {
    /// Waits until it is known where the server is, but does not connect yet.
    pub async fn new(options: NodeOptions) -> anyhow::Result<Self> {
        let NodeOptions {
            identity,
            labels,
            join_token,
            place_in_job,
            site,
            python_version,
            locate,
            in_touch,
        } = options;
        first_address(&locate).await?;
        let identity = Arc::new(identity);
        let signing = identity.clone();
        let sign = move || signing.signer.headers(GRPC_HEADERS, Utc::now());
        Ok(Self {
            link: Link::new(locate, sign, in_touch).into(),
            identity,
            site,
            python_version,
            labels,
            join_token,
            place_in_job,
        })
    }

    pub fn signature(&self, protocol: Protocol) -> HeaderMap {
        let names = match protocol {
            Protocol::Grpc => GRPC_HEADERS,
            Protocol::Http => HTTP_HEADERS,
        };
        self.identity.signer.headers(names, Utc::now())
    }

    /// Returns the node's id.
    pub async fn attach(&self, release: Option<String>, joiner: Joiner) -> Result<u64, Status> {
        let (recycle, partitions) = match joiner {
            Joiner::SuperNode { recycle } => (recycle, None),
            Joiner::Native(partitions) => (false, partitions),
        };
        let request = AttachRequest {
            name: self.identity.name.to_string(),
            labels: self.labels.clone(),
            recycle,
            heartbeat_interval: 30.0,
            join_token: self.join_token.clone(),
            release,
            partitions,
            is_native: matches!(joiner, Joiner::Native(_)),
            place_in_job: self.place_in_job,
            group_revision: GROUP_REVISION,
            umbel_version: Some(env!("CARGO_PKG_VERSION").to_owned()),
            python_version: self.python_version.clone(),
            reviews_runs: self.site.as_ref().is_some_and(|site| site.reviews_runs()),
            pause: self.site.as_ref().and_then(|site| site.desk.pause()),
        };
        let AttachResponse { node_id: id, group_revision } =
            self.noted(within(CALL_LIMIT, self.link.call_once(&ATTACH, request)).await)?;
        if partitions.is_some() && group_revision != GROUP_REVISION {
            self.detach("its server is too old").await;
            return Err(Status::failed_precondition("it is too old for this group: upgrade it"));
        }
        tracing::info!("node {} has joined the server with id {id}", self.identity.name);
        Ok(id)
    }

    /// Why the server wants a SuperNode restarted, if it does.
    pub async fn watch(&self) -> Result<Option<String>, Status> {
        let answer = within(WATCH_LIMIT, self.link.call_once(&WATCH, WatchRequest {})).await;
        Ok(self.noted(answer)?.restart)
    }

    pub async fn report_fault(&self, cause: String) -> Result<(), Status> {
        let request = ReportFaultRequest { cause };
        within(CALL_LIMIT, self.link.call_once(&REPORT_FAULT, request)).await.map(drop)
    }

    pub async fn detach(&self, cause: &str) {
        let request = DetachRequest { cause: cause.to_owned() };
        if let Err(status) = within(CONNECT_LIMIT, self.link.call_once(&DETACH, request)).await {
            tracing::warn!("left without telling the server: {}", status.message());
        }
    }

    /// A refusal counts as a failure too, since it may be a proxy's.
    fn noted<M>(&self, answer: Result<M, Status>) -> Result<M, Status> {
        self.link.note_contact(answer.is_ok());
        answer
    }
}

async fn within<M>(
    limit: Duration,
    call: impl Future<Output = Result<M, Status>>,
) -> Result<M, Status> {
    timeout(limit, call)
        .await
        .map_err(|_| Status::unavailable("the server did not answer in time"))?
}
