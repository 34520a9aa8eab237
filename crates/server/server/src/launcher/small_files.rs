//! Nothing shows which files a ClientApp reads on a node that Umbel has not started. So for a run
//! with such a node, every small file in the app's folder counts, whether or not flwr packs it.

use std::{
    collections::{BTreeSet, VecDeque},
    fs,
    path::Path,
};

use umbel_coordinator::{hash_of, read_used_file};
use umbel_run_state::{FileName, Sighting, Use, Writing};
use umbel_wire::{flower::fab, state_files};

use super::used_files::{LARGEST_COPY, Scope, change_time};

/// A folder with more entries than this is taken for a data set.
const MOST_IN_FOLDER: usize = 300;
const MOST_USES: usize = 2000;
/// Tools keep their own files and logs in folders of these names.
const TOOL_FOLDERS: [&str; 6] =
    ["__pycache__", "mlruns", "multirun", "node_modules", "outputs", "wandb"];

pub(super) struct SmallFiles {
    known: BTreeSet<FileName>,
    pub uses: Vec<Use>,
    /// Those that have changed during the run, which may be its own work or a person's.
    pub recent: Vec<String>,
}

fn is_foreign(folder: &Path, scope: &Scope) -> bool {
    let marks = ["pyvenv.cfg", "conda-meta", state_files::RUN_MARK, state_files::SERVER_FILE];
    TOOL_FOLDERS.iter().any(|name| folder.ends_with(name))
        || scope.foreign.iter().any(|own| own == folder)
        || marks.iter().any(|mark| folder.join(mark).exists())
}

/// Blocks. `known` are in the fingerprint already. Those near the top come first.
pub(super) fn find(scope: &Scope, known: BTreeSet<FileName>) -> SmallFiles {
    let mut found = SmallFiles { known, uses: vec![Use::Unseen], recent: Vec::new() };
    let Some(app) = &scope.app_folder else { return found };
    let (mut folders, mut seen) = (VecDeque::from([String::new()]), Vec::new());
    while let Some(folder) = folders.pop_front() {
        if found.uses.len() >= MOST_USES {
            found.uses.push(Use::TooMany);
            break;
        }
        // A link may lead back to a folder that has been seen.
        let Ok(real) = app.join(&folder).canonicalize() else { continue };
        let entries = fs::read_dir(&real).into_iter().flatten().flatten();
        let names: BTreeSet<_> = entries.flat_map(|it| it.file_name().into_string()).collect();
        if seen.contains(&real) || (!folder.is_empty() && names.len() > MOST_IN_FOLDER) {
            continue;
        }
        seen.push(real);
        for entry in names.iter().filter(|name| !name.starts_with('.')) {
            let name = format!("{folder}{entry}");
            let path = app.join(&name);
            if path.is_dir() && !is_foreign(&path, scope) {
                folders.push_back(name + "/");
            } else if !scope.command_files.iter().any(|own| path == Path::new(own)) {
                found.add(FileName(name), &path, scope);
            }
        }
        found.uses.push(Use::Saw(Sighting::Listed(FileName(folder), names)));
    }
    found
}

impl SmallFiles {
    fn add(&mut self, name: FileName, path: &Path, scope: &Scope) {
        let is_small = path.metadata().is_ok_and(|meta| meta.len() <= LARGEST_COPY as u64);
        let content = (is_small && !scope.is_packed(&name)).then(|| read_used_file(path));
        let Some(content) = content.flatten().filter(|it| !fab::is_campaign_file(it)) else {
            return;
        };
        let is_recent = change_time(path).is_ok_and(|time| time > scope.began);
        if is_recent {
            self.recent.push(name.to_string());
        }
        let is_shared = scope.shared.iter().any(|shared| path.starts_with(shared));
        self.uses.push(match is_recent && !self.known.contains(&name) {
            true => Use::Wrote(name, Writing::Created),
            false => Use::Read { name, hash: hash_of(&content), is_shared, is_recent },
        });
    }
}
