//! Makes a mirror, at a cost that is bounded whatever the real folder holds.

use std::{
    collections::VecDeque,
    fs::{
        File, Metadata, {self},
    },
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use umbel_run_state::MIRRORED_PARENTS;

use super::{Mirror, is_tool_folder, stamp};

/// A folder with more entries is linked as a whole, and so are all folders past the total.
const MOST_ENTRIES_IN_FOLDER: usize = 1000;
const MOST_ENTRIES: usize = 5000;
const SMALL_FILE_BYTES: u64 = 1 << 20;
/// A subfolder whose small files add up to more is taken for a data set.
const SMALL_FOLDER_BYTES: u64 = 2 << 20;
const MOST_SMALL_BYTES: u64 = 32 << 20;
/// Large files with these words in their paths are copied too, since a run may well save over them.
const MODEL_WORDS: [&str; 4] = ["model", "checkpoint", "ckpt", "weights"];
const MOST_MODEL_BYTES: u64 = 512 << 20;

/// Takes `cost` from `budget` if it is there.
fn spend(budget: &mut u64, cost: u64) -> bool {
    budget.checked_sub(cost).inspect(|&left| *budget = left).is_some()
}

fn is_model(name: &Path) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    MODEL_WORDS.iter().any(|word| name.contains(word))
}

/// `None` for a folder that cannot be read or has more than `most` entries. Newest first.
fn list(folder: &Path, most: usize) -> Option<Vec<(PathBuf, Option<Metadata>)>> {
    let entries: Vec<_> =
        fs::read_dir(folder).ok()?.flatten().take(most.saturating_add(1)).collect();
    (entries.len() <= most).then(|| {
        let described =
            entries.iter().map(|entry| (entry.file_name().into(), entry.path().metadata().ok()));
        let mut described: Vec<(_, Option<Metadata>)> = described.collect();
        described.sort_by_key(|(_, meta)| {
            std::cmp::Reverse(meta.as_ref().and_then(|m| m.modified().ok()))
        });
        described
    })
}

fn copy(from: &Path, to: &Path, meta: &Metadata) -> io::Result<Metadata> {
    fs::copy(from, to)?;
    let copy = File::open(to)?;
    copy.set_modified(meta.modified()?)?;
    copy.metadata()
}

impl Mirror {
    pub fn build(&mut self, root: &Path) -> io::Result<()> {
        // The levels above give `../results` a place too.
        let mut names: Vec<_> = self.real().iter().skip(1).collect();
        names.splice(..0, ["_".as_ref(); MIRRORED_PARENTS]);
        let here = root.join(names[names.len() - MIRRORED_PARENTS..].iter().collect::<PathBuf>());
        fs::create_dir_all(&here)?;
        self.built = Some((root.into(), here.clone().into()));
        // A service without a working directory has the root, which holds no files of an app.
        if self.real().parent().is_some() {
            self.fill(&here)?;
        }
        for name in &self.shared {
            let (real, link) = (self.real().join(name), here.join(name));
            if real.exists() && link.symlink_metadata().is_err() {
                link.parent().map_or(Ok(()), fs::create_dir_all)?;
                symlink(real, link)?;
            }
        }
        Ok(())
    }

    /// Gives the mirror's copy of a real file this content. Does nothing if the mirror has no copy of
    /// its own there, as below a linked folder.
    pub fn restore(&mut self, real: &Path, content: &[u8]) -> io::Result<()> {
        let (Some(here), Ok(name)) = (self.working_dir(), real.strip_prefix(self.real())) else {
            return Ok(());
        };
        let mut folders = name.ancestors().skip(1);
        if folders.any(|folder| here.join(folder).is_symlink()) {
            return Ok(());
        }
        let path = here.join(name);
        fs::create_dir_all(path.with_file_name(""))?;
        let _ = fs::remove_file(&path);
        let mut file = File::create_new(&path)?;
        io::Write::write_all(&mut file, content)?;
        self.linked.retain(|linked| Path::new(linked) != name);
        self.copied.retain(|(copied, _)| Path::new(copied) != name);
        self.copied.push((name.into(), stamp(&file.metadata()?)));
        Ok(())
    }

    /// Level by level, so that what is near the top gets the budgets.
    fn fill(&mut self, here: &Path) -> io::Result<()> {
        let (mut entries_left, mut small_left, mut models_left) =
            (MOST_ENTRIES, MOST_SMALL_BYTES, MOST_MODEL_BYTES);
        let mut folders = VecDeque::from([PathBuf::new()]);
        while let Some(folder) = folders.pop_front() {
            let (real, is_top) = (self.real().join(&folder), folder.as_os_str().is_empty());
            let entries = match is_top {
                true => list(&real, usize::MAX).or(Some(Vec::new())),
                false if is_tool_folder(&real) => None,
                false => list(&real, entries_left.min(MOST_ENTRIES_IN_FOLDER)),
            };
            let Some(entries) = entries else {
                self.link(here, folder)?;
                continue;
            };
            entries_left = entries_left.saturating_sub(entries.len());
            fs::create_dir_all(here.join(&folder))?;
            let sizes = entries
                .iter()
                .filter_map(|(_, meta)| meta.as_ref().filter(|m| m.is_file()))
                .map(Metadata::len);
            let is_data = !is_top
                && sizes.filter(|&len| len <= SMALL_FILE_BYTES).sum::<u64>() > SMALL_FOLDER_BYTES;

            for (name, meta) in entries {
                let name = folder.join(name);
                let real = self.real().join(&name);
                if self.is_state(&real)
                    || self.shared.iter().any(|shared| name == Path::new(shared))
                {
                    continue;
                }
                let to_copy = match meta {
                    Some(meta) if meta.is_dir() => {
                        folders.push_back(name);
                        continue;
                    }
                    meta => meta.filter(Metadata::is_file).filter(|meta| {
                        let is_small = !is_data && meta.len() <= SMALL_FILE_BYTES;
                        (is_small && spend(&mut small_left, meta.len()))
                            || (is_model(&name) && spend(&mut models_left, meta.len()))
                    }),
                };
                match to_copy.map(|meta| copy(&real, &here.join(&name), &meta)) {
                    Some(Ok(meta)) => self.copied.push((name.into(), stamp(&meta))),
                    // One that has gone or cannot be read looks the same through a link.
                    _ => self.link(here, name)?,
                }
            }
        }
        Ok(())
    }

    fn link(&mut self, here: &Path, name: PathBuf) -> io::Result<()> {
        // A copy may have failed halfway.
        let _ = fs::remove_file(here.join(&name));
        symlink(self.real().join(&name), here.join(&name))?;
        self.linked.push(name.into());
        Ok(())
    }
}
