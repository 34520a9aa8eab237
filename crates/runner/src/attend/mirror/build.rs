//! Makes a mirror. Only the folders on the way to stored or shared files are listed, so the cost does
//! not depend on what the others hold.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

use umbel_host::preload;
use umbel_run_state::MIRRORED_PARENTS;
use umbel_wire::flower::{fab, object::digest};

use super::{Mirror, stamp};
use crate::attend::own_copy::{APP_FOLDER, AppTree};

const BYTECODE: &str = "__pycache__";
/// A folder above the working directory with more entries lends each only when it is asked for.
const MOST_LENT: usize = 10_000;

/// The code of a run.
pub struct Code<'a> {
    pub fab: &'a [u8],
    /// The folder that it was packed from, if that is on this host.
    pub source: Option<PathBuf>,
    /// Below this folder, the runs of one FAB share its compiled modules.
    pub bytecode: &'a Path,
    /// The run works in the server's own working directory, and writes to that as it likes.
    pub works_in_real_folder: bool,
}

/// `base` with a relative path that may start with `..`.
pub(super) fn join(base: &Path, name: &Path) -> PathBuf {
    name.components().fold(base.to_owned(), |mut path, part| {
        match part {
            Component::ParentDir => _ = path.pop(),
            Component::CurDir => {}
            part => path.push(part),
        }
        path
    })
}

