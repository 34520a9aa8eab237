//! Packs a script with the modules around it, so that it is stored and run as an app is.

use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use umbel_wire::flower::{
    fab::{SCRIPT_MANIFEST, Script},
    repack,
};

use crate::{build::is_foreign, usage};

/// Modules beyond these limits are not packed. A run that imports one uses the live file, which a
/// campaign then stores and counts for its fingerprint.
const MOST_BYTES: u64 = 8 << 20;
const MOST_FILES: usize = 2000;

pub struct Packed {
    pub fab: Bytes,
    /// The real folder that the FAB's top stands for.
    pub folder: PathBuf,
}

fn is_module(path: &Path) -> bool {
    path.extension().is_some_and(|end| end == "py") && path.is_file()
}

/// The nearest first. A folder without modules is taken for data, and is not looked into further.
fn modules(top: &Path, first: &Path, state_dir: Option<&Path>) -> BTreeMap<String, Vec<u8>> {
    let (mut files, mut bytes) = (BTreeMap::new(), 0);
    let mut folders = VecDeque::from([first.to_owned(), top.to_owned(), top.join("src")]);
    let mut seen = Vec::new();
    while let Some(folder) = folders.pop_front().filter(|_| files.len() < MOST_FILES) {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let mut entries = Vec::from_iter(
            entries.filter(|it| !it.file_name().as_encoded_bytes().starts_with(b".")),
        );
        let has_code = folder == top
            || folder == top.join("src")
            || entries.iter().any(|it| is_module(&it.path()));
        if seen.contains(&folder) || !has_code {
            continue;
        }
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let path = entry.path();
            let Some(name) = path.strip_prefix(top).ok().and_then(Path::to_str) else { continue };
            let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if !(is_folder || is_module(&path)) || is_foreign(top, name.as_ref(), state_dir) {
                continue;
            } else if is_folder {
                folders.push_back(path);
            } else if let Some(size) =
                path.metadata().ok().map(|it| it.len()).filter(|it| bytes + it <= MOST_BYTES)
            {
                bytes += size;
                files.extend(fs::read(&path).map(|content| (name.to_owned(), content)));
            }
        }
        seen.push(folder);
    }
    files
}

/// `folder` is what the script's path is relative to, and where Python looks for a module first.
/// With `names_folder`, the FAB says where it was packed from.
pub fn pack(
    script: &Script,
    folder: &Path,
    state_dir: &Path,
    names_folder: bool,
) -> anyhow::Result<Packed> {
    let real = |path: &Path| {
        path.canonicalize()
            .map_err(|error| usage(format!("cannot read {}: {error}", path.display())))
    };
    let (mut top, mut script) = (real(folder)?, script.clone());
    let mut first = top
        .join(script.module.as_deref().and_then(|name| name.split('.').next()).unwrap_or_default());
    let mut own = None;
    if let Some(path) = &mut script.path {
        let file = real(&folder.join(&*path))?;
        first = file.with_file_name("").components().collect();
        top = if file.starts_with(&top) { top } else { first.clone() };
        let name = file
            .strip_prefix(&top)?
            .to_str()
            .ok_or_else(|| usage("the script's name is not UTF-8"))?;
        let content =
            fs::read(&file).map_err(|error| usage(format!("cannot read {path}: {error}")))?;
        (*path, own) = (name.to_owned(), Some((name.to_owned(), content)));
    }
    script.folder = names_folder.then(|| top.clone());
    let mut files = modules(&top, &first, state_dir.canonicalize().ok().as_deref());
    files.extend(own);
    files.extend(manifests(&script, Some(&top))?);
    Ok(Packed { fab: repack::with(None, &files)?, folder: top })
}

/// For the workers of a Python process that sends them its own code.
pub fn without_code() -> anyhow::Result<Bytes> {
    Ok(repack::with(None, &manifests(&Script::default(), None)?)?)
}

/// The same as TOML and as JSON, since Python 3.10 with an old flwr cannot read the first.
/// It has the `[tool.umbel]` of the project's own `pyproject.toml`, if there is one.
fn manifests(script: &Script, top: Option<&Path>) -> anyhow::Result<BTreeMap<String, Vec<u8>>> {
    let project = top.and_then(|top| fs::read(top.join("pyproject.toml")).ok()).unwrap_or_default();
    let project = encoding_rs::UTF_8.decode(&project).0;
    let project = umbel_wire::nesting::check(&project)
        .ok()
        .and_then(|()| project.parse::<toml::Table>().ok());
    let settings = project.and_then(|all| all.get("tool")?.get("umbel")?.as_table().cloned());
    let mut settings = settings.unwrap_or_default();
    settings.insert("script".to_owned(), toml::Value::try_from(script)?);
    let file = script.path.as_deref().and_then(|path| Path::new(path).file_stem()?.to_str());
    let name = script.module.as_deref().or(file).unwrap_or("python");
    let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    let manifest = toml::toml! {
        [project]
        name = name
        version = "0"

        [tool]
        umbel = settings
        flwr = { app = { publisher = "script", components = { serverapp = "" } } }
    };
    Ok(BTreeMap::from([
        (SCRIPT_MANIFEST.to_owned(), manifest.to_string().into_bytes()),
        (SCRIPT_MANIFEST.replace(".toml", ".json"), serde_json::to_vec(&manifest)?),
    ]))
}
