//! Installs a run's app on this host.

use anyhow::{Context, ensure};
use umbel_host::python::{flwr, install::install};
use umbel_runner::{
    frames::Project,
    link::{Link, Rpc},
    transfer::blocking,
    workers::Unanswered,
};
use umbel_wire::flower::{self, GetFabRequest, GetFabResponse, object::digest};

use super::NativeOptions;

const GET_FAB: Rpc<GetFabRequest, GetFabResponse> = Rpc::large("/flwr.proto.Fleet/GetFab");

/// The FAB is fetched only if the app is not there yet.
pub(super) async fn install_app(
    options: &NativeOptions,
    run: &flower::Run,
    link: &Link,
    node: Option<flower::Node>,
) -> Result<Project, Unanswered> {
    let project = flwr::home(options.workers.env.release())
        .and_then(|home| Project::new(&home, run, options.installs_dependencies))
        .context("cannot install the app")?;
    if !project.folder.exists() {
        let (hash, folder) = (run.fab_hash.clone(), project.folder.clone());
        let request = GetFabRequest { node, hash_str: hash.clone(), run_id: run.run_id };
        let fab = link.call(&GET_FAB, request).await?.fab.unwrap_or_default().content;
        let install = move || {
            ensure!(hex::encode(digest(&fab)) == hash, "its FAB came with another hash");
            flower::fab::check_size(&fab)?;
            Ok(install(&fab, &folder)?)
        };
        blocking(install).await.context("cannot install the app")?;
    }
    tracing::info!("run {}: working for {} {}", run.run_id, run.fab_id, run.fab_version);
    Ok(project)
}
