//! `umbel run`.

use crate::runner_flag;
use std::{
    io::{
        Write, {self},
    },
    num::NonZeroU32,
    path::PathBuf,
};
use umbel_host::python::runner::Runner;

use umbel_campaign::hosts::{Job, NodeSettings, Packing, require_flwr};
use umbel_host::signals;
use umbel_messages::ToProto;
use umbel_run_state::{Execution, Simulation};
use umbel_server::Config;
use umbel_wire::umbel::{Run, RunRequest, SubmitRunRequest};

use super::{
    build,
    follow::{Follower, WaitLimits, outcome, verdict},
    run_config,
};
use crate::{
    client::{Target, answer},
    exit::Status,
    hosted_dirs,
    job_server::JobServer,
    output::{Format, Output},
    placement::PlacementFlags,
    simulation_flags::SimulationFlags,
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
    /// Print the run's log, and exit with its outcome
    #[arg(long)]
    wait: bool,
    /// Start a server and N nodes for this run alone, with their state in DIR/local; implies --wait
    #[arg(long, group = "own-nodes", value_name = "N", conflicts_with = "server", value_parser = clap::value_parser!(u16).range(1..))]
    local: Option<u16>,
    /// What calls the app under --local [default: fresh], or under --simulate [default: warm]
    #[arg(long, requires = "own-nodes", value_parser = runner_flag::parser())]
    runner: Option<Runner>,
    /// Simulate N nodes, or as many as the app's pyproject.toml says. If no server is running, this
    /// starts one for the run, and implies --wait
    #[arg(long, group = "own-nodes", value_name = "N")]
    simulate: Option<Option<NonZeroU32>>,
    #[command(flatten)]
    simulation: SimulationFlags,

    /// Which of the server's environments to start the ServerApp in [default: by the app's flwr requirement]
    #[arg(long, value_name = "NAME")]
    app_env: Option<String>,

    #[command(flatten)]
    limits: WaitLimits,
    #[command(flatten)]
    placement: PlacementFlags,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let config = run_config::Overrides::parse(&args.run_config)
        .map_err(|text| Status::Usage.because(text))?;
    let simulation = args.simulate.map(|num_supernodes| {
        let given = Simulation { num_supernodes, ..Simulation::default() };
        args.simulation.settings(given, args.runner, &args.app)
    });
    let simulation = simulation.transpose()?;
    if simulation.is_none() {
        args.simulation.require_none(args.local.is_some())?;
    }
    // A missing server is told before the build, which takes a while.
    let job = match args.local {
        Some(count) => Some(Job::local(
            count,
            Packing { gpus: args.simulation.node_gpus, nodes_per_host: None },
        )?),
        None => match args.target.connect().await {
            Err(error) if simulation.is_some() && args.target.may_read_instead(&error) => {
                Some(Job::without_nodes(None))
            }
            connected => connected.map(|_| None)?,
        },
    };
    let fab = build::fab(&args.app, &args.target.dir).await?;
    let manifest = umbel_wire::flower::fab::Manifest::read(&fab)
        .map_err(|error| Status::Usage.because(error))?;
    let config = config.conform(&manifest).map_err(|text| Status::Usage.because(text))?;
    let placement = Some(args.placement.placement().to_proto());
    let execution = Some(Execution { app_env: args.app_env.clone(), simulation }.to_proto());
    let request = SubmitRunRequest { fab, config: Some(config.to_proto()), placement, execution };

    let run = match job {
        Some(job) => args.run_locally(request, &job).await?,
        None if args.wait => {
            args.follow(&args.target, &submit(&args.target, request).await?).await?
        }
        None => {
            let run = submit(&args.target, request).await?;
            return args.output.print(&run, |run| run.id.clone()).map(|()| Status::Completed);
        }
    };
    match args.output.format {
        Format::Table => eprintln!("{}", verdict(&run)),
        Format::Json => args.output.print(&run, verdict)?,
    }
    Ok(outcome(&run).unwrap_or(Status::TimedOut))
}

async fn submit(target: &Target, request: SubmitRunRequest) -> anyhow::Result<Run> {
    answer(target.connect().await?.api.submit_run(request).await)
}

impl Args {
    async fn follow(&self, target: &Target, run: &Run) -> anyhow::Result<Run> {
        eprintln!("run {} submitted", run.id);
        let log: Box<dyn Write> = match self.output.format {
            Format::Table => Box::new(io::stdout()),
            Format::Json => Box::new(io::stderr()),
        };
        Follower::new(target, &run.id, Some(log)).knowing(run).follow(self.limits).await
    }

    async fn run_locally(&self, request: SubmitRunRequest, job: &Job) -> anyhow::Result<Run> {
        let termination = signals::termination()?;
        require_flwr()?;
        let target = &self.target.at(self.target.new_local_dir()?);
        let dir = &target.dir;
        let runner = self.runner.unwrap_or_default();
        let mut server = JobServer::start(dir, &[], runner, Config::prefer_plaintext).await?;
        match (job.node_count(), dir.display()) {
            (0, dir) => eprintln!("no server is running, so this run has one of its own, in {dir}"),
            (nodes, dir) => {
                eprintln!("starting {nodes} nodes; their logs and the server's are in {dir}")
            }
        }

        let mut submitted = None;
        let work = async {
            server
                .start_nodes(
                    job,
                    NodeSettings {
                        flags: vec![format!("--runner={runner}").into()],
                        ..NodeSettings::default()
                    },
                )
                .await?;
            let run = submitted.insert(submit(target, request).await?);
            hosted_dirs::note_run(dir, &run.id)?;
            self.follow(target, run).await
        };
        let (result, was_signalled) = tokio::select! {
            result = work => (result, false),
            signal = termination => (Err(Status::Stopped.because(format!("stopped by {signal}"))), true),
        };
        // Its server is about to go, so the run must not be left waiting for one.
        let stopped = match submitted {
            Some(Run { id: run, .. }) => {
                let stop = async {
                    answer(target.connect().await?.api.stop_run(RunRequest { run }).await)
                };
                stop.await.ok()
            }
            None => None,
        };
        server.shut_down("`umbel run --local` ended").await;
        stopped.filter(|_| was_signalled).map_or(result, Ok)
    }
}
