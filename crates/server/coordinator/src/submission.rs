//! Runs and campaigns are checked against their app, and handed to the state.

use std::{
    collections::BTreeMap,
    path::{Component, Path},
};

use bytes::Bytes;
use umbel_run_state::{
    App, Attempt, CampaignId, ChangedApp, Execution, FabHash, Fingerprint, Forecast,
    MOST_POINT_BYTES, NewRun, Placement, Plan, PlanSource, Policy, RunConfig, RunId, RunOptions,
    config_bytes,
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

use crate::{Coordinator, transaction::random_id};

pub const MOST_CONFIG_FILES: usize = 1000;
pub const MOST_CONFIG_BYTES: usize = 4 << 20;
/// Of a campaign's `inputs`, so much is kept. The rest is known only by its hash.
pub const MOST_INPUT_BYTES: usize = 8 << 20;

/// Whether a run takes checkpoints, and so can be resumed. Its app can turn them off too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Checkpointing {
    On,
    Off,
}

pub struct NewCampaign {
    pub name: String,
    pub fab: Bytes,
    pub configs: Vec<RunConfig>,
    pub placement: Placement,
    pub execution: Execution,
    pub policy: Policy,
    pub on_change: ChangedApp,
    pub confined: bool,
    pub source: PlanSource,
    pub is_dry_run: bool,
    // These go into its fingerprint.
    pub config_files: BTreeMap<String, Bytes>,
    pub inputs: BTreeMap<String, String>,
    /// The encoded files of some of those patterns.
    pub input_files: BTreeMap<String, Bytes>,
    pub nodes: Option<u32>,
    pub node_config: Option<String>,
    pub is_warm: Option<bool>,
    /// Files of the app that the campaign's own runs have written.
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
async fn without_state(fab: Bytes) -> Result<Bytes, Fault> {
    let clean = move || fab::check_size(&fab).and_then(|()| repack::without(fab, |_| false));
    tokio::task::spawn_blocking(clean).await.map_err(Fault::unavailable)?.map_err(bad_app)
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
        checkpointing: Checkpointing,
        account: Option<&str>,
    ) -> Result<RunId, Fault> {
        let fab = without_state(fab).await?;
        let (app, manifest) = examine(&fab, std::slice::from_ref(&config))?;
        let (id, hash) = (RunId(random_id()), app.fab);
        let options = RunOptions {
            attempt: (checkpointing == Checkpointing::On && !manifest.no_resume)
                .then(|| Attempt::first(id)),
            placement: place(asked.placement, &manifest)?,
            execution: execute(asked.execution, &manifest)?,
            ..asked
        };
        let new = NewRun { id, app, config, options };
        let submitted = self.apply(|live, now| {
            live.state.acting_as(account, |state| state.submit(new, now))?;
            live.new_fabs.insert(hash, fab);
            Ok(id)
        });
        submitted.committed().await
    }

