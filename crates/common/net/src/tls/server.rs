//! The certificate that a server presents. It follows its files, and warns before it expires.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use chrono::Utc;
use parking_lot::{Mutex, RwLock};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio_rustls::TlsAcceptor;

use super::{TlsError, VERSIONS, at, read_certificates};
use crate::{CertificateRole, Expiry, ExpiryWarnings, metrics::METRICS};

const RELOAD_EVERY: Duration = Duration::from_secs(2);

/// By certificate file, since the Runtime API can have a certificate of its own.
static EXPIRIES: Mutex<BTreeMap<PathBuf, Vec<Expiry>>> = Mutex::new(BTreeMap::new());

/// A certificate and key that follow their files.
#[derive(Debug)]
struct CertificateFiles {
    certificate: PathBuf,
    key: PathBuf,
    /// Read only for its date.
    ca: Option<PathBuf>,
    current: RwLock<Arc<CertifiedKey>>,
}

/// The key's file may hold several keys, as it does in the middle of a renewal.
fn load(certificate: &Path, key: &Path) -> Result<Arc<CertifiedKey>, TlsError> {
    let chain = read_certificates(certificate)?;
    let mut cause = "it holds no PEM private key".to_owned();
    for private in PrivateKeyDer::pem_file_iter(key).map_err(at(key))? {
        match CertifiedKey::from_der(chain.clone(), private.map_err(at(key))?, &default_provider())
        {
            Ok(pair) => return Ok(Arc::new(pair)),
            Err(error) => cause = format!("it does not go with {}: {error}", certificate.display()),
        }
    }
    Err(at(key)(cause))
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
    pub fn watch(
        certificate: PathBuf,
        key: PathBuf,
        ca: Option<PathBuf>,
    ) -> Result<Self, TlsError> {
        let current = RwLock::new(load(&certificate, &key)?);
        let identity = Arc::new(CertificateFiles { certificate, key, ca, current });
        let mut warnings = ExpiryWarnings::default();
        identity.check_expiry(&mut warnings);
        let watched = Arc::downgrade(&identity);
        std::thread::spawn(move || {
            let mut last_error = None;
            while let Some(identity) = watched.upgrade() {
                let error = identity.reload().err();
                if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                    tracing::warn!("keeping the old certificate: {error}");
                }
                last_error = error;
                identity.check_expiry(&mut warnings);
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

    fn check_expiry(&self, warnings: &mut ExpiryWarnings) {
        let roots = self.ca.as_deref().and_then(|ca| read_certificates(ca).ok());
        let expiries = Expiry::of_chain(&self.current.read().cert, &roots.unwrap_or_default());
        for warning in warnings.due(&expiries, Utc::now()) {
            tracing::warn!("{}: {warning}", self.certificate.display());
        }

        let mut all = EXPIRIES.lock();
        all.insert(self.certificate.clone(), expiries);
        for role in [CertificateRole::Server, CertificateRole::Ca] {
            let (gauges, label) = (&METRICS.certificate_expiry, [role.label()]);
            match all.values().flatten().filter(|it| it.role == role).map(|it| it.at).min() {
                Some(first) => gauges.with_label_values(&label).set(first.timestamp()),
                None => _ = gauges.remove_label_values(&label),
            }
        }
    }
}
