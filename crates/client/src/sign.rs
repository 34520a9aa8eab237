//! Signs an app as git signs a commit: through `ssh-keygen`, which knows about passphrases, agents and
//! hardware keys.

use std::{fs, path::Path, process::Stdio};

use anyhow::Context;
use bytes::Bytes;
use tokio::process::Command;
use umbel_wire::{
    app_signature::{self, NAMESPACE},
    flower::{fab, repack},
};

use crate::usage;

/// Returns the FAB as the server will store it, and its signature if there is a key. `key` is a
/// private key's file, or a public key's whose private half is in the agent.
pub async fn with(key: Option<&Path>, fab: Bytes) -> anyhow::Result<(Bytes, Option<String>)> {
    let Some(key) = key else { return Ok((fab, None)) };
    let shown = key.display();
    fs::File::open(key).map_err(|error| usage(format!("--sign: cannot read {shown}: {error}")))?;
    fab::check_size(&fab).map_err(usage)?;
    let fab = repack::without(fab, |_| false).map_err(usage)?;
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("app"), &fab)?;

    // Its standard input and error stay ours, since it may ask for a passphrase or a touch.
    let status = Command::new("ssh-keygen")
        .args(["-q", "-Y", "sign", "-n", NAMESPACE, "-f"])
        .args([key, &folder.path().join("app")])
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .status()
        .await
        .map_err(|error| {
            usage(format!("--sign needs `ssh-keygen` of OpenSSH 8.1 or later on PATH: {error}"))
        })?;
    if !status.success() {
        return Err(usage(format!("`ssh-keygen -Y sign` could not sign with {shown} ({status})")));
    }
    let signature = fs::read_to_string(folder.path().join("app.sig"))
        .context("`ssh-keygen -Y sign` wrote no signature")?;
    match app_signature::signer(&fab, &signature) {
        Some(_) => Ok((fab, Some(signature))),
        None => Err(usage(format!(
            "no site could check a signature by {shown}; use a plain Ed25519, ECDSA or RSA key"
        ))),
    }
}
