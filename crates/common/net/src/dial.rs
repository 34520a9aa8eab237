//! Opens a stream to a server, directly or through a forward proxy.
//!
//! Clusters set a proxy for the internet, and seldom list their own hosts in `no_proxy`. So a server
//! on the local network is dialled directly if the proxy does not lead to it. No other server is:
//! a site that has a proxy expects nothing to leave by another way.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    time::Duration,
};

use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use if_addrs::IfAddr;
use ipnet::IpNet;
use socket2::SockRef;
use tokio::{
    net::{TcpStream, ToSocketAddrs, lookup_host},
    time::timeout,
};
use tokio_util::either::Either;

use crate::{ForwardProxy, ProxyFault};

const DIRECT_LIMIT: Duration = Duration::from_secs(5);
/// A proxy may first ask a slow name server or directory. gRPC waits as long.
const PROXY_LIMIT: Duration = Duration::from_secs(20);
/// A proxy with no route to the local network may try for minutes before it says so.
const HEAD_START: Duration = Duration::from_secs(1);

pub type Stream = Either<TcpStream, TokioIo<Upgraded>>;

pub struct Dialler<'a> {
    /// `HOST:PORT`
    pub address: &'a str,
    pub proxy: Option<&'a ForwardProxy>,
    /// For a TCP connection, and again for a proxy's answer.
    pub limit: Duration,
    /// Keeps pings from queueing in the kernel behind megabytes of upload.
    pub short_queue: bool,
}

/// How a stream reaches its server. Worded to follow the server's address.
pub enum Way {
    Direct,
    Through(ForwardProxy),
    /// Directly, although there is a proxy.
    Around(ForwardProxy, ProxyFault),
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(transparent)]
    Direct(io::Error),
    /// `direct` is what came of dialling a server on the local network.
    #[error("{proxy} {fault}{}", direct.as_ref().map(|it| format!("; without the proxy: {it}")).unwrap_or_default())]
    Proxy { proxy: String, fault: ProxyFault, direct: Option<io::Error> },
}

impl<'a> Dialler<'a> {
    pub fn new(address: &'a str, proxy: Option<&'a ForwardProxy>) -> Self {
        let limit = if proxy.is_some() { PROXY_LIMIT } else { DIRECT_LIMIT };
        Self { address, proxy, limit, short_queue: false }
    }

    pub async fn dial(&self) -> Result<(Stream, Way), DialError> {
        let Some(proxy) = self.proxy else {
            let stream = self.tcp(self.address).await.map_err(DialError::Direct)?;
            return Ok((Stream::Left(stream), Way::Direct));
        };
        let through = |stream| Ok((stream, Way::Through(proxy.clone())));
        let around = |stream, fault| Ok((Stream::Left(stream), Way::Around(proxy.clone(), fault)));

        let (mut tunnel, mut local) = (pin!(proxy.tunnel(self)), pin!(self.dial_if_local()));
        let (fault, direct) = match timeout(HEAD_START, &mut tunnel).await {
            Ok(Ok(stream)) => return through(stream),
            Ok(Err(fault)) => (fault, local.await),
            Err(_) => tokio::select! {
                outcome = &mut tunnel => match outcome {
                    Ok(stream) => return through(stream),
                    Err(fault) => (fault, local.await),
                },
                direct = &mut local => match direct {
                    Some(Ok(_)) => (ProxyFault::Silent(HEAD_START), direct),
                    _ => match tunnel.await {
                        Ok(stream) => return through(stream),
                        Err(fault) => (fault, direct),
                    },
                },
            },
        };
        match direct.transpose() {
            Ok(Some(stream)) => around(stream, fault),
            other => Err(DialError::Proxy { proxy: proxy.to_string(), fault, direct: other.err() }),
        }
    }

    /// Goes through the proxy and no other way.
    pub async fn tunnel(&self, proxy: &ForwardProxy) -> io::Result<Stream> {
        proxy.tunnel(self).await.map_err(|fault| io::Error::other(format!("{proxy} {fault}")))
    }

    /// `None` if the server has no address on the local network.
    async fn dial_if_local(&self) -> Option<io::Result<TcpStream>> {
        let found = timeout(DIRECT_LIMIT, lookup_host(self.address)).await.ok()?.ok()?;
        let attached = attached_networks();
        let local: Vec<SocketAddr> = found.filter(|it| is_local(it.ip(), &attached)).collect();
        if local.is_empty() {
            return None;
        }
        Some(Self { limit: self.limit.min(DIRECT_LIMIT), ..*self }.tcp(&local[..]).await)
    }

