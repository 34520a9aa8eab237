//! Who is at the other end of a loopback connection. On a shared host, loopback is everyone's.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use crate::Process;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Socket {
    pub user: u32,
    pub inode: u64,
}

impl Socket {
    /// The open socket at `peer` that is connected to `port` of 127.0.0.1.
    pub fn of_peer(peer: SocketAddr, port: u16) -> Option<Self> {
        let listener = (Ipv4Addr::LOCALHOST, port).into();
        // gRPC reaches IPv4 addresses through IPv6 sockets.
        let mut tables =
            ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(fs::read_to_string);
        tables.find_map(|table| table.lines().find_map(|row| parse(row, peer, listener)))
    }

    pub fn is_held_by(self, processes: &[Process]) -> bool {
        let link = PathBuf::from(format!("socket:[{}]", self.inode));
        let tables = processes.iter().flat_map(|p| fs::read_dir(format!("/proc/{}/fd", p.pid)));
        tables
            .flatten()
            .flatten()
            .any(|entry| fs::read_link(entry.path()).is_ok_and(|to| to == link))
    }

    pub fn is_this_users(self) -> bool {
        self.user == rustix::process::geteuid().as_raw()
    }
}

/// The kernel prints an address as words of 32 bits, in the processor's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let word = |index: usize| {
        u32::from_str_radix(host.get(index * 8..(index + 1) * 8)?, 16).ok().map(u32::to_ne_bytes)
    };
    let ip = match host.len() {
        8 => IpAddr::from(word(0)?),
        _ => <[u8; 16]>::try_from([word(0)?, word(1)?, word(2)?, word(3)?].as_flattened())
            .ok()?
            .into(),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// Ports alone would not do: a caller can choose one that makes it look like another user's socket.
fn parse(row: &str, from: SocketAddr, to: SocketAddr) -> Option<Socket> {
    let fields: Vec<_> = row.split_whitespace().collect();
    (address(fields.get(1)?)? == from && address(fields.get(2)?)? == to).then_some(())?;
    let socket = Socket { user: fields.get(7)?.parse().ok()?, inode: fields.get(9)?.parse().ok()? };
    // A socket that its process has closed shows no inode, and root as its user.
    (socket.inode != 0).then_some(socket)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_socket_between_the_same_ports_of_another_address_is_not_the_peer() {
        let elsewhere = TcpListener::bind("127.0.0.2:0").unwrap();
        let target = elsewhere.local_addr().unwrap();
        let stream = TcpStream::connect(target).unwrap();
        let peer = (Ipv4Addr::LOCALHOST, stream.local_addr().unwrap().port()).into();
        assert_eq!(Socket::of_peer(peer, target.port()), None);
    }
}
