//! Links to a run's outputs, which need no other credential and so do not last.
//!
//! A link also ends with the token of the account that asked for it.

use std::{sync::LazyLock, time::Duration};

use aws_lc_rs::{hmac, rand::SystemRandom};
use http::uri::Authority;
use umbel_run_state::{RunId, Time, TokenHash};
use umbel_wire::{Fault, FaultKind};

pub(crate) const PREFIX: &str = "/outputs/";
const SIGNATURE_DIGITS: usize = 64;
const LIFETIME: Duration = Duration::from_mins(10);

/// In memory only, so a link also ends with its server.
static KEY: LazyLock<hmac::Key> = LazyLock::new(|| {
    hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new()).expect("the system has randomness")
});

/// What a link stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LinkClaim {
    pub run: RunId,
    pub token: Option<TokenHash>,
}

/// How a link starts.
#[derive(Clone)]
pub enum LinkBase {
    /// With the address that the caller dialled, which is known to work for them.
    Dialled { tls: bool },
    /// With this URL, where a proxy changes the scheme or the name.
    Public(String),
}

impl LinkBase {
    pub(crate) fn link(
        &self,
        dialled: Option<&Authority>,
        link_claim: LinkClaim,
        now: Time,
    ) -> Result<String, Fault> {
        let base = match (self, dialled) {
            (Self::Public(url), _) => url.trim_end_matches('/').to_owned(),
            (Self::Dialled { tls: true }, Some(address)) => format!("https://{address}"),
            (Self::Dialled { tls: false }, Some(address)) => format!("http://{address}"),
            (Self::Dialled { .. }, None) => {
                return Err(Fault::malformed("the request names no host"));
            }
        };
        Ok(base + &path(link_claim, now))
    }
}

pub(crate) fn path(LinkClaim { run, token }: LinkClaim, now: Time) -> String {
    let Time(until) = now + LIFETIME;
    let token = token.map(|hash| hash.to_string()).unwrap_or_default();
    let signature = hex::encode(hmac::sign(&KEY, claim(run, until, &token).as_bytes()));
    format!("{PREFIX}{until}/{signature}{token}/{run}.tar")
}

fn claim(run: RunId, until: i64, token: &str) -> String {
    format!("{run} {until} {token}")
}

pub(crate) fn admit(path: &str, now: Time) -> Result<LinkClaim, Fault> {
    let check = || {
        let (until, rest) = path.strip_prefix(PREFIX)?.split_once('/')?;
        let (proof, run) = rest.strip_suffix(".tar")?.split_once('/')?;
        let (signature, token) = proof.split_at_checked(SIGNATURE_DIGITS)?;
        let (run, until) = (run.parse().ok()?, until.parse().ok()?);
        let claim = claim(run, until, token);
        hmac::verify(&KEY, claim.as_bytes(), &hex::decode(signature).ok()?).ok()?;
        (now <= Time(until)).then_some(LinkClaim { run, token: token.parse().ok() })
    };
    let text = "this link has expired or is not valid; `flwr pull` prints a new one";
    check().ok_or_else(|| Fault::new(FaultKind::Forbidden, text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_opens_its_own_run_for_ten_minutes() {
        let base = LinkBase::Public("https://hub.example/".to_owned());
        let link_claim = LinkClaim { run: RunId(7), token: Some(TokenHash([1; 32])) };
        let link = base.link(None, link_claim, Time(0)).unwrap();
        let path = link.strip_prefix("https://hub.example").unwrap();
        assert_eq!(admit(path, Time(600_000_000)), Ok(link_claim));
        assert!(admit(path, Time(600_000_001)).is_err());
        assert!(admit(&path.replace(&"01".repeat(32), ""), Time(0)).is_err());
        assert!(admit(&path.replace("/7.tar", "/8.tar"), Time(0)).is_err());
        assert!(admit(&path.replace("/600000000/", "/900000000/"), Time(0)).is_err());
    }
}
