//! Whom a client trusts. The CA's file is read for each connection, so it can change under a node.

use std::{
    io,
    path::{self, Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use rustls::{
    CertificateError, ClientConfig, RootCertStore,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, ServerName},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::spawn_blocking,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{TlsError, VERSIONS, at, read_certificates};
use crate::{Expiry, dial::host_of};

#[derive(Clone)]
pub struct ClientTls(Arc<Trust>);

struct Trust {
    source: Source,
    /// The last that could be read.
    roots: Mutex<Roots>,
    /// What the log last said was wrong with the file.
    complaint: Mutex<Option<TlsError>>,
}

enum Source {
    File(PathBuf),
    System,
    /// One that cannot be read again, such as a pipe.
    Fixed,
}

struct Roots {
    store: Arc<RootCertStore>,
    certificates: Vec<CertificateDer<'static>>,
}

impl Roots {
    fn of(certificates: Vec<CertificateDer<'static>>) -> Result<Self, rustls::Error> {
        let mut store = RootCertStore::empty();
        certificates.iter().try_for_each(|certificate| store.add(certificate.clone()))?;
        Ok(Self { store: store.into(), certificates })
    }

    fn in_file(file: &Path) -> Result<Self, TlsError> {
        Self::of(read_certificates(file)?).map_err(at(file))
    }

    fn of_system() -> Self {
        let (mut store, certificates) =
            (RootCertStore::empty(), rustls_native_certs::load_native_certs().certs);
        store.add_parsable_certificates(certificates.iter().cloned());
        Self { store: store.into(), certificates }
    }
}

impl Trust {
    fn read_again(&self) {
        let fresh = match &self.source {
            Source::File(file) => Roots::in_file(file),
            Source::System => Ok(Roots::of_system()),
            Source::Fixed => return,
        };
        let error = fresh.map(|fresh| *self.roots.lock() = fresh).err();
        let mut complaint = self.complaint.lock();
        if let Some(error) = error.as_ref().filter(|_| error != *complaint) {
            tracing::warn!("keeping the CA that was read before: {error}");
        }
        *complaint = error;
    }
}

impl ClientTls {
    /// Trusts the certificates in this file, or else the system's.
    pub fn trusting(file: Option<&Path>) -> Result<Self, TlsError> {
        let Some(file) = file else { return Ok(Self::new(Source::System, Roots::of_system())) };
        let roots = Roots::in_file(file)?;
        let source = match file.is_file() {
            true => Source::File(path::absolute(file).map_err(at(file))?),
            false => Source::Fixed,
        };
        Ok(Self::new(source, roots))
    }

    /// Trusts one self-signed certificate, given in DER.
    pub fn pinning(certificate: Vec<u8>) -> Result<Self, rustls::Error> {
        Ok(Self::new(Source::Fixed, Roots::of(vec![certificate.into()])?))
    }

    fn new(source: Source, roots: Roots) -> Self {
        Self(Arc::new(Trust { source, roots: roots.into(), complaint: Mutex::default() }))
    }

    async fn read_again(&self) -> io::Result<()> {
        let trust = self.0.clone();
        Ok(spawn_blocking(move || trust.read_again()).await?)
    }

    /// `address` is the `HOST:PORT` that `stream` leads to; `protocol` is `h2` or `http/1.1`.
    pub async fn handshake<S>(
        &self,
        stream: S,
        address: &str,
        protocol: &str,
    ) -> io::Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let name = ServerName::try_from(host_of(address).to_owned()).map_err(io::Error::other)?;
        if let Source::File(_) = self.0.source {
            self.read_again().await?;
        }
        let mut config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .expect(VERSIONS)
            .with_root_certificates(self.0.roots.lock().store.clone())
            .with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let secured = TlsConnector::from(Arc::new(config)).connect(name, stream).await;
        // The system's are many files, so they are read again only when they have not been enough.
        if matches!(self.0.source, Source::System) && secured.as_ref().is_err_and(is_unknown_ca) {
            self.read_again().await?;
        }
        secured
    }

    /// Adds to a failed handshake's error which file lacks the server's CA, if that is the cause.
    pub(crate) fn explain(&self, error: io::Error) -> io::Error {
        let trusted = match &self.0.source {
            _ if !is_unknown_ca(&error) => return error,
            Source::File(file) => format!("in {}", file.display()),
            Source::System => "that this system trusts".to_owned(),
            Source::Fixed => return error,
        };
        io::Error::new(error.kind(), format!("{error}: no CA {trusted} has signed it"))
    }

    /// For the chain that a server has presented.
    pub fn expiries(&self, chain: &[CertificateDer<'_>]) -> Vec<Expiry> {
        Expiry::of_chain(chain, &self.0.roots.lock().certificates)
    }
}

/// A CA that was made anew may have the old one's name, and then it is the signature that fails.
fn is_unknown_ca(error: &io::Error) -> bool {
    use CertificateError::{BadSignature, UnknownIssuer};
    matches!(
        error.get_ref().and_then(|cause| cause.downcast_ref()),
        Some(rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature))
    )
}