    /// `release_for` gives the flwr release that the ServerApps of an app would run on. A dry run
    /// refuses the same, changes nothing, and returns what would be left to do.
    pub async fn submit_campaign(
        &self,
        new: NewCampaign,
        release_for: impl Fn(&Execution, &Manifest) -> Option<String>,
        account: Option<&str>,
    ) -> Result<Option<Forecast>, Fault> {
        let old = self.read(|state, _| state.campaigns().named(&new.name).ok().cloned()).await?;
        let on_change = new.on_change;
        let mut config_files = new.config_files;
        check_config_files(&config_files)?;
        if new.input_files.values().map(Bytes::len).sum::<usize>() > MOST_INPUT_BYTES {
            let text = format!("a campaign keeps at most {MOST_INPUT_BYTES} bytes of its inputs");
            return Err(Fault::new(FaultKind::TooLarge, text));
        }
        let mut source = new.source;
        if let Some(old) = old.as_ref().filter(|_| on_change == ChangedApp::Keep) {
            source.checkout = old.source.checkout.clone();
        }
        let stored = old.as_ref().and_then(|old| old.fingerprints.last());
        config_files.retain(|name, _| {
            !new.written_by_runs.contains(name)
                || stored.is_some_and(|stored| stored.files.contains_key(name))
        });
        let hash_of =
            |(name, content): (&String, &Bytes)| (name.clone(), hex::encode(digest(content)));
        let mut files: BTreeMap<_, _> = config_files.iter().map(hash_of).collect();

        let (mut fab, mut changed_files) = (without_state(new.fab).await?, Vec::new());
        if let Some(stored) = stored {
            let stored_fab = self.fab(stored.fab).await?;
            changed_files =
                fab::changed_files(&stored_fab, &fab, &new.written_by_runs).map_err(bad_app)?;
            if on_change == ChangedApp::Keep {
                (files, config_files, changed_files) =
                    (stored.files.clone(), BTreeMap::new(), Vec::new());
            }
            // One that is only packed differently is not a changed app.
            if changed_files.is_empty() {
                fab = stored_fab;
            }
        }
        let of_inputs = (new.input_files.into_iter())
            .filter_map(|(pattern, content)| Some((new.inputs.get(&pattern)?.clone(), content)));
        let contents: Vec<_> = config_files
            .into_iter()
            .map(|(name, content)| (files[&name].clone(), content))
            .chain(of_inputs)
            .collect();

        let (app, manifest) = examine(&fab, &new.configs)?;
        let (hash, execution) = (app.fab, execute(new.execution, &manifest)?);
        let fingerprint = Fingerprint {
            files,
            inputs: new.inputs,
            flwr: release_for(&execution, &manifest),
            nodes: new.nodes,
            node_config: new.node_config,
            is_warm: new.is_warm,
            ..Fingerprint::of_app(hash)
        };
        let defaults = defaults_of(&manifest);
        check_config_bytes(&defaults, &new.configs)?;
        let plan = Plan {
            name: new.name,
            app,
            defaults,
            fingerprint,
            changed_files,
            source,
            configs: new.configs,
            placement: place(new.placement, &manifest)?,
            execution,
            policy: Policy { resume: new.policy.resume && !manifest.no_resume, ..new.policy },
            confined: new.confined,
        };
        if new.is_dry_run {
            return self.transact(|state, _| state.check_plan(plan, on_change).map(Some)).await;
        }
        let planned = self.apply(|live, now| {
            let fresh_id = CampaignId(random_id());
            let id = live
                .state
                .acting_as(account, |state| state.plan_campaign(fresh_id, plan, on_change, now))?;
            live.new_fabs.insert(hash, fab);
            live.new_config_files
                .extend(contents.into_iter().map(|(hash, content)| (id, hash, content)));
            Ok(None)
        });
        planned.committed().await
    }
}

/// Each run keeps its whole config, so a long default counts for every run that does not replace it.
pub fn check_config_bytes(defaults: &RunConfig, configs: &[RunConfig]) -> Result<(), Fault> {
    let mut total = 0;
    for config in configs {
        let inherited = defaults.iter().filter(|(key, _)| !config.contains_key(*key));
        total += inherited.chain(config).map(config_bytes).sum::<usize>();
        if total > MOST_POINT_BYTES {
            let text = format!(
                "the configs of the campaign's runs, with the app's defaults, have more than {MOST_POINT_BYTES} bytes in all; put long text into a file"
            );
            return Err(Fault::new(FaultKind::TooLarge, text));
        }
    }
    Ok(())
}

fn check_config_files(files: &BTreeMap<String, Bytes>) -> Result<(), Fault> {
    let is_plain = |name: &String| {
        Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
    };
    if let Some(name) = files.keys().find(|name| name.is_empty() || !is_plain(name)) {
        return Err(Fault::malformed(format!(
            "{name:.200?} is not a path inside the app's folder"
        )));
    }
    if files.len() > MOST_CONFIG_FILES
        || files.values().map(Bytes::len).sum::<usize>() > MOST_CONFIG_BYTES
    {
        let text = format!(
            "a campaign has at most {MOST_CONFIG_FILES} config files, of {MOST_CONFIG_BYTES} bytes in all"
        );
        return Err(Fault::new(FaultKind::TooLarge, text));
    }
    Ok(())
}

/// The app's own run config.
pub fn defaults_of(manifest: &Manifest) -> RunConfig {
    manifest
        .config
        .iter()
        .filter_map(|(key, value)| Some((key.clone(), value.clone().try_into().ok()?)))
        .collect()
}
