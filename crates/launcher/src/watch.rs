//! Follows one ServerApp from its start, or its adoption, to its end.

use std::{
    env,
    fs::{self, File},
    io,
    net::Ipv4Addr,
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use tokio::{
    net::TcpListener,
    process::{Child, Command},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use umbel_coordinator::Claimed;
use umbel_process::{Exit, Process, Signal};
use umbel_run_state::{Blame, Environment, Outcome, Phase, RunId, RunRecord, Span, State, Time};
use umbel_runtime_api::{Runtime, Scope};
use umbel_wire::fab::Manifest;

use crate::{
    AppEnv, Launcher, RETRY,
    files::{AppFiles, Ending, Launch, Processes, this_boot},
    flwr::{self, ServerAppCommand, output_tail},
    shim::GRACE,
};

/// How long the ServerApp of a completed run may take over its own exit handlers.
const WIND_DOWN: Duration = Duration::from_secs(60);
/// The same, when the server is shutting down.
const HASTY_WIND_DOWN: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
const POLL: Duration = Duration::from_millis(200);
const OUTSIDE_SIGNALS: [Signal; 4] = [Signal::TERM, Signal::KILL, Signal::INT, Signal::HUP];

/// A shim that this server watches.
struct Shim {
    /// Only if this server started it.
    child: Option<Child>,
    process: Option<Process>,
    _watch_lock: File,
}

impl Shim {
    async fn gone(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.wait().await;
        }
        while self.process.is_some_and(Process::is_running) {
            sleep(POLL).await;
        }
    }

    async fn end(&mut self) {
        self.process.iter().for_each(|process| process.signal(Signal::TERM));
        if timeout(GRACE + Duration::from_secs(1), self.gone()).await.is_err() {
            self.process.iter().for_each(|process| process.signal(Signal::KILL));
        }
    }
}

impl Launcher {
    /// Starts the run's ServerApp if it has just been claimed, and adopts it otherwise.
    pub(crate) async fn attend(self: Arc<Self>, run: RunId, claimed: Option<Claimed>) {
        let files = AppFiles::new(&self.options.dir, run);
        if claimed.is_none()
            && files.read::<Processes>().is_none()
            && files.read::<Ending>().is_none()
        {
            let _ = fs::remove_dir_all(&files.dir);
            return self.never_started(run).await;
        }
        let found = match claimed {
            Some(claimed) => tokio::select! {
                started = self.start(&claimed, &files) => {
                    started.map_err(|cause| format!("its ServerApp could not be started: {cause}"))
                }
                // Only the look at the installed flwr takes time, and it starts nothing.
                _ = self.run_ended(run) => Err(String::new()),
                cause = self.shutdown.wait() => { self.interrupt(run, cause).await; Err(String::new()) }
            },
            None => adopt(&files)
                .await
                .map_err(|error| format!("its ServerApp could not be adopted: {error}")),
        };
        match found {
            Ok((shim, listener)) => self.watch(run, &files, shim, listener).await,
            Err(details) => self.conclude(run, Outcome::Failed, details).await,
        }

        // A shim that was killed has left its ServerApp behind.
        if let Some(processes) = local_processes(&files) {
            let _ =
                spawn_blocking(move || umbel_process::end(|| processes.app.tree(), Duration::ZERO))
                    .await;
        }
        // These files make the next server take over, until the outputs and the run's end are stored.
        if self.put_outputs_away(run).await
            && self.coordinator.has_ended(run, Duration::ZERO).await == Ok(true)
        {
            let _ = fs::remove_dir_all(&files.dir);
        }
    }

    /// Keeps trying, unless the server shuts down.
    async fn put_outputs_away(&self, run: RunId) -> bool {
        let Ok(outputs) = self.coordinator.outputs() else { return false };
        let mut pause = RETRY;
        while let Err(error) = outputs.put_away(run).await {
            tracing::error!("cannot store the outputs of run {run}, and will try again: {error}");
            if timeout(pause, self.shutdown.wait()).await.is_ok() {
                return false;
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        true
    }

    async fn never_started(&self, run: RunId) {
        let details = match self.options.is_replica {
            true => "its ServerApp was lost with the replica that had launched it",
            false => "its ServerApp is gone, and the state directory has no record of it",
        };
        self.insist(|state, now| match state.run(run).map(|run| &run.phase) {
            Some(Phase::Starting) => state.unclaim(run, now),
            Some(Phase::Pending) => {}
            _ => state.conclude(run, Outcome::Failed, details.to_owned(), now),
        })
        .await;
    }

    async fn choose_environment(&self, run: &RunRecord) -> Result<AppEnv, String> {
        let fab = self.coordinator.fab(run.app.fab).await.map_err(|fault| fault.message)?;
        let app = Manifest::read(&fab).map_err(|error| error.to_string())?;
        let (env, reason) =
            self.options.app_envs.choose(run.terms.execution.app_env.as_deref(), &app)?;
        let used = Environment { name: env.name.clone(), release: env.version() };
        self.insist(|state, now| {
            state.note_environment(run.id, used.clone(), reason.as_deref(), now)
        })
        .await;
        Ok(env)
    }

    async fn start(
        &self,
        claimed: &Claimed,
        files: &AppFiles,
    ) -> Result<(Shim, Option<TcpListener>), String> {
        let env = self.choose_environment(&claimed.run).await?;
        let program = flwr::program(&env, claimed.run.is_simulation())?;
        let command = {
            let mut known = self.flwr.lock().await;
            let found = ServerAppCommand::find(program.clone(), known.remove(&program)).await?;
            known.entry(program).or_insert(found).clone()
        };
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path =
            env::join_paths([env.bin.clone()].into_iter().chain(env::split_paths(&inherited)))
                .map_err(|error| error.to_string())?;
        let outputs = self.coordinator.outputs().map_err(|fault| fault.message)?;
        let (run, token) = (claimed.run.id, &claimed.token);
        let spawn = || {
            let listener = umbel_transport::bind((Ipv4Addr::LOCALHOST, 0).into())?;
            let address = listener.local_addr()?;
            files.create()?;
            let run_dir = outputs.create(run)?;
            fs::write(files.token(), &token.0)?;
            files.write(&Launch { address, boot: this_boot() })?;
            let watch_lock = files.watch_lock()?;
            watch_lock.lock()?;
            // This path still works after an upgrade has replaced the file.
            let mut shim = Command::new("/proc/self/exe");
            // The ServerApp inherits the shim's working directory and variables.
            if claimed.run.terms.chdir {
                shim.current_dir(&run_dir);
            }
            let child = shim
                .arg0("umbel")
                .arg("shim")
                .arg(&self.options.dir)
                .args([run.to_string(), self.options.orphan_timeout.as_millis().to_string()])
                .arg("--")
                .args(command.words(
                    address,
                    &token.0,
                    &files.token(),
                    self.options.installation.applies_in(&env),
                ))
                .env("UMBEL_RUN_DIR", &run_dir)
                .env("PATH", path)
                .env_remove("UMBEL_S3_SECRET_ACCESS_KEY")
                .process_group(0)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?;
            let process = child.id().and_then(Process::find);
            Ok((Shim { child: Some(child), process, _watch_lock: watch_lock }, Some(listener)))
        };
        spawn().map_err(|error: io::Error| error.to_string())
    }

    async fn watch(
        &self,
        run: RunId,
        files: &AppFiles,
        mut shim: Shim,
        listener: Option<TcpListener>,
    ) {
        let stop = CancellationToken::new();
        let _closes_listener = stop.clone().drop_guard();
        if let Some(listener) = listener {
            let runtime = Runtime {
                coordinator: self.coordinator.clone(),
                scope: Scope::Private {
                    run,
                    port: listener.local_addr().map_or(0, |address| address.port()),
                },
            };
            tokio::spawn(umbel_transport::serve(listener, runtime.router(), stop));
        }

        let outcome = tokio::select! {
                    biased;
                    () = shim.gone() => {
                        return match verdict(files) {
        Ok(details) => self.conclude(run, Outcome::Completed, details).await,
        Err((blame, details)) => self.fail(run, blame, details).await,
        };
                    }
                    outcome = self.run_ended(run) => outcome,
                    cause = self.shutdown.wait() => {
                        tokio::join!(self.interrupt(run, cause), shim.end());
                        return;
                    }
                };
        if outcome == Some(Outcome::Completed) {
            tokio::select! {
                _ = timeout(WIND_DOWN, shim.gone()) => {}
                () = async { self.shutdown.wait().await; sleep(HASTY_WIND_DOWN).await } => {}
            }
        }
        shim.end().await;
    }

    /// How the run ended, unless it has left memory since.
    async fn run_ended(&self, run: RunId) -> Option<Outcome> {
        loop {
            match self.coordinator.has_ended(run, Duration::from_hours(1)).await {
                Ok(true) => return self.coordinator.run(run).await.ok()?.record.outcome(),
                Ok(false) => {}
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    async fn conclude(&self, run: RunId, outcome: Outcome, details: String) {
        self.insist(|state, now| state.conclude(run, outcome, details.clone(), now)).await;
    }

    async fn fail(&self, run: RunId, blame: Blame, details: String) {
        self.insist(|state, now| state.blame(run, blame, details.clone(), now)).await;
    }

    async fn interrupt(&self, run: RunId, cause: &str) {
        let details = format!("interrupted: the server was shut down ({cause})");
        self.fail(run, Blame::Interruption, details).await;
    }

    /// Repeats a transition until it is stored, or the server shuts down.
    async fn insist(&self, transition: impl Fn(&mut State, Time)) {
        let attempt = || {
            self.coordinator.transact(|state, now| {
                transition(state, now);
                Ok(())
            })
        };
        while attempt().await.is_err() && !self.shutdown.initialized() {
            sleep(RETRY).await;
        }
    }
}

/// The shim and its ServerApp, if they were started on this host since it last booted.
fn local_processes(files: &AppFiles) -> Option<Processes> {
    files.read::<Launch>().filter(|launch| launch.boot == this_boot())?;
    files.read()
}

async fn adopt(files: &AppFiles) -> io::Result<(Shim, Option<TcpListener>)> {
    let process =
        local_processes(files).map(|processes| processes.shim).filter(|shim| shim.is_running());
    let watch_lock = files.watch_lock()?;
    let mut listener = None;
    if let (Some(_), Some(Launch { address, .. })) = (process, files.read()) {
        // The shim takes the lock only to see whether it is free.
        watch_lock.lock()?;
        // An outgoing connection of some other program may have the port for a moment.
        for _ in 0..50 {
            listener = umbel_transport::bind(address).ok();
            if listener.is_some() {
                break;
            }
            sleep(POLL).await;
        }
        if listener.is_none() {
            let cause =
                |error| io::Error::other(format!("cannot listen on {address} again: {error}"));
            listener = Some(umbel_transport::bind(address).map_err(cause)?);
        }
    }
    Ok((Shim { child: None, process, _watch_lock: watch_lock }, listener))
}

/// What the end of the shim means for a run that has not ended.
fn verdict(files: &AppFiles) -> Result<String, (Blame, String)> {
    let tail = output_tail(&files.output);
    let ending = files.read();
    let blame = match &ending {
        // These come from outside: an operator, the batch system, or the kernel out of memory.
        Some(Ending::Exited(Exit::Signal(signal)))
            if OUTSIDE_SIGNALS.map(Signal::as_raw).contains(signal) =>
        {
            Blame::Infrastructure
        }
        Some(Ending::Exited(_)) if !flwr::was_signalled(&files.output) => Blame::App,
        _ => Blame::Infrastructure,
    };
    let details = match ending {
        Some(Ending::Exited(Exit::Status(0))) if flwr::completed_unheard(&files.output) => {
            return Ok(format!("its ServerApp finished while the server was away{tail}"));
        }
        Some(Ending::Exited(exit @ Exit::Status(0))) => {
            format!("the ServerApp {exit} before the end of its work{tail}")
        }
        Some(Ending::Exited(exit)) => format!("the ServerApp {exit}{tail}"),
        Some(Ending::NotStarted(cause)) => format!("its ServerApp could not be started: {cause}"),
        Some(Ending::Orphaned { seconds }) => {
            let absence = Span(Duration::from_secs(seconds));
            format!(
                "its ServerApp was ended because the server stayed away for {absence} (--orphan-timeout)"
            )
        }
        None => format!(
            "the ServerApp's shim was killed, or its host went down, and no exit status was left{tail}"
        ),
    };
    Err((blame, details))
}
