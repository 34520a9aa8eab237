//! Puts together the story of a run or a node.

use std::collections::HashMap;

use umbel_coordinator::{Coordinator, EventFilter, RunView, fault, store_fault};
use umbel_results::rounds::{Position, Rounds};
use umbel_run_state::{
    HumanDuration, Liveness, MessageRecord, NodeId, NodeRecord, Outcome, Stage, Subject,
    {self as state},
};
use umbel_wire::{Fault, FaultKind, umbel::*};

use crate::{
    access::Caller,
    figures, node_logs,
    runs::{limit, run_id},
    views,
};

const LATEST_EVENTS: u64 = 10;

pub async fn explain(caller: Caller, request: ExplainRequest) -> Result<Explanation, Fault> {
    let (coordinator, subject) = (&caller.coordinator, &request.subject);
    if let Ok(id) = subject.parse() {
        match coordinator.run(id).await {
            Err(fault) if fault.kind == FaultKind::UnknownRun => {}
            run => return explain_run(coordinator, &caller, run?).await,
        }
    }
    let doings =
        coordinator.read(|state, now| state.explain().simulated_node(subject, now)).await?;
    if !doings.is_empty() {
        return Ok(Explanation { summary: doings.join("; "), ..Explanation::default() });
    }
    let node = find_node(coordinator, subject).await.map_err(|fault| match fault.kind {
        FaultKind::UnknownNode => {
            Fault::new(fault.kind, format!("there is no run or node `{subject}`"))
        }
        _ => fault,
    })?;
    explain_node(coordinator, node).await
}

pub async fn explain_node(
    coordinator: &Coordinator,
    node: state::Node,
) -> Result<Explanation, Fault> {
    let (report, view) = coordinator
        .read(|state, now| (state.explain().node(&node, now), views::node(state, &node)))
        .await?;
    let filter = EventFilter {
        node: Some(node.record.id),
        limit: Some(LATEST_EVENTS),
        ..EventFilter::default()
    };
    Ok(Explanation {
        summary: report.summary,
        facts: report.facts,
        advice: report.advice,
        node: Some(view),
        events: views::events(coordinator, filter).await?,
        ..Explanation::default()
    })
}

/// A node by id or name; by id, an unregistered one too.
pub async fn find_node(coordinator: &Coordinator, id_or_name: &str) -> Result<state::Node, Fault> {
    let live = coordinator
        .read(|state, _| state.nodes().find(id_or_name).map(|id| state.nodes().get(id).cloned()));
    let unknown = match live.await? {
        Ok(Some(node)) => return Ok(node),
        _ => fault(state::Refusal::UnknownNode(id_or_name.to_owned())),
    };
    let Ok(id) = id_or_name.parse() else { return Err(unknown) };
    let record = coordinator.history().node(id).await.map_err(store_fault)?.ok_or(unknown)?;
    Ok(state::Node { record, liveness: Liveness::default() })
}

async fn explain_run(
    coordinator: &Coordinator,
    caller: &Caller,
    view: RunView,
) -> Result<Explanation, Fault> {
    let messages = coordinator.history().messages(view.record.id).await.map_err(store_fault)?;
    let all = figures::rounds(coordinator, &view.record).await?;
    let rounds = rounds(messages, &all, node_names(coordinator, &view.record).await?);
    let tracebacks = node_logs::tracebacks(coordinator, caller, &view.record).await?;
    Ok(Explanation { rounds, tracebacks, ..outline_run(coordinator, view).await? })
}

