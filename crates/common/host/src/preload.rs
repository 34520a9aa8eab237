//! The library that the processes of an app preload, so that Umbel sees the writes of C code too.
//!
//! Its source is in `preload/`, and it has three independent uses.
//!
//! - A mirror is made of *borrowed* links. To the app, each looks like the file or folder that it
//!   leads to. Before a call changes one, the library replaces the link: with a copy of the file, or
//!   with a new folder of borrowed links. A borrowed link is known by the start of its target, so the
//!   library needs no settings for that. A *shared* link is disguised too, but is written through.
//!   `places.c` keeps `..` from leaving the mirror there, and `unwatched.c` deals with programs that
//!   do not load the library.
//! - Before a call first changes a path that `UMBEL_UNDO` covers, the library records what the path
//!   was, so that the runner can undo the change. `undo.c` describes the variable.
//! - `reads.c` notes the files that C libraries read, for a campaign's fingerprint.
//!
//! In a confined app, it also lets CUDA start, as `writes.c` explains, and `denials.c` notes what the
//! app was denied.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::IntoRawFd,
        unix::{ffi::OsStrExt, fs::symlink},
    },
    path::Path,
    sync::OnceLock,
};

use rustix::fs::{MemfdFlags, memfd_create};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const VARIABLE: &str = "LD_PRELOAD";
/// Stands before the absolute path that a borrowed link leads to, and does not change its meaning.
const BORROWED: &str = "/.//.";
const SHARED: &str = "/././.";
/// The start of the name of a copy that the library has not finished.
pub const DRAFT: &str = ".umbel-draft-";
/// A borrowed link of this name makes the library lend a folder's entries when they are asked for.
pub const REST: &str = ".umbel-draft-rest";

/// A file in memory that lasts as long as this process. A folder could be mounted `noexec`, or have a
/// space in its path, which `LD_PRELOAD` cannot hold.
pub fn in_memory(content: &[u8]) -> io::Result<String> {
    in_memory_with(content, MemfdFlags::CLOEXEC)
}

fn in_memory_with(content: &[u8], flags: MemfdFlags) -> io::Result<String> {
    let mut file = File::from(memfd_create("umbel-preload", flags)?);
    file.write_all(content)?;
    Ok(format!("/proc/{}/fd/{}", fs::read_link("/proc/self")?.display(), file.into_raw_fd()))
}

/// The variable that makes a child preload the library, for as long as this process lives.
pub fn variable() -> io::Result<(&'static str, OsString)> {
    static COPY: OnceLock<String> = OnceLock::new();
    let copy = COPY.get().map_or_else(|| in_memory(LIBRARY), |copy| Ok(copy.clone()))?;
    Ok(naming(COPY.get_or_init(|| copy)))
}

/// The same for the program that this process is about to become.
pub(crate) fn variable_for_exec() -> io::Result<(&'static str, OsString)> {
    Ok(naming(&in_memory_with(LIBRARY, MemfdFlags::empty())?))
}

fn naming(copy: &str) -> (&'static str, OsString) {
    // The user's own libraries come first, and pass their calls on to this one.
    let mut list = env::var_os(VARIABLE).unwrap_or_default();
    if !list.is_empty() {
        list.push(":");
    }
    list.push(copy);
    (VARIABLE, list)
}

/// Makes a borrowed link to `real`, which is absolute.
pub fn borrow(real: &Path, link: &Path) -> io::Result<()> {
    link_with_mark(BORROWED, real, link)
}

/// Makes a shared link to `real`, which is absolute.
pub fn share(real: &Path, link: &Path) -> io::Result<()> {
    link_with_mark(SHARED, real, link)
}

fn link_with_mark(mark: &str, real: &Path, link: &Path) -> io::Result<()> {
    let mut target = OsString::from(mark);
    target.push(real);
    symlink(target, link)
}

pub fn is_borrowed(link: &Path) -> bool {
    fs::read_link(link).is_ok_and(|to| to.as_os_str().as_bytes().starts_with(BORROWED.as_bytes()))
}
