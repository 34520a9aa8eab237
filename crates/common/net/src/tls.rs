//! TLS for both ends. One port offers HTTP/2 and HTTP/1.1 through ALPN.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::RwLock;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

const VERSIONS: &str = "the provider has cipher suites for the default versions";
const RELOAD_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct TlsError {
    path: PathBuf,
    cause: String,
}

fn at<E: ToString>(path: &Path) -> impl FnOnce(E) -> TlsError {
    |cause| TlsError { path: path.to_owned(), cause: cause.to_string() }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let all: Vec<_> =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(at(path))?;
    if all.is_empty() { Err(at(path)("it holds no PEM certificate")) } else { Ok(all) }
}

/// A certificate and key that follow their files.
#[derive(Debug)]
struct CertificateFiles {
    certificate: PathBuf,
    key: PathBuf,
    current: RwLock<Arc<CertifiedKey>>,
}

fn load(certificate: &Path, key: &Path) -> Result<Arc<CertifiedKey>, TlsError> {
    let private = PrivateKeyDer::from_pem_file(key).map_err(at(key))?;
    let pair = CertifiedKey::from_der(certificates(certificate)?, private, &default_provider());
    let mismatch =
        |error| at(key)(format!("it does not go with {}: {error}", certificate.display()));
    pair.map(Arc::new).map_err(mismatch)
}

impl ResolvesServerCert for CertificateFiles {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.read().clone())
    }
}

#[derive(Clone)]
pub struct ServerTls(pub(crate) TlsAcceptor);

impl ServerTls {
    /// New connections get a renewed certificate within seconds of its files changing.
    pub fn watch(certificate: PathBuf, key: PathBuf) -> Result<Self, TlsError> {
        let current = RwLock::new(load(&certificate, &key)?);
        let identity = Arc::new(CertificateFiles { certificate, key, current });
        let watched = Arc::downgrade(&identity);
        std::thread::spawn(move || {
            let mut last_error = None;
            while let Some(identity) = watched.upgrade() {
                let error = identity.reload().err();
                if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                    tracing::warn!("keeping the old certificate: {error}");
                }
                last_error = error;
                drop(identity);
                std::thread::sleep(RELOAD_EVERY);
            }
        });
        Ok(Self::resolving(identity))
    }

    /// For a certificate and a PKCS #8 key, both in DER, that are kept in no file.
    pub fn fixed(certificate: Vec<u8>, key: Vec<u8>) -> Result<Self, rustls::Error> {
        let key = PrivateKeyDer::Pkcs8(key.into());
        let pair = CertifiedKey::from_der(vec![certificate.into()], key, &default_provider())?;
        Ok(Self::resolving(Arc::new(SingleCertAndKey::from(pair))))
    }

    fn resolving(identity: Arc<dyn ResolvesServerCert>) -> Self {
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .expect(VERSIONS)
            .with_no_client_auth()
            .with_cert_resolver(identity);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Self(Arc::new(config).into())
    }
}

impl CertificateFiles {
    fn reload(&self) -> Result<(), TlsError> {
        let fresh = load(&self.certificate, &self.key)?;
        if fresh.cert != self.current.read().cert {
            *self.current.write() = fresh;
            tracing::info!("loaded the new certificate in {}", self.certificate.display());
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct ClientTls(Arc<RootCertStore>);

impl ClientTls {
    /// Trusts the certificates in this file, or else the system's.
    pub fn trusting(file: Option<&Path>) -> Result<Self, TlsError> {
        let mut roots = RootCertStore::empty();
        match file {
            Some(file) => {
                certificates(file)?.into_iter().try_for_each(|c| roots.add(c)).map_err(at(file))?
            }
            None => {
                _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs)
            }
        }
        Ok(Self(Arc::new(roots)))
    }

    /// Trusts one self-signed certificate, given in DER.
    pub fn pinning(certificate: Vec<u8>) -> Result<Self, rustls::Error> {
        let mut roots = RootCertStore::empty();
        roots.add(certificate.into())?;
        Ok(Self(Arc::new(roots)))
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
        let host =
            address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let mut config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .expect(VERSIONS)
            .with_root_certificates(self.0.clone())
            .with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    }
}
