//! Records as Umbel's own API shows them.

use umbel_coordinator::{Coordinator, EventFilter, RunView, store_fault};
use umbel_messages::iso;
use umbel_run_state::{
    NodeRecord, State, Supervision, {self as state},
};
use umbel_wire::{Fault, umbel::*};

/// Less than this cannot be told from the time that a call takes to arrive.
const SHOWN_SKEW_SECONDS: f64 = 2.0;

pub fn run(RunView { record, details }: RunView) -> Run {
    let placement = Some(&record.terms.placement).filter(|placement| !placement.is_anywhere());
    Run {
        id: record.id.to_string(),
        status: record.status().to_owned(),
        details,
        config: toml::to_string(&record.config).expect("a map of scalars is TOML"),
        submitted_at: iso(record.submitted_at),
        started_at: record.started_at.map(iso),
        finished_at: record.finished_at().map(iso),
        fab_hash: record.app.fab.to_string(),
        app: record.app.name,
        version: record.app.version,
        short: record.short,
        owner: record.owner,
        placement: placement.map(|p| toml::to_string(p).expect("a placement is TOML")),
        campaign: record.terms.campaign,
        flwr: record.environment.as_ref().and_then(|environment| environment.release.clone()),
        app_env: record.environment.map(|environment| environment.name),
        simulation: record
            .terms
            .execution
            .simulation
            .map(|settings| toml::to_string(&settings).expect("the settings are TOML")),
        blame: record.blame.map(|blame| blame.to_string()),
    }
}

pub fn node(state: &State, node: &state::Node) -> Node {
    let pulse = &node.pulse;
    Node {
        reason: state.reason(node),
        last_heartbeat: pulse.last_heartbeat.map(iso),
        last_pull: pulse.last_pull.map(iso),
        clock_skew_seconds: (pulse.skew.abs() >= SHOWN_SKEW_SECONDS).then(|| pulse.skew.round()),
        ..stored_node(&node.record)
    }
}

pub fn stored_node(record: &NodeRecord) -> Node {
    Node {
        id: record.id.to_string(),
        name: record.name.clone(),
        state: record.state.to_string(),
        reason: record.reason.clone(),
        since: iso(record.since),
        address: record.address.clone(),
        labels: record.labels.clone(),
        release: record.release.clone(),
        supervised: record.supervision != Supervision::None,
        holding: record.holding.as_ref().map(|hold| HeldMessage {
            run: hold.run.to_string(),
            message: hold.message.to_string(),
            r#type: hold.kind.clone(),
            since: iso(hold.since),
        }),
        ..Node::default()
    }
}

pub async fn events(coordinator: &Coordinator, filter: EventFilter) -> Result<Vec<Event>, Fault> {
    let events = coordinator.history().events(filter).await.map_err(store_fault)?;
    let views = events.into_iter().map(|event| Event {
        at: iso(event.at),
        subject: event.subject.to_string(),
        run: event.run.map(|run| run.to_string()),
        node: event.node.map(|node| node.to_string()),
        kind: event.kind,
        cause: event.cause,
        actor: event.actor.to_string(),
        account: event.account,
    });
    Ok(views.collect())
}
