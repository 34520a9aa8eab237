//! A SuperExec signs each claim with a secret that it shares with the server.

use std::time::Duration;

use http::HeaderMap;
use umbel_coordinator::Token;
use umbel_run_state::{Time, UsedClaim};
use umbel_wire::{
    Fault, FaultKind,
    flower::claim::{ClaimKey, NONCE_HEADER, SIGNATURE_HEADER, SignedClaim, TIMESTAMP_HEADER},
};

const WINDOW: Duration = Duration::from_mins(5);

pub struct ExecutorSecret {
    key: ClaimKey,
}

impl ExecutorSecret {
    /// `file` is the secret file's bytes as they are, which is how a SuperExec reads it.
    pub fn new(file: &[u8]) -> Self {
        Self { key: ClaimKey::new(file) }
    }

    /// Equal for equal secrets.
    pub fn fingerprint(&self) -> String {
        self.key.fingerprint()
    }

    /// `method` is the call's gRPC path, over HTTP too. The caller must still have the coordinator
    /// store the claim as used, which refuses a replay.
    pub fn verify(
        &self,
        method: &str,
        headers: &HeaderMap,
        body: &[u8],
        now: Time,
    ) -> Result<UsedClaim, Fault> {
        let refuse = |text: &str| Fault::new(FaultKind::Unauthenticated, text);
        let header = |name| {
            let value = headers.get(name).and_then(|value| value.to_str().ok());
            value.ok_or_else(|| refuse("the claim is not signed: give the executor or SuperExec the --superexec-auth-secret-file"))
        };
        let (timestamp, nonce) = (header(TIMESTAMP_HEADER)?, header(NONCE_HEADER)?);
        let claim = SignedClaim { method, timestamp, nonce, body };
        if !self.key.has_signed(&claim, header(SIGNATURE_HEADER)?) {
            return Err(refuse("the claim was signed with another secret than the server's"));
        }

        let signed_at = timestamp.parse().ok().map(Duration::from_secs);
        let present = now.since(Time::default());
        let signed_at = signed_at
            .filter(|time| time.abs_diff(present) < WINDOW)
            .ok_or_else(|| refuse("the SuperExec's clock is more than 5 min from the server's"))?;
        let hash = Token::hash(format!("{timestamp} {nonce}").as_bytes());
        Ok(UsedClaim { expires_at: Time::default() + signed_at + WINDOW, hash })
    }
}
