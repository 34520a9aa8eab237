//! `umbel campaign export`. `python/umbel/export` is the other side, and calls each tool's library.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::Context;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
};
use umbel_client::{ApiClient, Status, Target, answer, campaign::Located, pull::OutputSource};
use umbel_host::Exit;
use umbel_results::{
    means::Computed,
    rows::{config, label, varying},
};
use umbel_server::config::StoreConfig;
use umbel_wire::{
    NODES_FOLDER,
    umbel::{CampaignRequest, CampaignRun, Curve},
};

use super::results;

#[derive(rust_embed::Embed)]
#[folder = "../../python/umbel/export"]
#[include = "*.py"]
struct Sources;

/// The environment may have the `umbel` package of another release.
const PACKAGE: &str = "_umbel_export";

#[derive(Clone, Copy, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Tool {
    Mlflow,
    Tensorboard,
    Wandb,
}

#[derive(clap::Args)]
pub struct Args {
    /// The campaign's file or name
    campaign: PathBuf,
    /// Its library must be installed for the python3 on PATH
    tool: Tool,
    /// MLflow's tracking URI, TensorBoard's folder, or a folder in which W&B works offline
    /// [default: as the tool is set up, and ./tensorboard]
    #[arg(long, value_name = "PLACE")]
    to: Option<String>,
    /// Write only configs and curves
    #[arg(long)]
    no_outputs: bool,
    /// Also write the files that ClientApps saved in UMBEL_RUN_DIR, which may hold private data
    #[arg(long, conflicts_with = "no_outputs")]
    node_files: bool,
    /// Leave out the runs that the campaign's file no longer lists
    #[arg(long)]
    listed: bool,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    stores: StoreConfig,
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let Located { name, target, .. } = Located::by_file_or_name(&args.campaign, &args.target)?;
    let outputs = match args.no_outputs {
        true => None,
        false => Some(OutputSource::open(&target, &args.stores).await?),
    };
    target.read_with(async |api| args.export(api, name, outputs).await).await?;
    Ok(Status::Completed)
}

impl Args {
    async fn export(
        &self,
        api: &mut ApiClient,
        name: String,
        mut outputs: Option<OutputSource>,
    ) -> anyhow::Result<()> {
        let request = CampaignRequest { name: name.clone(), ..CampaignRequest::default() };
        let mut campaign = answer(api.get_campaign(request).await)?;
        campaign.runs.retain(|run| run.listed || !self.listed);
        let swept = varying(&campaign.runs.iter().map(config).collect::<Vec<_>>());
        let mut exporter = Exporter::start()?;
        let opening = json!({ "tool": self.tool.to_string(), "campaign": name, "to": self.to });
        let place = exporter.ask(&opening).await?;
        let (runs, mut added) = (results::completed(&campaign), 0);
        let mut has_withheld_files = false;
        for run in &runs {
            let id = results::attempt_of(run).run;
            if exporter.ask(&json!({ "has": id })).await? == true {
                continue;
            }
            let folder = TempDir::with_prefix("umbel-")?;
            if let Some(source) = &mut outputs {
                source.pull(id.parse()?, Path::new(""), folder.path()).await?;
            }
            let of_nodes = folder.path().join(NODES_FOLDER);
            if !self.node_files && of_nodes.is_dir() {
                fs::remove_dir_all(&of_nodes).context("cannot leave out the nodes' files")?;
                has_withheld_files = true;
            }
            let mut described = describe(api, run).await?;
            described["label"] = label(&config(run), &swept).into();
            described["outputs"] = json!(folder.path());
            exporter.ask(&json!({ "write": described })).await?;
            added += 1;
        }
        exporter.finish().await?;
        let (place, before) = (place.as_str().unwrap_or_default(), runs.len() - added);
        eprintln!("exported {added} runs to {place}; {before} were there already");
        if has_withheld_files {
            eprintln!(
                "left out the nodes' files ({NODES_FOLDER}/), which may hold private data; --node-files includes them in a new export"
            );
        }
        results::warn_if_mixed(&campaign);
        Ok(())
    }
}

/// Numbers travel as text, since JSON has no NaN.
async fn describe(api: &mut ApiClient, run: &CampaignRun) -> anyhow::Result<Value> {
    let evidence = answer(api.get_evidence(results::attempt_of(run)).await)?;
    let curves = answer(api.list_curves(results::attempt_of(run)).await)?;
    let curve = |Curve { training, name, is_umbel_mean, rounds, values }: &Curve| {
        let computed = is_umbel_mean.then(|| Computed::of(name).column());
        let name = match *training == curves.last_training {
            true => name.clone(),
            false => format!("training-{training}/{name}"),
        };
        let values: Vec<_> = values.iter().map(|value| format!("{value:?}")).collect();
        json!({ "name": name, "listed_in": computed, "rounds": rounds, "values": values })
    };
    let config = config(run).into_iter().map(|(key, value)| {
        let typed = serde_json::to_value(&value).ok().filter(|typed| !typed.is_null());
        (key, typed.unwrap_or_else(|| value.to_string().into()))
    });
    Ok(json!({
        "number": run.number,
        "config": Value::from_iter(config),
        "caveat": run.details,
        "run": evidence.run,
        "checkout": evidence.checkout,
        "curves": curves.curves.iter().map(curve).collect::<Vec<_>>(),
    }))
}

/// A Python process that answers each line of JSON with one.
struct Exporter {
    process: Child,
    questions: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
    _sources: TempDir,
}

impl Exporter {
    fn start() -> anyhow::Result<Self> {
        let sources = TempDir::with_prefix("umbel-")?;
        umbel_host::python::write_embedded::<Sources>(&sources.path().join(PACKAGE))?;
        fs::write(
            sources.path().join("__main__.py"),
            format!("import {PACKAGE}\n{PACKAGE}.main()"),
        )?;
        let mut command = Command::new("python3");
        command.arg(sources.path()).env_remove("UMBEL_TOKEN").kill_on_drop(true);
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = process.context("cannot start python3")?;
        let (questions, answers) =
            process.stdin.take().zip(process.stdout.take()).context("no pipes")?;
        Ok(Self { process, questions, answers: BufReader::new(answers).lines(), _sources: sources })
    }

    async fn ask(&mut self, question: &Value) -> anyhow::Result<Value> {
        // If it has gone, the missing answer says so.
        let _ = self.questions.write_all(format!("{question}\n").as_bytes()).await;
        let Some(line) = self.answers.next_line().await? else {
            anyhow::bail!("the export {}", Exit::from(self.process.wait().await?));
        };
        let mut answer: Value = serde_json::from_str(&line)?;
        match answer["error"].as_str() {
            Some(cause) => anyhow::bail!("{cause}"),
            None => Ok(answer["value"].take()),
        }
    }

    async fn finish(self) -> anyhow::Result<()> {
        let Self { mut process, questions, .. } = self;
        drop(questions);
        let status = process.wait().await?;
        anyhow::ensure!(status.success(), "the export {}", Exit::from(status));
        Ok(())
    }
}
