//! Runs and campaigns are checked against their app, and handed to the state.

use std::{collections::BTreeMap, path::Path};

use bytes::Bytes;
use umbel_run_state::{
    App, Attempt, CampaignId, ChangedApp, Coverage, Engine, Execution, FabHash, FileName,
    Fingerprint, Forecast, MOST_POINT_BYTES, NewRun, Placement, Plan, PlanSource, Policy,
    RunConfig, RunId, RunOptions, Search, Simulation, config_bytes,
};
use umbel_wire::{
    Fault, FaultKind, app_signature,
    flower::{
        fab::{self, Manifest},
        object::digest,
        repack,
    },
};

use crate::{Coordinator, hash_of, transaction::random_id, used_files::SubmittedApp};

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
    pub signature: Option<String>,
    pub configs: Vec<RunConfig>,
    pub placement: Placement,
    pub execution: Execution,
    pub policy: Policy,
    pub search: Option<Search>,
    pub on_change: ChangedApp,
    pub confined: bool,
    pub source: PlanSource,
    pub is_dry_run: bool,
    // These go into its fingerprint.
    pub inputs: BTreeMap<String, String>,
    /// The encoded files of some of those patterns.
    pub input_files: BTreeMap<String, Bytes>,
    pub nodes: Option<u32>,
    pub node_config: Option<String>,
    pub is_warm: Option<bool>,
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
    let simulation = match (&manifest.script, asked.simulation) {
        (Some(_), given) => {
            let (given, engine) = (given.unwrap_or_default(), Some(Engine::Umbel));
            Some(Simulation { script: Some(true), engine: given.engine.or(engine), ..given })
        }
        (None, given) => given.map(|given| Simulation { script: None, ..given }),
    };
    simulation.iter().try_for_each(|settings| settings.check()).map_err(bad_app)?;
    let app_env = asked.app_env.or_else(|| manifest.app_env.clone());
    Ok(Execution { app_env, simulation, ..asked })
}

/// `flwr run` packs a state directory that lies in the app's folder, and every node gets the FAB.
async fn without_state(fab: Bytes) -> Result<Bytes, Fault> {
    let clean = move || fab::check_size(&fab).and_then(|()| repack::without(fab, |_| false));
    tokio::task::spawn_blocking(clean).await.map_err(Fault::unavailable)?.map_err(bad_app)
}

/// A signature that no site could accept is refused at once, and not by each site in turn.
fn check_signature(fab: &[u8], signature: Option<&str>) -> Result<(), Fault> {
    match signature.map(|signature| app_signature::signer(fab, signature)) {
        Some(None) => Err(bad_app(
            "the signature is not one of this app, in the namespace `umbel-app` and by an Ed25519, ECDSA or RSA key",
        )),
        _ => Ok(()),
    }
}

/// The signature of a campaign that goes on with its stored FAB. `submitted` is the FAB that came with
/// `signature`, and may be packed differently.
fn signature_to_keep(
    (stored, old): (&[u8], Option<&str>),
    (submitted, signature): (&[u8], Option<&str>),
) -> Result<Option<String>, Fault> {
    let signer = |fab, signature: Option<&str>| app_signature::signer(fab, signature?);
    match signature {
        Some(new) if stored == submitted => Ok(Some(new.to_owned())),
        Some(_) if signer(stored, old) != signer(submitted, signature) => Err(bad_app(
            "the campaign goes on with its stored app, which is packed differently and which this key has not signed; give the campaign a new name",
        )),
        _ => Ok(old.map(str::to_owned)),
    }
}

fn examine(fab: &[u8], signature: Option<String>) -> Result<(App, Manifest), Fault> {
    let manifest = Manifest::read(fab).map_err(bad_app)?;
    let (name, version) = (manifest.app.clone(), manifest.version.clone());
    Ok((App { name, version, fab: FabHash(digest(fab)), signature }, manifest))
}

fn check_overrides(config: &RunConfig, manifest: &Manifest) -> Result<(), Fault> {
    config.keys().try_for_each(|key| manifest.check_override(key)).map_err(bad_app)
}

