//! Tokens and logins.

use std::time::Duration;

use umbel_auth::{Account, Accounts, Invitation, Logins, ProviderLogins, check_name, new_token};
use umbel_coordinator::Token;
use umbel_messages::iso;
use umbel_run_state::{AccountRole, CredentialRecord, Grant, Labels, Refusal, Time, TokenHash};
use umbel_wire::{
    Fault, FaultKind, flower,
    umbel::{
        *, {self},
    },
};

use crate::{
    Control,
    access::{Caller, This},
};

pub const LOGIN_PATH: &str = "/login/";
pub const LOGIN_PAGE: &str = "To finish this login, run `umbel login approve CODE` where you are \
    signed in already,\nor ask an admin to. CODE is the last part of this page's address.\n";
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// What a server with accounts has.
pub struct SignIn {
    pub accounts: Accounts,
    pub logins: Logins,
    /// Takes the place of `logins`, with --oidc-config.
    pub provider: Option<ProviderLogins>,
    /// Of the token that a login gives.
    pub login_lifetime: Duration,
}

impl Control {
    fn sign_in(&self) -> Result<&SignIn, Fault> {
        let text = "this server has no accounts; they come with `umbel init` or --auth";
        self.sign_in.as_deref().ok_or_else(|| Fault::new(FaultKind::Conflict, text))
    }

    /// `by` is the account that the audit trail names.
    async fn issue(
        &self,
        by: Option<&str>,
        name: &str,
        grant: Grant,
        expires_at: Option<Time>,
        parent: Option<TokenHash>,
    ) -> Result<NewToken, Fault> {
        let Token(token) = new_token();
        let hash = Token::hash(token.as_bytes());
        let info = self.coordinator.transact(|state, now| {
            if parent.is_some_and(|parent| state.credential(parent, now).is_none()) {
                return Err(Refusal::ApprovalRevoked);
            }
            let record = CredentialRecord {
                hash,
                name: name.to_owned(),
                grant,
                created_at: now,
                expires_at,
                parent,
            };
            let info = info(&record);
            state.acting_as(by, |state| state.add_credential(record, now));
            Ok(info)
        });
        Ok(NewToken { info: Some(info.await?), token })
    }
}

fn info(record: &CredentialRecord) -> TokenInfo {
    let (labels, uses_left) = match &record.grant {
        Grant::Account(_) => (Labels::new(), None),
        Grant::Join { labels, uses_left } => (labels.clone(), *uses_left),
    };
    TokenInfo {
        id: record.id(),
        name: record.name.clone(),
        role: record.kind().to_owned(),
        created_at: iso(record.created_at),
        expires_at: record.expires_at.map(iso),
        labels,
        uses_left,
    }
}

fn role(word: &str) -> Result<AccountRole, Fault> {
    word.parse().map_err(|_| {
        Fault::malformed(format!("`{word}` is not a role: viewer, submitter or admin"))
    })
}

pub async fn create_token(
    control: This,
    caller: Caller,
    request: CreateTokenRequest,
) -> Result<NewToken, Fault> {
    check_name(&request.name)?;
    let grant = match request.role.as_str() {
        "join" => Grant::Join { labels: request.labels, uses_left: request.uses },
        // One made while anybody could would still work once accounts are turned on.
        word => control.sign_in().and(role(word)).map(Grant::Account)?,
    };
    let lifetime = request.lifetime_millis.map(Duration::from_millis);
    let expires_at = lifetime.map(|lifetime| control.coordinator.now() + lifetime);
    control.issue(caller.name(), &request.name, grant, expires_at, None).await
}

pub async fn list_tokens(
    control: This,
    _: Caller,
    _: ListTokensRequest,
) -> Result<TokenList, Fault> {
    let mut tokens: Vec<_> =
        control.coordinator.read(|state, now| state.credentials(now).map(info).collect()).await?;
    tokens.sort_by(|a, b| a.created_at.cmp(&b.created_at));
    Ok(TokenList { tokens })
}

