//! The step through the proxy that `https_proxy` names.

use umbel_net::{DialError, ForwardProxy, ProxyFault, Way};

use crate::doctor::{Finding, Step, Subject, Verdict, dial::Peer};

/// Dials as a node does. Gives no peer if that led to the server directly.
pub(crate) async fn check(target: &Subject) -> Result<(Finding, Option<Peer>), Finding> {
    let (address, host) = (&target.address, target.host());
    match target.dialler().dial().await {
        Ok((_, Way::Through(proxy))) => {
            Ok((Step::Proxy.ok(format!("{proxy} opens a tunnel to {address}")), Some(Peer::Tunnel)))
        }
        Ok((_, way)) => {
            let advice = format!("Add {host} to no_proxy: stock clients try only the proxy.");
            Ok((Step::Proxy.note(format!("Umbel reaches {address}{way}"), advice), None))
        }
        Err(error) => {
            let (verdict, advice) = judge(&error);
            let advice = format!("{advice} If {host} needs no proxy, add it to no_proxy.");
            Err(Step::Proxy.problem(verdict, format!("no tunnel to {address}: {error}"), advice))
        }
    }
}

fn judge(error: &DialError) -> (Verdict, &'static str) {
    let DialError::Proxy { fault, .. } = error else {
        return (Verdict::Unreachable, "Check the address.");
    };
    match fault {
        ProxyFault::Malformed(_) => {
            (Verdict::ProxyMalformed, "Set the variable to http://[USER:PASSWORD@]HOST:PORT.")
        }
        ProxyFault::Unreachable(_) | ProxyFault::NotHttp(_) => {
            (Verdict::ProxyUnreachable, "Check the proxy's host and port, and that it is running.")
        }
        ProxyFault::CredentialsMissing(_) | ProxyFault::CredentialsRefused(_) => (
            Verdict::ProxyCredentials,
            "Set the variable to http://USER:PASSWORD@HOST:PORT, with %25 for a % in the password. \
             The proxy must accept Basic authentication.",
        ),
        ProxyFault::Refused(status) if status.is_client_error() => (
            Verdict::ProxyRefused,
            "Have the proxy allow CONNECT to this host and port. Many allow only port 443.",
        ),
        ProxyFault::Refused(_) | ProxyFault::Silent(_) => (
            Verdict::ProxyRefused,
            "Check that the server is running, and that the proxy can resolve and reach it.",
        ),
    }
}

/// Says why a proxy that the environment names is not used for this subject.
pub fn unused_proxy(target: &Subject) -> Option<Finding> {
    let proxy = ForwardProxy::from_env().filter(|_| target.proxy.is_none())?;
    let host = target.host();
    Some(match proxy.exempts(&target.address) {
        true => Step::Proxy.ok(format!("{proxy} is not used, since no_proxy covers {host}")),
        false => Step::Proxy.note(
            format!("Umbel reaches {host} directly, but stock clients may use {proxy}"),
            format!("Add {host} to no_proxy."),
        ),
    })
}
