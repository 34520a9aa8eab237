//! Opens files below a folder that an app can write to, without following the app's links.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
    path::Path,
};

use rustix::{
    fs::{Mode, OFlags, mkdirat, openat},
    io::Errno,
};

/// Opening a pipe would wait for its other end.
const CAREFULLY: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

/// `None` unless it is a regular file.
pub fn open(dir: &Path, name: &Path) -> io::Result<Option<File>> {
    open_as(dir, name, OFlags::RDONLY)
}

pub fn open_to_write(dir: &Path, name: &Path) -> io::Result<Option<File>> {
    open_as(dir, name, OFlags::WRONLY)
}

/// Step by step, since a link may have taken the place of anything that was listed.
fn open_as(dir: &Path, name: &Path, access: OFlags) -> io::Result<Option<File>> {
    let step = |dir, part, access| openat(dir, part, access | CAREFULLY, Mode::empty());
    let mut parts = name.iter();
    let Some(last) = parts.next_back() else { return Ok(None) };
    let opened = rustix::fs::open(dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .and_then(|dir| parts.try_fold(dir, |dir, part| step(dir, part, OFlags::RDONLY)))
        .and_then(|dir| step(dir, last, access));
    match opened.map(File::from) {
        Ok(file) => Ok(file.metadata()?.is_file().then_some(file)),
        Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Makes a folder and opens it. The app may have put links in its way.
pub fn make_folder(dir: &Path, name: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut folder = rustix::fs::open(dir, flags, Mode::empty())?;
    for part in name {
        match mkdirat(&folder, part, Mode::from(0o777)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        folder = openat(folder, part, flags | OFlags::NOFOLLOW, Mode::empty())?;
    }
    Ok(folder)
}

/// Returns the file's size. A piece at 0 replaces the file, and one that would leave a gap is dropped.
pub fn write_at(folder: &OwnedFd, name: &OsStr, offset: u64, content: &[u8]) -> io::Result<u64> {
    let flags = OFlags::WRONLY | OFlags::CREATE | CAREFULLY;
    let file = File::from(openat(folder, name, flags, Mode::from(0o666))?);
    if offset == 0 {
        file.set_len(0)?;
    }
    if offset <= file.metadata()?.len() {
        file.write_all_at(content, offset)?;
    }
    Ok(file.metadata()?.len())
}
