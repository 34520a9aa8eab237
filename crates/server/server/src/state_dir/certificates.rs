//! A state directory's own certificate authority, and the server certificate that it signs.

use std::{fs, path::Path};

use anyhow::Context;
use chrono::{Datelike, Days, Utc};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use umbel_host::hostname;

use super::{
    secrets::{Secrets, write_private},
    storage,
};

const CA_DAYS: u64 = 20 * 365;
const SERVER_DAYS: u64 = 5 * 365;

fn parameters(name: &str, hosts: Vec<String>, days: u64) -> anyhow::Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = rcgen::DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    let date = |day: chrono::DateTime<Utc>| {
        rcgen::date_time_ymd(day.year(), day.month() as u8, day.day() as u8)
    };
    // From yesterday, for clocks that are behind.
    parameters.not_before = date(Utc::now() - Days::new(1));
    parameters.not_after = date(Utc::now() + Days::new(days));
    Ok(parameters)
}

/// The directory's CA, made if there is none: nodes that trust it go on doing so.
fn authority(secrets: &Secrets) -> anyhow::Result<Issuer<'static, KeyPair>> {
    let mut parameters = parameters("Umbel CA", Vec::new(), CA_DAYS)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let (certificate, key_file) = (secrets.tls("ca.pem"), secrets.tls("ca.key"));
    let key = if certificate.exists() {
        let read = || anyhow::Ok(KeyPair::from_pem(&fs::read_to_string(&key_file)?)?);
        read().with_context(|| format!("cannot read the CA's key in {}", key_file.display()))?
    } else {
        let key = KeyPair::generate()?;
        write_private(&key_file, &key.serialize_pem())?;
        fs::write(certificate, parameters.self_signed(&key)?.pem())?;
        key
    };
    Ok(Issuer::new(parameters, key))
}

/// A server certificate for `hosts`, this host and loopback, from the directory's CA.
pub fn issue_certificate(dir: &Path, mut hosts: Vec<String>) -> anyhow::Result<()> {
    storage::create_dir(dir)?;
    let secrets = Secrets(dir);
    fs::create_dir_all(secrets.tls(""))?;
    let issuer = authority(&secrets)?;

    hosts.extend([hostname(), "localhost".into(), "127.0.0.1".into(), "::1".into()]);

    let mut parameters = parameters("Umbel server", hosts, SERVER_DAYS)?;
    parameters.is_ca = IsCa::ExplicitNoCa;
    parameters.use_authority_key_identifier_extension = true;
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::generate()?;
    write_private(&secrets.tls("server.key"), &key.serialize_pem())?;
    Ok(fs::write(secrets.tls("server.pem"), parameters.signed_by(&key, &issuer)?.pem())?)
}
