//! Puts together what the server is sent for a campaign.

use std::{env, path::Path};

use bytes::Bytes;
use umbel_campaign::{CampaignFile, inputs::Inputs};
use umbel_messages::ToProto;
use umbel_run_state::{ChangedApp, Placement, RunConfig};
use umbel_wire::{
    flower::fab::{self, Manifest},
    umbel::{StoredAppRequest, SubmitCampaignRequest},
};

use crate::{Status, Target, build, checkout, devices, script, sign, usage};

/// A campaign that has been checked against its app.
pub struct Prepared {
    pub request: SubmitCampaignRequest,
    pub manifest: Manifest,
    /// Together with the app's own.
    pub placement: Placement,
    pub configs: Vec<RunConfig>,
}

/// The campaign's stored app, if it is to go on with that.
async fn kept_app(
    name: &str,
    on_change: ChangedApp,
    home: &Target,
) -> anyhow::Result<Option<Bytes>> {
    let is_requeue = env::var("SLURM_RESTART_COUNT").is_ok_and(|count| count != "0");
    if !(home.has_state() && (is_requeue || on_change == ChangedApp::Keep)) {
        return Ok(None);
    }
    let request = StoredAppRequest { campaign: name.to_owned() };
    let stored = home.read_quietly(async |api| api.get_stored_app(request).await).await?;
    let keeps = match on_change {
        ChangedApp::Refuse | ChangedApp::Keep => true,
        // The script of a requeued job runs again, and its choice was acted on the first time.
        ChangedApp::Mix | ChangedApp::Redo => stored.job == env::var("SLURM_JOB_ID").ok(),
    };
    Ok(stored.fab.filter(|_| keeps))
}

/// The real paths of the campaign file, and of the files that this command prints to.
fn command_files(campaign_file: &Path) -> Vec<String> {
    let paths = [campaign_file, "/dev/stdout".as_ref(), "/dev/stderr".as_ref()];
    let files = paths.into_iter().filter_map(|path| path.canonicalize().ok());
    files.filter(|path| path.is_file()).filter_map(|path| path.to_str().map(Into::into)).collect()
}

/// `home` is the server or the state directory that would have the campaign. `state_dir` is left out
/// of the app.
pub async fn prepare(
    mut file: CampaignFile,
    on_change: ChangedApp,
    mut signing_key: Option<&Path>,
    state_dir: &Path,
    home: &Target,
) -> anyhow::Result<Prepared> {
    let app_origin = file.app_origin.clone();
    let at_app = |error: &dyn std::fmt::Display| usage(app_origin.mistake(error));
    let packed_script =
        file.script.as_ref().map(|own| script::pack(own, &file.app, state_dir, false));
    let packed_script = packed_script.transpose().map_err(|error| at_app(&error))?;
    packed_script.iter().for_each(|packed| file.app.clone_from(&packed.folder));
    let kept = kept_app(&file.name, on_change, home).await?;
    let devices_folder = kept.is_none().then_some(&*file.folder);
    let (fab, on_change) = match kept {
        Some(fab) => {
            // Otherwise a server could have the key sign any code that it likes.
            if signing_key.take().is_some() {
                eprintln!(
                    "nothing is signed: the stored app keeps the signature that it has, if any"
                );
            }
            (fab, ChangedApp::Keep)
        }
        None if let Some(packed) = packed_script => (packed.fab, on_change),
        None => {
            let built = build::fab(&file.app, state_dir).await.map_err(|error| {
                if Status::of(&error) == Status::Usage { at_app(&error) } else { error }
            });
            (built?, on_change)
        }
    };
    let manifest = Manifest::read(&fab).map_err(|error| at_app(&error))?;
    let configs = file.sweep.configs_for(&manifest, &file.execution).map_err(usage)?;
    file.check_arguments(&configs).map_err(usage)?;
    let defaults = umbel_coordinator::defaults_of(&manifest);
    umbel_coordinator::check_config_bytes(&defaults, &configs).map_err(|error| at_app(&error))?;
    let runs = configs.iter().flat_map(|config| file.execution.for_run(config, &defaults));
    let simulations = Vec::from_iter(runs.filter_map(|(own, _)| own.simulation));
    let fab = devices::pack(fab, &simulations, devices_folder)
        .map_err(|text| usage(file.devices_origin.mistake(text)))?;
    let placement = umbel_coordinator::place(file.placement.clone(), &manifest)
        .map_err(|error| at_app(&error))?;

    let app = file.app.canonicalize()?;
    let packed = fab::file_names(&fab)?;
    let Inputs { folder, hashes: inputs, stamps: input_stamps, kept: input_files } =
        file.read_inputs().map_err(usage)?;

    let (fab, signature) = sign::with(signing_key, fab).await?;

    let request = SubmitCampaignRequest {
        checkout: checkout::of(&app, &packed).await,
        fab,
        signature,
        configs: configs.iter().map(ToProto::to_proto).collect(),
        placement: Some(placement.to_proto()),
        policy: Some(file.policy.to_proto()),
        search: file.sweep.search().as_ref().map(ToProto::to_proto),
        execution: Some(file.execution.to_proto()),
        changed_app: on_change.to_proto(),
        campaign_folder: folder.to_str().map(Into::into),
        command_files: command_files(&file.path),
        input_stamps,
        inputs,
        input_files,
        app_folder: app.to_str().filter(|_| app.is_dir()).map(Into::into),
        job: env::var("SLURM_JOB_ID").ok(),
        name: file.name,
        ..SubmitCampaignRequest::default()
    };
    Ok(Prepared { request, manifest, placement, configs })
}
