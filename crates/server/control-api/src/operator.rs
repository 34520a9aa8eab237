//! What the `umbel` command calls.

use std::{sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;
use umbel_auth::parse_key_list;
use umbel_coordinator::{EventFilter, store_fault, unseen_node};
use umbel_net::{Reply, Router, Rpc};
use umbel_run_state::{AccountRole, Actor, Config, KeyId, NodeId, RunId, State, Terms, Time};
use umbel_wire::{Fault, FaultKind, flower::fab::flatten, nesting, umbel::*};

use crate::{
    CAMPAIGN_BYTES, Control, SUBMIT_BYTES,
    access::{Caller, This, routes},
    campaigns, sign_in, views, why,
};

const WAIT_HOLD: Duration = Duration::from_secs(20);

pub fn router(control: &Arc<Control>) -> Router {
    let needing = |role| routes(control, "umbel.v1.Operator", role);
    let anyone =
        needing(None).unary("GetServer", |control: This, _, _: GetServerRequest| async move {
            Ok(Server {
                instance: control.instance.clone(),
                version: env!("CARGO_PKG_VERSION").into(),
            })
        });
    let viewers = needing(Some(AccountRole::Viewer))
        .unary("GetRun", |control: This, _, request: RunRequest| async move {
            control.describe(run_id(&request.run)?).await
        })
        .unary("ListRuns", list_runs)
        .unary("WaitForRun", wait_for_run)
        .replying("ReadLog", read_log)
        .unary("ListNodes", list_nodes)
        .unary("ListEvents", list_events)
        .unary("ListMetrics", campaigns::metrics)
        .unary("GetCampaign", campaigns::get)
        .unary("ListCampaigns", campaigns::list)
        .unary("Explain", |control: This, _, request: ExplainRequest| async move {
            why::explain(&control.coordinator, &request.subject).await
        })
        .unary("ApproveLogin", sign_in::approve_login);
    let submitters = needing(Some(AccountRole::Submitter))
        .unary(Rpc::limited("SubmitRun", SUBMIT_BYTES), submit_run)
        .unary("StopRun", stop_run)
        .unary(Rpc::limited("SubmitCampaign", CAMPAIGN_BYTES), campaigns::submit)
        .unary("SteerCampaign", campaigns::steer);
    let admins = needing(Some(AccountRole::Admin))
        .unary("DrainNode", drain_node)
        .unary("ResumeNode", |control: This, caller, request: NodeRequest| async move {
            control.change_node(&caller, &request.node, State::resume).await
        })
        .unary("AddNode", add_node)
        .unary("LabelNode", |control: This, caller, request: LabelNodeRequest| async move {
            control
                .change_node(&caller, &request.node, |state, id, now| {
                    state.label(id, request.labels, now)
                })
                .await
        })
        .unary("RemoveNode", |control: This, caller, request: NodeRequest| async move {
            control.remove_node(&caller, &request.node).await
        })
        .unary("CreateToken", sign_in::create_token)
        .unary("ListTokens", sign_in::list_tokens)
        .unary("RevokeToken", sign_in::revoke_token);
    Router::default().with(anyone).with(viewers).with(submitters).with(admins)
}

pub(crate) fn run_id(text: &str) -> Result<RunId, Fault> {
    text.parse().map_err(|_| {
        Fault::new(FaultKind::UnknownRun, format!("there is no run `{text}`: a run id is a number"))
    })
}

fn limit(count: u32) -> Option<u64> {
    (count > 0).then_some(count.into())
}

impl Control {
    async fn describe(&self, run: RunId) -> Result<Run, Fault> {
        self.coordinator.run(run).await.map(views::run)
    }

    pub(crate) async fn remove_node(&self, caller: &Caller, node: &str) -> Result<Node, Fault> {
        let removed = self.act(caller, |state, now| {
            let id = state.find_node(node)?;
            state.unregister(id, "an operator removed it", Actor::Operator, now);
            Ok(id)
        });
        let record = self.coordinator.history().node(removed.await?).await.map_err(store_fault)?;
        Ok(record.as_ref().map(views::stored_node).unwrap_or_default())
    }

    async fn change_node(
        &self,
        caller: &Caller,
        node: &str,
        change: impl FnOnce(&mut State, NodeId, Time),
    ) -> Result<Node, Fault> {
        let changed = self.act(caller, |state, now| {
            let id = state.find_node(node)?;
            change(state, id, now);
            Ok(state.node(id).map(|node| views::node(state, node)).unwrap_or_default())
        });
        changed.await
    }
}

pub(crate) fn parse_table<T: DeserializeOwned>(what: &str, text: &str) -> Result<T, Fault> {
    nesting::check(text).map_err(|deep| Fault::malformed(format!("{what}: {deep}")))?;
    toml::from_str(text).map_err(|error| Fault::malformed(format!("{what}: {}", error.message())))
}

pub(crate) fn parse_config(text: &str) -> Result<Config, Fault> {
    let bad = |text| Fault::new(FaultKind::BadApp, text);
    nesting::check(text).map_err(|deep| bad(format!("in the run config, {deep}")))?;
    let table =
        text.parse().map_err(|error| bad(format!("the run config is not TOML: {error}")))?;
    let entries = flatten(table).into_iter().map(|(key, value)| match value.try_into() {
        Ok(value) => Ok((key, value)),
        Err(_) => Err(bad(format!(
            "run config key `{key}` must be a bool, an integer, a float or a string"
        ))),
    });
    entries.collect()
}

async fn submit_run(
    control: This,
    caller: Caller,
    request: SubmitRunRequest,
) -> Result<Run, Fault> {
    let config = parse_config(&request.config)?;
    let terms = Terms {
        placement: parse_table("placement", &request.placement)?,
        execution: parse_table("execution", &request.execution)?,
        ..Terms::default()
    };
    let id = control.submit(&caller, request.fab, config, terms).await?;
    control.describe(id).await
}

async fn list_runs(control: This, _: Caller, request: ListRunsRequest) -> Result<RunList, Fault> {
    let runs = control.coordinator.runs(limit(request.limit), 0).await?;
    Ok(RunList { runs: runs.into_iter().map(views::run).collect() })
}

async fn stop_run(control: This, caller: Caller, request: RunRequest) -> Result<Run, Fault> {
    let id = run_id(&request.run)?;
    match control.stop(&caller, id).await {
        Err(fault) if fault.kind != FaultKind::AlreadyFinished => Err(fault),
        _ => control.describe(id).await,
    }
}

async fn wait_for_run(control: This, _: Caller, request: RunRequest) -> Result<Run, Fault> {
    let id = run_id(&request.run)?;
    control.coordinator.has_ended(id, WAIT_HOLD).await?;
    control.describe(id).await
}

async fn read_log(control: This, _: Caller, request: ReadLogRequest) -> Result<Reply, Fault> {
    let log =
        control.coordinator.log(run_id(&request.run)?, Time(request.after), request.follow).await?;
    Ok(Reply::stream(log.map_ok(|chunk| LogChunk { text: chunk.text, cursor: chunk.at.0 })))
}

async fn list_nodes(
    control: This,
    _: Caller,
    request: ListNodesRequest,
) -> Result<NodeList, Fault> {
    let coordinator = &control.coordinator;
    let live =
        coordinator.read(|state, _| state.nodes().map(|node| views::node(state, node)).collect());
    let mut nodes: Vec<Node> = live.await?;
    if request.all {
        let gone = coordinator.history().unregistered_nodes().await.map_err(store_fault)?;
        nodes.extend(gone.iter().map(views::stored_node));
    }
    nodes.sort_by(|a, b| {
        (a.name.is_none(), &a.name, &a.id).cmp(&(b.name.is_none(), &b.name, &b.id))
    });
    Ok(NodeList { nodes })
}

async fn drain_node(control: This, caller: Caller, request: NodeRequest) -> Result<Node, Fault> {
    let reason = if request.reason.is_empty() { "an operator drained it" } else { &request.reason };
    control.change_node(&caller, &request.node, |state, id, now| state.drain(id, reason, now)).await
}

async fn add_node(control: This, caller: Caller, request: AddNodeRequest) -> Result<Node, Fault> {
    let keys = parse_key_list(&request.public_key).map_err(Fault::malformed)?;
    let [key] = &keys[..] else {
        return Err(Fault::malformed(format!(
            "the file must hold one public key, and holds {}",
            keys.len()
        )));
    };
    request.name.as_deref().map(umbel_messages::check_node_name).transpose()?;
    let new = unseen_node(KeyId(key.fingerprint()));
    let added = control.act(&caller, |state, now| {
        let id = state.enrol(&new, request.name, request.labels, now)?;
        Ok(state.node(id).map(|node| views::node(state, node)).unwrap_or_default())
    });
    added.await
}

async fn list_events(
    control: This,
    _: Caller,
    request: ListEventsRequest,
) -> Result<EventList, Fault> {
    let coordinator = &control.coordinator;
    let mut filter = EventFilter { limit: limit(request.limit), ..EventFilter::default() };
    if let Some(run) = &request.run {
        filter.run = Some(coordinator.run(run_id(run)?).await?.record.id);
    }
    if let Some(node) = &request.node {
        filter.node = Some(why::find_node(coordinator, node).await?.record.id);
    }
    Ok(EventList { events: views::events(coordinator, filter).await? })
}
