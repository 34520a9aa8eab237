//! `umbel run`.

use std::{num::NonZeroU32, path::PathBuf};

use umbel_campaign::script::literal;
use umbel_client::{
    Status, Target,
    job::LocalRun,
    run::NewRun,
    run_config::Overrides,
    simulation::{Defaults, Federation},
    usage,
};
use umbel_host::python::runner::Runner;
use umbel_run_state::{Engine, Execution, Simulation};
use umbel_wire::flower::fab::Script;

use super::waiting::Waiting;
use crate::{placement::PlacementFlags, runner_flag, simulation_flags::SimulationFlags};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("own-nodes"))]
pub struct Args {
    /// A Flower app folder, a .fab file, or a Python script that starts a simulation
    #[arg(default_value = ".")]
    app: PathBuf,
    /// Run this module as a script, as `python -m` does
    #[arg(short, long, value_name = "MODULE", conflicts_with = "app")]
    module: Option<String>,
    /// The arguments of the script
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
    /// Seed the generators of the ServerApp, and of the nodes that this command starts or simulates
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// Simulate in one process, for a debugger or a profiler. Python gets the words after `=` first, as
    /// in --debug='-m cProfile -o run.prof'
    #[arg(long, value_name = "WORDS", num_args = 0..=1, require_equals = true, default_missing_value = "", allow_hyphen_values = true, conflicts_with_all = ["local", "server", "runner", "engine"])]
    debug: Option<String>,
    /// Overrides such as 'rounds=3 name="a"', or a TOML file; may be repeated
    #[arg(long, short = 'c', value_name = "PAIRS|FILE")]
    run_config: Vec<String>,
    /// Take no checkpoints, so that the run cannot be resumed
    #[arg(long)]
    no_resume: bool,
    /// Sign the app with this SSH key, for sites that list it among their signers. Give the public
    /// key if the private one is in an agent
    #[arg(long, value_name = "KEY")]
    sign: Option<PathBuf>,
    /// Start a server and N nodes for this run alone, with their state in DIR/local; implies --wait
    #[arg(long, group = "own-nodes", value_name = "N", conflicts_with = "server", value_parser = clap::value_parser!(u16).range(1..))]
    local: Option<u16>,
    /// What calls the app under --local [default: fresh], or under --simulate [default: warm]
    #[arg(long, requires = "own-nodes", value_parser = runner_flag::parser())]
    runner: Option<Runner>,
    /// Simulate N nodes, or as many as Flower's settings say. If no server is running, this
    /// starts one for the run, and implies --wait
    #[arg(long, group = "own-nodes", value_name = "N")]
    simulate: Option<Option<NonZeroU32>>,
    #[command(flatten)]
    simulation: SimulationFlags,

    /// Which of the server's environments to start the ServerApp in [default: by the app's flwr requirement]
    #[arg(long, value_name = "NAME")]
    app_env: Option<String>,

    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    placement: PlacementFlags,
    #[command(flatten)]
    target: Target,
}

impl Args {
    fn script(&self) -> anyhow::Result<Option<Script>> {
        let is_script = self.app.extension().is_some_and(|end| end == "py") && !self.app.is_dir();
        let path = is_script.then(|| self.app.display().to_string());
        if path.is_none() && self.module.is_none() {
            let text = "arguments after -- are for a script; an app takes --run-config";
            return if self.arguments.is_empty() { Ok(None) } else { Err(usage(text)) };
        }
        if self.local.is_some() || self.target.server.is_some() {
            return Err(usage(
                "a script simulates on this host, and takes neither --local nor --server",
            ));
        }
        let args = self.arguments.iter().map(|argument| literal(argument)).collect();
        Ok(Some(Script { path, module: self.module.clone(), args, folder: None }))
    }
}

pub async fn run(mut args: Args) -> anyhow::Result<Status> {
    let script = args.script()?;
    let debug = args.debug.as_deref().map(shlex::split);
    let debug =
        debug.map(|words| words.ok_or_else(|| usage("--debug has an open quote"))).transpose()?;
    if script.is_some() || debug.is_some() {
        args.simulate.get_or_insert(None);
    }
    if script.is_some() {
        args.app = ".".into();
    }
    let config = Overrides::parse(&args.run_config).map_err(usage)?;
    let mut placement = args.placement.placement();
    let defaults =
        args.simulate.map(|_| Defaults::find(&args.app, args.placement.federation.as_deref()));
    let defaults = defaults.transpose()?;
    if let Some(Defaults { federation: Federation::Flowers(_), .. }) = defaults {
        placement.federation = None;
    }
    let simulation = args.simulate.zip(defaults.as_ref()).map(|(num_supernodes, defaults)| {
        let (script, engine) =
            (script.as_ref().map(|_| true), debug.as_ref().map(|_| Engine::Umbel));
        let given = Simulation { num_supernodes, script, engine, ..Simulation::default() };
        args.simulation.settings(given, args.runner, defaults)
    });
    let simulation = simulation.transpose()?;
    match (&simulation, args.local) {
        (Some(_), _) => {}
        (None, Some(_)) => args.simulation.require_only_gpus()?,
        (None, None) => args.simulation.require_none()?,
    }
    // A missing server is told before the build, which takes a while.
    let own_server = |nodes| LocalRun::new(nodes, args.simulation.node_gpus(), args.runner);
    let local = match args.local {
        Some(count) => Some(own_server(Some(count))?),
        None if script.is_some() => Some(own_server(None)?.for_script()),
        None if debug.is_some() => Some(own_server(None)?),
        None => match args.target.connect().await {
            Err(error) if simulation.is_some() && args.target.may_read_instead(&error) => {
                defaults.iter().try_for_each(Defaults::require_flowers)?;
                Some(own_server(None)?)
            }
            connected => connected.map(|_| None)?,
        },
    };
    // Its nodes' states are in its own process, where no checkpoint has them.
    let no_resume = args.no_resume || debug.is_some();
    let execution = Execution {
        app_env: args.app_env,
        simulation,
        seed: args.seed,
        debug,
        ..Execution::default()
    };
    let run = NewRun {
        app: &args.app,
        config,
        placement,
        execution,
        no_resume,
        script,
        signing_key: args.sign.as_deref(),
    };
    let submission = run.prepare(&args.target.dir).await?;
    let target = match local {
        Some(_) => args.target.at(args.target.new_local_dir()?),
        None => args.target,
    };
    args.waiting.submit(&target, local, submission).await
}
