//! A SuperExec signs each claim with a secret that it shares with the server.

use std::collections::BTreeSet;

use http::HeaderMap;
use parking_lot::Mutex;
use umbel_run_state::Time;
use umbel_wire::{
    Fault, FaultKind,
    flower::claim::{ClaimKey, NONCE_HEADER, SIGNATURE_HEADER, SignedClaim, TIMESTAMP_HEADER},
};

const WINDOW_SECONDS: i64 = 300;

pub struct ExecutorSecret {
    key: ClaimKey,
    /// Timestamps and nonces of accepted claims, for as long as they could be replayed.
    used: Mutex<BTreeSet<(i64, String)>>,
}

impl ExecutorSecret {
    /// `file` is the secret file's bytes as they are, which is how a SuperExec reads it.
    pub fn new(file: &[u8]) -> Self {
        Self { key: ClaimKey::new(file), used: Mutex::default() }
    }

    /// Equal for equal secrets.
    pub fn fingerprint(&self) -> String {
        self.key.fingerprint()
    }

    /// `method` is the call's gRPC path, over HTTP too.
    pub fn verify(
        &self,
        method: &str,
        headers: &HeaderMap,
        body: &[u8],
        now: Time,
    ) -> Result<(), Fault> {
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

        let now = now.seconds() as i64;
        let timestamp =
            timestamp.parse().ok().filter(|time: &i64| time.abs_diff(now) <= WINDOW_SECONDS as u64);
        let timestamp = timestamp
            .ok_or_else(|| refuse("the SuperExec's clock is more than 5 min from the server's"))?;
        let mut used = self.used.lock();
        *used = used.split_off(&(now - WINDOW_SECONDS, String::new()));
        if used.insert((timestamp, nonce.to_owned())) {
            Ok(())
        } else {
            Err(refuse("this claim is a replay"))
        }
    }
}
