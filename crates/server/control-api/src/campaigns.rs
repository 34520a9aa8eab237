//! What `umbel campaign` and `umbel metrics` call.

use std::{collections::HashSet, time::Duration};

use prost::Message;
use umbel_coordinator::{Coordinator, NewCampaign};
use umbel_messages::{FromProto, ToProto};
use umbel_run_state::{
    CampaignCommand, CampaignRecord, CampaignStatus, Devices, InputSource, MOST_POINTS, PlanSource,
    PointRecord, PointStatus, State, Time, {self as state},
};
use umbel_wire::{
    Fault,
    flower::fab::{MAX_FAB_BYTES, Manifest},
    umbel::*,
};

use crate::{access::Caller, figures, runs::run_id};

/// Room for a FAB, and the inputs and run configs of a whole campaign.
pub const SUBMIT_BYTES: usize = MAX_FAB_BYTES + (56 << 20);

pub async fn submit(caller: Caller, request: SubmitCampaignRequest) -> Result<Campaign, Fault> {
    let on_change = FromProto::from_proto(request.changed_app())?;
    let execution = FromProto::from_proto(request.execution.unwrap_or_default())?;
    let name = request.name;
    caller.check_environment(&execution)?;
    umbel_wire::check_name("campaign", &name)?;
    if !(1..=MOST_POINTS).contains(&request.configs.len()) {
        return Err(Fault::malformed(format!("a campaign has 1 to {MOST_POINTS} runs")));
    }
    let known = caller
        .coordinator
        .read(|state, _| Some(state.campaigns().named(&name).ok()?.owner.clone()));
    if let Some(owner) = known.await? {
        caller.require_own(owner.as_deref(), format!("campaign {name}"), "change")?;
    }
    let new = NewCampaign {
        name: name.clone(),
        fab: request.fab,
        signature: request.signature,
        configs: request
            .configs
            .into_iter()
            .map(FromProto::from_proto)
            .collect::<Result<_, _>>()?,
        placement: FromProto::from_proto(request.placement.unwrap_or_default())?,
        execution,
        policy: FromProto::from_proto(request.policy.unwrap_or_default())?,
        on_change,
        search: request.search.map(FromProto::from_proto).transpose()?,
        confined: caller.must_confine()?,
        source: PlanSource {
            app_folder: request.app_folder,
            job: request.job,
            checkout: request.checkout.map(FromProto::from_proto).transpose()?,
            inputs: InputSource {
                folder: request.campaign_folder,
                stamps: request.input_stamps,
                command_files: request.command_files,
            },
        },
        is_dry_run: request.dry_run,
        inputs: request.inputs,
        input_files: (request.input_files.into_iter())
            .map(|(pattern, files)| (pattern, files.encode_to_vec().into()))
            .collect(),
        nodes: request.nodes,
        node_config: request.node_config,
        is_warm: request.warm,
    };
    let release_for = |execution: &state::Execution, manifest: &Manifest| match &caller.app_envs {
        Some(known) => known.choose(execution.app_env.as_deref(), manifest).ok()?.0.version(),
        None => request.flwr.clone(),
    };
    let forecast = caller.coordinator.submit_campaign(new, release_for, caller.name()).await?;
    if let Some(state::Forecast { runs: total, to_do: queued, time }) = forecast {
        let seconds_left = time.map(|time| time.as_secs_f64());
        return Ok(Campaign { total, queued, seconds_left, ..Campaign::default() });
    }
    get(caller, CampaignRequest { name, ..CampaignRequest::default() }).await
}

pub async fn stored_app(
    caller: Caller,
    StoredAppRequest { campaign: name }: StoredAppRequest,
) -> Result<StoredApp, Fault> {
    let known = caller.coordinator.read(|state, _| state.campaigns().named(&name).ok().cloned());
    let Some(record) = known.await? else { return Ok(StoredApp::default()) };
    caller.require_own(record.owner.as_deref(), format!("campaign {name}"), "change")?;
    let fab = caller.coordinator.fab(record.app.fab).await?;
    Ok(StoredApp { fab: Some(fab), job: record.source.job })
}

