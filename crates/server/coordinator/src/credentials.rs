//! Calls that stay open end with the token that opened them.

use std::time::Duration;

use umbel_run_state::{TokenHash, Topic};
use umbel_wire::{Fault, FaultKind};

use crate::Coordinator;

const LOOK_AGAIN: Duration = Duration::from_hours(1);
const RETRY: Duration = Duration::from_millis(500);

impl Coordinator {
    /// Waits until the token has been revoked or has expired, and gives the refusal for its calls.
    pub async fn credential_ended(self, hash: TokenHash) -> Fault {
        loop {
            let expiry = self.peek(|state, now| state.credential(hash, now)?.expires_at);
            let until = expiry.ok().flatten().unwrap_or(self.now() + LOOK_AGAIN);
            let ended = self.hold(Topic::Credential(hash), until, |state, now| {
                Ok(state.credential(hash, now).is_none().then_some(()))
            });
            match ended.await {
                Ok(Some(())) => break,
                Ok(None) => {}
                // Nothing can be revoked while the database is away.
                Err(_) => tokio::time::sleep(RETRY).await,
            }
        }
        Fault::new(FaultKind::Unauthenticated, "the token has expired or was revoked")
    }
}
