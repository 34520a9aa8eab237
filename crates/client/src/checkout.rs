//! Asks git which commit an app is built from.

use std::{collections::HashSet, path::Path, process::Stdio};

use tokio::process::Command;
use umbel_wire::umbel::Checkout;

async fn git(folder: &Path, arguments: &[&str]) -> Option<Vec<u8>> {
    let mut command = Command::new("git");
    // Many jobs may ask at once, and none must lock the user's index.
    command.arg("--no-optional-locks").args(arguments).current_dir(folder);
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await.ok()?;
    output.status.success().then_some(output.stdout)
}

/// `files` are the app's, by their paths in its folder. Other files that git does not track, such
/// as logs and results, do not make the tree dirty. `None` unless git knows the folder.
pub async fn of(app: &Path, files: &[String]) -> Option<Checkout> {
    let commit = git(app, &["rev-parse", "--verify", "HEAD"]).await?;
    let changes = git(app, &["status", "--porcelain", "--untracked-files=no"]).await?;
    let tracked = git(app, &["ls-files", "-z", "--recurse-submodules"]).await?;
    let tracked: HashSet<_> = tracked.split(|&byte| byte == 0).collect();
    let is_untracked =
        |name: &String| !tracked.contains(name.as_bytes()) && app.join(name).exists();
    Some(Checkout {
        commit: String::from_utf8(commit).ok()?.trim().to_owned(),
        dirty: !changes.is_empty() || files.iter().any(is_untracked),
    })
}
