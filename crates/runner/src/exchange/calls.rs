//! A ServerApp's calls and their answers. `calls.py` is the other side.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tonic::Code;
use umbel_host::channel::Channel;
use umbel_wire::umbel::runner::{Assessment, Attempt, Gathered, News};

use super::{
    facts::{NodeFacts, RunFacts},
    pool::{PoolAnswer, PoolRequest, Simulation},
};
use crate::{
    attend::attempt::AttemptFolders,
    frames::{Batch, Project, Run},
    payload::Payload,
    transfer::TransferError,
};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Begin {},
    /// Of a run on real nodes.
    Nodes {},
    NodeFacts {},
    /// With a payload.
    Send(Batch),
    Collect(Wait),
    Finish {
        failure: Option<String>,
    },
    Tell(News),
    /// The ids of a checkpoint's nodes.
    Gather(Vec<u64>),
    Assess {},
    Keep {},
    Pool(PoolRequest),
}

/// Lasts until all of these messages are answered, or for so many seconds.
#[derive(Deserialize)]
pub(super) struct Wait {
    pub ids: Vec<String>,
    seconds: Option<f64>,
    /// The simulated time, in microseconds.
    #[serde(default)]
    pub now: Option<u64>,
}

impl Wait {
    pub fn limit(&self) -> Option<Duration> {
        self.seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok())
    }
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Answer {
    Begun {
        run: Box<Run>,
        facts: Box<RunFacts>,
        project: Project,
        attempt: Option<Box<AttemptFields>>,
        simulation: Option<Simulation>,
        seed: Option<u32>,
        has_own_nodes: bool,
        pause_after: Option<u32>,
    },
    /// Ids and names.
    Nodes(Vec<(u64, Option<String>)>),
    NodeFacts(Vec<NodeFacts>),
    /// The ids of the messages, those of their arrays, and their bytes in all.
    Sent(Vec<String>, Vec<String>, u64),
    Gathered(Gathered),
    Assessed(Assessment),
    /// Each with a payload. Any number of these come before `Done`.
    Replies(Vec<Batch>),
    Done {},
    /// The run has ended.
    Over(String),
    Failed(String),
    #[serde(untagged)]
    Pool(PoolAnswer),
}

/// Paths are bytes, since JSON cannot hold one that is not UTF-8.
#[derive(Serialize)]
pub(super) struct AttemptFields {
    #[serde(flatten)]
    attempt: Attempt,
    checkpoints: Vec<u8>,
    is_copy: bool,
    mirror: Option<Vec<u8>>,
    shared: Vec<Vec<u8>>,
}

impl AttemptFields {
    pub fn of(
        AttemptFolders { attempt, checkpoints, is_copy, mirror }: AttemptFolders,
    ) -> Option<Self> {
        let (mirror, shared) = mirror.unzip();
        Some(Self {
            attempt: attempt?,
            checkpoints: checkpoints.into_vec(),
            is_copy,
            mirror: mirror.map(OsString::into_vec),
            shared: shared.into_iter().flatten().map(OsString::into_vec).collect(),
        })
    }
}

/// Whoever answers a ServerApp.
pub(super) trait Callee: Send + Sync + 'static {
    /// Returns the last answer. Any before it go to `answers`.
    fn answer(
        self: &Arc<Self>,
        request: Request,
        payload: Option<Payload>,
        answers: &Channel,
    ) -> impl Future<Output = Result<Answer, TransferError>> + Send;
}

/// Returns when the ServerApp has closed its end.
pub(super) async fn take_calls(callee: Arc<impl Callee>, calls: Channel) {
    // A frame that cannot be read closes the channel, and the app's call fails with that.
    while let Ok((request, files)) = calls.receive().await {
        let mut files = files.into_iter();
        let Some(Ok(answers)) = files.next().map(|file| Channel::new(file.into())) else {
            return;
        };
        let (callee, payload) = (callee.clone(), files.flat_map(Payload::of).next());
        tokio::spawn(async move {
            let last = match callee.answer(request, payload, &answers).await {
                Ok(answer) => answer,
                Err(TransferError::Refused(status)) if status.code() == Code::Unauthenticated => {
                    Answer::Over(status.message().to_owned())
                }
                Err(TransferError::Refused(status)) => {
                    Answer::Failed(format!("the server refused: {}", status.message()))
                }
                Err(TransferError::Unusable(error)) => Answer::Failed(format!("{error:#}")),
            };
            // The app may have stopped waiting.
            let _ = answers.send(&last, &[]).await;
        });
    }
}
