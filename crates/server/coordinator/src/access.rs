//! Tokens, and the audit trail.

use std::time::Duration;

use umbel_run_state::{Actor, Claimant, CredentialRecord, Incident, TokenHash, Topic, UsedClaim};
use umbel_wire::{Fault, FaultKind, flower::object::digest};

use crate::{Clock, Coordinator};

const LOOK_AGAIN: Duration = Duration::from_hours(1);
const RETRY: Duration = Duration::from_millis(500);

/// A secret. It has no `Debug` or `Display`, so that it cannot slip into a log.
pub struct Token(pub String);

impl Token {
    pub(crate) fn generate() -> Self {
        Self(hex::encode(rand::random::<[u8; 32]>()))
    }

    /// Older ServerApps take their token as an argument, which every user of the host can read. So
    /// the token of a launched one hashes differently, and only its private listener knows it.
    pub fn hash_for(by: Claimant, text: &[u8]) -> TokenHash {
        Self::hash(&[by.to_string().as_bytes(), b" ", text].concat())
    }

    pub fn hash(text: &[u8]) -> TokenHash {
        TokenHash(digest(text))
    }
}

impl Coordinator {
    /// `account` is the one that the audit trail names.
    pub async fn add_credential(
        &self,
        record: CredentialRecord,
        account: Option<&str>,
    ) -> Result<(), Fault> {
        self.as_operator(account, |state, now| state.add_credential(record, now)).await
    }

    pub async fn revoke_credential(
        &self,
        id: &str,
        account: Option<&str>,
    ) -> Result<CredentialRecord, Fault> {
        self.as_operator(account, |state, now| state.revoke_credential(id, now)).await
    }

    /// Returns once the claim is stored as used, so that no later server accepts it either.
    pub async fn use_claim(&self, claim: UsedClaim) -> Result<(), Fault> {
        self.transact(|state, _| state.use_claim(claim, Clock::wall())).await
    }

    pub async fn record_login_approval(
        &self,
        what: &str,
        account: Option<&str>,
    ) -> Result<(), Fault> {
        self.as_operator(account, |state, now| {
            state.record(Incident::LoginApproved, Actor::Operator, what, now);
            Ok(())
        })
        .await
    }

    /// Records that the server has started or is stopping.
    pub async fn record_server_event(&self, incident: Incident, cause: &str) -> Result<(), Fault> {
        self.change(|state, now| state.record(incident, Actor::Server, cause, now)).await
    }

    /// Waits until the token has been revoked or has expired, and gives the refusal for its calls.
    pub async fn credential_ended(self, hash: TokenHash) -> Fault {
        loop {
            let expiry = self.peek(|state, now| state.credentials().get(hash, now)?.expires_at);
            let until = expiry.ok().flatten().unwrap_or(self.now() + LOOK_AGAIN);
            let ended = self.hold(Topic::Credential(hash), until, |state, now| {
                Ok(state.credentials().get(hash, now).is_none().then_some(()))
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
