//! What a state directory holds, for telling it from a user's files in the same folder.

/// The default name of a state directory.
pub const DIR: &str = ".umbel";
pub const SERVER_FILE: &str = "server.json";
/// Holds a run's id, in a folder that Umbel has filled for that run. Such a folder is no part of an
/// app, even where it lies inside one.
pub const RUN_MARK: &str = ".umbel-run";

/// Has a folder for each lineage, with the paths that are the same for all of its attempts.
pub const LINEAGES: &str = "umbel.lineages";

/// Has a folder for each account, with the dependencies that its confined ServerApps have installed.
pub const ENVIRONMENTS: &str = "umbel.envs";

const NAMES: &[&str] = &[
    "accounts",
    "admin.token",
    "apps",
    "blob-store",
    "campaigns",
    checkpoints::FOLDER,
    "database",
    ENVIRONMENTS,
    "join.token",
    LINEAGES,
    "local",
    "nodes",
    "outputs",
    "owner",
    "postgres.blobs",
    "runs",
    "s3.blobs",
    SERVER_FILE,
    "server.log",
    "superexec.secret",
    "tls",
    "umbel.blobs",
    "umbel.bytecode",
    "umbel.job",
    "written",
];

/// Whether the directory is that of a server with accounts.
pub fn has_accounts(dir: &std::path::Path) -> bool {
    dir.join("accounts").exists()
}

/// Whether an entry of a state directory is Umbel's own.
pub fn is_own(name: &str) -> bool {
    NAMES.contains(&name) || name.starts_with("umbel.db")
}

/// The folder of a lineage, inside [`checkpoints::FOLDER`]. `checkpoints.py` describes its files.
pub mod checkpoints {
    use std::path::Path;

    pub const FOLDER: &str = "umbel.checkpoints";
    /// `UMBEL_CHECKPOINT_DIR`
    pub const APP: &str = "app";
    /// The states of the nodes that share the ServerApp's files.
    pub const NODES: &str = "nodes";
    /// Each checkpoint's model, for `umbel pull`.
    pub const MODELS: &str = "models";
    /// What the last attempt has changed in its working folder.
    pub const WRITES: &str = "writes";
    /// What the nodes' last messages have changed. Only a node that restarts needs it.
    pub const TRIES: &str = "tries";
    const FILES: &str = "files";
    const ROUNDS: &str = "rounds";
    const TRACES: &str = "traces";
    pub const PARTS: [&str; 7] = [APP, FILES, MODELS, NODES, ROUNDS, TRACES, WRITES];
    /// What starting over empties. The traces stay, since the nodes have seen those rounds.
    pub const SAVED_WORK: [&str; 4] = [ROUNDS, MODELS, FILES, APP];

    /// Any other file has the same content for as long as it exists.
    pub fn may_change(name: &Path) -> bool {
        [APP, TRACES, WRITES].iter().any(|part| name.starts_with(part))
    }

    pub fn is_draft(name: &Path) -> bool {
        let is_unfinished = name.extension().is_some_and(|end| end == "draft");
        name.starts_with(TRIES) || (is_unfinished && !name.starts_with(APP))
    }

    /// A checkpoint is copied after the files that it names.
    pub fn upload_stage(name: &Path) -> u8 {
        name.starts_with(ROUNDS).into()
    }
}
