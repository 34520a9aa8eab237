//! The choice between Umbel's runner and Flower's own program for a ServerApp.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    path::PathBuf,
};

use bytes::Bytes;
use umbel_host::python::{
    environments::{AppEnv, SERVER_APP},
    flwr::{self, Installation, python_of},
    runner::{self, Runner},
};
use umbel_wire::{
    flower::{
        Run,
        releases::{self, Release},
    },
    umbel::runner::SimulationPlan,
};

use super::{
    attempt::AttemptFolders,
    files::{AppFiles, Contact, Native},
    forked::Forkable,
    stock_flags::ServerAppFlags,
};
use crate::frames::Project;

pub struct Program {
    env: AppEnv,
    /// Flower's own program for this kind of run, whether or not that is what starts.
    pub stock: PathBuf,
    kind: Kind,
    /// Names the choice, for the run's log.
    pub remark: String,
    /// Under `--debug`, those that come before the runner's own.
    pub python_arguments: Option<Vec<String>>,
}

enum Kind {
    Native,
    /// The same, with a pool of workers.
    Simulation,
    /// A script, which starts simulations on such a pool. It has the interpreter.
    Script(PathBuf),
    /// Flower's program, behind the runner's hooks.
    Hooked(ServerAppFlags),
    /// A wrapper around Flower's program, which is run as it is.
    Wrapper(ServerAppFlags),
}

impl Program {
    /// `simulation` is given for a run that brings its own nodes.
    pub async fn choose(
        env: AppEnv,
        asked: Runner,
        simulation: Option<SimulationPlan>,
    ) -> Result<Self, String> {
        if simulation.is_some_and(|plan| plan.is_for_script) {
            let kind = Kind::Script(runner::script_interpreter(&env).await?);
            let remark = "the script's simulations use Umbel's workers".to_owned();
            return Ok(Self::new(env.bin.join(SERVER_APP), env, kind, remark));
        }
        let obstacle = match asked {
            _ if simulation.is_some_and(|plan| plan.is_for_ray) => {
                Some("it is a simulation in Flower's engine".to_owned())
            }
            Runner::Stock => None,
            Runner::Fresh | Runner::Warm => match runner::interpreter(&env).await {
                Ok(_) => {
                    let remark = format!("runner: {asked}, so Umbel calls the ServerApp itself");
                    let kind = simulation.map_or(Kind::Native, |_| Kind::Simulation);
                    return Ok(Self::new(env.bin.join(SERVER_APP), env, kind, remark));
                }
                Err(obstacle) => Some(obstacle),
            },
        };
        // The run's record names its engine, so no other may stand in.
        if simulation.is_some_and(|plan| !plan.is_for_ray) {
            let cause = obstacle.unwrap_or("--runner is stock".to_owned());
            return Err(format!(
                "there can be no virtual nodes, because {cause}; try --engine ray"
            ));
        }
        let stock = match simulation {
            Some(_) => flwr::simulation_program(&env)?,
            None => env.bin.join(SERVER_APP),
        };
        if env.release().is_some_and(|release| release < Release::oldest()) {
            let other = format!(
                "the runner takes {} too, without --runner stock",
                Release::OLDEST_ON_RUNNER
            );
            return Err(format!("{}; {}", releases::too_old("flwr"), obstacle.unwrap_or(other)));
        }
        let flags = ServerAppFlags::of(&stock, env.release()).await?;
        let (kind, why) = match runner::is_entry_point(&stock)? {
            true => (Kind::Hooked(flags), obstacle.unwrap_or("that was asked for".to_owned())),
            false => {
                let wrapper = stock.display();
                let why =
                    format!("{wrapper} is a wrapper, so Umbel cannot record the app's own figures");
                (Kind::Wrapper(flags), why)
            }
        };
        Ok(Self::new(stock, env, kind, format!("runner: stock, because {why}")))
    }