impl Coordinator {
    pub async fn submit_run(
        &self,
        fab: Bytes,
        signature: Option<String>,
        config: RunConfig,
        asked: RunOptions,
        checkpointing: Checkpointing,
        account: Option<&str>,
    ) -> Result<RunId, Fault> {
        let fab = without_state(fab).await?;
        check_signature(&fab, signature.as_deref())?;
        let (app, manifest) = examine(&fab, signature)?;
        check_overrides(&config, &manifest)?;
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
        if new.input_files.values().map(Bytes::len).sum::<usize>() > MOST_INPUT_BYTES {
            let text = format!("a campaign keeps at most {MOST_INPUT_BYTES} bytes of its inputs");
            return Err(Fault::new(FaultKind::TooLarge, text));
        }
        let mut source = new.source;
        if let Some(old) = old.as_ref().filter(|_| on_change == ChangedApp::Keep) {
            source.checkout = old.source.checkout.clone();
        }
        let stored = old.as_ref().and_then(|old| old.fingerprints.last());
        let (mut fab, mut files) = (without_state(new.fab).await?, BTreeMap::new());
        let mut signature = new.signature;
        check_signature(&fab, signature.as_deref())?;
        let (mut changed_files, mut sightings) = Default::default();
        if let Some((old, stored)) = old.as_ref().zip(stored) {
            let stored_fab = self.fab(stored.fab).await?;
            // Where the whole app counts, a result that flwr has packed must not look like a change.
            let is_result = |name: &str| {
                let is_shared =
                    new.policy.shared.iter().any(|it| Path::new(name).starts_with(&it.0));
                stored.coverage != Coverage::UsedFiles
                    && (is_shared || stored.written.contains_key(&FileName(name.to_owned())))
            };
            if on_change != ChangedApp::Keep {
                changed_files =
                    fab::changed_files(&stored_fab, &fab, is_result).map_err(bad_app)?;
            }
            // One that is only packed differently is not a changed app.
            if Vec::is_empty(&changed_files) {
                let known = old.app.signature.as_deref().filter(|_| old.app.fab == stored.fab);
                signature = signature_to_keep((&stored_fab, known), (&fab, signature.as_deref()))?;
                fab = stored_fab;
            }
            let folder = source.app_folder.clone().map(Into::into);
            let app =
                SubmittedApp { fab: fab.clone(), folder, may_read: !new.confined && !old.confined };
            files = self.hash_used_files(old, app.clone()).await?;
            if on_change == ChangedApp::Keep {
                self.prefer_copies(old, &mut files).await?;
            } else if app.may_read {
                sightings = self.look_for_used_files(old, app).await?;
            }
        }
        let contents: Vec<_> = (new.input_files.into_iter())
            .filter_map(|(pattern, content)| Some((new.inputs.get(&pattern)?.clone(), content)))
            .collect();

        let (app, manifest) = examine(&fab, signature)?;
        let (hash, execution) = (app.fab, execute(new.execution, &manifest)?);
        let device_files = fab::device_files(&fab).map_err(bad_app)?.into_iter();
        let fingerprint = Fingerprint {
            manifest: fab::manifest_file(&fab).map_err(bad_app)?.map(|content| hash_of(&content)),
            device_files: device_files
                .map(|(name, text)| (name, hash_of(text.as_bytes())))
                .collect(),
            files,
            sightings,
            written: stored.map(|stored| stored.written.clone()).unwrap_or_default(),
            inputs: new.inputs,
            flwr: release_for(&execution, &manifest),
            nodes: new.nodes,
            node_config: new.node_config,
            is_warm: new.is_warm,
            ..Fingerprint::of_app(hash)
        };
        let defaults = defaults_of(&manifest);
        check_config_bytes(&defaults, &new.configs)?;
        for config in &new.configs {
            check_overrides(&execution.for_run(config, &defaults).map_err(bad_app)?.1, &manifest)?;
        }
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
            search: new.search,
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

/// The app's own run config.
pub fn defaults_of(manifest: &Manifest) -> RunConfig {
    manifest
        .config
        .iter()
        .filter_map(|(key, value)| Some((key.clone(), value.clone().try_into().ok()?)))
        .collect()
}
