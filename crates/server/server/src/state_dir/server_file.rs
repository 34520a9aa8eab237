//! `server.json`, by which other commands and batch scripts find a running server.

use std::{
    fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use umbel_host::hostname;
use umbel_net::{ClientTls, TlsError};

#[derive(Serialize, Deserialize)]
pub struct ServerFile {
    pub instance: String,
    pub pid: u32,
    pub version: String,
    pub host: String,
    pub tls: bool,
    /// The CA to trust, unless that is one of the system's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root_certificates: Option<PathBuf>,
    pub addresses: Addresses,
}

#[derive(Serialize, Deserialize)]
pub struct Addresses {
    pub fleet: String,
    pub control: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<String>,
}

impl ServerFile {
    pub fn path(dir: &Path) -> PathBuf {
        dir.join("server.json")
    }

    pub fn read(dir: &Path) -> io::Result<Self> {
        let path = Self::path(dir);
        let file = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
        file.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }

    /// A reader sees all of it or nothing.
    pub fn write(&self, dir: &Path) -> io::Result<()> {
        let draft = dir.join("server.draft");
        fs::write(&draft, serde_json::to_string_pretty(self)? + "\n")?;
        fs::rename(draft, Self::path(dir))
    }

    /// How to secure a connection. `own` is a CA that the user named.
    pub fn client_tls(&self, own: Option<&Path>) -> Result<Option<ClientTls>, TlsError> {
        self.tls.then(|| ClientTls::trusting(own.or(self.root_certificates.as_deref()))).transpose()
    }

    /// Where to connect for an address that the server listens on.
    pub fn reach(&self, address: &str) -> String {
        match address.parse::<SocketAddr>() {
            Ok(wildcard) if wildcard.ip().is_unspecified() => {
                let host = match wildcard {
                    _ if self.host != hostname() => &self.host,
                    SocketAddr::V4(_) => "127.0.0.1",
                    SocketAddr::V6(_) => "[::1]",
                };
                format!("{host}:{}", wildcard.port())
            }
            _ => address.to_owned(),
        }
    }
}
