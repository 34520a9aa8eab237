//! `umbel run`.

use std::{num::NonZeroU32, path::PathBuf};

use umbel_host::python::runner::Runner;
use umbel_messages::ToProto;
use umbel_run_state::{Execution, Simulation};
use umbel_wire::umbel::SubmitRunRequest;

use super::{
    build,
    local_run::{LocalRun, Waiting},
    run_config,
};
use crate::{
    checkout,
    client::{Target, answer},
    exit::Status,
    placement::PlacementFlags,
    runner_flag,
    simulation_flags::{Defaults, Federation, SimulationFlags},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("own-nodes"))]
pub struct Args {
    /// A Flower app folder, or a .fab file
    #[arg(default_value = ".")]
    app: PathBuf,
    /// Overrides such as 'rounds=3 name="a"', or a TOML file; may be repeated
    #[arg(long, short = 'c', value_name = "PAIRS|FILE")]
    run_config: Vec<String>,
    /// Take no checkpoints, so that the run cannot be resumed
    #[arg(long)]
    no_resume: bool,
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

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let config = run_config::Overrides::parse(&args.run_config)
        .map_err(|text| Status::Usage.because(text))?;
    let mut placement = args.placement.placement();
    let defaults =
        args.simulate.map(|_| Defaults::find(&args.app, args.placement.federation.as_deref()));
    let defaults = defaults.transpose()?;
    if let Some(Defaults { federation: Federation::Flowers(_), .. }) = defaults {
        placement.federation = None;
    }
    let simulation = args.simulate.zip(defaults.as_ref()).map(|(num_supernodes, defaults)| {
        let given = Simulation { num_supernodes, ..Simulation::default() };
        args.simulation.settings(given, args.runner, defaults)
    });
    let simulation = simulation.transpose()?;
    if simulation.is_none() {
        args.simulation.require_none(args.local.is_some())?;
    }
    // A missing server is told before the build, which takes a while.
    let own_server = |nodes| LocalRun::new(nodes, args.simulation.node_gpus, args.runner);
    let local = match args.local {
        Some(count) => Some(own_server(count)?),
        None => match args.target.connect().await {
            Err(error) if simulation.is_some() && args.target.may_read_instead(&error) => {
                defaults.iter().try_for_each(Defaults::require_flowers)?;
                Some(own_server(0)?)
            }
            connected => connected.map(|_| None)?,
        },
    };
    let fab = build::fab(&args.app, &args.target.dir).await?;
    let manifest = umbel_wire::flower::fab::Manifest::read(&fab)
        .map_err(|error| Status::Usage.because(error))?;
    let config = config.conform(&manifest).map_err(|text| Status::Usage.because(text))?;
    let placement = Some(placement.to_proto());
    let execution = Some(Execution { app_env: args.app_env.clone(), simulation }.to_proto());
    let (config, no_resume) = (Some(config.to_proto()), args.no_resume);
    let checkout = checkout::of(&args.app, &umbel_wire::flower::fab::file_names(&fab)?).await;
    let request = SubmitRunRequest { fab, config, placement, execution, no_resume, checkout };

    let submit =
        async |target: &Target| answer(target.connect().await?.api.submit_run(request).await);
    match local {
        Some(local) => {
            local.run(&args.target.at(args.target.new_local_dir()?), submit, &args.waiting).await
        }
        None => args.waiting.attend(&args.target, submit(&args.target).await?).await,
    }
}