/// Removes whatever is there. A link is not followed.
fn clear(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(meta) if meta.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// `lend` in the preloaded library follows the same rule.
fn lend(real: &Path, link: &Path) -> io::Result<()> {
    let goes_up = |to: &Path| to.as_os_str().as_bytes().windows(2).any(|pair| pair == b"..");
    match fs::read_link(real) {
        // A link that stays inside its folder means the same in the mirror.
        Ok(to) if to.is_relative() && !goes_up(&to) => symlink(to, link),
        _ => preload::borrow(real, link),
    }
}

impl Mirror {
    /// With `is_workplace`, the run works in the mirror. Otherwise that has only the app's folder.
    pub fn build(&mut self, root: &Path, is_workplace: bool, code: &Code) -> io::Result<()> {
        // An earlier attempt's is still there if its files could not all be kept.
        clear(root)?;
        fs::create_dir_all(root)?;
        // The levels above give `../datasets` and `../results` a place too.
        let mut names: Vec<_> = self.real().iter().skip(1).collect();
        names.splice(..0, ["_".as_ref(); MIRRORED_PARENTS]);
        let here = root.join(names[names.len() - MIRRORED_PARENTS..].iter().collect::<PathBuf>());
        self.built = Some((root.into(), is_workplace.then(|| here.clone().into())));
        self.working_dir().map_or(Ok(()), fs::create_dir_all)?;
        // A service without a working directory has the root, which holds no files of an app.
        let is_shown = |_: &_| is_workplace && self.real().parent().is_some();
        let (levels, mut crowded) = (self.real().ancestors().zip(here.ancestors()), Vec::new());
        for (real, place) in levels.take(MIRRORED_PARENTS + 1).filter(is_shown) {
            if self.is_crowded(real) {
                preload::borrow(real, &place.join(preload::REST))?;
                crowded.push(("l", real.to_owned(), place.to_owned()));
            } else {
                self.fill_tree(real, place)?;
            }
        }

        let near = code.source.as_ref().and_then(|source| self.place_near_working_dir(source));
        let folder = near.unwrap_or_else(|| root.join(APP_FOLDER));
        let source = code.source.clone().map(Into::into);
        let workplace = self.working_dir().map(|here| (here.into(), self.real.clone()));
        let places = OsString::new();
        self.app = Some(AppTree { folder: folder.clone().into(), source, workplace, places });
        self.own_folder(&folder)?;
        if let Some(source) = &code.source {
            self.fill_tree(source, &folder)?;
        }
        let mut places = Vec::new();
        for (real, link) in self.shared_places() {
            if real.exists() && !link.parent().is_some_and(|parent| self.is_shared(parent)) {
                link.parent().map_or(Ok(()), |parent| self.own_folder(parent))?;
                clear(&link)?;
                let target = real.canonicalize()?;
                // Behind a link that leaves the user's folder, `..` means what it always does.
                if target == real || self.place_of(&target).is_some() {
                    preload::share(&target, &link)?;
                    places.extend((!code.works_in_real_folder).then_some(("s", target, link)));
                } else {
                    symlink(real, link)?;
                }
            }
        }
        let kind = if code.works_in_real_folder { "c" } else { "t" };
        places.extend(self.trees().map(|(real, place)| (kind, real, place)));
        places
            .extend(self.top().map(|(real, place)| ("a", real, place)).into_iter().chain(crowded));
        if let Some(app) = &mut self.app {
            for (kind, real, place) in places.iter().filter(|it| it.1.parent().is_some()) {
                let (real, place) = (real.as_os_str(), place.as_os_str());
                app.places.extend([kind.as_ref(), real, "\x1f".as_ref(), place, "\x1e".as_ref()]);
            }
        }
        self.put_code(&folder, code)
    }

    /// Where a real folder lies in the mirror, if relative paths from the working directory reach it.
    fn place_near_working_dir(&self, real: &Path) -> Option<PathBuf> {
        let here = self.working_dir()?;
        let levels = self.real().ancestors().zip(here.ancestors()).take(MIRRORED_PARENTS + 1);
        let mut levels = levels.filter(|(base, _)| base.parent().is_some());
        let place = levels.find_map(|(base, at)| Some(join(at, real.strip_prefix(base).ok()?)))?;
        let mut shared = self.shared.iter().map(|name| join(&here, name.as_ref()));
        (!shared.any(|shared| place.starts_with(shared))).then_some(place)
    }

    /// Whether a write to this path of the mirror would reach a real file that all runs share.
    fn is_shared(&self, path: &Path) -> bool {
        let is_linked = |link: &Path| link.is_symlink() && !preload::is_borrowed(link);
        self.shared_places().iter().any(|(_, link)| path.starts_with(link) && is_linked(link))
    }

    /// The library would not keep a state directory out of view.
    fn is_crowded(&self, real: &Path) -> bool {
        let holds_state = |folder: &Path| Path::new(&self.state_dir).starts_with(folder);
        let may_wait = real != self.real() && holds_state(real) == holds_state(self.real());
        may_wait && fs::read_dir(real).is_ok_and(|mut entries| entries.nth(MOST_LENT).is_some())
    }

    /// Lends the entries of a real folder that `folder` does not have yet.
    fn fill(&self, real: &Path, folder: &Path) -> io::Result<()> {
        for entry in fs::read_dir(real).into_iter().flatten().flatten() {
            let (real, link) = (entry.path(), folder.join(entry.file_name()));
            if !self.is_state(&real) {
                match lend(&real, &link) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                    other => other?,
                }
            }
        }
        Ok(())
    }

    /// Also keeps a state directory that lies deeper out of view, since it holds the mirror itself.
    fn fill_tree(&self, real: &Path, folder: &Path) -> io::Result<()> {
        self.fill(real, folder)?;
        let mut folder = folder.to_owned();
        for name in Path::new(&self.state_dir).strip_prefix(real).into_iter().flatten() {
            folder.push(name);
            if !folder.is_dir() {
                break;
            }
            self.own_folder(&folder)?;
        }
        Ok(())
    }

    /// Makes this path and those above it folders of the mirror's own, with what they showed before.
    fn own_folder(&self, folder: &Path) -> io::Result<()> {
        let Some(parent) = folder.parent().filter(|_| Some(folder) != self.root()) else {
            return Ok(());
        };
        self.own_folder(parent)?;
        if folder.symlink_metadata().is_ok_and(|meta| meta.is_dir()) {
            return Ok(());
        }
        let shown = folder.canonicalize().ok().or_else(|| self.real_path_of(folder));
        clear(folder)?;
        fs::create_dir(folder)?;
        shown.map_or(Ok(()), |real| self.fill(&real, folder))
    }

    /// Puts the stored code in the place of the live code.
    fn put_code(&mut self, folder: &Path, code: &Code) -> io::Result<()> {
        let hash = digest(code.fab);
        let bytecode = code.bytecode.join(hex::encode(&hash[..8]));
        // Python knows a source by its size and time, so all runs of a FAB give it the same time.
        // It lies in the 1980s or 1990s, which a zip file can hold.
        let seconds = (1 << 29) + (u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]) >> 4);
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into());
        fab::each_file(code.fab, |name, content| {
            let (path, inside) = (join(folder, name), name.with_file_name(""));
            if self.is_shared(&path) || name.starts_with(fab::ADDED_FOLDER) {
                return Ok(());
            }
            if name == Path::new("pyproject.toml") {
                // The packed one would look like an edit to `git diff`.
                let (mut packed, live) = (Vec::new(), fs::read(&path).unwrap_or_default());
                content.read_to_end(&mut packed)?;
                let shown = if fab::is_packed_form_of(&packed, &live) { live } else { packed };
                return self.put(&path, &mut &shown[..], Some(time));
            }
            self.put(&path, content, Some(time))?;
            let (link, compiled) = (path.with_file_name(BYTECODE), bytecode.join(inside));
            if name.extension().is_some_and(|end| end == "py")
                && !fs::read_link(&link).is_ok_and(|to| to == compiled)
            {
                clear(&link)?;
                fs::create_dir_all(&compiled)?;
                symlink(compiled, link)?;
            }
            Ok(())
        })
    }

    /// Gives the mirror this content in the place of a real file's. Does nothing for a file that the
    /// mirror does not show, or that all runs share.
    pub fn restore(&mut self, real: &Path, content: &[u8]) -> io::Result<()> {
        let above =
            |(top, place): (PathBuf, PathBuf)| Some(place.join(real.strip_prefix(top).ok()?));
        match self
            .place_of(real)
            .or_else(|| self.top().and_then(above))
            .filter(|path| !self.is_shared(path))
        {
            Some(path) => self.put(&path, &mut { content }, None),
            None => Ok(()),
        }
    }

    fn put(
        &mut self,
        path: &Path,
        content: &mut dyn io::Read,
        time: Option<SystemTime>,
    ) -> io::Result<()> {
        path.parent().map_or(Ok(()), |parent| self.own_folder(parent))?;
        let live = self.real_path_of(path).and_then(|real| real.metadata().ok());
        clear(path)?;
        let mut file = File::create_new(path)?;
        io::copy(content, &mut file)?;
        // A FAB does not say which of its files are programs.
        live.filter(|it| it.is_file())
            .map_or(Ok(()), |it| file.set_permissions(it.permissions()))?;
        time.map_or(Ok(()), |time| file.set_modified(time))?;
        self.copied.push((self.name_of(path).into(), stamp(&file.metadata()?)));
        Ok(())
    }
}
