//! Starts a ServerApp under a shim, or finds one that an earlier server started.

use std::{
    env, io,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{net::TcpListener, task::spawn_blocking, time::sleep};
use umbel_coordinator::Claimed;
use umbel_host::python::{environments::AppEnv, flwr, install};
use umbel_host::this_boot;
use umbel_run_state::{Environment, RunRecord, WorkingFolder};
use umbel_runner::attend::{
    attempt::AttemptFolders,
    confine,
    files::{AppFiles, Contact, Folders, Launch, Processes, Trust},
    mirror::{Code, Mirror},
    own_copy::AppTree,
    program::Program,
    shim_handle::{Shim, ShimOptions},
};
use umbel_wire::{
    flower::fab::{self, Manifest},
    lineage_paths::LineagePaths,
};

use crate::launcher::{
    Launcher,
    used_files::{StoredFile, edited_names},
};

const POLL: Duration = Duration::from_millis(200);

impl Launcher {
    async fn choose_environment(&self, run: &RunRecord) -> Result<AppEnv, String> {
        let fab = self.coordinator.fab(run.app.fab).await.map_err(|fault| fault.message)?;
        let app = Manifest::read(&fab).map_err(|error| error.to_string())?;
        let (env, reason) =
            self.options.app_envs.choose(run.options.execution.app_env.as_deref(), &app)?;
        let used = Environment { name: env.name.clone(), release: env.version() };
        self.insist(|| self.coordinator.note_environment(run.id, &used, reason.as_deref())).await;
        Ok(env)
    }

    /// Where the ServerApp works, unless that is the server's own working directory.
    async fn prepare_folder(
        &self,
        run: &RunRecord,
        files: &AppFiles,
        outputs: &Path,
        stored: &[StoredFile],
    ) -> io::Result<Option<PathBuf>> {
        // Nothing on the server's host is for another account to see.
        if run.options.confined {
            return Ok(Some(outputs.to_owned()));
        }
        let mirrored = self.make_mirror(run, files, stored).await.map_err(|error| {
            io::Error::other(format!("cannot make its working folder: {error}"))
        })?;
        Ok(match run.options.working_folder {
            WorkingFolder::Outputs => Some(outputs.to_owned()),
            WorkingFolder::Server | WorkingFolder::Mirror => mirrored,
        })
    }

    /// Returns the working folder if that is in the mirror, which has the stored copies of the edited files.
    async fn make_mirror(
        &self,
        run: &RunRecord,
        files: &AppFiles,
        stored: &[StoredFile],
    ) -> io::Result<Option<PathBuf>> {
        let campaign = self.coordinator.read(|state, _| {
            let campaign = state.campaigns().named(run.options.campaign.as_ref()?).ok()?;
            Some((campaign.policy.clone(), campaign.source.app_folder.clone()))
        });
        let (policy, app_folder) = campaign.await.map_err(io::Error::other)?.unzip();
        let fab = self.coordinator.fab(run.app.fab).await.map_err(io::Error::other)?;
        let (files, state_dir) = (files.clone(), self.options.dir.clone());
        let is_workplace = run.options.working_folder == WorkingFolder::Mirror;
        let paths = self.paths_of(run);
        let edited: Vec<_> = stored.iter().filter(|file| file.is_edited).cloned().collect();
        spawn_blocking(move || {
            let real = env::current_dir()?;
            let source = match app_folder {
                // The folder may be on another host.
                Some(folder) => folder.map(PathBuf::from).filter(|folder| folder.is_dir()),
                None => Some(real.clone()).filter(|real| holds_code_of(real, &fab)),
            };
            let mut mirror = Mirror::of(real, &state_dir, policy.as_ref(), &files)?;
            let bytecode = std::path::absolute(&files.bytecode)?;
            let code = Code { fab: &fab, source, bytecode: &bytecode };
            mirror.build(&paths.mirror()?, is_workplace, &code)?;
            for file in &edited {
                mirror.restore(&file.path, &file.stored)?;
            }
            files.write(&mirror).map(|()| mirror.working_dir())
        })
        .await?
    }

    fn paths_of(&self, run: &RunRecord) -> LineagePaths {
        let lineage = run.options.attempt.as_ref().map_or(run.id, |attempt| attempt.lineage);
        LineagePaths::new(&self.options.dir, lineage.0)
    }

    pub(crate) async fn start(
        &self,
        Claimed { run, token }: &Claimed,
        files: &AppFiles,
    ) -> Result<(Shim, Option<TcpListener>), String> {
        self.fetch_checkpoints(run).await?;
        let env = self.choose_environment(run).await?;
        // A confined ServerApp has a home of its own.
        if !run.options.confined {
            let fab = self.coordinator.fab(run.app.fab).await.map_err(|fault| fault.message)?;
            let (app, release) = (umbel_messages::run(run, String::new()), env.release());
            let install =
                move || install::install(&fab, &install::folder(&flwr::home(release)?, &app)?);
            // The ServerApp then tries for itself, and says what is wrong in the run's log.
            if let Ok(Err(error)) = spawn_blocking(install).await {
                tracing::warn!("cannot install the app of run {}: {error}", run.id);
            }
        }
        let brings_nodes = self.coordinator.read(|state, _| run.brings_its_nodes(state.settings()));
        let brings_nodes = brings_nodes.await.map_err(|fault| fault.message)?;
        let simulation = run.options.execution.simulation.as_ref().filter(|_| brings_nodes);
        let plan = simulation.map(umbel_messages::simulation_plan);
        let program = Program::choose(env, self.options.runner, plan).await?;
        let remark = [program.remark.clone()];
        self.insist(|| self.coordinator.annotate(run.id, &remark, None)).await;
        if program.has_reports() {
            self.insist(|| self.coordinator.expect_reports(run.id)).await;
        }

        let outputs = self.coordinator.outputs().map_err(|fault| fault.message)?;
        let log_limit = self.coordinator.read(|state, _| state.settings().limits.log_bytes);
        let log_limit = log_limit.await.map_err(|fault| fault.message)?;
        let spawn = async {
            let listener = umbel_net::bind((Ipv4Addr::LOCALHOST, 0).into())?;
            let address = listener.local_addr()?;
            files.create()?;
            let outputs = outputs.create(run.id)?;
            let run_dir = self.paths_of(run).lead_to(&outputs)?;
            let server = Contact { address: address.to_string(), trust: Trust::Plaintext };
            let attempt = self.make_attempt_folders(run, files)?;
            let variables = program.variables(&server);
            let words =
                program.prepare(files, server, &token.0, self.options.installation, &attempt)?;
            let options = ShimOptions {
                state_dir: &self.options.dir,
                run: run.id.0,
                orphan_timeout: self.options.orphan_timeout,
                log_limit,
                env: program.env(),
                outputs: &run_dir,
                attempt: &attempt,
            };
            let mut shim = options.command()?;
            shim.envs(variables);
            let stored = self.stored_files(run).await?;
            let remark = edited_names(&stored).map(|names| {
                format!("{names} changed after its first use; the run gets the stored copy")
            });
            self.insist(|| self.coordinator.annotate(run.id, remark.as_slice(), None)).await;
            self.check_inputs(run).await?;
            let working = self.prepare_folder(run, files, &run_dir, &stored).await?;
            if let Some(folder) = &working {
                shim.env("PWD", folder).current_dir(folder);
                // Relative entries would lead elsewhere from there.
                if let Some(entries) = env::var_os("PYTHONPATH") {
                    let here = env::current_dir()?;
                    let entries = env::split_paths(&entries).map(|entry| here.join(entry));
                    shim.env("PYTHONPATH", env::join_paths(entries).map_err(io::Error::other)?);
                }
            }
            self.options.withheld.iter().for_each(|name| _ = shim.env_remove(name));
            if run.options.confined {
                let own = (&*outputs, attempt.folder());
                shim.envs(
                    confine::prepare(&self.options.boundary, &program.stock, files, own).await?,
                );
                shim.args(confine::prefix(&self.options.dir, run.id.0));
            }
            shim.args(words);
            let mirror = files.read::<Mirror>();
            self.write_scope(run, files, &stored, (program.env(), mirror.as_ref())).await?;
            let app = mirror.as_ref().and_then(|mirror| mirror.app.clone());
            shim.envs(app.iter().flat_map(AppTree::variables));
            let mirror = mirror.and_then(|mirror| mirror.root_and_shared());
            files.write(&AttemptFolders { mirror, ..attempt })?;
            let working = working.map(Into::into);
            files.write(&Folders { working, outputs: run_dir.into(), app })?;
            files.write(&Launch { address, boot: this_boot() })?;
            Ok((Shim::start(shim, files)?, Some(listener)))
        };
        spawn.await.map_err(|error: io::Error| error.to_string())
    }
}

/// A run outside a campaign does not name its folder, so that is known by having the FAB's files.
fn holds_code_of(folder: &Path, fab: &[u8]) -> bool {
    let require = |name: &Path, _: &mut dyn io::Read| folder.join(name).metadata().map(drop);
    fab::each_file(fab, require).is_ok()
}

/// The shim and its ServerApp, if they were started on this host since it last booted.
pub(crate) fn local_processes(files: &AppFiles) -> Option<Processes> {
    files.read::<Launch>().filter(|launch| launch.boot == this_boot())?;
    files.read()
}

pub(crate) async fn adopt(files: &AppFiles) -> io::Result<(Shim, Option<TcpListener>)> {
    let process =
        local_processes(files).map(|processes| processes.shim).filter(|shim| shim.is_running());
    let shim = Shim::adopt(process, files)?;
    let mut listener = None;
    if let (Some(_), Some(Launch { address, .. })) = (process, files.read()) {
        // An outgoing connection of some other program may have the port for a moment.
        for _ in 0..50 {
            listener = umbel_net::bind(address).ok();
            if listener.is_some() {
                break;
            }
            sleep(POLL).await;
        }
        if listener.is_none() {
            let cause =
                |error| io::Error::other(format!("cannot listen on {address} again: {error}"));
            listener = Some(umbel_net::bind(address).map_err(cause)?);
        }
    }
    Ok((shim, listener))
}