    fn new(stock: PathBuf, env: AppEnv, kind: Kind, remark: String) -> Self {
        Self { env, stock, kind, remark, python_arguments: None }
    }

    /// Refuses a run with a seed, unless Umbel calls its app.
    pub fn fit_for(self, seed: Option<u32>) -> Result<Self, String> {
        match self.kind {
            Kind::Hooked(_) | Kind::Wrapper(_) if seed.is_some() => Err(format!(
                "only Umbel's own runner can seed an app ({}); give the app a key for its seed instead",
                self.remark
            )),
            _ => Ok(self),
        }
    }

    fn python(&self) -> PathBuf {
        if let Kind::Script(python) = &self.kind { python.clone() } else { python_of(&self.stock) }
    }

    pub fn env(&self) -> &AppEnv {
        &self.env
    }

    /// `None` unless the runner calls the app.
    pub fn forkable(&self, run: &Run, fab: &Bytes, installation: Installation) -> Option<Forkable> {
        let (python, env) = (self.python(), self.env.clone());
        let home = flwr::home(env.release()).ok()?;
        let project = Project::new(&home, run, self.installs_dependencies(installation)).ok()?;
        let is_native = matches!(self.kind, Kind::Native | Kind::Simulation | Kind::Script(_));
        is_native.then_some(Forkable { python, env, project, fab: fab.clone() })
    }

    fn installs_dependencies(&self, installation: Installation) -> bool {
        let stock = self.env.release().unwrap_or(Release::newest_known()).facts();
        installation.applies(stock.installs_dependencies) && !matches!(self.kind, Kind::Script(_))
    }

    /// Whether the app's own figures will be recorded.
    pub fn has_reports(&self) -> bool {
        !matches!(self.kind, Kind::Wrapper(_))
    }

    /// Those that Flower's own program needs to reach the server directly, as Umbel does.
    pub fn variables(&self, server: &Contact) -> Vec<(&'static str, String)> {
        match self.kind {
            Kind::Native | Kind::Simulation | Kind::Script(_) => Vec::new(),
            Kind::Hooked(_) | Kind::Wrapper(_) => {
                umbel_host::no_proxy::variables(&[&server.address]).into()
            }
        }
    }

    /// Writes the files that the program needs, and returns its command line.
    pub fn prepare(
        &self,
        files: &AppFiles,
        server: Contact,
        token: &str,
        installation: Installation,
        attempt: &AttemptFolders,
    ) -> io::Result<Vec<OsString>> {
        attempt.clear_for_starting_over()?;
        fs::write(files.token(), token)?;
        let mut words = Vec::new();
        if self.has_reports() {
            runner::write_sources(&files.runner())?;
            // Without this, the run only compiles them for itself.
            let _ = runner::share_bytecode(&files.runner(), &files.bytecode);
            // A confined ServerApp may write to these two files, and cannot create any beside them.
            File::create(files.reports())?;
            File::create(files.signals())?;
            words.extend([self.python().into(), "-u".into()]);
            words.extend(self.python_arguments.iter().flatten().map(Into::into));
            // A profiler takes a file, and no folder.
            words.push(files.runner().join("__main__.py").into());
        }
        match &self.kind {
            Kind::Native | Kind::Simulation | Kind::Script(_) => {
                let installs_dependencies = self.installs_dependencies(installation);
                let flwr_release = self.env.version();
                let is_simulation = !matches!(self.kind, Kind::Native);
                files.write(&Native {
                    server,
                    flwr_release,
                    installs_dependencies,
                    is_simulation,
                })?;
                words.push("server.server_app".into());
            }
            Kind::Hooked(flags) | Kind::Wrapper(flags) => {
                words.extend(self.has_reports().then(|| "server.stock".into()));
                words.push(self.stock.clone().into());
                words.extend(flags.words(&server, token, &files.token(), installation));
            }
        }
        Ok(words)
    }
}
