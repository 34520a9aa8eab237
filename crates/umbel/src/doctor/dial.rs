//! The steps below HTTP: the name, the TCP connection and the TLS handshake.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    time::Duration,
};

use chrono::{DateTime, Utc};
use futures_util::future::select_ok;
use rustls::{CertificateError, pki_types::UnixTime};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, lookup_host},
    time::timeout,
};
use umbel_net::{ClientTls, Dialler, Expiry, Stream};

use crate::doctor::{Finding, Step, Subject, Verdict, finding::quote};

/// Where the calls of an examination go.
#[derive(Clone, Copy)]
pub(crate) enum Peer {
    Direct(SocketAddr),
    /// Through the subject's proxy.
    Tunnel,
}

impl Peer {
    pub async fn open(self, target: &Subject) -> io::Result<Stream> {
        let dialler = target.dialler();
        match (self, &target.proxy) {
            (Self::Direct(peer), _) => dialler.tcp(peer).await.map(Stream::Left),
            (Self::Tunnel, Some(proxy)) => dialler.tunnel(proxy).await,
            (Self::Tunnel, None) => Err(io::Error::other("there is no proxy")),
        }
    }
}

impl Subject {
    pub(crate) fn dialler(&self) -> Dialler<'_> {
        Dialler { limit: self.timeouts.connect, ..Dialler::new(&self.address, self.proxy.as_ref()) }
    }
}

pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let late = || io::Error::new(ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    timeout(limit, work).await.map_err(|_| late())?
}

pub(crate) async fn resolve(target: &Subject) -> Result<Vec<SocketAddr>, Finding> {
    let found = within(target.timeouts.answer, lookup_host(&target.address)).await;
    let cause = match found.map(Vec::from_iter) {
        Ok(found) if !found.is_empty() => return Ok(found),
        Ok(_) => "it has no address".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Step::Name.problem(
        Verdict::NameNotResolved,
        format!("the name {} is not resolved: {cause}", target.host()),
        "Check the spelling. Compute nodes and pods often know other names than a login host: \
         try the full name, or the IP address.",
    ))
}

/// The first of a name's addresses that accepts a connection.
pub(crate) async fn connect(target: &Subject, found: &[SocketAddr]) -> Result<SocketAddr, Finding> {
    let attempts = found.iter().map(|&peer| {
        Box::pin(async move {
            within(target.timeouts.connect, TcpStream::connect(peer)).await.map(|_| peer)
        })
    });
    let first = select_ok(attempts).await;
    first.map(|(peer, _)| peer).map_err(|error| not_connected(&target.address, &error))
}

fn not_connected(address: &str, error: &io::Error) -> Finding {
    match error.kind() {
        ErrorKind::ConnectionRefused => Step::Connect.problem(
            Verdict::Refused,
            format!("{address} refused the connection: nothing listens there"),
            "Check the port, and that the server is running. It listens on loopback alone unless \
             it is given --host, such as --host 0.0.0.0.",
        ),
        ErrorKind::TimedOut => Step::Connect.problem(
            Verdict::Dropped,
            format!("{address} neither accepts nor refuses the connection: {error}"),
            "A firewall, security group or network policy is dropping the packets, or the host is \
             down. Have this port opened from here, or tunnel it with `ssh -L`.",
        ),
        _ => Step::Connect.problem(
            Verdict::Unreachable,
            format!("{address} cannot be reached: {error}"),
            "There is no route to that host, or a firewall rejects the connection. Use an address \
             of the server on a network that this machine is on.",
        ),
    }
}

async fn shake_hands(target: &Subject, tls: &ClientTls, peer: Peer) -> io::Result<Vec<Expiry>> {
    let handshake = async {
        let stream = tls.handshake(peer.open(target).await?, &target.address, "http/1.1").await?;
        Ok(tls.expiries(stream.get_ref().1.peer_certificates().unwrap_or_default()))
    };
    within(target.timeouts.answer, handshake).await
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

pub(crate) async fn check_tls(
    target: &Subject,
    tls: &ClientTls,
    peer: Peer,
) -> Result<Vec<Expiry>, Finding> {
    let error = match shake_hands(target, tls, peer).await {
        Ok(expiries) => return Ok(expiries),
        Err(error) => error,
    };
    match tls_error(&error) {
        Some(rustls::Error::InvalidCertificate(fault)) => {
            return Err(bad_certificate(target, fault));
        }
        // A proxy for gRPC alone. The calls that follow will say so.
        Some(rustls::Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol)) => {
            return Ok(Vec::new());
        }
        Some(rustls::Error::InvalidMessage(_)) | None => {
            if let Some(words) = first_words(target, peer).await {
                return Err(not_tls(target, &words));
            }
        }
        Some(_) => {}
    }
    Err(Step::Tls.problem(
        Verdict::TlsFailed,
        format!("the TLS handshake with {} failed: {error}", target.address),
        "If the server runs with --insecure, give the client --insecure too. Otherwise look for a \
         proxy or firewall that inspects TLS, or asks for a client certificate.",
    ))
}

