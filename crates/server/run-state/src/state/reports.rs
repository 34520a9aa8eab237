//! What the runner reports from inside a ServerApp.

use std::ops::Range;

use super::State;
use crate::{
    Blame, FiguresRecord, MessageId, Metrics, Platform, PlatformRecord, RunId, Stage, Time,
    TrainingRecord, Use, Witness,
};

#[derive(Clone, Debug, PartialEq)]
pub enum AppReport {
    Training(TrainingRecord),
    /// A strategy waits, with no limit, until the run has so many nodes.
    Waits {
        nodes: u32,
    },
    /// The ServerApp does nothing but ask for its nodes, and gets so many each time.
    Polls {
        nodes: u32,
    },
    Figures {
        training: u32,
        source: String,
        round: u32,
        values: Metrics,
    },
    /// `send_and_receive` has returned without so many replies, to these messages among others.
    GaveUp {
        messages: Vec<MessageId>,
        count: u64,
    },
    /// A node of Flower's Ray engine has replied.
    Reply {
        message_type: String,
        error: Option<String>,
    },
    Warning(String),
    Platform(Platform),
    Used(Vec<Use>),
    /// A script begins a simulation with so many nodes.
    Simulates(u32),
    /// A script has ended with this status.
    Exited(u8),
    Pool(crate::PoolReport),
}

pub(super) fn missed(node: &str, kind: &str, round: u32) -> String {
    format!(
        "the ServerApp stopped waiting for {node} to answer the {kind} message of round {round}"
    )
}

impl State {
    /// The run's ServerApp starts behind the runner, so nothing that the runner reports is inferred.
    pub fn expect_reports(&mut self, run: RunId) {
        if self.runs.unfinished(run).is_ok_and(|record| record.report_offset.is_none()) {
            self.runs.set_report_offset(run, 0);
        }
    }

    /// Takes in the reports at `bytes` of the runner's file. A repeat adds nothing.
    pub fn take_reports(
        &mut self,
        run: RunId,
        bytes: Range<u64>,
        reports: Vec<AppReport>,
        now: Time,
    ) {
        let Some(record) =
            self.runs.get(run).filter(|record| record.report_offset == Some(bytes.start))
        else {
            return;
        };
        // A verdict never changes, and the server sees the replies of real nodes for itself.
        let (is_open, is_on_ray) = (record.outcome().is_none(), record.is_on_ray());
        let has_pool = record.is_simulation() && !is_on_ray;
        let keeps_metrics = self.settings().record_metrics;
        self.runs.set_report_offset(run, bytes.end);
        let mut all_uses = Vec::new();
        for (position, report) in (bytes.start..).zip(reports) {
            match report {
                AppReport::Training(record) => self.messages.keep_training(record),
                AppReport::Waits { nodes } => {
                    let wait = format!("its strategy waits for {nodes} nodes");
                    self.end_hopeless_wait(run, nodes, &wait, now);
                    self.runs.activity_mut(run).wanted_nodes = Some(nodes as usize);
                    self.fail_if_refused(run, now);
                }
                AppReport::Polls { nodes } => {
                    let wait = "its ServerApp waits in a loop for more nodes";
                    self.end_hopeless_wait(run, nodes.saturating_add(1), wait, now)
                }
                AppReport::Figures { training, source, round, values } if keeps_metrics => {
                    self.messages.keep_figures(FiguresRecord {
                        run,
                        position,
                        training,
                        source,
                        round,
                        values,
                    });
                }
                AppReport::GaveUp { messages, count } if is_open && !has_pool => {
                    self.give_up(run, &messages, count, now)
                }
                AppReport::Reply { message_type, error } if is_open && is_on_ray => match error {
                    Some(error) => {
                        let text = format!(
                            "a simulated node answered a {message_type} message with an error: {error}"
                        );
                        self.runs.note_client_error(run, text);
                    }
                    None => self.runs.note_usable_reply(run, &message_type),
                },
                AppReport::Platform(platform) => {
                    self.runs.keep_platform(PlatformRecord {
                        run,
                        node: None,
                        worker: 0,
                        platform,
                    });
                }
                AppReport::Simulates(nodes) => self.runs.note_simulation(run, nodes),
                AppReport::Exited(status) => self.runs.note_exit_status(run, status),
                AppReport::Used(uses) => all_uses.extend(uses),
                AppReport::Warning(text) => self.warn(run, &text, now),
                AppReport::Pool(report) if has_pool => self.take_pool_report(run, report, now),
                AppReport::Figures { .. } | AppReport::GaveUp { .. } => {}
                AppReport::Reply { .. } | AppReport::Pool(_) => {}
            }
        }
        self.note_usage(run, Witness::ServerApp, all_uses, now);
    }

    /// Where Umbel has started all of a run's nodes, no others will come.
    fn end_hopeless_wait(&mut self, run: RunId, wanted: u32, wait: &str, now: Time) {
        let Ok(record) = self.runs.unfinished(run) else { return };
        let named = record.options.placement.nodes.as_ref().map(|nodes| nodes.len() as u32);
        let (whole, count) = match &record.options.execution.simulation {
            Some(settings) => ("simulation", settings.num_supernodes.map(|count| count.get())),
            None => ("run", self.settings().job_nodes.map(|all| named.unwrap_or(all))),
        };
        if let Some(count) = count.filter(|&count| count < wanted) {
            let details = format!(
                "{wait}, but the {whole} has only {count}; start more nodes, or lower the app's minimum"
            );
            self.blame(run, Blame::App, details, now);
        }
    }

    /// The ServerApp has gone on without `count` replies, which makes the run short.
    pub(super) fn give_up(&mut self, run: RunId, messages: &[MessageId], count: u64, now: Time) {
        let mut unnamed = count;
        messages.iter().for_each(|&id| self.messages.note_given_up((run, id), now));
        for record in messages.iter().filter_map(|&id| self.messages.get((run, id))) {
            unnamed = unnamed.saturating_sub(1);
            // The loss of a failed message has been told already.
            if !matches!(record.stage, Stage::Failed { .. }) {
                let loss = missed(&self.nodes.name(record.node), &record.kind, record.round);
                self.runs.mark_short(run, Some(record.node), &loss, &mut self.cx, now);
            }
        }
        if unnamed > 0 {
            let loss = format!("the ServerApp stopped waiting for {unnamed} of its replies");
            self.runs.mark_short(run, None, &loss, &mut self.cx, now);
        }
    }
}
