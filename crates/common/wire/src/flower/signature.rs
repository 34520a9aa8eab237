//! How a node proves its key: on every call it signs a timestamp with ECDSA and SHA-256.

use aws_lc_rs::{
    digest as aws_digest,
    encoding::AsDer,
    signature::{self as aws, EcdsaKeyPair, KeyPair, ParsedPublicKey},
};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use chrono::{DateTime, Utc};
use http::{HeaderMap, HeaderName, HeaderValue};
use pem::{EncodeConfig, LineEnding, Pem};

use crate::flower::{
    object::{Digest, digest},
    time::iso,
};

pub const TIMESTAMP_HEADER: &str = "flwr-timestamp";
/// The key and signature headers. Both transports carry the values in base64.
pub const HTTP_HEADERS: [&str; 2] = ["flwr-public-key", "flwr-signature"];
pub const GRPC_HEADERS: [&str; 2] = ["flwr-public-key-bin", "flwr-signature-bin"];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SignatureError {
    #[error("the call is not signed: header {0} is missing")]
    Missing(&'static str),
    #[error("the public key is not a PEM-encoded P-256, P-384 or P-521 key")]
    Key,
    #[error("the private key is not a PEM-encoded PKCS #8 P-384 key")]
    PrivateKey,
    #[error("the signed timestamp is not an ISO 8601 time with an offset")]
    Timestamp,
    #[error("the signature does not match the public key")]
    Mismatch,
}

/// The signature headers of one call, not yet checked.
pub struct Signed<'a> {
    /// Still in base64, so that a key seen before costs one comparison.
    pub key: &'a HeaderValue,
    signature: &'a HeaderValue,
    timestamp: &'a HeaderValue,
}

impl<'a> Signed<'a> {
    pub fn from_headers(headers: &'a HeaderMap) -> Result<Self, SignatureError> {
        let get = |name| headers.get(name).ok_or(SignatureError::Missing(name));
        let [key, signature] =
            if headers.contains_key(GRPC_HEADERS[0]) { GRPC_HEADERS } else { HTTP_HEADERS };
        Ok(Self { key: get(key)?, signature: get(signature)?, timestamp: get(TIMESTAMP_HEADER)? })
    }

    pub fn public_key(&self) -> Result<PublicKey, SignatureError> {
        PublicKey::from_pem(&unbase64(self.key).ok_or(SignatureError::Key)?)
    }

    /// The key that the call names, if that key has signed it.
    pub fn proven_key(&self) -> Result<PublicKey, SignatureError> {
        let key = self.public_key()?;
        self.verify(&key).map(|()| key)
    }

    /// The time on the signer's clock.
    pub fn time(&self) -> Result<DateTime<Utc>, SignatureError> {
        let text = self.timestamp.to_str().map_err(|_| SignatureError::Timestamp)?;
        text.parse().map_err(|_| SignatureError::Timestamp)
    }

    pub fn verify(&self, key: &PublicKey) -> Result<(), SignatureError> {
        let signature = unbase64(self.signature).ok_or(SignatureError::Mismatch)?;
        let verdict = key.parsed.verify_sig(self.timestamp.as_bytes(), &signature);
        verdict.map_err(|_| SignatureError::Mismatch)
    }
}

/// gRPC allows binary headers with or without padding.
fn unbase64(value: &HeaderValue) -> Option<Vec<u8>> {
    BASE64_STANDARD_NO_PAD.decode(value.to_str().ok()?.trim_end_matches('=')).ok()
}

pub struct PublicKey {
    parsed: ParsedPublicKey,
    fingerprint: Digest,
}

impl PublicKey {
    pub fn from_pem(text: &[u8]) -> Result<Self, SignatureError> {
        Self::from_bytes(pem::parse(text).map_err(|_| SignatureError::Key)?.contents())
    }

    /// From a DER SubjectPublicKeyInfo, or a bare curve point.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SignatureError> {
        let curves = [
            &aws::ECDSA_P384_SHA256_ASN1,
            &aws::ECDSA_P256_SHA256_ASN1,
            &aws::ECDSA_P521_SHA256_ASN1,
        ];
        let parsed = curves
            .into_iter()
            .find_map(|curve| ParsedPublicKey::new(curve, bytes).ok())
            .ok_or(SignatureError::Key)?;
        let fingerprint = digest(parsed.as_der().map_err(|_| SignatureError::Key)?.as_ref());
        Ok(Self { parsed, fingerprint })
    }

    /// The SHA-256 of the DER form, so that the layout of the PEM text does not matter.
    pub fn fingerprint(&self) -> Digest {
        self.fingerprint
    }
}