pub async fn revoke_token(
    control: This,
    caller: Caller,
    request: RevokeTokenRequest,
) -> Result<TokenInfo, Fault> {
    Ok(info(&control.act(&caller, |state, now| state.revoke_credential(&request.id, now)).await?))
}

pub async fn begin_login(
    control: This,
    caller: Caller,
    _: flower::Empty,
) -> Result<flower::GetLoginDetailsResponse, Fault> {
    let (sign_in, now) = (control.sign_in()?, control.coordinator.now());
    let invitation = match &sign_in.provider {
        Some(provider) => provider.begin(now).await?,
        None => {
            let login = sign_in.logins.begin(now);
            let server = caller.authority.as_ref().map_or("server", |authority| authority.as_str());
            Invitation {
                device_code: login.device_code,
                url: format!("https://{server}{LOGIN_PATH}{}", login.user_code),
                expires_in: login.expires_at.since(now),
                interval: POLL_INTERVAL,
            }
        }
    };
    Ok(flower::GetLoginDetailsResponse {
        // The one kind of login that the command knows.
        authn_type: "oidc".to_owned(),
        verification_uri_complete: invitation.url,
        device_code: invitation.device_code,
        expires_in: invitation.expires_in.as_secs() as i64,
        interval: invitation.interval.as_secs() as i64,
    })
}

pub async fn approve_login(
    control: This,
    caller: Caller,
    request: ApproveLoginRequest,
) -> Result<umbel::Account, Fault> {
    let sign_in = control.sign_in()?;
    if sign_in.provider.is_some() {
        let text = "logins to this server are approved at its identity provider";
        return Err(Fault::new(FaultKind::Conflict, text));
    }
    let own = caller
        .account
        .clone()
        .ok_or_else(|| Fault::new(FaultKind::Unauthenticated, "no account"))?;
    let usual_role =
        if request.account.is_some() { own.role.min(AccountRole::Submitter) } else { own.role };
    request.account.as_deref().map(check_name).transpose()?;
    let account = Account {
        name: request.account.unwrap_or_else(|| own.name.clone()),
        role: request.role.as_deref().map_or(Ok(usual_role), role)?,
        until: own.until.filter(|_| !caller.is_admin()),
        token: own.token.filter(|_| !caller.is_admin()),
    };
    if !caller.is_admin() && (account.name != own.name || account.role > own.role) {
        let text = "only an admin approves a login for another account, or for a higher role";
        return Err(Fault::new(FaultKind::Forbidden, text));
    }
    sign_in.logins.approve(&request.code, account.clone(), control.coordinator.now())?;
    let what = format!("a login as {} with the role {}", account.name, account.role);
    let recorded = control.act(&caller, |state, now| {
        state.audit("login-approved", &what, now);
        Ok(())
    });
    recorded.await?;
    Ok(umbel::Account { name: account.name, role: account.role.to_string() })
}

pub async fn finish_login(
    control: This,
    _: Caller,
    request: flower::GetAuthTokensRequest,
) -> Result<flower::GetAuthTokensResponse, Fault> {
    let (sign_in, now) = (control.sign_in()?, control.coordinator.now());
    let account = match &sign_in.provider {
        Some(provider) => provider.redeem(&request.device_code, now).await?,
        None => sign_in.logins.redeem(&request.device_code, now)?,
    };
    let Some(Account { name, role, until, token }) = account else {
        return Ok(flower::GetAuthTokensResponse::default());
    };
    let usual_end = control.coordinator.now() + sign_in.login_lifetime;
    let end = until.map_or(usual_end, |until| until.min(usual_end));
    let issued = control.issue(Some(&name), &name, Grant::Account(role), Some(end), token).await?;
    // The command insists on a refresh token. Logging in again is the only way to a new one.
    Ok(flower::GetAuthTokensResponse {
        access_token: issued.token,
        refresh_token: "none".to_owned(),
    })
}
