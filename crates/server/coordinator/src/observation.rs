//! What the server tells of its work, in its log and its metrics.

use umbel_run_state::{CampaignStatus, Changes, Event, NodeState, Subject};

use crate::{
    Coordinator,
    metrics::{METRICS, Scrape},
};

const UNFINISHED: [&str; 3] = ["pending", "starting", "running"];
const ENDINGS: [&str; 3] = ["completed", "failed", "stopped"];

impl Coordinator {
    /// Of changes that are committed.
    pub(crate) fn observe(&self, changes: &Changes) {
        for event in &changes.events {
            self.log_event(event);
            match (event.subject, event.kind.as_str()) {
                (Subject::Run, "starting") => {
                    let run = changes.runs.iter().find(|run| Some(run.id) == event.run);
                    run.inspect(|run| {
                        METRICS
                            .run_queue_seconds
                            .observe(event.at.since(run.submitted_at).as_secs_f64())
                    });
                }
                (Subject::Run, kind) if ENDINGS.contains(&kind) => {
                    METRICS.runs_ended.with_label_values(&[kind]).inc()
                }
                _ => {}
            }
        }
        // A message is closed only once.
        for message in changes.messages.iter().filter(|message| message.closed) {
            if let Some(offered_at) = message.offered_at {
                METRICS
                    .message_queue_seconds
                    .observe(offered_at.since(message.sent_at).as_secs_f64());
                METRICS.redeliveries.inc_by(message.offers.saturating_sub(1).into());
            }
        }
    }

    fn log_event(&self, event @ Event { kind, cause, .. }: &Event) {
        let subject = || match (event.subject, event.run, event.node) {
            (Subject::Run, Some(run), _) => format!("run {run}"),
            (Subject::Node, _, Some(node)) => self.live.lock().state.name_node(node),
            _ => "server".to_owned(),
        };
        // As text: most readers of JSON would round a number of 64 bits.
        let (run, node) =
            (event.run.map(tracing::field::display), event.node.map(tracing::field::display));
        macro_rules! log {
            ($level:ident) => {
                tracing::$level!(event = kind, run, node, "{} {kind}: {cause}", subject())
            };
        }
        match kind.as_str() {
            _ if event.is_routine() => log!(debug),
            "failed" | "short" | "stalled" | "clock-skew" | "duplicate-key" => log!(warn),
            _ => log!(info),
        }
    }

    /// In Prometheus's text format. It answers even while the database does not.
    pub fn metrics(&self) -> String {
        // A series that begins at 1 would hide its first increase.
        ENDINGS.iter().for_each(|status| _ = METRICS.runs_ended.with_label_values(&[status]));
        let (mut scrape, now) = (Scrape::default(), self.now());
        let live = self.live.lock();
        let state = &live.state;

        let is_healthy = live.trouble().is_none();
        scrape.gauge(
            "umbel_healthy",
            "1 while the server can store what it is given",
            is_healthy.into(),
        );
        let states = NodeState::ALL.iter().filter(|&&state| state != NodeState::Unregistered);
        let states: Vec<_> = states.map(|state| state.word()).collect();
        scrape.census(
            "umbel_nodes",
            "Nodes",
            &states,
            state.nodes().map(|node| node.record.state.word()),
        );
        scrape.census(
            "umbel_runs",
            "Unfinished runs",
            &UNFINISHED,
            state.runs().map(|run| run.status()),
        );
        let states: Vec<_> = CampaignStatus::ALL.iter().map(|status| status.word()).collect();
        scrape.census(
            "umbel_campaigns",
            "Campaigns",
            &states,
            state.campaigns().map(|campaign| campaign.status.word()),
        );
        let waits = state.runs().filter_map(|run| state.wait(run.id, now));
        let longest = waits.map(|wait| now.since(wait.since)).max().unwrap_or_default();
        scrape.gauge(
            "umbel_longest_wait_seconds",
            "For how long a run has waited for one thing",
            longest.as_secs_f64(),
        );
        scrape.gauge(
            "umbel_object_bytes",
            "What the messages of all runs hold",
            state.object_bytes() as f64,
        );
        drop(live);
        scrape.text()
    }
}
