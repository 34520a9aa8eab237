//! `umbel pull --code`: the app, the other files that it used, its inputs and its config, as a run had them.

use std::{
    fs, io,
    path::{Component, Path, PathBuf},
};

use umbel_messages::FromProto;
use umbel_run_state::{RunConfig, RunId, abridge};
use umbel_wire::{
    flower::fab,
    umbel::{Code, RunRequest},
};
use walkdir::WalkDir;

use super::folder::{Pulled, PulledFile, fill};
use crate::{Target, text::one_line};

pub async fn pull_code(target: &Target, run: RunId, folder: &Path) -> anyhow::Result<Pulled> {
    let code =
        target.read(async |api| api.get_code(RunRequest { run: run.to_string() }).await).await?;
    let config = toml::to_string(&RunConfig::from_proto(code.config.clone().unwrap_or_default())?)?;
    let files = fill(folder, Path::new(""), |draft| write(&code, &config, draft))?;
    for (pattern, hash) in &code.hashed_inputs {
        let pattern = one_line(pattern);
        eprintln!(
            "left out the input {pattern}: it was too large to keep, and its hash was {hash}"
        );
    }
    if !code.hashed_files.is_empty() {
        let names = one_line(&abridge(code.hashed_files.keys().cloned().collect()));
        eprintln!(
            "left out {names}: only hashes were kept, which `umbel show --format json` lists"
        );
    }
    if code.is_forgotten {
        crate::warning!(
            "its campaign has forgotten or redone it, so its inputs and the files that flwr does not pack are gone"
        );
    }
    Ok(Pulled::new(
        run,
        folder,
        files,
        code.hashed_inputs.into_keys().chain(code.hashed_files.into_keys()).collect(),
    ))
}

fn write(code: &Code, config: &str, draft: &Path) -> io::Result<Vec<PulledFile>> {
    fab::unpack(&code.fab, &draft.join("app"))?;
    fs::write(draft.join("run-config.toml"), config)?;
    let parts = [("app", &code.config_files), ("used", &code.used_files), ("inputs", &code.inputs)];
    for (folder, files) in parts {
        for (name, content) in files.iter().flat_map(|files| &files.contents) {
            let path = draft.join(folder).join(below(name));
            fs::create_dir_all(path.with_file_name(""))?;
            fs::write(path, content)?;
        }
    }
    let mut files = Vec::new();
    for entry in WalkDir::new(draft).sort_by_file_name() {
        let entry = entry?;
        if let Some(name) =
            entry.path().strip_prefix(draft).ok().filter(|_| entry.file_type().is_file())
        {
            files.push(PulledFile::new(name, entry.metadata()?.len()));
        }
    }
    Ok(files)
}

/// A file may lie anywhere, and its copy must stay inside the folder.
fn below(name: &str) -> PathBuf {
    let parts = Path::new(name).components().map(|part| match part {
        Component::Normal(name) => name,
        Component::CurDir => ".".as_ref(),
        Component::ParentDir => "_parent".as_ref(),
        Component::RootDir | Component::Prefix(_) => "_root".as_ref(),
    });
    parts.collect()
}
