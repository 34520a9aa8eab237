//! The HTTP proxy that the environment names, and the `CONNECT` tunnel through it.
//!
//! The variables are those that gRPC reads, so that one setting serves Umbel and a stock SuperNode.

use std::{env, fmt, io, net::IpAddr, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{
    HeaderValue, Request, StatusCode, Uri,
    header::{HOST, PROXY_AUTHORIZATION},
    uri::Authority,
};
use hyper::{client::conn::http1, upgrade};
use hyper_util::{client::proxy::matcher::Matcher, rt::TokioIo};
use percent_encoding::percent_decode_str;
use tokio::time::timeout;

use crate::{
    Body,
    dial::{Dialler, Stream, host_of},
};

/// The first that is set decides, and an empty one means no proxy.
const VARIABLES: [&str; 4] = ["grpc_proxy", "https_proxy", "HTTPS_PROXY", "http_proxy"];

/// It is shown without its credentials, and so has no `Debug`.
#[derive(Clone)]
pub struct ForwardProxy {
    variable: &'static str,
    /// What is wrong with the variable matters only once the proxy is needed.
    endpoint: Result<Endpoint, &'static str>,
    /// The entries of `no_proxy`.
    exempt: Vec<String>,
}

#[derive(Clone)]
struct Endpoint {
    /// `HOST:PORT`
    address: String,
    authorization: Option<HeaderValue>,
}

/// Why a proxy gave no tunnel. Worded to follow the proxy's name.
#[derive(Debug, thiserror::Error)]
pub enum ProxyFault {
    #[error("cannot be used: {0}")]
    Malformed(&'static str),
    #[error("cannot be reached: {0}")]
    Unreachable(io::Error),
    #[error("wants a user name and a password ({0})")]
    CredentialsMissing(StatusCode),
    #[error("does not accept the user name and password ({0})")]
    CredentialsRefused(StatusCode),
    #[error("answered {0}")]
    Refused(StatusCode),
    #[error("gave no HTTP answer: {0}")]
    NotHttp(hyper::Error),
    #[error("opened no tunnel within {0:?}")]
    Silent(Duration),
}

impl ForwardProxy {
    /// The proxy for calls to this `HOST:PORT`, if there is one.
    pub fn for_address(address: &str) -> Option<Self> {
        Self::from_env().filter(|proxy| !is_this_host(address) && !proxy.exempts(address))
    }

    pub fn from_env() -> Option<Self> {
        Self::from_variables(|name| Some(env::var_os(name)?.to_string_lossy().into_owned()))
    }

    pub fn from_variables(value_of: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let (variable, url) = VARIABLES.into_iter().find_map(|it| Some((it, value_of(it)?)))?;
        let exempt = value_of("no_grpc_proxy").unwrap_or_else(|| {
            ["no_proxy", "NO_PROXY"].map(|name| value_of(name).unwrap_or_default()).join(",")
        });
        let exempt = exempt.split([',', ' ']).map(|entry| entry.trim().replace("*.", "."));
        (!url.trim().is_empty()).then(|| Self {
            variable,
            endpoint: Endpoint::parse(url.trim()),
            exempt: exempt.collect(),
        })
    }

    /// Whether `no_proxy` covers this `HOST:PORT`.
    pub fn exempts(&self, address: &str) -> bool {
        // The matcher knows no ports, and takes `*` only for names.
        if self.exempt.iter().any(|entry| entry == "*" || entry.eq_ignore_ascii_case(address)) {
            return true;
        }
        let matcher = Matcher::builder().all("proxy").no(self.exempt.join(",")).build();
        format!("https://{address}").parse().is_ok_and(|uri| matcher.intercept(&uri).is_none())
    }

    /// Uses hyper's client, because hyper-util's tunnel does not tell the status of a refusal.
    pub(crate) async fn tunnel(&self, dialler: &Dialler<'_>) -> Result<Stream, ProxyFault> {
        let Endpoint { address, authorization } =
            self.endpoint.as_ref().map_err(|cause| ProxyFault::Malformed(cause))?;
        let mut request = Request::connect(dialler.address).header(HOST, dialler.address);
        if let Some(authorization) = authorization {
            request = request.header(PROXY_AUTHORIZATION, authorization);
        }
        let request = (request.body(Body::default()))
            .map_err(|_| ProxyFault::Malformed("the server's address is not HOST:PORT"))?;

        let stream = dialler.tcp(address.as_str()).await.map_err(ProxyFault::Unreachable)?;
        let mut builder = http1::Builder::new();
        let handshake = builder.title_case_headers(true).handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(ProxyFault::NotHttp)?;
        // It ends when it has handed the socket over, or when the request is given up.
        tokio::spawn(connection.with_upgrades());
        let answer = timeout(dialler.limit, sender.send_request(request)).await;
        let answer = answer.map_err(|_| ProxyFault::Silent(dialler.limit))?;
        let answer = answer.map_err(ProxyFault::NotHttp)?;
        let status = answer.status();
        if status.is_success() {
            let tunnel = upgrade::on(answer).await.map_err(ProxyFault::NotHttp)?;
            return Ok(Stream::Right(TokioIo::new(tunnel)));
        }
        // Tinyproxy answers a wrong password with 401.
        Err(match (status.as_u16(), authorization) {
            (401 | 407, None) => ProxyFault::CredentialsMissing(status),
            (401 | 407, Some(_)) => ProxyFault::CredentialsRefused(status),
            _ => ProxyFault::Refused(status),
        })
    }
}

impl fmt::Display for ForwardProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.endpoint {
            Ok(Endpoint { address, .. }) => write!(f, "the proxy {address} ({})", self.variable),
            // Any part of a malformed value may be the password.
            Err(_) => write!(f, "the proxy in {}", self.variable),
        }
    }
}

