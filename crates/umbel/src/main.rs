//! The `umbel` command.

mod commands;
mod doctor;
mod durations;
mod labels;
mod logging;
mod output;
mod placement;
mod runner_flag;
mod sheet;
mod simulation_flags;

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    thread,
    time::Duration,
};
use umbel_client::{
    Status,
    notices::{self, Notice},
};
use umbel_host::resources;
use umbel_runner::attend::{files::AppFiles, shim};

use clap::{CommandFactory, Parser};
use umbel_host::reaper;
use umbel_runner::workers::host::HostSettings;

use crate::commands::*;

const EXIT_HELP: &str =
    "Exit status: 0 completed, 1 failed, 2 usage, 3 stopped, 4 timed out, 5 server unreachable.";

/// A federated-learning coordinator for unmodified Flower clients.
#[derive(Parser)]
#[command(version, propagate_version = true, after_help = EXIT_HELP)]
enum Command {
    /// Run the server, in the place of flower-superlink
    Serve(Box<serve::flags::Flags>),
    /// Set up TLS and accounts in the state directory
    Init(init::Args),
    /// Renew the server's certificate, or replace its CA
    Certificate(certificate::Args),
    /// Build and submit a Flower app, or run a script that simulates
    Run(Box<run::Args>),
    /// Go on with a run that failed or was stopped, from its last checkpoint
    Resume(resume::Args),
    /// Do many runs of an app from one file, here or under SLURM
    #[command(subcommand)]
    Campaign(campaign::CampaignSubcommand),
    /// Wait for a run to end, and exit with its outcome
    Wait(runs::WaitArgs),
    /// List runs, newest first
    Runs(runs::ListArgs),
    /// Print what a run ran with: its config, git commit, packages, hosts and GPUs
    Show(show::Args),
    /// Print a run's log, or what one node's ClientApp printed
    Logs(runs::LogsArgs),
    /// Print the metrics in a run's replies, for each round and node
    Metrics(metrics::Args),
    /// Stop a run
    Stop(runs::StopArgs),
    /// Download a run's outputs, one node's files, or the code that it ran
    Pull(pull::Args),
    /// Write the server's state to a file, while it runs
    Backup(backup::BackupArgs),
    /// Fill an empty database and blob store from a backup
    Restore(backup::RestoreArgs),
    /// Remove old runs, with their logs, outputs and FABs
    Prune(prune::Args),
    /// List nodes, register them, or take one out of service
    Nodes(nodes::Args),
    /// Say what a run waits for, or what is the matter with a node
    Why(why::Args),
    /// Print a link to the server's dashboard, or serve that of a job that has ended
    Dashboard(commands::dashboard::Args),
    /// List what happened to runs and nodes
    Events(why::EventsArgs),
    /// Run a node, which calls ClientApps
    Node(Box<node::Args>),
    /// On a node's host: approve apps, pause the node, and see what has left it
    Site(site::Args),
    /// Run ServerApps for a server with --isolation process
    Executor(commands::executor::Args),
    /// Find out why a node or the CLI cannot connect
    Doctor(commands::doctor::Args),
    /// Exit with 0 if the server is healthy
    Health(health::Args),
    /// Make flower-superlink start Umbel in a Python environment, or undo that
    Link(link::Args),
    /// Create, list and revoke tokens
    Token(tokens::Args),
    /// Approve a `flwr login`
    Login(tokens::LoginArgs),
    /// Print the script that completes umbel's commands in a shell
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Routes,
    #[command(hide = true)]
    Shim {
        dir: PathBuf,
        run: u64,
        orphan_millis: u64,
        log_limit: u64,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    #[command(hide = true)]
    Workers {
        settings: String,
        #[arg(long)]
        parent: Option<u32>,
    },
    #[command(hide = true)]
    Pool { python: PathBuf, run: u64, folder: PathBuf },
    #[command(hide = true)]
    Capacity,
    #[command(hide = true)]
    Step {
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    #[command(hide = true)]
    Pin {
        part: usize,
        parts: std::num::NonZeroUsize,
        #[arg(long)]
        gpus: Option<f32>,
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    #[command(hide = true)]
    Confine {
        order: String,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
}

impl Command {
    fn from_arguments() -> Self {
        let mut arguments: Vec<_> = env::args_os().collect();
        let name = arguments.first().and_then(|program| Path::new(program).file_name());
        if name.is_some_and(|name| name == "flower-superlink") {
            arguments.splice(1..1, ["serve".into(), "--as-superlink".into()]);
        }
        // The Python package puts these two words first.
        if arguments.len() > 2 && arguments[1] == "--notices" {
            let _ = notices::also_write_to(Path::new(&arguments[2]));
            arguments.drain(1..3);
        }
        Self::try_parse_from(arguments).unwrap_or_else(|error| {
            if error.use_stderr() {
                let text = error.to_string();
                let text =
                    text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
                Notice::Error { text, status: Status::Usage.code() }.pass_on();
            }
            error.exit()
        })
    }

    async fn execute(self) -> anyhow::Result<Status> {
        match self {
            Self::Serve(flags) => serve::run(*flags).await,
            Self::Init(args) => init::run(args),
            Self::Certificate(args) => certificate::run(args),
            Self::Token(args) => tokens::run(args).await,
            Self::Login(args) => tokens::login(args).await,
            Self::Routes => serve::print_routes().await,
            Self::Run(args) => run::run(*args).await,
            Self::Resume(args) => resume::run(args).await,
            Self::Campaign(command) => command.run().await,
            Self::Metrics(args) => metrics::run(args).await,
            Self::Wait(args) => runs::wait(args).await,
            Self::Runs(args) => runs::list(args).await,
            Self::Show(args) => show::run(args).await,
            Self::Logs(args) => runs::logs(args).await,
            Self::Stop(args) => runs::stop(args).await,
            Self::Pull(args) => pull::run(args).await,
            Self::Backup(args) => backup::backup(args).await,
            Self::Restore(args) => backup::restore(args).await,
            Self::Prune(args) => prune::run(args).await,
            Self::Nodes(args) => nodes::run(args).await,
            Self::Why(args) => why::run(args).await,
            Self::Events(args) => why::events(args).await,
            Self::Doctor(args) => commands::doctor::run(args).await,
            Self::Health(args) => health::run(args).await,
            Self::Link(args) => link::run(args),
            Self::Dashboard(args) => commands::dashboard::run(args).await,
            Self::Completions { shell } => {
                // It would panic on a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "umbel", &mut script);
                io::stdout().write_all(&script)?;
                Ok(Status::Completed)
            }
            Self::Node(args) => {
                logging::start(logging::Stderr::Logged, None, args.log_format)?;
                node::run(*args).await
            }
            Self::Site(args) => site::run(args),
            Self::Executor(args) => {
                logging::start(logging::Stderr::Logged, None, args.log_format)?;
                commands::executor::run(args).await
            }
            Self::Workers { settings, parent } => {
                let settings: HostSettings = serde_json::from_str(&settings)?;
                settings.serve(node::stop_signal(parent)?).await?;
                Ok(Status::Completed)
            }
            Self::Pool { python, run, folder } => {
                let fab = umbel_client::script::without_code()?;
                umbel_runner::exchange::standalone::serve(python, fab, run, &folder).await?;
                Ok(Status::Completed)
            }
            Self::Capacity => {
                let capacity = serde_json::to_string(&resources::Capacity::of_this_process())?;
                writeln!(io::stdout(), "{capacity}")?;
                Ok(Status::Completed)
            }
            Self::Step { arguments } => Err(umbel_client::job::exec_in_step(&arguments).into()),
            Self::Pin { part, parts, gpus, arguments } => {
                Err(resources::exec_pinned(part, parts.get(), gpus, &arguments).into())
            }
            Self::Confine { order, command } => {
                umbel_host::confine::exec(&order, &command)?;
                Ok(Status::Completed)
            }
            Self::Shim { dir, run, orphan_millis, log_limit, command } => {
                let input = umbel_runner::exchange::serve(&AppFiles::new(&dir, run))?;
                let orphan_timeout = Duration::from_millis(orphan_millis);
                shim::run(&dir, run, orphan_timeout, log_limit, &command, input).await?;
                Ok(Status::Completed)
            }
        }
    }
}

fn report(error: anyhow::Error) -> Status {
    // A reader such as `head` has seen enough, and needs no word about it.
    if error.downcast_ref::<io::Error>().is_none_or(|e| e.kind() != io::ErrorKind::BrokenPipe) {
        Notice::Error { text: &format!("{error:#}"), status: Status::of(&error).code() }.give();
    }
    Status::of(&error)
}

fn main() -> ExitCode {
    if reaper::is_needed() {
        return reaper::run().unwrap_or_else(|error| report(error).into());
    }
    let command = Command::from_arguments();
    // Only a server has use for many threads. It leaves half of the cores to the database and to
    // hashing: a call that hops between threads costs a fifth more.
    let mut builder = match command {
        Command::Serve(_) | Command::Run(_) | Command::Campaign(_) => {
            tokio::runtime::Builder::new_multi_thread()
        }
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    builder.worker_threads(thread::available_parallelism().map_or(1, usize::from).div_ceil(2));
    let outcome =
        builder.max_blocking_threads(32).enable_all().build().map_err(Into::into).and_then(
            |runtime| {
                let outcome = runtime.block_on(command.execute());
                runtime.shutdown_timeout(Duration::from_secs(1));
                outcome
            },
        );
    outcome.unwrap_or_else(report).into()
}
