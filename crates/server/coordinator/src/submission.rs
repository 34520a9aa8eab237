//! Runs and campaigns are checked against their app, and handed to the state.

use bytes::Bytes;
use umbel_run_state::{
    App, CampaignId, ChangedApp, Execution, FabHash, NewRun, Placement, Plan, Policy, Refusal,
    RunConfig, RunId, RunOptions,
};
use umbel_wire::{
    Fault, FaultKind,
    flower::{
        fab::{
            Manifest, {self},
        },
        object::digest,
        repack,
    },
};

use crate::{Coordinator, fault, transaction::random_id};

const FILES_NAMED: usize = 5;

pub struct NewCampaign {
    pub name: String,
    pub fab: Bytes,
    pub configs: Vec<RunConfig>,
    pub placement: Placement,
    pub execution: Execution,
    pub policy: Policy,
    pub on_change: ChangedApp,
    pub confined: bool,
    /// Files in the FAB that the campaign's own runs have written.
    pub written_by_runs: Vec<String>,
}

fn bad_app(error: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::BadApp, error)
}

/// What is asked for, with the rest from the app's `[tool.umbel.placement]`.
pub fn place(asked: Placement, manifest: &Manifest) -> Result<Placement, Fault> {
    let own = manifest.placement.clone().try_into().map_err(|error| {
        bad_app(format!("[tool.umbel.placement] in pyproject.toml: {error}").trim_end())
    })?;
    let placement = asked.over(own);
    placement.check().map_err(|error| bad_app(format!("placement: {error}")))?;
    Ok(placement)
}

/// What is asked for, with the rest from the app's `[tool.umbel]`.
fn execute(asked: Execution, manifest: &Manifest) -> Result<Execution, Fault> {
    asked.simulation.iter().try_for_each(|settings| settings.check()).map_err(bad_app)?;
    Ok(Execution { app_env: asked.app_env.or_else(|| manifest.app_env.clone()), ..asked })
}

/// `flwr run` packs a state directory that lies in the app's folder, and every node gets the FAB.
fn without_state(fab: Bytes) -> Result<Bytes, Fault> {
    fab::check_size(&fab).and_then(|()| repack::without(fab, |_| false)).map_err(bad_app)
}

fn examine(fab: &[u8], configs: &[RunConfig]) -> Result<(App, Manifest), Fault> {
    let manifest = Manifest::read(fab).map_err(bad_app)?;
    let mut keys = configs.iter().flat_map(RunConfig::keys);
    keys.try_for_each(|key| manifest.check_override(key)).map_err(bad_app)?;
    let (name, version) = (manifest.app.clone(), manifest.version.clone());
    Ok((App { name, version, fab: FabHash(digest(fab)) }, manifest))
}

impl Coordinator {
    pub async fn submit_run(
        &self,
        fab: Bytes,
        config: RunConfig,
        asked: RunOptions,
        account: Option<&str>,
    ) -> Result<RunId, Fault> {
        let fab = without_state(fab)?;
        let (app, manifest) = examine(&fab, std::slice::from_ref(&config))?;
        let options = RunOptions {
            placement: place(asked.placement, &manifest)?,
            execution: execute(asked.execution, &manifest)?,
            ..asked
        };
        let (id, hash) = (RunId(random_id()), app.fab);
        let new = NewRun { id, app, config, options };
        let submitted = self.apply(|live, now| {
            live.state.acting_as(account, |state| state.submit(new, now))?;
            live.new_fabs.insert(hash, fab);
            Ok(id)
        });
        submitted.committed().await
    }

    pub async fn submit_campaign(
        &self,
        mut new: NewCampaign,
        account: Option<&str>,
    ) -> Result<(), Fault> {
        new.fab = without_state(new.fab)?;
        let fab = self.choose_app(&new).await?;
        let NewCampaign {
            name, configs, placement, execution, policy, on_change, confined, ..
        } = new;
        let (app, manifest) = examine(&fab, &configs)?;
        let (placement, execution) = (place(placement, &manifest)?, execute(execution, &manifest)?);
        let defaults =
            manifest.config.into_iter().filter_map(|(k, v)| Some((k, v.try_into().ok()?)));
        let hash = app.fab;
        let plan = Plan {
            name,
            app,
            defaults: defaults.collect(),
            configs,
            placement,
            execution,
            policy,
            confined,
        };
        let planned = self.apply(|live, now| {
            let id = CampaignId(random_id());
            live.state.acting_as(account, |state| state.plan_campaign(id, plan, on_change, now))?;
            live.new_fabs.insert(hash, fab);
            Ok(())
        });
        planned.committed().await
    }

    /// The FAB to go on with. One that is only packed differently is not a changed app.
    async fn choose_app(&self, new: &NewCampaign) -> Result<Bytes, Fault> {
        let known =
            self.read(|state, _| state.campaigns().named(&new.name).ok().map(|c| c.app.fab));
        let Some(hash) = known.await? else { return Ok(new.fab.clone()) };
        let old = self.fab(hash).await?;
        let changed = fab::changed_files(&old, &new.fab, &new.written_by_runs).map_err(bad_app)?;
        match new.on_change {
            _ if changed.is_empty() => Ok(old),
            ChangedApp::Keep => Ok(old),
            ChangedApp::Mix | ChangedApp::Redo => Ok(new.fab.clone()),
            ChangedApp::Refuse => {
                let mut files = changed[..changed.len().min(FILES_NAMED)].join(", ");
                if changed.len() > FILES_NAMED {
                    files += &format!(" and {} more files", changed.len() - FILES_NAMED);
                }
                Err(fault(Refusal::AppChanged { campaign: new.name.clone(), files }))
            }
        }
    }
}
