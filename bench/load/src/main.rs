//! A load generator for Umbel and for stock `flower-superlink`, either run with
//! `--isolation process`. It makes the calls that stock clients make, compares every byte that it
//! receives with what was sent, and prints its measurements as one line of JSON.

mod app;
mod channel;
mod control;
mod fleet;
mod meter;
mod node;
mod payload;
mod rpc;
mod scenario;
mod target;
mod transfer;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use scenario::{failover, floor, history, idle, messages, model, restart, runs, upload};
use serde_json::Value;

#[derive(Parser)]
#[command(about, version)]
struct Cli {
    /// Fail if the scenario takes longer than this
    #[arg(long, global = true, default_value = "10m", value_parser = humantime::parse_duration)]
    give_up: Duration,
    #[command(subcommand)]
    scenario: Scenario,
}

#[derive(Subcommand)]
enum Scenario {
    /// Server CPU per small message there and back
    Messages(messages::Args),
    /// Server CPU and memory for nodes that only pull and heartbeat
    Idle(idle::Args),
    /// One round with a large model
    Model(model::Args),
    /// The CPU that it takes to only copy, hash and write the bytes of such a round
    Floor(floor::Args),
    /// The speed of one node's upload
    Upload(upload::Args),
    /// A round in which the caller kills and restarts the server
    Restart(restart::Args),
    /// Memory, descriptors and blob files over many runs
    Runs(runs::Args),
    /// Fill the server's database with finished runs
    History(history::Args),
    /// Runs one after another, while the caller breaks the servers
    Failover(failover::Args),
}

impl Scenario {
    async fn play(self) -> Result<Value> {
        match self {
            Self::Messages(args) => messages::play(args).await,
            Self::Idle(args) => idle::play(args).await,
            Self::Model(args) => model::play(args).await,
            Self::Floor(args) => floor::play(&args),
            Self::Upload(args) => upload::play(args).await,
            Self::Restart(args) => restart::play(args).await,
            Self::Runs(args) => runs::play(args).await,
            Self::History(args) => history::play(args).await,
            Self::Failover(args) => failover::play(args).await,
        }
    }
}

// One thread, so that on two cores the server has one to itself.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Cli { give_up, scenario } = Cli::parse();
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })
        .context("cannot raise the limit on open files")?;
    let report = tokio::time::timeout(give_up, scenario.play())
        .await
        .with_context(|| format!("gave up after {}", humantime::format_duration(give_up)))??;
    println!("{report}");
    Ok(())
}
