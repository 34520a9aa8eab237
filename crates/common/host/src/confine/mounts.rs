//! Covers protected paths in a mount namespace of this process's own.
//!
//! Landlock comes afterwards. It keeps the process from changing these mounts, and from reaching
//! another process's view of the files through `/proc`.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use rustix::{
    fs::{Access, CWD, StatVfsMountFlags, access, statvfs},
    mount::{
        MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
        mount_bind, mount_change, mount_remount, move_mount, open_tree, unmount,
    },
    process::{getegid, geteuid},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space},
};

use super::Boundary;
use crate::process::{self, Process};

#[expect(deprecated, reason = "only the flag for the table of open files is unsound")]
fn enter_namespace() -> io::Result<()> {
    use rustix::thread::unshare;
    if unshare(UnshareFlags::NEWNS).is_err() {
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    // What the host mounts later, as an automounter does, still arrives here.
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// A view of the path as it is now, which can be attached elsewhere.
fn view(path: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(open_tree(CWD, path, flags | OpenTreeFlags::AT_RECURSIVE)?)
}

fn attach(view: OwnedFd, place: &Path) -> io::Result<()> {
    Ok(move_mount(view, "", CWD, place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn make_read_only(path: &Path) -> io::Result<()> {
    let mut flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    // A user namespace may not drop a flag that the mount came with.
    flags.set(MountFlags::NOEXEC, statvfs(path)?.f_flag.contains(StatVfsMountFlags::NOEXEC));
    Ok(mount_remount(path, flags, "")?)
}

/// The folders above these paths that the app could rename. A later run would then get its covers
/// on other files.
fn movable_ancestors(paths: &[PathBuf]) -> BTreeSet<&Path> {
    let is_movable =
        |path: &&Path| path.parent().is_some_and(|above| access(above, Access::WRITE_OK).is_ok());
    paths.iter().flat_map(|path| path.ancestors().skip(1)).filter(is_movable).collect()
}

/// A readable or writable path inside a protected folder, which is attached on top of the cover.
struct Exception {
    path: PathBuf,
    is_folder: bool,
    is_writable: bool,
    view: OwnedFd,
}

/// The protected paths that exist, without those inside others.
fn outermost(boundary: &Boundary) -> Vec<PathBuf> {
    let mut protected = boundary.resolve_protected();
    protected.retain(|path| path.exists());
    protected.sort();
    protected.dedup_by(|inner, outer| inner.starts_with(outer));
    protected
}

/// To be called while the real files can be seen.
fn exceptions(boundary: &Boundary, protected: &[PathBuf]) -> io::Result<Vec<Exception>> {
    let mut found = Vec::new();
    for (paths, is_writable) in [(&boundary.readable, false), (&boundary.writable, true)] {
        for path in paths.iter().filter_map(|path| path.canonicalize().ok()) {
            if protected.iter().any(|outer| path.starts_with(outer)) {
                let (is_folder, view) = (path.is_dir(), view(&path)?);
                found.push(Exception { path, is_folder, is_writable, view });
            }
        }
    }
    Ok(found)
}

/// These covers are writable before, and not afterwards.
fn attach_to_covers(exceptions: Vec<Exception>, covers: &[PathBuf]) -> io::Result<()> {
    for Exception { path, is_folder, is_writable, view } in exceptions {
        fs::create_dir_all(if is_folder { &path } else { path.parent().unwrap_or(&path) })?;
        if !path.exists() {
            File::create(&path)?;
        }
        attach(view, &path)?;
        if !is_writable {
            make_read_only(&path)?;
        }
    }
    covers.iter().try_for_each(|cover| make_read_only(cover))
}

/// This process must have one thread.
pub(super) fn cover(boundary: &Boundary) -> io::Result<()> {
    let protected = outermost(boundary);
    let ancestors = movable_ancestors(&protected);
    let first_folder = protected.iter().find(|path| path.is_dir());

    enter_namespace()?;
    let exceptions = exceptions(boundary, &protected)?;
    // The kernel renames no folder that has a mount on it anywhere in this namespace. So the views of
    // the ancestors are stacked under the first cover, where they do not get in the app's way.
    let pins = ancestors.into_iter().map(view).collect::<io::Result<Vec<_>>>()?;
    for (pin, place) in pins.into_iter().zip(first_folder.into_iter().cycle()) {
        attach(pin, place)?;
    }
    protected.iter().try_for_each(|path| put_cover(path))?;
    attach_to_covers(exceptions, &protected)
}

/// Hides a folder under an empty one, and a file under a device. `make_read_only` must follow.
fn put_cover(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(mount("tmpfs", path, "tmpfs", MountFlags::empty(), c"mode=700")?);
    }
    // Once its mount allows no devices, not even root can open it.
    Ok(mount_bind("/dev/null", path)?)
}

fn identity(path: impl AsRef<Path>) -> io::Result<(u64, u64)> {
    fs::metadata(path).map(|meta| (meta.dev(), meta.ino()))
}

fn is_shared_with(pid: u32, entry: &str) -> io::Result<bool> {
    Ok(identity(format!("/proc/{pid}/{entry}"))? == identity(format!("/proc/self/{entry}"))?)
}

/// Joins the user namespace of a confined process, which gives the right to change its mounts.
/// Returns its mount namespace.
fn join_user_of(pid: u32) -> io::Result<File> {
    // It has made its covers once it has become another program.
    while is_shared_with(pid, "exe")? {
        thread::sleep(Duration::from_millis(2));
    }
    if is_shared_with(pid, "ns/mnt")? {
        return Err(io::Error::other("the process has no mounts of its own"));
    }
    let mounts = File::open(format!("/proc/{pid}/ns/mnt"))?;
    if !is_shared_with(pid, "ns/user")? {
        let users = File::open(format!("/proc/{pid}/ns/user"))?;
        move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))?;
    }
    Ok(mounts)
}

/// One process for each mount namespace below this process's own.
pub(super) fn covered_descendants() -> Vec<Process> {
    let mut seen = HashSet::<_>::from_iter(identity("/proc/self/ns/mnt"));
    let mut found = process::descendants();
    found.retain(|it| identity(format!("/proc/{}/ns/mnt", it.pid)).is_ok_and(|ns| seen.insert(ns)));
    found
}

/// Covers each protected path that this other process sees as it really is. This process must have
/// one thread.
pub(super) fn cover_again(pid: u32, boundary: &Boundary) -> io::Result<()> {
    let protected = outermost(boundary);
    let real = Vec::from_iter(protected.iter().map(|path| identity(path).ok()));
    move_into_link_name_space(join_user_of(pid)?.as_fd(), Some(LinkNameSpaceType::Mount))?;
    for (path, real) in protected.iter().zip(real) {
        if real.is_some() && identity(path).ok() == real {
            put_cover(path)?;
            make_read_only(path)?;
        }
    }
    Ok(())
}

/// Gives a process that was covered with `old` the exceptions of `new` in the place of its own. Both
/// protect the same paths, and no cover is lifted meanwhile. This process must have one thread.
pub(super) fn replace_exceptions(pid: u32, old: &Boundary, new: &Boundary) -> io::Result<()> {
    let mounts = join_user_of(pid)?;
    let mut protected = outermost(new);
    protected.retain(|path| path.is_dir());
    // A view can be taken only in a namespace that this user owns.
    enter_namespace()?;
    let exceptions = exceptions(new, &protected)?;

    move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
    for folder in &protected {
        mount_remount(folder, MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV, "")?;
    }
    let mut spent = Vec::from_iter(old.readable.iter().chain(&old.writable));
    spent.sort();
    // One inside another goes with the outer one.
    spent.dedup_by(|inner, outer| inner.starts_with(outer));
    for path in spent.into_iter().filter(|path| protected.iter().any(|it| path.starts_with(it))) {
        unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?;
        fs::remove_dir(path)?;
    }
    attach_to_covers(exceptions, &protected)
}
