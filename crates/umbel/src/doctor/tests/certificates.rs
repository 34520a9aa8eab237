use std::{net::SocketAddr, sync::Arc};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};
use rustls::{ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivatePkcs8KeyDer};
use tokio::{io, net::TcpStream};
use tokio_rustls::TlsAcceptor;
use umbel_net::ClientTls;

use crate::doctor::{Subject, Verdict::*, tests::mocks::*};

struct Ca(CertifiedIssuer<'static, KeyPair>);

impl Ca {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn client(&self, address: SocketAddr) -> Subject {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, self.0.pem()).unwrap();
        Subject { tls: Some(ClientTls::trusting(Some(file.path())).unwrap()), ..target(address) }
    }

    async fn server(&self, name: &str, years: [i32; 2]) -> SocketAddr {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        [params.not_before, params.not_after] = years.map(|year| date_time_ymd(year, 1, 1));
        let key = KeyPair::generate().unwrap();
        let chain = vec![params.signed_by(&key, &self.0).unwrap().into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let config = ServerConfig::builder_with_provider(default_provider().into());
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key);
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
        let umbel = Umbel::default().start().await;
        each_connection(move |stream| {
            let accepting = acceptor.accept(stream);
            async move {
                let mut outer = accepting.await?;
                io::copy_bidirectional(&mut outer, &mut TcpStream::connect(umbel).await?).await
            }
        })
        .await
    }
}

const HERE: &str = "127.0.0.1";
const VALID: [i32; 2] = [2000, 3000];

#[tokio::test]
async fn a_good_certificate_passes_and_plaintext_does_not() {
    let ca = Ca::new("ours");
    let address = ca.server(HERE, VALID).await;
    diagnose(&ca.client(address), &[]).await;
    assert_says(&diagnose(&target(address), &[ServerNeedsTls]).await, "--root-certificates");
}

#[tokio::test]
async fn tls_against_plaintext() {
    let client = Ca::new("ours").client(Umbel::default().start().await);
    assert_says(&diagnose(&client, &[ServerIsPlaintext]).await, "--insecure");
}

#[tokio::test]
async fn another_ca_and_a_remade_one_are_both_unknown() {
    let address = Ca::new("ours").server(HERE, VALID).await;
    for name in ["theirs", "ours"] {
        assert_says(&diagnose(&Ca::new(name).client(address), &[UnknownCa]).await, "ca.pem");
    }
}

#[tokio::test]
async fn a_certificate_for_another_name() {
    let ca = Ca::new("ours");
    let said = diagnose(&ca.client(ca.server("head.invalid", VALID).await), &[WrongName]).await;
    assert_says(&said, "not for 127.0.0.1, but for \"head.invalid\"");
}

#[tokio::test]
async fn a_certificate_outside_its_dates() {
    let ca = Ca::new("ours");
    let old = ca.client(ca.server(HERE, [2000, 2001]).await);
    assert_says(&diagnose(&old, &[CertificateExpired]).await, "expired at 2001-01-01");
    let early = ca.client(ca.server(HERE, [2999, 3000]).await);
    assert_says(&diagnose(&early, &[CertificateNotYetValid]).await, "before 2999-01-01");
}

#[tokio::test]
async fn a_handshake_that_is_hung_up_on() {
    let address = each_connection(|stream| async { drop(stream) }).await;
    diagnose(&Ca::new("ours").client(address), &[TlsFailed]).await;
}
