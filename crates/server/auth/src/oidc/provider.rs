//! The requests to the provider.
//!
//! Logins are rare, so its description and keys are fetched for each. The server then starts while
//! the provider is down, and follows a change of keys at once.

use std::{error::Error, path::Path, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use parking_lot::Mutex;
use reqwest::{Client, RequestBuilder, StatusCode, header::ACCEPT, redirect};
use serde::{Deserialize, de::DeserializeOwned};
use umbel_run_state::Time;
use url::{Url, form_urlencoded};

use crate::oidc::{
    ConfigError, LoginError, UserIdentity,
    config::{OidcConfig, check_url},
    id_token::{self, Expected, KeySet},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// RFC 8628's pause between polls, where the provider names none.
const DEFAULT_INTERVAL: u32 = 5;
const DEVICE_GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";

pub struct Provider {
    config: OidcConfig,
    http: Client,
    /// The way that the provider last accepted.
    secret_place: Mutex<SecretPlace>,
}

/// Where a request has the client's secret. Every provider should take it in the header, but Google
/// documents only the form, and others fix the way when a client is registered.
#[derive(Clone, Copy)]
enum SecretPlace {
    Header,
    Form,
}

/// A login that waits for its user.
pub struct DeviceLogin {
    /// Where the user goes.
    pub url: String,
    pub expires_in: Duration,
    /// The least time between two polls.
    pub interval: Duration,
    device_code: String,
    /// For a provider that demands PKCE (RFC 7636).
    code_verifier: Option<String>,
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
    code_challenge_methods_supported: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Authorization {
    device_code: String,
    user_code: String,
    verification_uri: Option<String>,
    /// Google's name for `verification_uri`.
    verification_url: Option<String>,
    verification_uri_complete: Option<String>,
    expires_in: u32,
    interval: Option<u32>,
}

impl Authorization {
    fn url_for_user(&self) -> Result<Url, String> {
        if let Some(complete) = &self.verification_uri_complete {
            return check_url(complete);
        }
        let page = self.verification_uri.as_ref().or(self.verification_url.as_ref());
        let mut url = check_url(page.ok_or("it names no page where people log in")?)?;
        // Some pages fill the code in from this parameter. Entra's does not, and the CLI shows
        // nothing but the URL, so its end tells the user what to do.
        url.query_pairs_mut().append_pair("user_code", &self.user_code);
        if url.fragment().is_none() {
            url.set_fragment(Some(&format!("if-asked-enter-the-code:{}", self.user_code)));
        }
        Ok(url)
    }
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

impl ProviderError {
    fn may_concern_the_secret(&self) -> bool {
        ["invalid_client", "invalid_request"].contains(&&*self.error)
    }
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
        Ok(Self { config, http, secret_place: Mutex::new(SecretPlace::Header) })
    }

    pub async fn begin(&self) -> Result<DeviceLogin, LoginError> {
        let discovery = self.discover().await?;
        let checked = |url: &str| check_url(url).map_err(LoginError::Unusable);
        let endpoint = discovery.device_authorization_endpoint.ok_or_else(|| {
            LoginError::Unusable("it does not offer the device flow; turn that on there".into())
        })?;
        let offers_pkce =
            discovery.code_challenge_methods_supported.iter().flatten().any(|way| way == "S256");
        let (granted, code_verifier) = self.authorize(&checked(&endpoint)?, offers_pkce).await?;
        let url = granted.url_for_user().map_err(LoginError::Unusable)?;
        let interval = granted.interval.unwrap_or(DEFAULT_INTERVAL).max(1);
        Ok(DeviceLogin {
            url: url.into(),
            expires_in: Duration::from_secs(granted.expires_in.into()),
            interval: Duration::from_secs(interval.into()),
            device_code: granted.device_code,
            code_verifier,
            token_endpoint: checked(&discovery.token_endpoint)?,
            jwks_uri: checked(&discovery.jwks_uri)?,
        })
    }

    /// PKCE is no standard part of the device flow, and a provider may offer it for other flows
    /// alone. So it is sent only to one that refuses a request without it, as Keycloak can.
    async fn authorize(
        &self,
        endpoint: &Url,
        offers_pkce: bool,
    ) -> Result<(Authorization, Option<String>), LoginError> {
        let scope = ("scope", self.config.scope.as_str());
        match self.post(endpoint, &[scope]).await? {
            Err(refusal) if offers_pkce && refusal.error == "invalid_request" => {}
            answer => return Ok((answer?, None)),
        }
        let verifier = BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>());
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, verifier.as_bytes()));
        let form = [scope, ("code_challenge", &challenge), ("code_challenge_method", "S256")];
        Ok((self.post(endpoint, &form).await??, Some(verifier)))
    }

    pub async fn poll(&self, login: &DeviceLogin, now: Time) -> Result<LoginProgress, LoginError> {
        let mut form = vec![("grant_type", DEVICE_GRANT), ("device_code", &login.device_code)];
        form.extend(login.code_verifier.as_deref().map(|verifier| ("code_verifier", verifier)));
        let tokens: Tokens = match self.post(&login.token_endpoint, &form).await? {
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

    async fn post<T: DeserializeOwned>(
        &self,
        url: &Url,
        form: &[(&str, &str)],
    ) -> Result<Result<T, ProviderError>, LoginError> {
        let is_in_doubt = |answer: &Result<T, ProviderError>| {
            answer.as_ref().is_err_and(ProviderError::may_concern_the_secret)
        };
        let usual = *self.secret_place.lock();
        let answer = send(self.request(url, form, usual)).await?;
        if self.config.client_secret.is_none() || !is_in_doubt(&answer) {
            return Ok(answer);
        }
        let other = match usual {
            SecretPlace::Header => SecretPlace::Form,
            SecretPlace::Form => SecretPlace::Header,
        };
        let second = send(self.request(url, form, other)).await?;
        match &second {
            // Of two refusals, the one that is not about the client says more.
            Err(refusal) if refusal.error.ends_with("_client") => return Ok(answer),
            _ if is_in_doubt(&second) => {}
            _ => *self.secret_place.lock() = other,
        }
        Ok(second)
    }

    fn request(&self, url: &Url, form: &[(&str, &str)], place: SecretPlace) -> RequestBuilder {
        let id = self.config.client_id.as_str();
        let mut form = [form, &[("client_id", id)]].concat();
        let mut request = self.http.post(url.clone());
        // RFC 6749 has both parts form-encoded before they are joined.
        let encode =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        match (&self.config.client_secret, place) {
            (Some(secret), SecretPlace::Header) => {
                request = request.basic_auth(encode(id), Some(encode(secret)));
            }
            (Some(secret), SecretPlace::Form) => form.push(("client_secret", secret)),
            (None, _) => {}
        }
        request.form(&form)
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
