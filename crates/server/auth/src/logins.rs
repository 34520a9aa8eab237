//! Logins in progress. `flwr login` shows a short code and polls with a long, secret one, until
//! someone with an account approves the short one. A restart forgets them.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use umbel_run_state::Time;
use umbel_wire::{Fault, FaultKind};

use crate::{Account, new_token};

pub(crate) const LIFETIME: Duration = Duration::from_mins(10);
/// Anyone may begin a login, so the oldest makes way past this many.
const MOST_PENDING: usize = 10_000;
/// No vowels, so no words, and nothing that looks like something else.
const CODE_LETTERS: &[u8] = b"BCDFGHJKLMNPQRSTVWXZ";

#[derive(Clone)]
pub struct Login {
    pub device_code: String,
    /// As in `BCDF-GHJK`.
    pub user_code: String,
    pub expires_at: Time,
    approved: Option<Account>,
}

#[derive(Default)]
pub struct Logins(Mutex<VecDeque<Login>>);

pub(crate) fn unknown() -> Fault {
    Fault::new(FaultKind::Conflict, "no login with that code is waiting; run `flwr login` again")
}

impl Logins {
    pub fn begin(&self, now: Time) -> Login {
        let half = || -> String {
            (0..4)
                .filter_map(|_| CODE_LETTERS.choose(&mut rand::rng()))
                .map(|&b| char::from(b))
                .collect()
        };
        let user_code = format!("{}-{}", half(), half());
        let login = Login {
            device_code: new_token().0,
            user_code,
            expires_at: now + LIFETIME,
            approved: None,
        };
        let mut pending = self.0.lock();
        while pending.len() >= MOST_PENDING
            || pending.front().is_some_and(|old| old.expires_at <= now)
        {
            pending.pop_front();
        }
        pending.push_back(login.clone());
        login
    }

    /// The code may be typed in lower case, and without its dash.
    pub fn approve(&self, user_code: &str, account: Account, now: Time) -> Result<(), Fault> {
        let bare = |code: &str| code.trim().replace('-', "").to_uppercase();
        let (mut pending, wanted) = (self.0.lock(), bare(user_code));
        let mut waiting =
            pending.iter_mut().filter(|login| login.approved.is_none() && now < login.expires_at);
        waiting.find(|login| bare(&login.user_code) == wanted).ok_or_else(unknown)?.approved =
            Some(account);
        Ok(())
    }

    /// `None` until the login is approved. It gives its account once.
    pub fn redeem(&self, device_code: &str, now: Time) -> Result<Option<Account>, Fault> {
        let mut pending = self.0.lock();
        let is_it = |login: &Login| {
            aws_lc_rs::constant_time::verify_slices_are_equal(
                login.device_code.as_bytes(),
                device_code.as_bytes(),
            )
            .is_ok()
        };
        let place = pending
            .iter()
            .position(|login| is_it(login) && now < login.expires_at)
            .ok_or_else(unknown)?;
        Ok(pending[place].approved.is_some().then(|| pending.remove(place)?.approved).flatten())
    }
}

#[cfg(test)]
mod tests {
    use umbel_run_state::AccountRole;

    use super::*;

    #[test]
    fn a_login_gives_its_account_once_and_only_in_time() {
        let (logins, now) = (Logins::default(), Time(0));
        let account =
            Account { name: "lab".into(), role: AccountRole::Viewer, until: None, token: None };
        let (login, late) = (logins.begin(now), logins.begin(now));
        assert_eq!(logins.redeem(&login.device_code, now), Ok(None));

        logins
            .approve(&login.user_code.to_lowercase().replace('-', ""), account.clone(), now)
            .unwrap();
        assert!(logins.redeem(&login.user_code, now).is_err());
        assert_eq!(logins.redeem(&login.device_code, now), Ok(Some(account.clone())));
        assert!(logins.redeem(&login.device_code, now).is_err());
        assert!(logins.approve(&late.user_code, account, now + LIFETIME).is_err());
    }
}