pub async fn get(caller: Caller, request: CampaignRequest) -> Result<Campaign, Fault> {
    let coordinator = &caller.coordinator;
    let is_serving = coordinator.is_serving();
    let viewed = coordinator.find(|state, now| {
        let record = state.campaigns().named(&request.name)?;
        // A cursor from the future means that the clock was set back.
        let after = if request.after > now.0 { 0 } else { request.after };
        let is_shown = |point: &&PointRecord| {
            (point.listed || point.status != PointStatus::Queued)
                && (point.changed_at.0 >= after || point.status == PointStatus::Running)
        };
        let points = state.campaigns().points(record.id).filter(is_shown);
        let runs =
            points.map(|point| run(state, record, point, is_serving.then_some(now))).collect();
        let fingerprints = record.fingerprints.iter().map(fingerprint).collect();
        Ok(Campaign {
            runs,
            fingerprints,
            mixed: mixed(state, record),
            carried_files: state.campaigns().carried_files(record.id),
            mixed_packages: (state.campaigns().mixed_packages(record.id).into_iter())
                .map(|(name, versions)| format!("{name} ({})", Vec::from_iter(versions).join(", ")))
                .collect(),
            ..summary(coordinator, state, record, now)
        })
    });
    let mut campaign = viewed.await?;
    for run in campaign.runs.iter_mut().filter(|_| request.metrics) {
        let Some(id) = run
            .attempts
            .last()
            .filter(|_| PointStatus::from_proto(run.status()).is_ok_and(has_figures))
        else {
            continue;
        };
        figures::read(coordinator, run_id(id)?, figures::Extent::Bounded).await?.fill(run);
    }
    Ok(campaign)
}

pub async fn list(caller: Caller, _: ListCampaignsRequest) -> Result<CampaignList, Fault> {
    let coordinator = &caller.coordinator;
    let listed = coordinator.read(|state, now| {
        let mut records: Vec<_> = state.campaigns().iter().collect();
        records.sort_by_key(|record| std::cmp::Reverse(record.created_at));
        records.into_iter().map(|record| summary(coordinator, state, record, now)).collect()
    });
    Ok(CampaignList { campaigns: listed.await? })
}

pub async fn steer(caller: Caller, request: SteerCampaignRequest) -> Result<Campaign, Fault> {
    let (coordinator, name) = (&caller.coordinator, &request.name);
    let command = match request.action() {
        CampaignAction::Pause => CampaignCommand::Pause,
        CampaignAction::Resume => CampaignCommand::Resume,
        CampaignAction::Cancel => CampaignCommand::Cancel,
        CampaignAction::Retry => CampaignCommand::Retry(request.numbers),
        CampaignAction::Forget => CampaignCommand::Forget,
        CampaignAction::Unspecified => return Err(Fault::malformed("the request names no action")),
    };
    let describe =
        |state: &State, now| Ok(summary(coordinator, state, state.campaigns().named(name)?, now));
    let before = coordinator.find(describe).await?;
    caller.require_own(before.owner.as_deref(), format!("campaign {name}"), "change")?;
    coordinator.steer_campaign(name, command, caller.name()).await?;
    // A forgotten campaign is shown as it was.
    Ok(coordinator.read(describe).await?.unwrap_or(before))
}

pub fn summary(
    coordinator: &Coordinator,
    state: &State,
    record: &CampaignRecord,
    now: Time,
) -> Campaign {
    let listed = || state.campaigns().points(record.id).filter(|point| point.listed);
    let count = |status| listed().filter(|point| point.status == status).count() as u32;
    let (status, reason) = match record.status {
        CampaignStatus::Running if !coordinator.is_serving() => {
            (CampaignStatus::Suspended, "its server went away")
        }
        status => (status, record.reason.as_str()),
    };
    let is_running = status == CampaignStatus::Running;
    Campaign {
        name: record.name.clone(),
        status: status.to_proto(),
        reason: reason.to_owned(),
        app: record.app.name.clone(),
        fab_hash: record.app.fab.to_string(),
        owner: record.owner.clone(),
        created_at: record.created_at.iso(),
        total: listed().count() as u32,
        queued: count(PointStatus::Queued),
        running: count(PointStatus::Running),
        completed: count(PointStatus::Completed),
        failed: count(PointStatus::Failed),
        stopped: count(PointStatus::Stopped),
        paused: count(PointStatus::Paused),
        pruned: count(PointStatus::Pruned),
        search: record.search.as_ref().map(ToProto::to_proto),
        has_seeds: record.execution.has_seeds,
        has_simulated_time: record
            .execution
            .simulation
            .as_ref()
            .is_some_and(|it| it.devices.is_some())
            || listed().flat_map(|point| point.config.keys()).any(|key| Devices::is_key(key)),
        seconds_left: time_left(state, record, now).filter(|_| is_running),
        runs: Vec::new(),
        cursor: now.0,
        ..Campaign::default()
    }
}

