//! What a simulation's pool reports. Its messages become the same rows as those of real nodes.

use std::fmt;

use super::State;
use crate::{
    Blame, ErrorCode, MessageRecord, Metrics, NodeId, NodeLogRecord, Platform, PlatformRecord,
    RunId, Stage, Time, Use, Witness,
};

/// Stands for all of a simulation's workers among the witnesses of what a run has used.
const POOL: NodeId = NodeId(0);

#[derive(Clone, Debug, PartialEq)]
pub enum PoolReport {
    /// A message that has ended. The warning says what is left out of its metrics, and `has_crashed`
    /// that its error is the death of a worker.
    Message {
        record: MessageRecord,
        metrics: Metrics,
        warning: Option<String>,
        has_crashed: bool,
    },
    /// The ServerApp has gone on without this node's reply.
    Missed {
        node: NodeId,
        kind: String,
        round: u32,
    },
    Waits(PoolWaits),
    Printed(NodeLogRecord),
    Platform {
        host: String,
        worker: u32,
        platform: Platform,
    },
    Used(Vec<Use>),
    Remark(String),
    Lost(Blame, String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct PoolWaits {
    pub since: Time,
    /// How many messages have no reply.
    pub open: u64,
    pub working: Vec<Work>,
}

/// A message that a worker has.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub node: NodeId,
    pub kind: String,
    pub since: Time,
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: took the {} message at {}", name(self.node), self.kind, self.since)
    }
}

fn name(node: NodeId) -> String {
    format!("node {}", node.simulated_name())
}

impl State {
    pub(super) fn take_pool_report(&mut self, run: RunId, report: PoolReport, now: Time) {
        // A verdict never changes.
        let is_open = self.runs.unfinished(run).is_ok();
        match report {
            PoolReport::Message { record, metrics, warning, has_crashed } => {
                self.runs.note_message(run, record.seq);
                self.runs.note_progress(run, &self.cx, now);
                if is_open {
                    self.judge_entry(&record, has_crashed, now);
                }
                let is_recorded = self.settings().record_metrics;
                self.messages
                    .keep_entry(record, if is_recorded { metrics } else { Metrics::new() });
                if let Some(text) = warning.filter(|_| is_recorded) {
                    self.warn_of_lost_metric(run, &text, now);
                }
            }
            PoolReport::Missed { node, kind, round } if is_open => {
                let loss = super::reports::missed(&name(node), &kind, round);
                self.runs.mark_short(run, None, &loss, &mut self.cx, now);
            }
            PoolReport::Missed { .. } => {}
            PoolReport::Waits(waits) => self.runs.activity_mut(run).pool_waits = Some((now, waits)),
            PoolReport::Printed(record) => _ = self.runs.keep_node_log(record, &mut self.cx, now),
            PoolReport::Platform { host, worker, platform } => {
                self.runs.keep_platform(PlatformRecord { run, node: Some(host), worker, platform });
            }
            PoolReport::Used(uses) => self.note_usage(run, Witness::Node(POOL), uses, now),
            PoolReport::Remark(text) => self.remark(run, &text, now),
            PoolReport::Lost(blame, cause) => self.blame(run, blame, cause, now),
        }
    }

    fn judge_entry(&mut self, record: &MessageRecord, has_crashed: bool, now: Time) {
        match &record.stage {
            Stage::Answered { app_error: None } => {
                self.runs.note_usable_reply(record.run, &record.kind);
                self.note_replier(record.run, POOL, now);
            }
            Stage::Answered { app_error: Some(error) } => {
                self.note_client_error(record, &name(record.node), error, has_crashed, now);
            }
            // The devices have called for it, so it is part of the experiment.
            Stage::Failed { code: ErrorCode::DroppedOut, .. } => {}
            Stage::Failed { reason, .. } => self.note_failure(record, reason, now),
            _ => {}
        }
    }
}
