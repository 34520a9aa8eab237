//! Records as Umbel's own API shows them.

use umbel_coordinator::{Coordinator, EventFilter, RunView, store_fault};
use umbel_messages::ToProto;
use umbel_run_state::{self as state, NodeRecord, State, Supervision, Time};
use umbel_wire::{Fault, umbel::*};

/// Less than this cannot be told from the time that a call takes to arrive.
const SHOWN_SKEW_SECONDS: f64 = 2.0;

pub fn run(RunView { record, details }: RunView) -> Run {
    let placement = Some(&record.options.placement).filter(|placement| !placement.is_anywhere());
    Run {
        id: record.id.to_string(),
        status: record.status().to_proto(),
        is_resuming: record.is_resuming(),
        exit_status: record.exit_status,
        seed: record.options.execution.seed,
        details,
        config: Some(record.config.to_proto()),
        submitted_at: record.submitted_at.iso(),
        started_at: record.started_at.map(Time::iso),
        finished_at: record.finished_at().map(Time::iso),
        fab_hash: record.app.fab.to_string(),
        app: record.app.name,
        version: record.app.version,
        short: record.short,
        error_replies: record.error_replies,
        client_error: record.client_error,
        absent: record.absent,
        fingerprint: record.options.fingerprint,
        owner: record.owner,
        placement: placement.map(ToProto::to_proto),
        campaign: record.options.campaign,
        flwr: record.environment.as_ref().and_then(|environment| environment.release.clone()),
        app_env: record.environment.map(|environment| environment.name),
        simulation: record.options.execution.simulation.map(|settings| settings.to_proto()),
        blame: record.blame.map(|blame| blame.to_proto()),
        checkpoint: record.recovery.checkpoint,
        no_checkpoint: record.recovery.obstacle,
        resumed: record.recovery.resumed.map(|from| Resumed {
            run: from.run.to_string(),
            training: from.training,
            round: from.round,
            messages_matched: from.messages_matched,
            replies_matched: from.replies_matched,
        }),
        started_over: record.recovery.started_over,
        cannot_resume: record.recovery.refusal,
        other_nodes: record.recovery.other_nodes,
    }
}

pub fn node(state: &State, node: &state::Node) -> Node {
    let liveness = &state.nodes().caller(node).liveness;
    let mut virtual_nodes = std::collections::BTreeMap::new();
    for member in state.nodes().virtual_nodes(node.record.id) {
        *virtual_nodes.entry(member.state.to_string()).or_default() += 1;
    }
    let (site, explainer) = (state.nodes().site(node), state.explain());
    let undecided = (explainer.undecided_runs(node).into_iter())
        .map(|run| UndecidedRun { run: run.id.to_string(), fab_hash: run.app.fab.to_string() });
    Node {
        virtual_nodes,
        undecided: undecided.collect(),
        pause: site.pause.clone(),
        reason: state.explain().reason(node),
        last_heartbeat: liveness.last_heartbeat.map(Time::iso),
        last_pull: liveness.last_pull.map(Time::iso),
        clock_skew_seconds: (liveness.skew.abs() >= SHOWN_SKEW_SECONDS)
            .then(|| liveness.skew.round()),
        ..stored_node(&node.record)
    }
}

pub fn stored_node(record: &NodeRecord) -> Node {
    Node {
        id: record.id.to_string(),
        name: record.name.clone(),
        state: record.state.to_proto(),
        reason: record.reason.clone(),
        since: record.since.iso(),
        address: record.address.clone(),
        labels: record.labels.clone(),
        release: record.release.clone(),
        umbel_version: record.site.umbel_version.clone(),
        python_version: record.site.python_version.clone(),
        group: record.group().map(|group| group.to_string()),
        supervised: record.supervision != Supervision::None,
        holding: record.holding.as_ref().map(|hold| HeldMessage {
            run: hold.run.to_string(),
            message: hold.message.to_string(),
            r#type: hold.kind.clone(),
            since: hold.since.iso(),
        }),
        ..Node::default()
    }
}

pub async fn events(coordinator: &Coordinator, filter: EventFilter) -> Result<Vec<Event>, Fault> {
    let events = coordinator.history().events(filter).await.map_err(store_fault)?;
    let views = events.into_iter().map(|event| Event {
        at: event.at.iso(),
        subject: event.subject.to_proto(),
        run: event.run.map(|run| run.to_string()),
        node: event.node.map(|node| node.to_string()),
        kind: Some(event.kind.to_proto()),
        cause: event.cause,
        actor: event.actor.to_proto(),
        account: event.account,
    });
    Ok(views.collect())
}
