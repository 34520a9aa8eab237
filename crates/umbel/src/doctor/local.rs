//! Checks of this machine: the installed `flwr` and the state directory.

use std::{
    ffi::OsStr,
    io::{self, ErrorKind, Write},
    path::Path,
    process::Stdio,
    time::Duration,
};

use tokio::process::Command;
use umbel_host::locks;
use umbel_wire::flower::releases::Release;

use crate::doctor::{Finding, Step, Verdict, dial::within, finding::quote};

/// Python can take minutes to start from a busy cluster file system.
const START_LIMIT: Duration = Duration::from_secs(300);
const LEAST_FREE_BYTES: u64 = 64 << 20;

/// `path` is the value of `PATH`.
pub async fn check_flwr(path: &OsStr) -> Finding {
    let mut command = Command::new("flwr");
    command.arg("--version").env("PATH", path).stdin(Stdio::null()).kill_on_drop(true);
    command.env("FLWR_TELEMETRY_ENABLED", "0").env("FLWR_DISABLE_UPDATE_CHECK", "1");
    let (oldest, newest) = (Release::oldest(), Release::newest_tested());
    let install = format!(
        "Activate the Python environment that has Flower, or run `pip install \
         'flwr>={oldest},<{}'`.",
        Release(newest.0 + 1)
    );
    let broken = |cause| {
        Step::Flwr.problem(Verdict::FlwrBroken, format!("`flwr --version` {cause}"), &install)
    };
    let output = match within(START_LIMIT, command.output()).await {
        Ok(output) => output,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let text = "flwr is not on PATH, or the Python that it names is gone";
            return Step::Flwr.problem(Verdict::FlwrMissing, text, &install);
        }
        Err(error) => return broken(format!("failed: {error}")),
    };
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        return broken(format!("failed: {}", quote(errors.trim().lines().last().unwrap_or(""))));
    }
    let printed = String::from_utf8_lossy(&output.stdout);
    let Some((version, release)) = printed.split_whitespace().find_map(|w| Some((w, release(w)?)))
    else {
        return broken(format!("printed no version: {}", quote(&printed)));
    };
    let outside = format!("flwr {version} is installed; Umbel supports {oldest} to {newest}");
    if release < (1, oldest.0) || release.0 > 1 {
        Step::Flwr.problem(Verdict::FlwrUnsupported, outside, &install)
    } else if release.1 > newest.0 {
        Step::Flwr.note(outside, format!("A newer release may work. If not: {install}"))
    } else {
        Step::Flwr.ok(format!("flwr {version} is installed"))
    }
}

fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}

/// Writes a file that never has a name. A directory yet to be made is judged by its parent.
pub fn check_directory(dir: &Path) -> Finding {
    let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("."));
    let free_bytes = || {
        // Only a real write meets a quota.
        let mut file = tempfile::tempfile_in(existing)?;
        file.write_all(&[1; 64 << 10])?;
        file.sync_all()?;
        Ok(umbel_host::disk::space(existing)?.map(|space| space.free))
    };
    let finding = judge_directory(dir, free_bytes());
    let lacks_locks = || tempfile::tempfile_in(existing).is_ok_and(|file| !locks::work_on(&file));
    if finding.verdict.is_none() && lacks_locks() {
        return Step::Directory.note(
            format!("{}, but its file system has no locks", finding.text),
            "Umbel works without them. A server takes 10 s longer to start after a crash, and no \
             other program may open its SQLite file while it runs.",
        );
    }
    finding
}

fn judge_directory(dir: &Path, free_bytes: io::Result<Option<u64>>) -> Finding {
    let dir = dir.display();
    let full = |cause| {
        Step::Directory.problem(
            Verdict::DirectoryFull,
            format!("{dir} is full: {cause}"),
            "Free some space, raise the quota, or give --dir a place on a larger file system.",
        )
    };
    let error = match free_bytes {
        Ok(Some(free @ ..LEAST_FREE_BYTES)) => return full(format!("{} KiB are free", free >> 10)),
        Ok(Some(free)) => {
            return Step::Directory.ok(format!("{dir} is writable, with {} MiB free", free >> 20));
        }
        Ok(None) => return Step::Directory.ok(format!("{dir} is writable")),
        Err(error) => error,
    };
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => full(error.kind().to_string()),
        ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied => Step::Directory.problem(
            Verdict::DirectoryReadOnly,
            format!("{dir} is read-only for this user: {}", error.kind()),
            "Check its owner and how it is mounted, or give --dir a place that you can write to.",
        ),
        _ => Step::Directory.problem(
            Verdict::DirectoryUnusable,
            format!("{dir} cannot be written to: {error}"),
            "Give --dir a directory on a working file system.",
        ),
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_directory_is_judged_by_the_write_and_then_by_its_room() {
        let verdict = |outcome| judge_directory(Path::new("d"), outcome).verdict;
        for (errno, expected) in [
            (Errno::ROFS, Verdict::DirectoryReadOnly),
            (Errno::ACCESS, Verdict::DirectoryReadOnly),
            (Errno::NOSPC, Verdict::DirectoryFull),
            (Errno::DQUOT, Verdict::DirectoryFull),
        ] {
            assert_eq!(verdict(Err(errno.into())), Some(expected));
        }
        assert_eq!(verdict(Ok(Some(LEAST_FREE_BYTES - 1))), Some(Verdict::DirectoryFull));
        assert_eq!(verdict(Ok(Some(LEAST_FREE_BYTES))), None);
    }

    #[test]
    fn checking_a_directory_leaves_nothing_in_it() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(check_directory(&dir.path().join("not/yet")).verdict, None);
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);

        let file = dir.path().join("file");
        std::fs::write(&file, "").unwrap();
        assert_eq!(check_directory(&file).verdict, Some(Verdict::DirectoryUnusable));
    }
}
