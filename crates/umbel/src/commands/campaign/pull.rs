//! `umbel campaign pull`.

use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use serde::Serialize;
use umbel_campaign::folders::Template;
use umbel_client::{
    Status, Target,
    campaign::Located,
    pull::{OutputSource, has_files, mark, marked_run},
    usage,
};
use umbel_run_state::RunId;
use umbel_server::config::StoreConfig;

use super::results;
use crate::output::{Output, one_line, table};

#[derive(clap::Args)]
pub struct Args {
    /// The campaign's file or name
    campaign: PathBuf,
    /// Each run's folder, such as 'models/{strategy}-{seed}'. It takes config keys, {number} and
    /// {run} [default: NAME-outputs/KEY=VALUE,… with the swept keys]
    #[arg(long, value_name = "TEMPLATE")]
    to: Option<String>,
    /// Leave out the runs that the campaign's file no longer lists
    #[arg(long)]
    listed: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    stores: StoreConfig,
}

#[derive(Serialize)]
struct PulledRun {
    number: u32,
    run: String,
    folder: String,
    /// Absent if an earlier pull has filled the folder.
    files: Option<usize>,
    bytes: Option<u64>,
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let refuse = |text: String| usage(one_line(&text));
    let template = args.to.as_deref().map(Template::parse).transpose().map_err(refuse)?;
    let located = Located::by_file_or_name(&args.campaign, &args.target)?;
    let (mut campaign, Located { name, target }) = (located.overview().await?, located);
    campaign.runs.retain(|run| run.listed || !args.listed);
    let usual = || Template::usual(format!("{name}-outputs").as_ref(), &campaign.runs);
    let runs = results::completed(&campaign);
    let folders = template.unwrap_or_else(usual).folders(&runs).map_err(refuse)?;

    // Nothing is written until every folder is known to be free.
    let mut planned = Vec::new();
    for (run, folder) in runs.into_iter().zip(folders) {
        let id: RunId = results::attempt_of(run).run.parse()?;
        let is_there = has_files(&folder);
        if is_there && marked_run(&folder) != Some(id) {
            let whose =
                marked_run(&folder).map_or("other files".into(), |run| format!("run {run}"));
            let (folder, number) = (folder.display(), run.number);
            anyhow::bail!(
                "{folder} is for run {number} ({id}), but has {whose}; move it away first"
            );
        }
        planned.push((run.number, id, folder, is_there));
    }
    let (mut source, mut all) = (OutputSource::open(&target, &args.stores).await?, Vec::new());
    for (number, id, folder, is_there) in planned {
        let files = match is_there {
            true => None,
            false => Some(source.pull(id, Path::new(""), &folder).await?.files),
        };
        if files.as_ref().is_some_and(|files| !files.is_empty()) {
            mark(&folder, id)?;
        }
        let bytes = files.as_ref().map(|files| files.iter().map(|file| file.bytes).sum());
        let (run, folder) = (id.to_string(), folder.display().to_string());
        all.push(PulledRun { number, run, folder, files: files.map(|files| files.len()), bytes });
    }
    let row = |each: &PulledRun| {
        let files = match each.files.zip(each.bytes) {
            None => "pulled before".to_owned(),
            Some((0, _)) => "none".to_owned(),
            Some((count, bytes)) => format!("{count} ({})", ByteSize(bytes)),
        };
        [each.number.to_string(), each.folder.clone(), files]
    };
    args.output.print(&all, |all| table(["NUMBER", "FOLDER", "FILES"], all.iter().map(row)))?;
    results::warn_if_mixed(&campaign);
    Ok(Status::Completed)
}
