//! Installs a run's app on this host.

use anyhow::{Context, ensure};
use bytes::Bytes;
use umbel_host::python::{flwr, install::install};
use umbel_run_state::FabHash;
use umbel_runner::{
    frames::{Project, environments_of},
    link::{Link, Rpc},
    transfer::blocking,
    workers::Unanswered,
};
use umbel_wire::flower::{self, GetFabRequest, GetFabResponse, object::digest};

use super::{NativeOptions, Workplace};
use crate::site::apps::Apps;

const GET_FAB: Rpc<GetFabRequest, GetFabResponse> = Rpc::large("/flwr.proto.Fleet/GetFab");

async fn fetch(
    run: &flower::Run,
    link: &Link,
    node: Option<flower::Node>,
) -> Result<Bytes, Unanswered> {
    let hash = run.fab_hash.clone();
    let request = GetFabRequest { node, hash_str: hash.clone(), run_id: run.run_id };
    let fab = link.call(&GET_FAB, request).await?.fab.unwrap_or_default().content;
    let check = move || {
        ensure!(hex::encode(digest(&fab)) == hash, "its FAB came with another hash");
        flower::fab::check_size(&fab)?;
        Ok(fab)
    };
    Ok(blocking(check).await.context("cannot install the app")?)
}

/// The FAB is fetched only if it is not there yet.
pub(crate) async fn fetch_to(
    apps: &Apps,
    run: &flower::Run,
    link: &Link,
    node: Option<flower::Node>,
) -> Result<FabHash, Unanswered> {
    let app = run.fab_hash.parse().ok().context("the server has not named the app's hash")?;
    if apps.fab(app).is_err() {
        let (fab, apps) = (fetch(run, link, node).await?, apps.clone());
        blocking(move || apps.store(app, &fab)).await.context("cannot store the app")?;
    }
    Ok(app)
}

pub(super) async fn install_app(
    options: &NativeOptions,
    run: &flower::Run,
    link: &Link,
    node: Option<flower::Node>,
) -> Result<Project, Unanswered> {
    let installs = options.installs_dependencies;
    if let Workplace::Own(site, _) = &options.workplace {
        let (app, apps) = (fetch_to(&site.apps, run, link, node).await?, site.apps.clone());
        let folder = blocking(move || apps.install(app)).await.context("cannot install the app")?;
        let environments = installs.then(|| environments_of(run, &site.files.environments()));
        return Ok(Project { folder, environments });
    }
    let project = flwr::home(options.workers.env.release())
        .and_then(|home| Project::new(&home, run, installs))
        .context("cannot install the app")?;
    if !project.folder.exists() {
        let (fab, folder) = (fetch(run, link, node).await?, project.folder.clone());
        blocking(move || Ok(install(&fab, &folder)?)).await.context("cannot install the app")?;
    }
    Ok(project)
}
