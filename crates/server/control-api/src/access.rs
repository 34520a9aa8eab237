//! Who may call. Each group of calls needs a role. Without accounts, everyone is an admin with no name.

use std::{fmt::Display, net::IpAddr, sync::Arc, time::Duration};

use http::uri::Authority;
use umbel_auth::{Account, Accounts, Logins, ProviderLogins};
use umbel_coordinator::Coordinator;
use umbel_host::python::environments::AppEnvs;
use umbel_net::{Api, Call, HostRate, Protocol, Revocation, Routes};
use umbel_run_state::{AccountRole, RunRecord, TokenHash};
use umbel_wire::{Audience, Fault, FaultKind, flower::releases::Release};

use crate::LinkBase;

pub struct Control {
    pub coordinator: Coordinator,
    /// Tells this server process from any other at the same address.
    pub instance: String,
    /// The environments that the server starts ServerApps in, unless it starts none.
    pub app_envs: Option<AppEnvs>,
    /// The release to assume for a `flwr` command before 1.30, which sends no version.
    pub assumed_release: Option<Release>,
    /// Why the server cannot safely start code that is not an admin's, if it cannot.
    pub cannot_confine: Option<String>,
    pub link_base: LinkBase,
    /// Present where the server has accounts.
    pub sign_in: Option<Arc<SignIn>>,
}

impl Control {
    /// For a state that no server is running on.
    pub fn read_only(coordinator: Coordinator) -> Self {
        Self {
            coordinator,
            instance: String::new(),
            app_envs: None,
            assumed_release: None,
            cannot_confine: None,
            link_base: LinkBase::Dialled { tls: false },
            sign_in: None,
        }
    }
}

/// What a server with accounts has.
pub struct SignIn {
    pub accounts: Accounts,
    pub logins: Logins,
    /// Takes the place of `logins`, with --oidc-config.
    pub provider: Option<ProviderLogins>,
    /// Of the token that a login gives.
    pub login_lifetime: Duration,
    /// Of logins that are begun.
    pub(crate) login_rate: HostRate,
}

impl SignIn {
    pub fn new(
        accounts: Accounts,
        provider: Option<ProviderLogins>,
        login_lifetime: Duration,
    ) -> Self {
        // A class behind one NAT can log in at once. And within the ten minutes that a login may
        // wait, one host cannot take all of the 1,000 places that there are with a provider.
        let login_rate = HostRate::new(300, Duration::from_secs(1));
        Self { accounts, logins: Logins::default(), provider, login_lifetime, login_rate }
    }
}

/// The API, for callers that have a role.
pub struct ControlApi {
    control: Arc<Control>,
    /// `None` for calls that come before a login.
    needs: Option<AccountRole>,
}

impl ControlApi {
    pub fn new(control: &Arc<Control>, needs: Option<AccountRole>) -> Arc<Self> {
        Arc::new(Self { control: control.clone(), needs })
    }
}

/// Who calls, and the API that they call.
#[derive(Clone, derive_more::Deref)]
pub struct Caller {
    #[deref]
    control: Arc<Control>,
    pub protocol: Protocol,
    pub host: IpAddr,
    pub authority: Option<Authority>,
    pub account: Option<Account>,
}

impl Caller {
    pub fn name(&self) -> Option<&str> {
        self.account.as_ref().map(|account| account.name.as_str())
    }

    /// The token that it called with, if that is one that can end.
    pub fn token(&self) -> Option<TokenHash> {
        self.account.as_ref()?.token
    }

    pub fn is_admin(&self) -> bool {
        self.account.as_ref().is_none_or(|account| account.role == AccountRole::Admin)
    }

    /// A model can tell much about the data that trained it, so not every viewer gets it.
    pub fn may_pull(&self, owner: Option<&str>) -> bool {
        let is_submitter =
            self.account.as_ref().is_none_or(|account| account.role >= AccountRole::Submitter);
        self.is_admin() || (is_submitter && owner == self.name())
    }

    pub fn require_may_pull(&self, run: &RunRecord, what: &str) -> Result<(), Fault> {
        if self.may_pull(run.owner.as_deref()) {
            return Ok(());
        }
        let text = format!("run {} is not yours, so only an admin can pull its {what}", run.id);
        Err(Fault::new(FaultKind::Forbidden, text))
    }

    pub fn require_own(
        &self,
        owner: Option<&str>,
        what: impl Display,
        verb: &str,
    ) -> Result<(), Fault> {
        if self.is_admin() || owner == self.name() {
            return Ok(());
        }
        let text = format!("{what} is not yours, so only an admin can {verb} it");
        Err(Fault::new(FaultKind::Forbidden, text))
    }
}

pub fn routes(
    control: &Arc<Control>,
    service: &'static str,
    needs: Option<AccountRole>,
) -> Routes<ControlApi> {
    Routes::new(ControlApi::new(control, needs), service)
}

impl Api for ControlApi {
    type Caller = Caller;
    const AUDIENCE: Audience = Audience::Operator;

    fn admit(self: &Arc<Self>, call: &Call) -> Result<Caller, Fault> {
        let mut caller = Caller {
            control: self.control.clone(),
            protocol: call.protocol,
            host: call.connection.peer.ip(),
            authority: call.authority.clone(),
            account: None,
        };
        if let (Some(sign_in), Some(needs)) = (&self.control.sign_in, self.needs) {
            let account =
                sign_in.accounts.authenticate(&self.control.coordinator, &call.headers)?;
            if account.role < needs {
                let text = format!(
                    "this needs the role {needs}, and account {} has {}",
                    account.name, account.role
                );
                return Err(Fault::new(FaultKind::Forbidden, text));
            }
            caller.account = Some(account);
        }
        Ok(caller)
    }

    fn revocation(&self, caller: &Caller) -> Option<Revocation> {
        Some(Box::pin(caller.coordinator.clone().credential_ended(caller.token()?)))
    }
}
