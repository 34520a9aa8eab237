//! Who may do what: tokens for accounts, and the nodes that an operator has vouched for.

use std::collections::BTreeMap;

use crate::{
    Actor, KeyId, NewNode, NodeId, Presence, Refusal, RunId, State, Subject, Time, TokenHash,
    Topic, ids::worded,
};

pub type Labels = BTreeMap<String, String>;

worded! {
    /// Each may do all that the ones before it may.
    AccountRole {
        Viewer = "viewer",
        Submitter = "submitter",
        Admin = "admin",
    }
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

    pub fn kind(&self) -> &'static str {
        match self.grant {
            Grant::Account(role) => role.word(),
            Grant::Join { .. } => "join",
        }
    }

    fn is_valid(&self, now: Time) -> bool {
        self.expires_at.is_none_or(|end| now < end)
            && !matches!(self.grant, Grant::Join { uses_left: Some(0), .. })
    }
}

impl State {
    /// Carries out an operator's command. Its events, and a run that it submits, bear the account.
    pub fn acting_as<T>(
        &mut self,
        account: Option<&str>,
        command: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.acting = account.map(str::to_owned);
        let output = command(self);
        self.acting = None;
        output
    }

    /// Records something that an operator did, which is neither to a run nor to a node.
    pub fn audit(&mut self, kind: &str, what: &str, now: Time) {
        self.event(Subject::Server, (None, None), kind, what, Actor::Operator, now);
    }

    pub fn credential(&self, hash: TokenHash, now: Time) -> Option<&CredentialRecord> {
        self.credentials.get(&hash).filter(|record| record.is_valid(now))
    }

    pub fn credentials(&self, now: Time) -> impl Iterator<Item = &CredentialRecord> {
        self.credentials.values().filter(move |record| record.is_valid(now))
    }

    pub fn add_credential(&mut self, record: CredentialRecord, now: Time) {
        let spent = self.credentials.values().filter(|old| !old.is_valid(now)).map(|old| old.hash);
        for hash in spent.collect::<Vec<_>>() {
            self.credentials.remove(hash);
        }
        let what = format!("{} token {} for {}", record.kind(), record.id(), record.name);
        self.audit("token-created", &what, now);
        self.credentials.insert(record.hash, record);
    }

    pub fn revoke_credential(&mut self, id: &str, now: Time) -> Result<CredentialRecord, Refusal> {
        let hash =
            self.credentials.values().find(|record| record.id() == id).map(|record| record.hash);
        let record = hash.and_then(|hash| self.credentials.remove(hash));
        let record = record.ok_or_else(|| Refusal::UnknownCredential(id.to_owned()))?;
        self.wake(Topic::Credential(record.hash));
        self.audit(
            "token-revoked",
            &format!("{} token {id} for {}", record.kind(), record.name),
            now,
        );
        // Not by recursion, since an account can make its chain of logins as long as it likes.
        let mut revoked = vec![record.hash];
        while let Some(parent) = revoked.pop() {
            let logins = self.credentials.values().filter(|login| login.parent == Some(parent));
            for login in logins.map(|login| login.hash).collect::<Vec<_>>() {
                self.credentials.remove(login);
                self.wake(Topic::Credential(login));
                revoked.push(login);
            }
        }
        Ok(record)
    }

    /// The run that a ServerApp's token belongs to.
    pub fn run_of_token(&self, token: TokenHash) -> Option<RunId> {
        self.tokens.get(&token).copied()
    }

    pub fn is_enrolled(&self, key: KeyId) -> bool {
        self.keys.get(&key).is_some_and(|id| self.nodes[id].record.enrolled)
    }

    /// Refuses a new key when the server has all the nodes that it may.
    pub fn require_room_for(&self, key: KeyId) -> Result<(), Refusal> {
        let most = self.settings.limits.nodes;
        if self.keys.len() < most || self.keys.contains_key(&key) {
            Ok(())
        } else {
            Err(Refusal::TooManyNodes(most))
        }
    }

    /// Only a node's own key has its name. Without node authentication, where a key proves little,
    /// the name of a node that is offline and was never vouched for may be taken over.
    pub(crate) fn require_name_free(&self, name: &str, key: KeyId) -> Result<(), Refusal> {
        let Some(holder) = self.names.get(name).map(|id| &self.nodes[id].record) else {
            return Ok(());
        };
        let is_abandoned =
            holder.presence == Presence::Offline && !holder.enrolled && !self.settings.node_auth;
        if holder.key == key || is_abandoned {
            return Ok(());
        }
        Err(Refusal::NameInUse { name: name.to_owned(), address: holder.address.clone() })
    }

    /// Gives the node a name that [`Self::require_name_free`] has allowed.
    pub(crate) fn rename(&mut self, id: NodeId, name: String, actor: Actor, now: Time) {
        if let Some(&holder) = self.names.get(&name).filter(|&&holder| holder != id) {
            self.unregister(holder, "a node with another key took its name", actor, now);
        }
        if let Some(old) = self.nodes.edit(id).record.name.replace(name.clone()) {
            self.names.remove(&old);
        }
        self.names.insert(name, id);
    }

    /// An operator vouches for a key.
    pub fn enrol(
        &mut self,
        new: &NewNode,
        name: Option<String>,
        labels: Labels,
        now: Time,
    ) -> Result<NodeId, Refusal> {
        if self.is_enrolled(new.key) {
            return Err(Refusal::KeyInUse(self.keys[&new.key]));
        }
        self.vouch(new, name, labels, ("an operator registered its key", Actor::Operator), now)
    }

    /// A node enrols itself. One that is enrolled already spends nothing, and needs no valid token.
    pub fn join(
        &mut self,
        new: &NewNode,
        name: &str,
        token: TokenHash,
        now: Time,
    ) -> Result<(), Refusal> {
        if self.is_enrolled(new.key) {
            return Ok(());
        }
        let record = self.credential(token, now).ok_or(Refusal::BadJoinToken)?;
        let Grant::Join { labels, .. } = &record.grant else { return Err(Refusal::BadJoinToken) };
        let (cause, labels) =
            (format!("it enrolled with join token {}", record.id()), labels.clone());
        self.vouch(new, Some(name.to_owned()), labels, (&cause, Actor::Supervisor), now)?;
        if let Grant::Join { uses_left: Some(uses), .. } = &mut self.credentials.edit(token).grant {
            *uses -= 1;
        }
        Ok(())
    }

    fn vouch(
        &mut self,
        new: &NewNode,
        name: Option<String>,
        labels: Labels,
        (cause, actor): (&str, Actor),
        now: Time,
    ) -> Result<NodeId, Refusal> {
        self.require_room_for(new.key)?;
        name.iter().try_for_each(|name| self.require_name_free(name, new.key))?;
        let id = match self.keys.get(&new.key) {
            Some(&id) => {
                self.node_event(id, "enrolled", cause, actor, now);
                id
            }
            None => self.add_node(new, cause, actor, now),
        };
        let record = &mut self.nodes.edit(id).record;
        (record.enrolled, record.labels) = (true, labels);
        if let Some(name) = name {
            self.rename(id, name, actor, now);
        }
        Ok(id)
    }

    /// Sets labels; an empty value removes its key.
    pub fn label(&mut self, id: NodeId, changes: Labels, now: Time) {
        let what: Vec<_> = changes.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let labels = &mut self.nodes.edit(id).record.labels;
        labels.extend(changes);
        labels.retain(|_, value| !value.is_empty());
        self.node_event(id, "labelled", &what.join(" "), Actor::Operator, now);
    }
}
