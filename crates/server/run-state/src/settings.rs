//! The deadlines and waits that an operator can set. `None` turns a deadline off.

use std::time::Duration;

use crate::Engine;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// A node that makes no call for this long is offline.
    pub node_timeout: Duration,
    /// The same, once its connection was seen to close.
    pub disconnect_grace: Duration,
    /// In place of those two, a native node that takes part in a run may be silent for this long, and
    /// for as long again as it had worked on the message that it holds. A job's own nodes may not.
    pub outage_grace: Option<Duration>,
    /// An idle node that lives and does not pull for this long is stalled.
    pub pull_timeout: Option<Duration>,
    /// How long a node may linger on a finished run, and new runs wait for it.
    pub linger_timeout: Duration,
    /// For a run that nobody claims.
    pub claim_timeout: Option<Duration>,
    /// For a ServerApp that never calls in.
    pub start_timeout: Option<Duration>,
    /// For a ServerApp that goes silent.
    pub app_timeout: Option<Duration>,
    /// For a message that a free node does not take, or whose upload stands still.
    pub take_timeout: Option<Duration>,
    /// For a message that a node took and does not answer.
    pub answer_timeout: Option<Duration>,
    /// The least time that nodes and apps get to find a restarted server.
    pub restart_grace: Duration,
    /// A wait this old is written into the run's log and details.
    pub report_after: Duration,
    /// The longest that a stock ServerApp's pull is held. That makes its timeouts late.
    pub reply_hold: Duration,
    /// Only keys that an operator has vouched for get in, and nodes cannot label or rename themselves.
    pub node_auth: bool,
    /// Keep the metrics in replies.
    pub record_metrics: bool,
    /// Every run is a simulation.
    pub simulation: bool,
    /// For a simulation that names none.
    pub engine: Engine,
    /// How many nodes the server's job has started, if those are all that will come.
    pub job_nodes: Option<u32>,
    /// The batch job that the server runs in, as a sentence names it.
    pub job: Option<String>,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub nodes: usize,
    /// For what one run's ServerApp prints.
    pub log_bytes: u64,
    /// For the objects of all runs together.
    pub object_bytes: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            node_timeout: Duration::from_secs(60),
            disconnect_grace: Duration::from_secs(15),
            outage_grace: Some(Duration::from_mins(10)),
            pull_timeout: Some(Duration::from_secs(60)),
            linger_timeout: Duration::from_mins(5),
            claim_timeout: Some(Duration::from_hours(1)),
            start_timeout: Some(Duration::from_mins(5)),
            app_timeout: Some(Duration::from_mins(2)),
            take_timeout: Some(Duration::from_mins(5)),
            answer_timeout: None,
            // After a long outage a gRPC client tries to connect only every two minutes or so.
            restart_grace: Duration::from_mins(3),
            report_after: Duration::from_secs(30),
            reply_hold: Duration::ZERO,
            node_auth: false,
            record_metrics: true,
            simulation: false,
            engine: Engine::default(),
            job_nodes: None,
            job: None,
            limits: Limits { nodes: 100_000, log_bytes: 256 << 20, object_bytes: 1 << 40 },
        }
    }
}
