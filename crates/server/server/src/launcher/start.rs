//! Starts a ServerApp under a shim, or finds one that an earlier server started.

use std::{
    env,
    ffi::OsString,
    fs::{
        File, {self},
    },
    io,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use tokio::{
    net::TcpListener,
    process::{Child, Command},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use umbel_coordinator::Claimed;
use umbel_host::{
    Process, Signal,
    app::{
        files::{AppFiles, Launch, Processes, this_boot},
        shim::GRACE,
    },
    python::{
        environments::AppEnv,
        flwr::{
            ServerAppFlags, {self},
        },
        runner,
    },
};
use umbel_run_state::{Environment, Policy, RunRecord, WorkingFolder};
use umbel_wire::flower::fab::Manifest;

use crate::launcher::{
    Launcher,
    config_files::{
        EditedFile, {self},
    },
    install::install,
    mirror::Mirror,
};

const POLL: Duration = Duration::from_millis(200);
/// This path still works after an upgrade has replaced the file.
const THIS_PROGRAM: &str = "/proc/self/exe";

/// A shim that this server watches.
pub(crate) struct Shim {
    /// Only if this server started it.
    child: Option<Child>,
    pub process: Option<Process>,
    _watch_lock: File,
}

impl Shim {
    pub async fn gone(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.wait().await;
        }
        while self.process.is_some_and(Process::is_running) {
            sleep(POLL).await;
        }
    }

    pub async fn end(&mut self) {
        self.process.iter().for_each(|process| process.signal(Signal::TERM));
        if timeout(GRACE + Duration::from_secs(1), self.gone()).await.is_err() {
            self.process.iter().for_each(|process| process.signal(Signal::KILL));
        }
    }
}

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
    ) -> io::Result<Option<PathBuf>> {
        // Nothing on the server's host is for another account to see.
        if run.options.confined {
            return Ok(Some(outputs.to_owned()));
        }
        let edited = self.edited_config_files(run).await?;
        if !edited.is_empty() {
            let warning = config_files::warning(&edited);
            self.insist(|| self.coordinator.annotate(run.id, &[], Some(&warning))).await;
        }
        match run.options.working_folder {
            WorkingFolder::Outputs => Ok(Some(outputs.to_owned())),
            WorkingFolder::Server if run.options.campaign.is_none() => Ok(None),
            WorkingFolder::Server | WorkingFolder::Mirror => {
                self.make_mirror(run, files, edited).await.map_err(|error| {
                    io::Error::other(format!("cannot make its working folder: {error}"))
                })
            }
        }
    }

    /// Returns the working folder, which has the stored copies of the edited files.
    async fn make_mirror(
        &self,
        run: &RunRecord,
        files: &AppFiles,
        edited: Vec<EditedFile>,
    ) -> io::Result<Option<PathBuf>> {
        let policy = self.coordinator.read(|state, _| {
            Some(state.campaigns().named(run.options.campaign.as_ref()?).ok()?.policy.clone())
        });
        let policy: Policy = policy.await.map_err(io::Error::other)?.unwrap_or_default();
        let (files, state_dir) = (files.clone(), self.options.dir.clone());
        let is_mirrored = run.options.working_folder == WorkingFolder::Mirror;
        spawn_blocking(move || {
            let mut mirror = Mirror::of(env::current_dir()?, &state_dir, &policy, &files)?;
            if is_mirrored {
                mirror.build(&files.work)?;
            }
            for file in &edited {
                mirror.restore(&file.path, &file.stored)?;
            }
            files.write(&mirror).map(|()| mirror.working_dir())
        })
        .await?
    }

    pub(crate) async fn start(
        &self,
        Claimed { run, token }: &Claimed,
        files: &AppFiles,
    ) -> Result<(Shim, Option<TcpListener>), String> {
        let env = self.choose_environment(run).await?;
        let release = env.release();
        // A confined ServerApp has a home of its own.
        if !run.options.confined {
            let fab = self.coordinator.fab(run.app.fab).await.map_err(|fault| fault.message)?;
            let app = run.app.clone();
            // flwr then tries for itself, and says what is wrong in the run's log.
            if let Ok(Err(error)) = spawn_blocking(move || install(&app, &fab, release)).await {
                tracing::warn!("cannot install the app of run {}: {error}", run.id);
            }
        }
        let program = flwr::program(&env, run.is_simulation())?;
        let flags = ServerAppFlags::of(&program, release).await?;
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path =
            env::join_paths([env.bin.clone()].into_iter().chain(env::split_paths(&inherited)))
                .map_err(|error| error.to_string())?;
        let outputs = self.coordinator.outputs().map_err(|fault| fault.message)?;
        let log_limit = self.coordinator.read(|state, _| state.settings().limits.log_bytes);
        let log_limit = log_limit.await.map_err(|fault| fault.message)?;
        let spawn = async {
            let listener = umbel_net::bind((Ipv4Addr::LOCALHOST, 0).into())?;
            let address = listener.local_addr()?;
            files.create()?;
            let run_dir = outputs.create(run.id)?;
            fs::write(files.token(), &token.0)?;

            // The ServerApp inherits the shim's working directory and variables.
            let mut shim = Command::new(THIS_PROGRAM);
            if let Some(folder) = self.prepare_folder(run, files, &run_dir).await? {
                shim.env("PWD", &folder).current_dir(folder);
                // Relative entries would lead elsewhere from there.
                if let Some(entries) = env::var_os("PYTHONPATH") {
                    let here = env::current_dir()?;
                    let entries = env::split_paths(&entries).map(|entry| here.join(entry));
                    shim.env("PYTHONPATH", env::join_paths(entries).map_err(io::Error::other)?);
                }
            }
            self.options.withheld.iter().for_each(|name| _ = shim.env_remove(name));
            let target = [self.options.dir.clone().into(), OsString::from(run.id.to_string())];
            shim.arg0("umbel").arg("shim").args(&target);
            shim.args([self.options.orphan_timeout.as_millis().to_string(), log_limit.to_string()]);
            shim.arg("--");
            if run.options.confined {
                shim.envs(self.options.boundary.prepare(&program, files, &run_dir).await?);
                shim.args([THIS_PROGRAM, "confine"]).args(&target).arg("--");
            }
            let runner = runner::prepare(&program, files)?;
            if runner.is_empty() {
                let remark = [format!(
                    "{} is a wrapper, so Umbel cannot record the app's own figures",
                    program.display()
                )];
                self.insist(|| self.coordinator.annotate(run.id, &remark, None)).await;
            } else {
                self.insist(|| self.coordinator.expect_reports(run.id)).await;
            }
            shim.args(runner).arg(&program);
            shim.args(flags.words(address, &token.0, &files.token(), self.options.installation));

            files.write(&Launch { address, boot: this_boot() })?;
            let watch_lock = files.watch_lock()?;
            watch_lock.lock()?;
            let child = shim
                .env("UMBEL_RUN_DIR", &run_dir)
                .env("PATH", path)
                .process_group(0)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?;
            let process = child.id().and_then(Process::find);
            Ok((Shim { child: Some(child), process, _watch_lock: watch_lock }, Some(listener)))
        };
        spawn.await.map_err(|error: io::Error| error.to_string())
    }
}

/// The shim and its ServerApp, if they were started on this host since it last booted.
pub(crate) fn local_processes(files: &AppFiles) -> Option<Processes> {
    files.read::<Launch>().filter(|launch| launch.boot == this_boot())?;
    files.read()
}

pub(crate) async fn adopt(files: &AppFiles) -> io::Result<(Shim, Option<TcpListener>)> {
    let process =
        local_processes(files).map(|processes| processes.shim).filter(|shim| shim.is_running());
    let watch_lock = files.watch_lock()?;
    let mut listener = None;
    if let (Some(_), Some(Launch { address, .. })) = (process, files.read()) {
        // The shim takes the lock only to see whether it is free.
        watch_lock.lock()?;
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
    Ok((Shim { child: None, process, _watch_lock: watch_lock }, listener))
}
