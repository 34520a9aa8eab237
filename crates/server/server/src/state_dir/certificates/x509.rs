//! Makes the certificates of a CA and a server, and reads them back.

use std::net::IpAddr;

use anyhow::Context;
use chrono::{Datelike, Days, Utc};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::CertificateDer;
use x509_parser::{certificate::X509Certificate, extensions::GeneralName};

const CA_DAYS: u64 = 20 * 365;
const SERVER_DAYS: u64 = 5 * 365;

pub(super) struct Authority {
    pub certificate: CertificateDer<'static>,
    pub key: KeyPair,
}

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

impl Authority {
    /// Its name has a piece of its public key, since some clients try only the first CA of a name.
    pub fn with_key(key: KeyPair) -> anyhow::Result<Self> {
        let public = key.public_key_raw();
        let name = format!("Umbel CA {}", hex::encode(&public[public.len().saturating_sub(8)..]));
        let mut parameters = parameters(&name, Vec::new(), CA_DAYS)?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self { certificate: parameters.self_signed(&key)?.into(), key })
    }

    /// `None` if none of the certificates goes with the key.
    pub fn among(certificates: Vec<CertificateDer<'static>>, key: KeyPair) -> Option<Self> {
        let has_key = |it: &CertificateDer| {
            parse(it)
                .is_ok_and(|it| *it.public_key().subject_public_key.data == *key.public_key_raw())
        };
        Some(Self { certificate: certificates.into_iter().find(has_key)?, key })
    }

    pub fn pem(&self) -> String {
        let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        pem::encode_config(&pem::Pem::new("CERTIFICATE", &*self.certificate), config)
    }

    pub fn has_issued(&self, certificate: &CertificateDer) -> bool {
        let both = parse(certificate).ok().zip(parse(&self.certificate).ok());
        both.is_some_and(|(certificate, ca)| umbel_net::is_issued_by(&certificate, &ca))
    }

    /// A server's certificate, as PEM.
    pub fn issue(&self, names: Vec<String>, key: &KeyPair) -> anyhow::Result<String> {
        let mut parameters = parameters("Umbel server", names, SERVER_DAYS)?;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.use_authority_key_identifier_extension = true;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let issuer = Issuer::from_ca_cert_der(&self.certificate, &self.key)?;
        Ok(parameters.signed_by(key, &issuer)?.pem())
    }
}

fn parse<'a>(certificate: &'a CertificateDer) -> anyhow::Result<X509Certificate<'a>> {
    Ok(x509_parser::parse_x509_certificate(certificate)?.1)
}

/// The host names and IP addresses that a certificate is for.
pub(super) fn names_in(certificate: &CertificateDer) -> anyhow::Result<Vec<String>> {
    let certificate = parse(certificate)?;
    let names = certificate.subject_alternative_name()?.context("it names no host")?;
    let text = |name: &GeneralName| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(&[a, b, c, d]) => Some(IpAddr::from([a, b, c, d]).to_string()),
        GeneralName::IPAddress(bytes) => {
            <[u8; 16]>::try_from(bytes).ok().map(|bytes| IpAddr::from(bytes).to_string())
        }
        _ => None,
    };
    Ok(names.value.general_names.iter().filter_map(text).collect())
}
