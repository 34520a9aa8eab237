//! `umbel executor`: claims runs from a server with `--isolation process`, and does for each what
//! that server's launcher otherwise would.

mod attend;
mod folder;
mod outputs;

use std::{io, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use http::{HeaderMap, HeaderName};
use prost::Message;
use tokio::{sync::watch, task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;
use umbel_host::python::environments::AppEnv;
use umbel_wire::flower::{
    AcquireTaskRequest, AcquireTaskResponse,
    claim::{ClaimKey, NONCE_HEADER, SIGNATURE_HEADER, SignedClaim, TIMESTAMP_HEADER},
};

use crate::{
    attend::{files::Contact, start::StartOptions},
    exchange::location,
    link::{Link, Locate, Rpc, first_address},
};

const CLAIM: Rpc<AcquireTaskRequest, AcquireTaskResponse> =
    Rpc::new("/flwr.proto.Runtime/AcquireTask");
const SERVER_APP_TASK: &str = "flwr-serverapp";
const SIMULATION_TASK: &str = "flwr-simulation";
/// After a refusal by a server that has accepted this executor before, as while it is set up anew.
const REFUSED_PAUSE: Duration = Duration::from_secs(5);

pub struct ExecutorOptions {
    /// Asked before each new connection, so the server may move.
    pub contact: Arc<dyn Fn() -> io::Result<Contact> + Send + Sync>,
    /// The bytes of the secret that claims are signed with.
    pub secret: Option<Vec<u8>>,
    pub env: AppEnv,
    pub start: StartOptions,
    /// False if the ServerApps of accounts that are not admins are to run like any other.
    pub confines: bool,
}

impl ExecutorOptions {
    fn locate(&self) -> Locate {
        let contact = self.contact.clone();
        Arc::new(move || location(contact()?))
    }
}

/// Works until `stop` is cancelled, which interrupts its runs. Fails if the server refuses its
/// first claim.
pub async fn execute(mut options: ExecutorOptions, stop: CancellationToken) -> anyhow::Result<()> {
    options.start.boundary.protected.push(folder::parent());
    let (options, mut runs) = (Arc::new(options), JoinSet::new());
    let claiming = async {
        let address = first_address(&options.locate()).await?;
        let types = [SERVER_APP_TASK, SIMULATION_TASK];
        let request = AcquireTaskRequest { supported_task_types: types.map(Into::into).into() };
        let (key, body) = (options.secret.as_deref().map(ClaimKey::new), request.encode_to_vec());
        let sign = move || key.as_ref().map(|key| signed(key, &body)).unwrap_or_default();
        let link = Link::new(options.locate(), sign, watch::Sender::default());
        tracing::info!("claiming runs from {address}");
        let mut was_accepted = false;
        loop {
            match link.call(&CLAIM, request.clone()).await {
                Ok(AcquireTaskResponse { task: Some(task), token }) => {
                    runs.spawn(attend::attend(options.clone(), task, token, stop.clone()));
                }
                Ok(_) => {}
                Err(status) if was_accepted => {
                    tracing::warn!("the server refused a claim: {}", status.message());
                    sleep(REFUSED_PAUSE).await;
                }
                Err(status) => bail!("the server refused the executor: {}", status.message()),
            }
            was_accepted = true;
            while let Some(ended) = runs.try_join_next() {
                ended.context("a run's task failed")?;
            }
        }
    };
    let outcome = stop.run_until_cancelled(claiming).await;
    stop.cancel();
    runs.join_all().await;
    outcome.unwrap_or(Ok(()))
}

fn signed(key: &ClaimKey, body: &[u8]) -> HeaderMap {
    let timestamp = chrono::Utc::now().timestamp().to_string();
    let nonce = uuid::Uuid::new_v4().simple().to_string();
    let claim = SignedClaim { method: CLAIM.path, timestamp: &timestamp, nonce: &nonce, body };
    let signature = key.sign(&claim);
    let headers =
        [(TIMESTAMP_HEADER, timestamp), (NONCE_HEADER, nonce), (SIGNATURE_HEADER, signature)];
    let valid = |(name, text): (_, String)| {
        (HeaderName::from_static(name), text.try_into().expect("hex digits suit a header"))
    };
    headers.into_iter().map(valid).collect()
}
