//! What the server tells of its work, in its log and its metrics.

use strum::VariantArray;
use umbel_run_state::{
    CampaignStatus, Changes, Event, EventKind, Incident, NodeState, RunStatus, State, Subject,
};

use crate::{
    Coordinator,
    metrics::{METRICS, Scrape},
};

impl Coordinator {
    /// Logs and counts changes that are committed.
    pub(crate) fn observe(&self, changes: &Changes) {
        for event in &changes.events {
            self.log_event(event);
            match event.kind {
                EventKind::Run(RunStatus::Starting) => {
                    let run = changes.runs.iter().find(|run| Some(run.id) == event.run);
                    run.inspect(|run| {
                        METRICS
                            .run_queue_seconds
                            .observe(event.at.since(run.submitted_at).as_secs_f64())
                    });
                }
                EventKind::Run(status) if status.is_final() => {
                    METRICS.runs_ended.with_label_values(&[status.to_string()]).inc()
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
            (Subject::Node, _, Some(node)) => self.live.lock().state.nodes().name(node),
            _ => "server".to_owned(),
        };
        // As text: most readers of JSON would round a number of 64 bits.
        let (run, node) =
            (event.run.map(tracing::field::display), event.node.map(tracing::field::display));
        macro_rules! log {
            ($level:ident) => {
                tracing::$level!(event = %kind, run, node, "{} {kind}: {cause}", subject())
            };
        }
        match kind {
            _ if event.is_routine => log!(debug),
            EventKind::Run(RunStatus::Failed)
            | EventKind::Node(NodeState::Stalled)
            | EventKind::Incident(Incident::Short | Incident::ClockSkew | Incident::DuplicateKey)
            | EventKind::Incident(Incident::Refused | Incident::OutOfTouch) => {
                log!(warn)
            }
            _ => log!(info),
        }
    }

    /// In Prometheus's text format. It answers even while the database does not.
    pub fn metrics(&self) -> String {
        // A series that begins at 1 would hide its first increase.
        let (endings, unfinished): (Vec<RunStatus>, Vec<_>) =
            RunStatus::VARIANTS.iter().partition(|status| status.is_final());
        endings
            .iter()
            .for_each(|status| _ = METRICS.runs_ended.with_label_values(&[status.to_string()]));
        let (mut scrape, now) = (Scrape::default(), self.now());
        let live = self.live.lock();
        let state = &live.state;

        let is_healthy = live.trouble().is_none();
        scrape.gauge(
            "umbel_healthy",
            "1 while the server can store what it is given",
            is_healthy.into(),
        );
        let mut states = NodeState::VARIANTS.to_vec();
        states.retain(|&state| state != NodeState::Unregistered);
        let nodes = state
            .nodes()
            .iter()
            .filter(|node| !node.record.is_group())
            .map(|node| node.record.state);
        scrape.count_by_state("umbel_nodes", "Nodes", &states, nodes);
        let help = "0 while a named node is offline, stalled or out of touch";
        scrape.gauges("umbel_node_up", help, "node", &named_nodes(state));
        let runs = state.runs().iter().map(|run| run.status());
        scrape.count_by_state("umbel_runs", "Unfinished runs", &unfinished, runs);
        let campaigns = state.campaigns().iter().map(|campaign| campaign.status);
        scrape.count_by_state("umbel_campaigns", "Campaigns", CampaignStatus::VARIANTS, campaigns);
        let waits = state.runs().iter().filter_map(|run| state.explain().wait(run.id, now));
        let longest = waits.map(|wait| now.since(wait.since)).max().unwrap_or_default();
        scrape.gauge(
            "umbel_longest_wait_seconds",
            "For how long a run has waited for one thing",
            longest.as_secs_f64(),
        );
        scrape.gauge(
            "umbel_object_bytes",
            "What the messages of all runs hold",
            state.messages().object_bytes() as f64,
        );
        drop(live);
        scrape.text()
    }
}

/// Each of them is a series for Prometheus to keep.
const MOST_NODE_SERIES: usize = 1000;

/// The names of the nodes that should be up, each with 1 if it is. Those that are down come first.
fn named_nodes(state: &State) -> Vec<(&str, i64)> {
    // A job's nodes come and go with it.
    let standing = state.nodes().listed().filter(|_| state.settings().job_nodes.is_none());
    let each = standing.filter_map(|node| {
        let is_up = match node.record.state {
            NodeState::Registered | NodeState::Drained | NodeState::Unregistered => return None,
            NodeState::Offline | NodeState::Stalled => false,
            NodeState::Ready | NodeState::Busy | NodeState::Lingering | NodeState::Paused => {
                node.liveness.outage.is_none()
            }
        };
        Some((node.record.name.as_deref()?, i64::from(is_up)))
    });
    let mut nodes: Vec<_> = each.collect();
    nodes.sort_unstable_by_key(|&(name, is_up)| (is_up, name));
    nodes.truncate(MOST_NODE_SERIES);
    nodes
}
