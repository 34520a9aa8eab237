use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What confined ServerApps may use beyond the system and their own folders, and what they may not.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Boundary {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// Out of reach even where they lie inside something that is allowed.
    pub protected: Vec<PathBuf>,
    /// TCP ports at which the server's user might be let in without a secret.
    pub closed_ports: Vec<u16>,
}
