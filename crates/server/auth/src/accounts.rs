//! Tells an account from a call's token. Tokens are random, and only their hashes are kept.

use http::{HeaderMap, header::AUTHORIZATION};
use umbel_coordinator::{Coordinator, Token};
use umbel_run_state::{AccountRole, Grant, Time, TokenHash};
use umbel_wire::{Fault, FaultKind};

/// Where `flwr` puts its token over gRPC.
const GRPC_TOKEN_HEADER: &str = "flwr-oidc-access-token";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub name: String,
    pub role: AccountRole,
    /// When its token ends. A login that it approves for itself ends no later.
    pub until: Option<Time>,
    /// Its token, if that is one that can be revoked.
    pub token: Option<TokenHash>,
}

pub struct Accounts {
    /// Of the token in the state directory, which works even with an empty database.
    pub admin_token: TokenHash,
}

/// The prefix lets secret scanners, and people, recognise one.
pub fn new_token() -> Token {
    Token(format!("umbel_{}", hex::encode(rand::random::<[u8; 32]>())))
}

/// For the names of built-in accounts and join tokens.
pub fn check_account_name(name: &str) -> Result<(), Fault> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte));
    if is_plain && (1..=64).contains(&name.len()) {
        return Ok(());
    }
    Err(Fault::malformed("an account's name is 1 to 64 of A-Z a-z 0-9 . _ - @"))
}

fn token(headers: &HeaderMap) -> Option<&[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token)
    });
    bearer.or_else(|| Some(headers.get(GRPC_TOKEN_HEADER)?.as_bytes()))
}

impl Accounts {
    pub fn authenticate(
        &self,
        coordinator: &Coordinator,
        headers: &HeaderMap,
    ) -> Result<Account, Fault> {
        let refuse = |text| Fault::new(FaultKind::Unauthenticated, text);
        let token = token(headers).ok_or_else(|| {
            refuse("this server has accounts: run `flwr login`, or give umbel a --token-file")
        })?;
        let hash = Token::hash(token);
        if hash == self.admin_token {
            let name = "admin".to_owned();
            return Ok(Account { name, role: AccountRole::Admin, until: None, token: None });
        }
        let account = coordinator.peek(|state, now| {
            let record = state.credentials().get(hash, now)?;
            let Grant::Account(role) = record.grant else { return None };
            let name = record.name.clone();
            Some(Account { name, role, until: record.expires_at, token: Some(hash) })
        });
        account?.ok_or_else(|| refuse("the token is unknown, expired or revoked"))
    }
}