/// Umbel's own clients accept a CA that has expired, and Flower's do not.
pub(crate) fn check_expiry(expiry: &Expiry, now: DateTime<Utc>) -> Finding {
    let (text, remedy) = (expiry.describe(now), expiry.role.remedy());
    if expiry.at < now {
        Step::Tls.problem(Verdict::CertificateExpired, text, remedy)
    } else if expiry.is_near(now) {
        Step::Tls.note(text, remedy)
    } else {
        Step::Tls.ok(text)
    }
}

fn not_tls(target: &Subject, words: &str) -> Finding {
    if !words.starts_with("HTTP/") {
        return another_protocol(target, words);
    }
    Step::Tls.problem(
        Verdict::ServerIsPlaintext,
        format!("{} does not speak TLS: it answers in plaintext", target.address),
        "Give the client --insecure, or give the server a certificate with `umbel init`.",
    )
}

pub(crate) fn another_protocol(target: &Subject, words: &str) -> Finding {
    Step::Server.problem(
        Verdict::Intercepted,
        format!("something else answered at {} instead of Umbel: {}", target.address, quote(words)),
        "Another program has this port. The server's ports are in its log and in server.json.",
    )
}

fn bad_certificate(target: &Subject, fault: &CertificateError) -> Finding {
    use CertificateError::*;
    let date = |time: &UnixTime| {
        DateTime::from_timestamp(time.as_secs() as i64, 0).unwrap_or_default().to_string()
    };
    let (verdict, text, advice) = match fault {
        // A CA that was made anew has the old one's name and another key.
        UnknownIssuer | BadSignature => (
            Verdict::UnknownCa,
            "is signed by a CA that is not trusted here".to_owned(),
            "Give --root-certificates a fresh copy of the server's CA, tls/ca.pem in its state \
             directory. If you did, a proxy is presenting a certificate of its own.",
        ),
        NotValidForNameContext { presented, .. } => (
            Verdict::WrongName,
            format!("is not for {}, but for {}", target.host(), quote(&names(presented))),
            "Connect by one of those names, or add this one with `umbel certificate renew --host`.",
        ),
        ExpiredContext { time, not_after } => (
            Verdict::CertificateExpired,
            format!("expired at {}; the time here is {}", date(not_after), date(time)),
            "Renew it, with `umbel certificate renew` if `umbel init` made it. The server needs no \
             restart.",
        ),
        NotValidYetContext { time, not_before } => (
            Verdict::CertificateNotYetValid,
            format!("is not valid before {}; the time here is {}", date(not_before), date(time)),
            "Set the clock of this machine, or of the one that issued the certificate.",
        ),
        other => (
            Verdict::TlsFailed,
            format!("is not acceptable: {other}"),
            "Give the server a certificate that a CA issued for a server, as `umbel init` does.",
        ),
    };
    Step::Tls.problem(verdict, format!("the certificate of {} {text}", target.address), advice)
}

/// rustls gives each name in its debug form, such as `DnsName("a.example")`.
fn names(presented: &[String]) -> String {
    let bare = presented.iter().map(|name| {
        name.split_once('(').map_or(name.as_str(), |(_, rest)| rest.trim_matches(['"', ')']))
    });
    bare.collect::<Vec<_>>().join(", ")
}

/// Whether a port that plaintext got nowhere with takes part in a handshake.
pub(crate) async fn speaks_tls(target: &Subject, peer: Peer) -> bool {
    let Ok(tls) = ClientTls::trusting(None) else { return false };
    let Err(error) = shake_hands(target, &tls, peer).await else { return true };
    use rustls::Error::{AlertReceived, InvalidCertificate};
    matches!(tls_error(&error), Some(InvalidCertificate(_) | AlertReceived(_)))
}

/// What the port says to a plaintext request, in whatever protocol.
pub(crate) async fn first_words(target: &Subject, peer: Peer) -> Option<String> {
    let listen = async {
        let mut stream = peer.open(target).await?;
        let request = format!("GET /health HTTP/1.1\r\nhost: {}\r\n\r\n", target.address);
        stream.write_all(request.as_bytes()).await?;
        let mut words = Vec::with_capacity(1024);
        stream.read_buf(&mut words).await?;
        Ok(String::from_utf8_lossy(&words).into_owned())
    };
    within(target.timeouts.answer, listen).await.ok().filter(|words| !words.is_empty())
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    /// Loopback always has a route, so these errors cannot be had from a real connection.
    #[test]
    fn no_route_is_neither_a_refusal_nor_a_drop() {
        for errno in [Errno::HOSTUNREACH, Errno::NETUNREACH] {
            assert_eq!(not_connected("a:1", &errno.into()).verdict, Some(Verdict::Unreachable));
        }
    }
}