/// For how long the point's attempt has had a ServerApp, with the attempts that it continues.
fn elapsed(state: &State, point: &PointRecord, now: Time) -> Option<Duration> {
    let run = state.runs().get(*point.attempts.last()?)?;
    let earlier = run.options.attempt.as_ref().map(|attempt| attempt.earlier_time);
    Some(
        earlier.unwrap_or_default()
            + run.finished_at().unwrap_or(now).since(run.claim.as_ref()?.at),
    )
}

fn time_left(state: &State, record: &CampaignRecord, now: Time) -> Option<f64> {
    let mean = state.campaigns().mean_duration(record.id)?;
    let remaining: Vec<_> = (state.campaigns().points(record.id))
        .filter_map(|point| match point.status {
            PointStatus::Queued if point.listed => Some(mean),
            PointStatus::Running => {
                Some(mean.saturating_sub(elapsed(state, point, now).unwrap_or_default()))
            }
            _ => None,
        })
        .collect();
    let abreast = record.policy.concurrency.get().min(remaining.len() as u32);
    Some(remaining.iter().sum::<Duration>().checked_div(abreast)?.as_secs_f64())
}

/// `now` is absent where no server is running.
fn run(
    state: &State,
    campaign: &CampaignRecord,
    point: &PointRecord,
    now: Option<Time>,
) -> CampaignRun {
    let live = point.attempts.last().filter(|_| point.status == PointStatus::Running);
    let (details, took, nodes) = match (live.and_then(|&id| state.runs().get(id)), now) {
        (Some(run), Some(now)) => {
            let wait = state.explain().notable_wait(run.id, now).unwrap_or_default();
            (wait, elapsed(state, point, now), run.nodes)
        }
        (Some(run), None) => ("unfinished when its server went away".to_owned(), None, run.nodes),
        (None, _) => (point.reason.clone(), point.took, point.nodes),
    };
    CampaignRun {
        number: point.number,
        status: point.status.to_proto(),
        details,
        config: Some(campaign.config_of(point).to_proto()),
        listed: point.listed,
        attempts: point.attempts.iter().map(ToString::to_string).collect(),
        fab_hash: point.fab.map(|hash| hash.to_string()),
        seconds: took.map(|took| took.as_millis() as f64 / 1000.0),
        nodes,
        fingerprint: point.fingerprint.clone(),
        ..CampaignRun::default()
    }
}

pub fn fingerprint(own: &state::Fingerprint) -> Fingerprint {
    let state::Fingerprint { id, fab, files, inputs, flwr, nodes, node_config, is_warm, .. } =
        own.clone();
    Fingerprint {
        id,
        fab_hash: fab.to_string(),
        files: files.into_iter().map(|(name, hash)| (name.0, hash)).collect(),
        inputs,
        flwr,
        nodes,
        node_config,
        warm: is_warm,
    }
}

/// What differs between the fingerprints of the campaign's results.
fn mixed(state: &State, record: &CampaignRecord) -> Vec<String> {
    let results = state.campaigns().points(record.id).filter(|point| has_figures(point.status));
    let used: HashSet<_> = results.filter_map(|point| point.fingerprint.as_ref()).collect();
    let used: Vec<_> = record.fingerprints.iter().filter(|each| used.contains(&each.id)).collect();
    let differences = used.windows(2).flat_map(|pair| pair[0].differences(pair[1], &[]));
    let mut seen = HashSet::new();
    let mut names: Vec<_> = differences.filter(|name| seen.insert(name.clone())).collect();
    if names.is_empty() && used.len() > 1 {
        names.push("the files that they used".to_owned());
    }
    names
}

/// What a failed, stopped or withdrawn attempt left behind is no result.
fn has_figures(status: PointStatus) -> bool {
    matches!(
        status,
        PointStatus::Completed | PointStatus::Running | PointStatus::Paused | PointStatus::Pruned
    )
}
