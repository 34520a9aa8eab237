//! Each group of calls needs a role. Without accounts, everyone is an admin with no name.

use std::{fmt::Display, ops::Deref, sync::Arc};

use http::uri::Authority;
use umbel_auth::Account;
use umbel_net::{Api, Call, Expulsion, Protocol, Routes};
use umbel_run_state::{AccountRole, Refusal, State, Time, TokenHash};
use umbel_wire::{Audience, Fault, FaultKind};

use crate::Control;

pub struct Guarded {
    control: Arc<Control>,
    /// `None` for calls that come before a login.
    needs: Option<AccountRole>,
}

/// What a handler is given of the API.
pub type This = Arc<Guarded>;

impl Guarded {
    pub fn new(control: &Arc<Control>, needs: Option<AccountRole>) -> Self {
        Self { control: control.clone(), needs }
    }
}

impl Deref for Guarded {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.control
    }
}

pub struct Caller {
    pub protocol: Protocol,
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
) -> Routes<Guarded> {
    Routes::new(Arc::new(Guarded::new(control, needs)), service)
}

impl Api for Guarded {
    type Caller = Caller;
    const AUDIENCE: Audience = Audience::Operator;

    fn admit(&self, call: &Call) -> Result<Caller, Fault> {
        let mut caller =
            Caller { protocol: call.protocol, authority: call.authority.clone(), account: None };
        if let (Some(sign_in), Some(needs)) = (&self.sign_in, self.needs) {
            let account = sign_in.accounts.authenticate(&self.coordinator, &call.headers)?;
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

    fn expulsion(&self, caller: &Caller) -> Option<Expulsion> {
        Some(Box::pin(self.coordinator.clone().credential_ended(caller.token()?)))
    }
}

impl Control {
    /// A transition whose events name the caller's account.
    pub(crate) async fn act<T>(
        &self,
        caller: &Caller,
        command: impl FnOnce(&mut State, Time) -> Result<T, Refusal>,
    ) -> Result<T, Fault> {
        self.coordinator
            .transact(|state, now| state.acting_as(caller.name(), |state| command(state, now)))
            .await
    }
}