/// A node's private key.
pub struct Signer {
    key: EcdsaKeyPair,
    public_pem: String,
}

fn to_pem(label: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(label, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}

impl Signer {
    pub fn generate() -> Self {
        let key = EcdsaKeyPair::generate(&aws::ECDSA_P384_SHA384_ASN1_SIGNING);
        Self::new(key.expect("the system gives random bytes"))
    }

    pub fn from_pem(text: &str) -> Result<Self, SignatureError> {
        let pem = pem::parse(text).map_err(|_| SignatureError::PrivateKey)?;
        let key = EcdsaKeyPair::from_pkcs8(&aws::ECDSA_P384_SHA384_ASN1_SIGNING, pem.contents());
        key.map(Self::new).map_err(|_| SignatureError::PrivateKey)
    }

    fn new(key: EcdsaKeyPair) -> Self {
        let der = key.public_key().as_der().expect("a valid key has a DER form");
        Self { public_pem: to_pem("PUBLIC KEY", der.as_ref()), key }
    }

    pub fn private_pem(&self) -> String {
        to_pem("PRIVATE KEY", self.key.to_pkcs8v1().expect("a valid key has a DER form").as_ref())
    }

    pub fn public_pem(&self) -> &str {
        &self.public_pem
    }

    /// aws-lc signs with P-384 only over SHA-384. ECDSA reads a hash as a big-endian number, so a
    /// SHA-256 hash behind 16 zeros gives the signature that Flower expects.
    fn sign(&self, message: &[u8]) -> aws::Signature {
        let padded = [&[0; 16][..], &digest(message)].concat();
        let hash = aws_digest::Digest::import_less_safe(&padded, &aws_digest::SHA384);
        hash.and_then(|hash| self.key.sign_digest(&hash)).expect("the hash has 48 bytes")
    }

    /// The three headers of a signed call. `names` is [`HTTP_HEADERS`] or [`GRPC_HEADERS`].
    pub fn headers(&self, names: [&'static str; 2], now: DateTime<Utc>) -> HeaderMap {
        let timestamp = iso(now);
        let signature = self.sign(timestamp.as_bytes());
        [
            (names[0], BASE64_STANDARD.encode(&self.public_pem)),
            (names[1], BASE64_STANDARD.encode(signature)),
            (TIMESTAMP_HEADER, timestamp),
        ]
        .into_iter()
        .map(|(name, value)| {
            (HeaderName::from_static(name), value.try_into().expect("the value is ASCII"))
        })
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(headers: &HeaderMap) -> Result<Digest, SignatureError> {
        let signed = Signed::from_headers(headers)?;
        let key = signed.public_key()?;
        signed.verify(&key)?;
        Ok(key.fingerprint())
    }

    #[test]
    fn one_key_has_one_fingerprint_on_both_transports_and_after_saving() {
        let signer = Signer::generate();
        let saved = Signer::from_pem(&signer.private_pem()).unwrap();
        let over_http = check(&signer.headers(HTTP_HEADERS, Utc::now())).unwrap();
        assert_eq!(check(&saved.headers(GRPC_HEADERS, Utc::now())), Ok(over_http));
        let crlf = signer.public_pem().replace('\n', "\r\n");
        assert_eq!(PublicKey::from_pem(crlf.as_bytes()).unwrap().fingerprint(), over_http);
    }

    #[test]
    fn a_changed_timestamp_or_key_is_refused() {
        let good = Signer::generate().headers(HTTP_HEADERS, Utc::now());
        let other = Signer::generate().headers(HTTP_HEADERS, DateTime::UNIX_EPOCH);
        for name in [TIMESTAMP_HEADER, HTTP_HEADERS[0]] {
            let mut headers = good.clone();
            headers.insert(name, other[name].clone());
            assert_eq!(check(&headers), Err(SignatureError::Mismatch));
        }
        assert_eq!(check(&HeaderMap::new()), Err(SignatureError::Missing(HTTP_HEADERS[0])));
    }
}
