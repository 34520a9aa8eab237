//! What a state directory holds, for telling it from a user's files in the same folder.

/// The default name of a state directory.
pub const DIR: &str = ".umbel";
pub const SERVER_FILE: &str = "server.json";

const NAMES: &[&str] = &[
    "accounts",
    "admin.token",
    "apps",
    "blob-store",
    "campaigns",
    "database",
    "join.token",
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
    "written",
];

/// Whether an entry of a state directory is Umbel's own.
pub fn is_own(name: &str) -> bool {
    NAMES.contains(&name) || name.starts_with("umbel.db")
}
