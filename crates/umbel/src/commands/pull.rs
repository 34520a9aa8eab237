//! `umbel pull`.

use std::path::PathBuf;

use bytesize::ByteSize;
use umbel_client::{
    Status, Target,
    pull::{OutputSource, PulledFile, mark, pull_code},
    usage,
};
use umbel_run_state::RunId;
use umbel_server::config::StoreConfig;
use umbel_wire::node_folder;

use crate::output::{Output, table};

#[derive(clap::Args)]
pub struct Args {
    /// The run's id, or its first digits
    run: String,
    /// Only what this node's ClientApp wrote to UMBEL_RUN_DIR: its name, or a virtual node's partition
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// In the place of outputs: the app, its config files and inputs, and the run config
    #[arg(long, conflicts_with = "node")]
    code: bool,
    /// The folder to fill. Nothing in it is replaced [default: one named after the run]
    #[arg(long, value_name = "FOLDER")]
    to: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    stores: StoreConfig,
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let Args { run, node, code, to, output, target, stores } = args;
    let (target, run) = target.find_run(&run).await?;
    let run: RunId = (run.parse())
        .map_err(|_| usage(format!("there is no run `{run}`: a run id is a number")))?;
    let part = node.as_deref().map(umbel_campaign::folders::inert_name);
    let part = part.or(code.then(|| "code".to_owned()));
    let suffix = part.as_ref().map(|part| format!("-{part}")).unwrap_or_default();
    let folder = to.unwrap_or_else(|| format!("{run}{suffix}").into());

    let pulled = match code {
        true => pull_code(&target, run, &folder).await?,
        false => {
            let within = node.as_deref().map(node_folder).unwrap_or_default();
            let mut source = OutputSource::open(&target, &stores).await?;
            source.look_up(&target, run, &within).await?;
            source.pull(run, &within, &folder).await?
        }
    };
    match node {
        _ if !pulled.files.is_empty() => {}
        None => {
            anyhow::bail!("run {run} has no outputs; a ServerApp writes them to $UMBEL_RUN_DIR")
        }
        Some(node) => anyhow::bail!(
            "run {run} has no files of a node `{node}`. A ClientApp writes them to $UMBEL_RUN_DIR, and a node that you start yourself needs --share-output"
        ),
    }
    if let Some(round) = pulled.model_round {
        eprintln!(
            "run {run} did not complete, so this has the model of its last checkpoint, after round {round}"
        );
    }
    if let Some(part) = part.filter(|_| pulled.is_all_of(&folder)) {
        mark(&folder, format!("{run} {part}"))?;
    }
    let row = |file: &PulledFile| {
        [folder.join(&file.name).display().to_string(), ByteSize(file.bytes).to_string()]
    };
    output.print(&pulled, |pulled| table(["FILE", "SIZE"], pulled.files.iter().map(row)))?;
    Ok(Status::Completed)
}
