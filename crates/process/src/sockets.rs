//! Who is at the other end of a loopback connection. On a shared host, loopback is everyone's.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Socket {
    pub user: u32,
    pub inode: u64,
}

impl Socket {
    /// The open socket at `peer` that is connected to `port`.
    pub fn of_peer(peer: SocketAddr, port: u16) -> Option<Self> {
        // Ports alone identify the socket only if the caller cannot choose another loopback address.
        (peer.ip() == Ipv4Addr::LOCALHOST).then_some(())?;
        // gRPC reaches IPv4 addresses through IPv6 sockets.
        let mut tables =
            ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(fs::read_to_string);
        tables.find_map(|table| table.lines().find_map(|row| parse(row, peer.port(), port)))
    }

    pub fn is_this_users(self) -> bool {
        self.user == rustix::process::geteuid().as_raw()
    }
}

fn parse(row: &str, from: u16, to: u16) -> Option<Socket> {
    let fields: Vec<_> = row.split_whitespace().collect();
    let port = |index: usize| u16::from_str_radix(fields.get(index)?.split_once(':')?.1, 16).ok();
    (port(1)? == from && port(2)? == to).then_some(())?;
    let socket = Socket { user: fields.get(7)?.parse().ok()?, inode: fields.get(9)?.parse().ok()? };
    // A socket that its process has closed shows no inode, and root as its user.
    (socket.inode != 0).then_some(socket)
}