    pub async fn tcp(&self, peer: impl ToSocketAddrs) -> io::Result<TcpStream> {
        let late = |_| {
            let text = format!("it does not answer within {:?}", self.limit);
            io::Error::new(io::ErrorKind::TimedOut, text)
        };
        let stream = timeout(self.limit, TcpStream::connect(peer)).await.map_err(late)??;
        stream.set_nodelay(true)?;
        if self.short_queue {
            // Sandboxed kernels may lack it.
            let _ = SockRef::from(&stream).set_tcp_notsent_lowat(256 << 10);
        }
        Ok(stream)
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct => Ok(()),
            Self::Through(proxy) => write!(f, " through {proxy}"),
            Self::Around(proxy, fault) => write!(f, " directly, since {proxy} {fault}"),
        }
    }
}

/// The host of a `HOST:PORT`, without the brackets of IPv6.
pub(crate) fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

fn attached_networks() -> Vec<IpNet> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let network = |interface: if_addrs::Interface| match interface.addr {
        IfAddr::V4(it) => IpNet::new(it.ip.into(), it.prefixlen).ok(),
        IfAddr::V6(it) => IpNet::new(it.ip.into(), it.prefixlen).ok(),
    };
    interfaces.into_iter().filter_map(network).collect()
}

/// Whether an address is private, or in a network that this host is attached to.
fn is_local(ip: IpAddr, attached: &[IpNet]) -> bool {
    let is_private = match ip.to_canonical() {
        // The last is 100.64.0.0/10, which VPNs and some Kubernetes clusters use.
        IpAddr::V4(ip) => ip.is_private() || matches!(ip.octets(), [100, 64..128, ..]),
        IpAddr::V6(ip) => ip.is_unique_local(),
    };
    is_private || ip.is_loopback() || attached.iter().any(|network| network.contains(&ip))
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    /// A proxy that gives one answer, and then keeps the connection open.
    async fn answering(answer: &'static str) -> ForwardProxy {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(async move {
            let (mut stream, _) = listener.accept().await?;
            stream.read_buf(&mut Vec::with_capacity(1024)).await?;
            stream.write_all(answer.as_bytes()).await?;
            stream.read_to_end(&mut Vec::new()).await
        });
        ForwardProxy::from_variables(|name| (name == "https_proxy").then(|| address.clone()))
            .unwrap()
    }

    #[tokio::test]
    async fn what_the_server_says_with_the_proxys_answer_is_kept() {
        let proxy = answering("HTTP/1.0 200 Connection established\r\n\r\nhi").await;
        let (mut stream, way) = Dialler::new("127.0.0.1:1", Some(&proxy)).dial().await.unwrap();
        assert!(matches!(way, Way::Through(_)));
        assert_eq!(stream.read_u16().await.unwrap().to_be_bytes(), *b"hi");
    }

    #[tokio::test]
    async fn a_local_server_is_reached_whatever_is_wrong_with_the_proxy() {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = server.local_addr().unwrap().to_string();
        for (answer, cause) in [
            ("HTTP/1.1 403 No\r\n\r\n", "answered 403 Forbidden"),
            ("HTTP/1.0 401 No\r\n\r\n", "wants a user name and a password (401"),
            ("SSH-2.0-Mock\r\n", "gave no HTTP answer"),
            ("", "opened no tunnel within 1s"),
        ] {
            let proxy = answering(answer).await;
            let (_, way) = Dialler::new(&address, Some(&proxy)).dial().await.unwrap();
            assert!(
                way.to_string().starts_with(&format!(" directly, since {proxy} {cause}")),
                "{way}"
            );
        }
    }

    #[test]
    fn the_internet_is_not_local() {
        let attached = ["192.0.2.7/24".parse().unwrap()];
        let is_local = |ip: &str| is_local(ip.parse().unwrap(), &attached);
        assert!(["10.1.1.1", "100.64.0.1", "fd00::1", "192.0.2.200"].into_iter().all(is_local));
        assert!(!["198.51.100.1", "100.128.0.1", "2001:db8::1"].into_iter().any(is_local));
    }
}