/// All but the rounds, which may be many.
pub async fn outline_run(coordinator: &Coordinator, view: RunView) -> Result<Explanation, Fault> {
    let (record, id) = (&view.record, view.record.id);
    let wait = coordinator
        .read(|state, now| state.explain().wait(id, now))
        .await?
        .filter(|_| coordinator.is_serving());

    let (what, advice) = match wait {
        Some(wait) => (wait.text, wait.advice),
        None => (
            view.details.clone(),
            record.outcome().and_then(Outcome::advice).into_iter().map(Into::into).collect(),
        ),
    };
    let state = match record.finished_at() {
        Some(at) => {
            format!("{} after {}", record.status(), HumanDuration(at.since(record.submitted_at)))
        }
        None => format!("is {}", record.status()),
    };
    let summary = format!("run {id} {state}{}{what}", if what.is_empty() { "" } else { ": " });
    let mut facts = vec![format!(
        "it runs {} {}, submitted at {}",
        record.app.name, record.app.version, record.submitted_at
    )];
    facts.extend(
        record.options.campaign.as_ref().map(|name| format!("it belongs to campaign {name}")),
    );
    facts.extend(record.environment.iter().filter_map(|environment| {
        Some(format!(
            "its ServerApp has flwr {}, in environment {}",
            environment.release.as_ref()?,
            environment.name
        ))
    }));
    facts.extend(coordinator.health().err().map(|trouble| trouble.message));
    facts.extend(record.client_error.clone());
    facts.extend(
        (!record.absent.is_empty())
            .then(|| format!("it started without {}", record.absent.join(", "))),
    );
    facts.extend(record.short.as_ref().map(|loss| format!("it is short: {loss}")));

    let filter = EventFilter {
        run: Some(id),
        subject: Some(Subject::Run),
        limit: Some(LATEST_EVENTS),
        node: None,
    };
    let events = views::events(coordinator, filter).await?;
    Ok(Explanation {
        summary,
        facts,
        advice,
        run: Some(views::run(view)),
        events,
        ..Explanation::default()
    })
}

/// Names the nodes of a run, unregistered ones too.
pub async fn node_names(
    coordinator: &Coordinator,
    run: &state::RunRecord,
) -> Result<impl Fn(NodeId) -> Option<String> + use<>, Fault> {
    let is_simulation = run.is_simulation();
    let live = coordinator
        .read(|state, _| state.nodes().iter().filter_map(|n| named(&n.record)).collect());
    let mut names: HashMap<_, _> = live.await?;
    let gone = coordinator.history().unregistered_nodes().await.map_err(store_fault)?;
    names.extend(gone.iter().filter_map(named));
    Ok(
        move |id: NodeId| {
            if is_simulation { Some(id.simulated_name()) } else { names.get(&id).cloned() }
        },
    )
}

fn named(node: &NodeRecord) -> Option<(NodeId, String)> {
    Some((node.id, node.name.clone()?))
}

/// How a message has fared, and the cause of an error.
pub fn outcome(stage: Stage) -> (MessageOutcome, String) {
    match stage {
        Stage::Answered { app_error: None } => (MessageOutcome::Replied, String::new()),
        Stage::Answered { app_error: Some(error) } => (MessageOutcome::AppError, error),
        Stage::Failed { reason, .. } => (MessageOutcome::Failed, reason),
        Stage::Abandoned => (MessageOutcome::Abandoned, String::new()),
        Stage::Uploading | Stage::Queued | Stage::Offered => (MessageOutcome::Open, String::new()),
        Stage::Confirmed | Stage::Replying { .. } => (MessageOutcome::Open, String::new()),
    }
}

/// In the order in which each round's first message of a type was sent.
fn rounds(
    messages: Vec<MessageRecord>,
    all: &Rounds,
    name_of: impl Fn(NodeId) -> Option<String>,
) -> Vec<Round> {
    let mut rounds: Vec<Round> = Vec::new();
    let mut places = HashMap::new();
    for message in messages {
        let (outcome, cause) = outcome(message.stage);
        let Position { training, round } = all.of(message.seq);
        let place = *places.entry((training, round, message.kind.clone())).or_insert_with(|| {
            rounds.push(Round { training, round, r#type: message.kind, participants: Vec::new() });
            rounds.len() - 1
        });
        rounds[place].participants.push(Participant {
            node: message.node.to_string(),
            name: name_of(message.node),
            outcome: outcome.into(),
            cause,
        });
    }
    rounds
}

pub async fn list_events(caller: Caller, request: ListEventsRequest) -> Result<EventList, Fault> {
    let coordinator = &caller.coordinator;
    let mut filter = EventFilter { limit: limit(request.limit), ..EventFilter::default() };
    if let Some(run) = &request.run {
        filter.run = Some(coordinator.run(run_id(run)?).await?.record.id);
    }
    if let Some(node) = &request.node {
        filter.node = Some(find_node(coordinator, node).await?.record.id);
    }
    Ok(EventList { events: views::events(coordinator, filter).await? })
}