impl Endpoint {
    /// The credentials are cut off first. A URL parser would end them at a `/`, `#` or `?` that the
    /// user has not encoded, and take a piece of the password for the host.
    fn parse(url: &str) -> Result<Self, &'static str> {
        const FORM: &str = "it is not of the form http://[USER:PASSWORD@]HOST:PORT";
        let rest = match url.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest,
            Some(_) => return Err("only http:// proxies are supported, also for TLS"),
            None => url,
        };
        let (credentials, place) = match rest.rsplit_once('@') {
            Some((credentials, place)) => (Some(credentials), place),
            None => (None, rest),
        };
        let uri: Uri = format!("http://{place}").parse().map_err(|_| FORM)?;
        let authority = uri.authority().filter(|it| !it.host().is_empty()).ok_or(FORM)?;
        let address = with_port(authority).ok_or(FORM)?;
        Ok(Self { address, authorization: credentials.map(basic) })
    }
}

fn with_port(authority: &Authority) -> Option<String> {
    let has_no_port = authority.as_str() == authority.host();
    let port = if has_no_port { 80 } else { authority.port_u16()? };
    Some(format!("{}:{port}", authority.host()))
}

fn basic(credentials: &str) -> HeaderValue {
    let mut pair: Vec<u8> = percent_decode_str(credentials).collect();
    pair.extend((!pair.contains(&b':')).then_some(b':'));
    let mut value = HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(pair)))
        .expect("base64 is fit for a header");
    value.set_sensitive(true);
    value
}

/// The names that every host has for itself. A proxy would take them for its own.
fn is_this_host(address: &str) -> bool {
    let host = host_of(address);
    match host.parse::<IpAddr>() {
        Ok(IpAddr::V4(ip)) => ip.octets() == [127, 0, 0, 1] || ip.is_unspecified(),
        Ok(IpAddr::V6(ip)) => ip.is_loopback() || ip.is_unspecified(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(set: &[(&str, &str)]) -> Option<ForwardProxy> {
        ForwardProxy::from_variables(|name| Some(set.iter().find(|it| it.0 == name)?.1.to_owned()))
    }

    fn shown(set: &[(&str, &str)]) -> Option<String> {
        proxy(set).map(|proxy| proxy.to_string())
    }

    #[test]
    fn the_first_variable_that_is_set_decides() {
        let set = [
            ("grpc_proxy", ""),
            ("https_proxy", "HTTP://a:1/"),
            ("HTTPS_PROXY", "[::1]:2"),
            ("http_proxy", "http://c"),
        ];
        assert_eq!(shown(&set), None);
        assert_eq!(shown(&set[1..]).unwrap(), "the proxy a:1 (https_proxy)");
        assert_eq!(shown(&set[2..]).unwrap(), "the proxy [::1]:2 (HTTPS_PROXY)");
        assert_eq!(shown(&set[3..]).unwrap(), "the proxy c:80 (http_proxy)");
        assert_eq!(shown(&[]), None);
    }

    #[test]
    fn a_password_may_be_encoded_or_not() {
        for (written, meant) in
            [("me:p%40%2F%25", "me:p@/%"), ("me:1/#@?", "me:1/#@?"), ("t", "t:")]
        {
            let endpoint = Endpoint::parse(&format!("http://{written}@gate:3128")).unwrap();
            assert_eq!(endpoint.address, "gate:3128");
            let expected = format!("Basic {}", BASE64_STANDARD.encode(meant));
            assert_eq!(endpoint.authorization.unwrap(), expected);
        }
    }

    #[test]
    fn nothing_of_a_malformed_value_is_shown() {
        for url in ["http://me:secret", "socks5://me:secret@a:1", "me:secret@", "a:99999", "a b"] {
            assert_eq!(
                shown(&[("https_proxy", url)]).unwrap(),
                "the proxy in https_proxy",
                "{url}"
            );
        }
    }

    #[test]
    fn no_proxy_takes_domains_networks_and_ports() {
        let exempts = |list, address| {
            proxy(&[("https_proxy", "a:1"), ("no_proxy", "other"), ("NO_PROXY", list)])
                .unwrap()
                .exempts(address)
        };
        for list in ["*", "x, lab.test", ".LAB.test", "*.lab.test", "hub.lab.test:80"] {
            assert!(exempts(list, "hub.lab.test:80"), "{list}");
        }
        for list in ["", "b.test", "hub", "hub.lab.test:81"] {
            assert!(!exempts(list, "hub.lab.test:80"), "{list}");
        }
        assert!(exempts("10.0.0.0/8", "10.1.2.3:80") && exempts("*", "10.1.2.3:80"));
        assert!(exempts("fd00::/8", "[fd00::1]:80") && !exempts("10.0.0.0/16", "10.1.2.3:80"));

        let for_grpc = [("https_proxy", "a:1"), ("no_proxy", "b"), ("no_grpc_proxy", "c")];
        assert_eq!(["b:1", "c:1"].map(|it| proxy(&for_grpc).unwrap().exempts(it)), [false, true]);
    }

    #[test]
    fn this_host_is_never_asked_of_a_proxy() {
        assert!(
            ["localhost:1", "127.0.0.1:1", "[::1]:1", "0.0.0.0:1"].into_iter().all(is_this_host)
        );
        assert!(!is_this_host("hub:1"));
    }
}
