//! Logins in progress at an OIDC provider. Each poll by `flwr login` becomes one to the provider.
//! A restart forgets them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use umbel_coordinator::Token;
use umbel_run_state::{Time, TokenHash};
use umbel_wire::{Fault, FaultKind};

use crate::{
    Account,
    logins::{LIFETIME, unknown},
    new_token,
    oidc::{DeviceLogin, LoginError, LoginProgress, Provider},
};

/// Anyone may begin a login, so these two bound what strangers can make the provider do.
const MOST_PENDING: usize = 1000;
const MOST_BEGINNING: usize = 8;
/// What RFC 8628 adds to the interval each time the provider says `slow_down`.
const SLOWER_BY: Duration = Duration::from_secs(5);

/// What `flwr login` is told.
pub struct Invitation {
    /// Umbel's own. The provider's never leaves the server.
    pub device_code: String,
    pub url: String,
    pub expires_in: Duration,
    pub interval: Duration,
}

struct Pending {
    login: Arc<DeviceLogin>,
    expires_at: Time,
    interval: Duration,
    next_poll: Time,
}

pub struct ProviderLogins {
    provider: Provider,
    pending: Mutex<HashMap<TokenHash, Pending>>,
    beginning: Semaphore,
}

impl ProviderLogins {
    pub fn new(provider: Provider) -> Self {
        Self { provider, pending: Mutex::default(), beginning: Semaphore::new(MOST_BEGINNING) }
    }

    pub async fn begin(&self, now: Time) -> Result<Invitation, Fault> {
        let busy = || Fault::unavailable("too many logins are in progress; try again shortly");
        let _turn = self.beginning.try_acquire().map_err(|_| busy())?;
        if self.count_pending(now) >= MOST_PENDING {
            return Err(busy());
        }
        let login = Arc::new(self.provider.begin().await.map_err(failed)?);
        let Token(device_code) = new_token();
        let (url, interval) = (login.url.clone(), login.interval);
        let expires_in = login.expires_in.min(LIFETIME);
        let pending = Pending { login, expires_at: now + expires_in, interval, next_poll: now };
        self.pending.lock().insert(Token::hash(device_code.as_bytes()), pending);
        Ok(Invitation { device_code, url, expires_in, interval })
    }

    /// `None` until the user has logged in at the provider. It gives its account once.
    pub async fn redeem(&self, device_code: &str, now: Time) -> Result<Option<Account>, Fault> {
        let key = Token::hash(device_code.as_bytes());
        let Some(login) = self.due(key, now)? else { return Ok(None) };
        let verdict = match self.provider.poll(&login, now).await {
            Ok(LoginProgress::Done(identity)) => Ok(identity),
            Ok(LoginProgress::Pending) => return Ok(None),
            Ok(LoginProgress::SlowDown) => {
                if let Some(pending) = self.pending.lock().get_mut(&key) {
                    pending.interval += SLOWER_BY;
                    pending.next_poll = now + pending.interval;
                }
                return Ok(None);
            }
            // Any error would make the command give up for good.
            Err(error @ LoginError::Unavailable(_)) => {
                tracing::warn!("a login has to wait: {error}");
                return Ok(None);
            }
            Err(error) => Err(error),
        };
        self.pending.lock().remove(&key).ok_or_else(unknown)?;
        let identity = verdict.map_err(failed)?;
        Ok(Some(Account { name: identity.account, role: identity.role, until: None, token: None }))
    }

    fn count_pending(&self, now: Time) -> usize {
        let mut pending = self.pending.lock();
        pending.retain(|_, login| now < login.expires_at);
        pending.len()
    }

    /// The login, if the provider may be asked about it again.
    fn due(&self, key: TokenHash, now: Time) -> Result<Option<Arc<DeviceLogin>>, Fault> {
        let mut all = self.pending.lock();
        let pending =
            all.get_mut(&key).filter(|login| now < login.expires_at).ok_or_else(unknown)?;
        if now < pending.next_poll {
            return Ok(None);
        }
        pending.next_poll = now + pending.interval;
        Ok(Some(pending.login.clone()))
    }
}

fn failed(error: LoginError) -> Fault {
    tracing::warn!("a login failed: {error}");
    let kind = match error {
        // Told "unavailable", flwr 1.22 drops the cause and blames its connection to this server.
        LoginError::Unavailable(_) | LoginError::Unusable(_) => FaultKind::Conflict,
        LoginError::Refused(_) | LoginError::InvalidToken(_) | LoginError::NotAdmitted { .. } => {
            FaultKind::Forbidden
        }
    };
    Fault::new(kind, error.to_string())
}
