//! What a run ran with, for `umbel show` and `umbel pull --code`.

use bytes::Bytes;
use prost::Message;
use umbel_coordinator::{defaults_of, store_fault};
use umbel_messages::ToProto;
use umbel_run_state::{self as state, RunRecord};
use umbel_wire::{
    Fault, FaultKind,
    flower::fab::{Manifest, file_names},
    umbel::*,
};

use crate::{Control, access::Caller, campaigns, runs::run_id, views};

impl Control {
    /// The run's FAB, and its config with that app's defaults.
    async fn app_of(&self, run: &RunRecord) -> Result<(Bytes, RunConfig), Fault> {
        let fab = self.coordinator.fab(run.app.fab).await?;
        let app = Manifest::read(&fab).map_err(|error| Fault::new(FaultKind::BadApp, error))?;
        let config: state::RunConfig =
            defaults_of(&app).into_iter().chain(run.config.clone()).collect();
        Ok((fab, config.to_proto()))
    }

    /// As it was when the run was submitted, if its campaign still has it.
    async fn fingerprint_of(
        &self,
        run: &RunRecord,
    ) -> Result<Option<(state::CampaignId, state::Fingerprint)>, Fault> {
        let known = self.coordinator.read(|state, _| {
            let campaign = state.campaigns().of_run(run)?;
            // The name may have been forgotten, and taken by another campaign.
            let mut points = state.campaigns().points(campaign.id);
            points.find(|point| point.attempts.contains(&run.id))?;
            let fingerprint = state.campaigns().fingerprint_of(run)?.clone();
            Some((campaign.id, fingerprint.as_of(run)))
        });
        known.await
    }
}

pub async fn get(caller: Caller, request: RunRequest) -> Result<Evidence, Fault> {
    let view = caller.coordinator.run(run_id(&request.run)?).await?;
    let (record, history) = (&view.record, caller.coordinator.history());
    let platforms = history.platforms(record.id).await.map_err(store_fault)?;
    Ok(Evidence {
        config: Some(caller.app_of(record).await?.1),
        checkout: record.options.checkout.as_ref().map(ToProto::to_proto),
        job: record.job.clone(),
        nodes: record.nodes,
        fingerprint: caller
            .fingerprint_of(record)
            .await?
            .map(|(_, own)| campaigns::fingerprint(&own)),
        platforms: platforms.iter().map(ToProto::to_proto).collect(),
        run: Some(views::run(view)),
    })
}

pub async fn code(caller: Caller, request: RunRequest) -> Result<Code, Fault> {
    let (coordinator, history) = (&caller.coordinator, caller.coordinator.history());
    let run = coordinator.run(run_id(&request.run)?).await?.record;
    caller.require_may_pull(&run, "code")?;
    let (fab, config) = caller.app_of(&run).await?;
    let mut code = Code { fab, config: Some(config), ..Code::default() };
    let Some((campaign, fingerprint)) = caller.fingerprint_of(&run).await? else {
        return Ok(Code { is_forgotten: run.options.campaign.is_some(), ..code });
    };
    let packed = file_names(&code.fab).map_err(|error| Fault::new(FaultKind::BadApp, error))?;
    for (name, hash) in fingerprint.files.clone() {
        let files = match name.in_app() {
            Some(name) if packed.iter().any(|each| each == name) => continue,
            Some(_) => &mut code.config_files,
            None => &mut code.used_files,
        };
        let copy = history.config_file(campaign, &hash).await.map_err(store_fault)?;
        match copy.filter(|_| fingerprint.may_have_copy(&name)) {
            Some(copy) => _ = files.get_or_insert_default().contents.insert(name.to_string(), copy),
            None => _ = code.hashed_files.insert(name.to_string(), hash),
        }
    }
    for (pattern, hash) in fingerprint.inputs {
        match history.config_file(campaign, &hash).await.map_err(store_fault)? {
            Some(files) => {
                code.inputs.get_or_insert_default().merge(files).map_err(Fault::malformed)?;
            }
            None => _ = code.hashed_inputs.insert(pattern, hash),
        }
    }
    Ok(code)
}
