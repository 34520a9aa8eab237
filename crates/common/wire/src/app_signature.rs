//! A submitter's signature of an app: an SSH signature of the FAB's bytes, in the armored form that
//! `ssh-keygen -Y sign` writes.

use std::{fmt, str::FromStr};

use ssh_key::{Algorithm, HashAlg, PublicKey, SshSig};

/// Keeps a signature that was made for another purpose, such as a git commit, from counting.
pub const NAMESPACE: &str = "umbel-app";

/// A signature by the largest RSA key that OpenSSH makes has under 6 KiB.
const MOST_BYTES: usize = 8 << 10;

/// A key whose signatures a site trusts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SignerKey(PublicKey);

#[derive(Debug, thiserror::Error)]
pub enum SignerKeyError {
    #[error("this is not an OpenSSH public key, which is the one line of a .pub file ({0})")]
    Malformed(String),
    #[error("signatures by `{0}` keys cannot be checked; use an Ed25519, ECDSA or RSA key")]
    Unsupported(String),
}

impl FromStr for SignerKey {
    type Err = SignerKeyError;

    fn from_str(line: &str) -> Result<Self, Self::Err> {
        let line = line.trim();
        // A second key would be taken for the first one's comment.
        if line.contains(['\n', '\r']) {
            return Err(SignerKeyError::Malformed("it has several lines".to_owned()));
        }
        let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
        let key = PublicKey::from_openssh(&line)
            .map_err(|error| SignerKeyError::Malformed(error.to_string()))?;
        match key.algorithm() {
            Algorithm::Ed25519
            | Algorithm::Ecdsa { .. }
            | Algorithm::Rsa { .. }
            | Algorithm::SkEd25519
            | Algorithm::SkEcdsaSha2NistP256 => Ok(Self(key)),
            other => Err(SignerKeyError::Unsupported(other.to_string())),
        }
    }
}

/// The fingerprint and the comment, as `ssh-keygen -l` shows them.
impl fmt::Display for SignerKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fingerprint = self.0.fingerprint(HashAlg::Sha256);
        f.write_str(format!("{fingerprint} {}", self.0.comment()).trim_end())
    }
}

impl SignerKey {
    pub fn has_signed(&self, fab: &[u8], signature: &str) -> bool {
        parse(signature).is_some_and(|signature| self.0.verify(NAMESPACE, fab, &signature).is_ok())
    }
}

/// The key that has made this signature of the FAB, if it is one. Only a site knows which keys count.
pub fn signer(fab: &[u8], signature: &str) -> Option<SignerKey> {
    let key = SignerKey(parse(signature)?.public_key().clone().into());
    key.has_signed(fab, signature).then_some(key)
}

fn parse(signature: &str) -> Option<SshSig> {
    (signature.len() <= MOST_BYTES).then(|| SshSig::from_pem(signature).ok())?
}
