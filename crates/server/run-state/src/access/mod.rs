//! Tokens, for accounts and for nodes that want to join.

pub(crate) mod claims;

use std::collections::BTreeMap;

use strum::{Display, EnumString};

use crate::{Incident, Refusal, Time, TokenHash, Topic, context::Context, table::Table};

pub type Labels = BTreeMap<String, String>;

/// Each role may do all that the roles before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum AccountRole {
    Viewer,
    Submitter,
    Admin,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grant {
    Account(AccountRole),
    /// Enrols nodes, which get these labels.
    Join {
        labels: Labels,
        uses_left: Option<u32>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CredentialRecord {
    pub hash: TokenHash,
    /// The account, or what a join token is for.
    pub name: String,
    pub grant: Grant,
    pub created_at: Time,
    pub expires_at: Option<Time>,
    /// The token with which its account approved this login. Revoking that revokes this one.
    pub parent: Option<TokenHash>,
}

impl CredentialRecord {
    /// What lists and events call it. It gives nothing of the token away.
    pub fn id(&self) -> String {
        hex::encode(&self.hash.0[..6])
    }

    pub fn kind(&self) -> String {
        match self.grant {
            Grant::Account(role) => role.to_string(),
            Grant::Join { .. } => "join".to_owned(),
        }
    }

    fn is_valid(&self, now: Time) -> bool {
        self.expires_at.is_none_or(|end| now < end)
            && !matches!(self.grant, Grant::Join { uses_left: Some(0), .. })
    }
}

#[derive(Default)]
pub struct Credentials(Table<TokenHash, CredentialRecord>);

impl Credentials {
    /// Finds a token that is still valid.
    pub fn get(&self, hash: TokenHash, now: Time) -> Option<&CredentialRecord> {
        self.0.get(&hash).filter(|record| record.is_valid(now))
    }

    pub fn valid(&self, now: Time) -> impl Iterator<Item = &CredentialRecord> {
        self.0.values().filter(move |record| record.is_valid(now))
    }

    fn hashes(&self, wanted: impl Fn(&CredentialRecord) -> bool) -> Vec<TokenHash> {
        self.0.values().filter(|record| wanted(record)).map(|record| record.hash).collect()
    }

    pub(crate) fn add(
        &mut self,
        record: CredentialRecord,
        cx: &mut Context,
        now: Time,
    ) -> Result<(), Refusal> {
        if record.parent.is_some_and(|parent| self.get(parent, now).is_none()) {
            return Err(Refusal::ApprovalRevoked);
        }
        for spent in self.hashes(|old| !old.is_valid(now)) {
            self.0.remove(spent);
        }
        let what = format!("{} token {} for {}", record.kind(), record.id(), record.name);
        cx.audit(Incident::TokenCreated, &what, now);
        self.0.insert(record.hash, record);
        Ok(())
    }

    /// Also revokes the logins that the token approved for its own account.
    pub(crate) fn revoke(
        &mut self,
        id: &str,
        cx: &mut Context,
        now: Time,
    ) -> Result<CredentialRecord, Refusal> {
        let record = self.0.values().find(|record| record.id() == id).cloned();
        let record = record.ok_or_else(|| Refusal::UnknownCredential(id.to_owned()))?;
        let what = format!("{} token {id} for {}", record.kind(), record.name);
        cx.audit(Incident::TokenRevoked, &what, now);
        // Not by recursion, since an account can make its chain of logins as long as it likes.
        let mut revoked = vec![record.hash];
        while let Some(hash) = revoked.pop() {
            self.0.remove(hash);
            cx.wake(Topic::Credential(hash));
            revoked.extend(self.hashes(|login| login.parent == Some(hash)));
        }
        Ok(record)
    }

    /// Counts one use of a join token.
    pub(crate) fn spend(&mut self, hash: TokenHash) {
        if let Grant::Join { uses_left: Some(uses), .. } = &mut self.0.edit(hash).grant {
            *uses -= 1;
        }
    }

    pub(crate) fn restore(records: Vec<CredentialRecord>) -> Self {
        Self(records.into_iter().map(|record| (record.hash, record)).collect())
    }

    pub(crate) fn records(&self) -> Vec<CredentialRecord> {
        self.0.values().cloned().collect()
    }

    pub(crate) fn has_changes(&self) -> bool {
        self.0.is_dirty()
    }

    pub(crate) fn take_changes(
        &mut self,
        written: &mut Vec<CredentialRecord>,
        removed: &mut Vec<TokenHash>,
    ) {
        self.0.take_changes(written, removed);
    }
}
