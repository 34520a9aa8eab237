//! Login through an OpenID Connect provider.
//!
//! Flower's CLI never talks to a provider, so the server runs the device flow (RFC 8628) for it.
//! All that comes out is an account and its role: the provider's tokens are not kept or passed on.

mod access;
mod config;
mod id_token;
mod provider;

pub use access::UserIdentity;
pub use config::ConfigError;
pub use provider::{DeviceLogin, LoginProgress, Provider};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    /// It may do better next time.
    #[error("the identity provider is unavailable: {0}")]
    Unavailable(String),
    #[error("the identity provider refused the login: {0}")]
    Refused(String),
    #[error("the identity provider's answer cannot be used: {0}")]
    Unusable(String),
    #[error("the identity provider's ID token is not valid: {0}")]
    InvalidToken(String),
    #[error("{account} has logged in, but no rule in this server's OIDC settings admits them")]
    NotAdmitted { account: String },
}
