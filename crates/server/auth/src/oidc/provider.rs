//! The requests to the provider.
//!
//! Logins are rare, so its description and keys are fetched for each. The server then starts while
//! the provider is down, and follows a change of keys at once.

use std::{error::Error, path::Path, time::Duration};

use reqwest::{Client, RequestBuilder, StatusCode, header::ACCEPT, redirect};
use serde::{Deserialize, de::DeserializeOwned};
use umbel_run_state::Time;
use url::{Url, form_urlencoded};

use crate::oidc::{
    ConfigError, LoginError, UserIdentity,
    config::{OidcConfig, check_url},
    id_token::{
        Expected, KeySet, {self},
    },
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// RFC 8628's pause between polls, where the provider names none.
const DEFAULT_INTERVAL: u32 = 5;
const DEVICE_GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";

pub struct Provider {
    config: OidcConfig,
    http: Client,
}

/// A login that waits for its user.
pub struct DeviceLogin {
    /// Where the user goes.
    pub url: String,
    pub expires_in: Duration,
    /// The least time between two polls.
    pub interval: Duration,
    device_code: String,
    token_endpoint: Url,
    jwks_uri: Url,
}

#[derive(Debug, PartialEq, Eq)]
pub enum LoginProgress {
    Pending,
    /// Pending, and the provider wants longer pauses.
    SlowDown,
    Done(UserIdentity),
}

#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    device_authorization_endpoint: Option<String>,
    token_endpoint: String,
    jwks_uri: String,
}

#[derive(Deserialize)]
struct Authorization {
    device_code: String,
    user_code: String,
    verification_uri: String,
    verification_uri_complete: Option<String>,
    expires_in: u32,
    interval: Option<u32>,
}

#[derive(Deserialize)]
struct Tokens {
    id_token: String,
}

#[derive(Deserialize)]
struct ProviderError {
    error: String,
    error_description: Option<String>,
}

impl From<ProviderError> for LoginError {
    fn from(ProviderError { error, error_description }: ProviderError) -> Self {
        let description = error_description.map(|text| format!(" ({text})")).unwrap_or_default();
        let text = error.chars().chain(description.chars()).filter(|c| !c.is_control());
        Self::Refused(text.take(300).collect())
    }
}

impl Provider {
    /// Reads the settings, and makes no request yet.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let mut config = OidcConfig::load(path)?;
        let mut http = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
        if let Some(roots) = config.roots.take() {
            http = http.tls_certs_only(roots);
        }
        let http = http.build().map_err(|error| ConfigError::new(path, with_causes(&error)))?;
        Ok(Self { config, http })
    }

    pub async fn begin(&self) -> Result<DeviceLogin, LoginError> {
        let discovery = self.discover().await?;
        let checked = |url: &str| check_url(url).map_err(LoginError::Unusable);
        let endpoint = discovery.device_authorization_endpoint.ok_or_else(|| {
            LoginError::Unusable("it does not offer the device flow; turn that on there".into())
        })?;
        let request = self.post(checked(&endpoint)?, &[("scope", &self.config.scope)]);
        let granted: Authorization = send(request).await??;
        let url = match granted.verification_uri_complete {
            Some(complete) => checked(&complete)?,
            None => {
                // The CLI shows nothing but this URL, so the code to type in has to be part of it.
                let mut url = checked(&granted.verification_uri)?;
                url.query_pairs_mut().append_pair("user_code", &granted.user_code);
                url
            }
        };
        let interval = granted.interval.unwrap_or(DEFAULT_INTERVAL).max(1);
        Ok(DeviceLogin {
            url: url.into(),
            expires_in: Duration::from_secs(granted.expires_in.into()),
            interval: Duration::from_secs(interval.into()),
            device_code: granted.device_code,
            token_endpoint: checked(&discovery.token_endpoint)?,
            jwks_uri: checked(&discovery.jwks_uri)?,
        })
    }

    pub async fn poll(&self, login: &DeviceLogin, now: Time) -> Result<LoginProgress, LoginError> {
        let form = [("grant_type", DEVICE_GRANT), ("device_code", &login.device_code)];
        let tokens: Tokens = match send(self.post(login.token_endpoint.clone(), &form)).await? {
            Ok(tokens) => tokens,
            Err(refusal) => {
                return match refusal.error.as_str() {
                    "authorization_pending" => Ok(LoginProgress::Pending),
                    "slow_down" => Ok(LoginProgress::SlowDown),
                    _ => Err(refusal.into()),
                };
            }
        };
        let keys: KeySet = send(self.http.get(login.jwks_uri.clone())).await??;
        let OidcConfig { issuer, client_id, access, .. } = &self.config;
        let claims =
            id_token::validate(&tokens.id_token, &keys, &Expected { issuer, client_id, now })?;
        access.admit(&claims).map(LoginProgress::Done)
    }

    async fn discover(&self) -> Result<Discovery, LoginError> {
        let issuer = &self.config.issuer;
        let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
        let discovery: Discovery = send(self.http.get(url)).await??;
        if discovery.issuer != *issuer {
            let text = format!("it calls itself {:.200?}, not {issuer:?}", discovery.issuer);
            return Err(LoginError::Unusable(text));
        }
        Ok(discovery)
    }

    fn post(&self, url: Url, form: &[(&str, &str)]) -> RequestBuilder {
        let id = self.config.client_id.as_str();
        let request = self.http.post(url).form(&[form, &[("client_id", id)]].concat());
        // RFC 6749 has both parts form-encoded before they are joined.
        let encode =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        match &self.config.client_secret {
            Some(secret) => request.basic_auth(encode(id), Some(encode(secret))),
            None => request,
        }
    }
}

async fn send<T: DeserializeOwned>(
    request: RequestBuilder,
) -> Result<Result<T, ProviderError>, LoginError> {
    let unavailable = |error| LoginError::Unavailable(with_causes(&error));
    let mut response =
        request.header(ACCEPT, "application/json").send().await.map_err(unavailable)?;
    let (status, url) = (response.status(), response.url().clone());
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        return Err(LoginError::Unavailable(format!("{url} answered {status}")));
    }
    let unusable = |what: String| LoginError::Unusable(format!("{url} answered {what}"));
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(unavailable)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_ANSWER_BYTES {
            return Err(unusable(format!("with more than {MAX_ANSWER_BYTES} bytes")));
        }
    }
    if !status.is_success() {
        return serde_json::from_slice(&body).map(Err).map_err(|_| unusable(status.to_string()));
    }
    serde_json::from_slice(&body)
        .map(Ok)
        .map_err(|error| unusable(format!("with something unexpected: {error}")))
}

/// What is wrong with a connection or a certificate is told only by the innermost cause.
fn with_causes(error: &reqwest::Error) -> String {
    let chain = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
