//! A node's private key, as `umbel node` or a stock SuperNode keeps it.

use std::{fs, path::Path};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::{
    encoding::AsDer,
    rand::SystemRandom,
    signature::{
        EcdsaKeyPair, KeyPair, {self as aws},
    },
};
use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{DateTime, Utc};
use http::{HeaderMap, HeaderName};
use p384::pkcs8::{EncodePrivateKey, LineEnding};
use ssh_key::{EcdsaCurve, PrivateKey};
use umbel_wire::flower::{
    signature::{Signer, TIMESTAMP_HEADER},
    time::iso,
};

pub struct NodeKey(Curve);

/// Flower signs with SHA-256 on every curve, which no one library offers for all three.
enum Curve {
    P384(Box<Signer>),
    Other { pair: EcdsaKeyPair, public_pem: String },
}

impl From<Signer> for NodeKey {
    fn from(signer: Signer) -> Self {
        Self(Curve::P384(Box::new(signer)))
    }
}

impl NodeKey {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let key = fs::read_to_string(path).map_err(Into::into).and_then(|text| Self::parse(&text));
        key.with_context(|| format!("cannot use the key {}", path.display()))
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        if let Ok(signer) = Signer::from_pem(text) {
            return Ok(signer.into());
        }
        let key = PrivateKey::from_openssh(text)
            .ok()
            .context("it is neither an OpenSSH private key nor a key of `umbel node`")?;
        ensure!(!key.is_encrypted(), "it has a passphrase, which a SuperNode cannot enter");
        let Some(pair) = key.key_data().ecdsa() else {
            bail!("Flower needs an ECDSA key; make one with `ssh-keygen -t ecdsa -b 384`")
        };
        let (private, public) = (pair.private_key_bytes(), pair.public_key_bytes());
        let algorithm = match pair.curve() {
            EcdsaCurve::NistP256 => &aws::ECDSA_P256_SHA256_ASN1_SIGNING,
            EcdsaCurve::NistP521 => &aws::ECDSA_P521_SHA256_ASN1_SIGNING,
            EcdsaCurve::NistP384 => {
                let pem = p384::SecretKey::from_slice(private)?.to_pkcs8_pem(LineEnding::LF)?;
                return Ok(Signer::from_pem(&pem)?.into());
            }
        };
        let pair = EcdsaKeyPair::from_private_key_and_public_key(algorithm, private, public)?;
        let public = pem::Pem::new("PUBLIC KEY", pair.public_key().as_der()?.as_ref().to_vec());
        Ok(Self(Curve::Other { pair, public_pem: pem::encode(&public) }))
    }

    pub(crate) fn headers(&self, names: [&'static str; 2], now: DateTime<Utc>) -> HeaderMap {
        let (pair, public_pem) = match &self.0 {
            Curve::P384(signer) => return signer.headers(names, now),
            Curve::Other { pair, public_pem } => (pair, public_pem),
        };
        let timestamp = iso(now);
        let signature = pair.sign(&SystemRandom::new(), timestamp.as_bytes());
        let signature = BASE64_STANDARD.encode(signature.expect("a parsed key can sign"));
        let key = BASE64_STANDARD.encode(public_pem);
        [(names[0], key), (names[1], signature), (TIMESTAMP_HEADER, timestamp)]
            .into_iter()
            .map(|(name, value)| {
                (HeaderName::from_static(name), value.try_into().expect("the value is ASCII"))
            })
            .collect()
    }
}
