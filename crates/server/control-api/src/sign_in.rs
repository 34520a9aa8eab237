//! Tokens and logins.

use std::time::{Duration, Instant};

use umbel_auth::{Account, Invitation, check_account_name, new_token};
use umbel_coordinator::Token;
use umbel_messages::{FromProto, ToProto};
use umbel_run_state::{AccountRole, CredentialRecord, Grant, Labels, Time, TokenHash};
use umbel_wire::{
    Fault, FaultKind, flower,
    umbel::{self, *},
};

use crate::{
    Control,
    access::{Caller, SignIn},
};

const LOGIN_PATH: &str = "/login/";
const LOGIN_PAGE: &str = "To finish this login, run `umbel login approve CODE` where you are \
    signed in already,\nor ask an admin to. CODE is the last part of this page's address.\n";
const POLL_INTERVAL: Duration = Duration::from_secs(1);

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
        let (name, created_at) = (name.to_owned(), self.coordinator.now());
        let record = CredentialRecord { hash, name, grant, created_at, expires_at, parent };
        let info = Some(info(&record));
        self.coordinator.add_credential(record, by).await?;
        Ok(NewToken { info, token })
    }
}

fn info(record: &CredentialRecord) -> TokenInfo {
    let (role, labels, uses_left) = match &record.grant {
        Grant::Account(role) => (role.to_proto(), Labels::new(), None),
        Grant::Join { labels, uses_left } => (Role::Join.into(), labels.clone(), *uses_left),
    };
    TokenInfo {
        id: record.id(),
        name: record.name.clone(),
        role,
        created_at: record.created_at.iso(),
        expires_at: record.expires_at.map(Time::iso),
        labels,
        uses_left,
    }
}

pub fn login_page() -> axum::Router {
    axum::Router::new().route(&format!("{LOGIN_PATH}{{code}}"), axum::routing::get(LOGIN_PAGE))
}

pub async fn create_token(caller: Caller, request: CreateTokenRequest) -> Result<NewToken, Fault> {
    check_account_name(&request.name)?;
    let grant = match request.role() {
        Role::Join => Grant::Join { labels: request.labels, uses_left: request.uses },
        // One made while anybody could would still work once accounts are turned on.
        role => caller.sign_in().and(AccountRole::from_proto(role)).map(Grant::Account)?,
    };
    let lifetime = request.lifetime_millis.map(Duration::from_millis);
    let expires_at = lifetime.map(|lifetime| caller.coordinator.now() + lifetime);
    caller.issue(caller.name(), &request.name, grant, expires_at, None).await
}

pub async fn list_tokens(caller: Caller, _: ListTokensRequest) -> Result<TokenList, Fault> {
    let mut tokens: Vec<_> = caller
        .coordinator
        .read(|state, now| state.credentials().valid(now).map(info).collect())
        .await?;
    tokens.sort_by(|a, b| a.created_at.cmp(&b.created_at));
    Ok(TokenList { tokens })
}

pub async fn revoke_token(caller: Caller, request: RevokeTokenRequest) -> Result<TokenInfo, Fault> {
    Ok(info(&caller.coordinator.revoke_credential(&request.id, caller.name()).await?))
}

pub async fn begin_login(
    caller: Caller,
    _: flower::Empty,
) -> Result<flower::GetLoginDetailsResponse, Fault> {
    let (sign_in, now) = (caller.sign_in()?, caller.coordinator.now());
    if !sign_in.login_rate.allows(caller.host, Instant::now()) {
        // Told "unavailable", flwr 1.22 would drop the cause.
        let text = format!("too many logins have begun from {}; try again shortly", caller.host);
        return Err(Fault::new(FaultKind::Conflict, text));
    }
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
    caller: Caller,
    request: ApproveLoginRequest,
) -> Result<umbel::Account, Fault> {
    let sign_in = caller.sign_in()?;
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
    request.account.as_deref().map(check_account_name).transpose()?;
    let role = request.role.map_or(Ok(usual_role), |_| AccountRole::from_proto(request.role()))?;
    let account = Account {
        name: request.account.unwrap_or_else(|| own.name.clone()),
        role,
        until: own.until.filter(|_| !caller.is_admin()),
        token: own.token.filter(|_| !caller.is_admin()),
    };
    if !caller.is_admin() && (account.name != own.name || account.role > own.role) {
        let text = "only an admin approves a login for another account, or for a higher role";
        return Err(Fault::new(FaultKind::Forbidden, text));
    }
    sign_in.logins.approve(&request.code, account.clone(), caller.coordinator.now())?;
    let what = format!("a login as {} with the role {}", account.name, account.role);
    caller.coordinator.record_login_approval(&what, caller.name()).await?;
    Ok(umbel::Account { name: account.name, role: account.role.to_proto() })
}

pub async fn finish_login(
    caller: Caller,
    request: flower::GetAuthTokensRequest,
) -> Result<flower::GetAuthTokensResponse, Fault> {
    let (sign_in, now) = (caller.sign_in()?, caller.coordinator.now());
    let account = match &sign_in.provider {
        Some(provider) => provider.redeem(&request.device_code, now).await?,
        None => sign_in.logins.redeem(&request.device_code, now)?,
    };
    let Some(Account { name, role, until, token }) = account else {
        return Ok(flower::GetAuthTokensResponse::default());
    };
    let usual_end = caller.coordinator.now() + sign_in.login_lifetime;
    let end = until.map_or(usual_end, |until| until.min(usual_end));
    let issued = caller.issue(Some(&name), &name, Grant::Account(role), Some(end), token).await?;
    // The command insists on a refresh token. Logging in again is the only way to a new one.
    Ok(flower::GetAuthTokensResponse {
        access_token: issued.token,
        refresh_token: "none".to_owned(),
    })
}
