//! TLS for both ends. One port offers HTTP/2 and HTTP/1.1 through ALPN.

mod client;
mod server;

use std::path::{Path, PathBuf};

pub use client::ClientTls;
use rustls::pki_types::{CertificateDer, pem::PemObject};
pub use server::ServerTls;

const VERSIONS: &str = "the provider has cipher suites for the default versions";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct TlsError {
    path: PathBuf,
    cause: String,
}

fn at<E: ToString>(path: &Path) -> impl FnOnce(E) -> TlsError {
    |cause| TlsError { path: path.to_owned(), cause: cause.to_string() }
}

/// Those of a PEM file, which must hold at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let all: Vec<_> =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(at(path))?;
    if all.is_empty() { Err(at(path)("it holds no PEM certificate")) } else { Ok(all) }
}
