//! The signature with which a SuperExec, or `umbel executor`, claims a run.

use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};

use super::object::digest;

pub const TIMESTAMP_HEADER: &str = "flwr-superexec-ts";
pub const NONCE_HEADER: &str = "flwr-superexec-nonce";
pub const SIGNATURE_HEADER: &str = "flwr-superexec-signature";

pub struct ClaimKey(Key);

/// What a signature covers.
pub struct SignedClaim<'a> {
    /// The call's gRPC path, over HTTP too.
    pub method: &'a str,
    /// In seconds since 1970.
    pub timestamp: &'a str,
    pub nonce: &'a str,
    pub body: &'a [u8],
}

impl SignedClaim<'_> {
    fn text(&self) -> String {
        let Self { method, timestamp, nonce, body } = self;
        let body_hash = hex::encode(digest(body));
        format!("method={method}\nts={timestamp}\nnonce={nonce}\nbody_sha256={body_hash}")
    }
}

impl ClaimKey {
    /// `file` is the secret file's bytes as they are, which is how a SuperExec reads it.
    pub fn new(file: &[u8]) -> Self {
        let derived = hmac::sign(&Key::new(HMAC_SHA256, file), b"superexec-auth-v1");
        Self(Key::new(HMAC_SHA256, derived.as_ref()))
    }

    /// Equal for equal secrets.
    pub fn fingerprint(&self) -> String {
        hex::encode(hmac::sign(&self.0, b"fingerprint"))
    }

    pub fn sign(&self, claim: &SignedClaim) -> String {
        hex::encode(hmac::sign(&self.0, claim.text().as_bytes()))
    }

    pub fn has_signed(&self, claim: &SignedClaim, signature: &str) -> bool {
        let signature = hex::decode(signature).unwrap_or_default();
        hmac::verify(&self.0, claim.text().as_bytes(), &signature).is_ok()
    }
}
