//! Makes a ServerApp's folders, and the command that starts it under a shim.

use std::{
    env,
    ffi::OsString,
    io,
    path::{self, Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use tokio::process::Command;
use umbel_host::{
    THIS_PROGRAM,
    confine::{Boundary, Preload},
    python::{
        flwr::{self, Installation},
        install,
        runner::Runner,
    },
};
use umbel_run_state::{Policy, SharedPath};
use umbel_wire::{
    flower::{Run, fab},
    lineage_paths::LineagePaths,
    umbel::runner::{Workplace, path, workplace::Folder},
};

use super::{
    attempt::AttemptFolders,
    confine,
    files::{AppFiles, Contact, Folders, Trust},
    mirror::{Code, Mirror},
    own_copy::{AppTree, TreeVariables},
    program::Program,
};
use crate::transfer::blocking;

/// How a server or an executor starts every ServerApp.
pub struct StartOptions {
    pub runner: Runner,
    pub installation: Installation,
    /// How long a ServerApp goes on while nobody watches its shim.
    pub orphan_timeout: Duration,
    /// The variables that hold Umbel's own secrets, which no ServerApp inherits.
    pub withheld: Vec<OsString>,
    /// For the ServerApps of accounts that are not admins.
    pub boundary: Boundary,
}

/// What one ServerApp is started from.
pub struct Start<'a> {
    pub state_dir: &'a Path,
    pub run: Run,
    pub fab: Bytes,
    pub program: &'a Program,
    pub server: Contact,
    pub token: &'a str,
    pub workplace: Workplace,
    pub attempt: AttemptFolders,
    /// A folder that exists.
    pub outputs: &'a Path,
    pub log_limit: u64,
    /// Real files that have been edited, each with the content that the run is to see.
    pub restored: Vec<(PathBuf, Bytes)>,
}

impl Start<'_> {
    /// Returns the command of the shim, whose working directory and variables the ServerApp inherits.
    pub async fn prepare(self, options: &StartOptions) -> anyhow::Result<Command> {
        let Self { state_dir, program, attempt, .. } = &self;
        let run = self.run.run_id;
        let files = AppFiles::new(state_dir, run);
        files.create()?;
        let lineage = attempt.attempt.as_ref().map_or(run, |attempt| attempt.lineage);
        let paths = LineagePaths::new(state_dir, lineage);
        let run_dir = paths.lead_to(self.outputs)?;
        let (server, installation) = (self.server.clone(), options.installation);
        let words = program.prepare(&files, server, self.token, installation, attempt)?;

        let mut shim = Command::new(THIS_PROGRAM);
        shim.arg0("umbel").arg("shim").arg(state_dir).arg(run.to_string());
        shim.args([options.orphan_timeout.as_millis().to_string(), self.log_limit.to_string()]);
        shim.arg("--").env("UMBEL_RUN_DIR", &run_dir).env("PATH", program.env().path()?);
        shim.envs(attempt.variables()).envs(program.variables(&self.server));
        options.withheld.iter().for_each(|name| _ = shim.env_remove(name));
        shim.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());

        // Nothing on this host is for another account to see, so a confined ServerApp has no mirror.
        let mirror = if self.workplace.folder() == Folder::Confined {
            let mut boundary = options.boundary.clone();
            boundary.writable.extend([self.outputs, attempt.folder()].map(Path::to_owned));
            if let Trust::Authority(file) = &self.server.trust {
                boundary.readable.push(file.into());
            }
            shim.envs(confine::prepare(boundary, &program.stock, &self.run, &files).await?);
            shim.args(confine::prefix(&files, Preload::Library)?);
            None
        } else {
            self.install().await;
            let mirror = self.make_mirror(&files, paths).await;
            Some(mirror.context("cannot make its working folder")?)
        };
        let working = match self.workplace.folder() {
            Folder::Confined | Folder::Outputs => Some(run_dir.clone()),
            Folder::Inherited | Folder::Mirror => mirror.as_ref().and_then(Mirror::working_dir),
        };
        if let Some(folder) = &working {
            shim.env("PWD", folder).current_dir(folder);
            // Relative entries would lead elsewhere from there.
            if let Some(entries) = env::var_os("PYTHONPATH") {
                let here = env::current_dir()?;
                let entries = env::split_paths(&entries).map(|entry| here.join(entry));
                shim.env("PYTHONPATH", env::join_paths(entries)?);
            }
        }
        let app = mirror.as_ref().and_then(|mirror| mirror.app.clone());
        shim.args(words).envs(app.iter().flat_map(AppTree::variables));
        app.as_ref().map(|app| files.write(&TreeVariables::from(app))).transpose()?;
        let mirror = mirror.and_then(|mirror| mirror.root_and_shared());
        files.write(&AttemptFolders { mirror, ..self.attempt })?;
        files.write(&Folders { working: working.map(Into::into), outputs: run_dir.into(), app })?;
        Ok(shim)
    }

    /// After trouble, the ServerApp tries for itself, and says what is wrong in the run's log.
    async fn install(&self) {
        let (run, fab, release) =
            (self.run.clone(), self.fab.clone(), self.program.env().release());
        let install =
            move || Ok(install::install(&fab, &install::folder(&flwr::home(release)?, &run)?)?);
        if let Err(error) = blocking(install).await {
            tracing::warn!("cannot install the app of run {}: {error:#}", self.run.run_id);
        }
    }

    async fn make_mirror(&self, files: &AppFiles, paths: LineagePaths) -> anyhow::Result<Mirror> {
        let (files, state_dir) = (files.clone(), self.state_dir.to_owned());
        let (fab, restored) = (self.fab.clone(), self.restored.clone());
        let is_workplace = self.workplace.folder() == Folder::Mirror;
        let works_in_real_folder = self.workplace.folder() == Folder::Inherited;
        let campaign = self.workplace.campaign.clone();
        blocking(move || {
            let real = env::current_dir()?;
            let source = match &campaign {
                // The folder may be on another host.
                Some(own) => own.app_folder.as_ref().map(PathBuf::from).filter(|it| it.is_dir()),
                None => Some(real.clone()).filter(|real| holds_code_of(real, &fab)),
            };
            let policy = campaign.map(|campaign| {
                let shared = campaign.shared.iter();
                let shared = shared.map(|name| SharedPath(path(name).into()));
                Policy { shared: shared.collect(), ..Policy::default() }
            });
            let mut mirror = Mirror::of(real, &state_dir, policy.as_ref(), &files)?;
            let bytecode = path::absolute(&files.bytecode)?;
            let code = Code { fab: &fab, source, bytecode: &bytecode, works_in_real_folder };
            mirror.build(&paths.mirror()?, is_workplace, &code)?;
            for (path, content) in &restored {
                mirror.restore(path, content)?;
            }
            files.write(&mirror)?;
            Ok(mirror)
        })
        .await
    }
}

/// A run outside a campaign does not name its folder, so that is known by having the FAB's files.
fn holds_code_of(folder: &Path, fab: &[u8]) -> bool {
    let require = |name: &Path, _: &mut dyn io::Read| match name.starts_with(fab::ADDED_FOLDER) {
        true => Ok(()),
        false => folder.join(name).metadata().map(drop),
    };
    fab::each_file(fab, require).is_ok()
}
