//! Who is at the other end of a loopback connection. On a shared host, loopback is everyone's.

use std::net::{Ipv4Addr, SocketAddr};

use procfs::process::FDTarget;

use crate::Process;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Socket {
    pub user: u32,
    pub inode: u64,
}

impl Socket {
    /// The open socket at `peer` that is connected to `port` of 127.0.0.1.
    pub fn of_peer(peer: SocketAddr, port: u16) -> Option<Self> {
        let listener = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        // gRPC reaches IPv4 addresses through IPv6 sockets.
        let canonical =
            |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        let mut sockets =
            [procfs::net::tcp, procfs::net::tcp6].into_iter().flat_map(|table| table()).flatten();
        // Ports alone would not do: a caller can choose one that makes it look like another user's
        // socket. A socket that its process has closed shows no inode, and root as its user.
        let found = sockets.find(|socket| {
            canonical(socket.local_address) == peer
                && canonical(socket.remote_address) == listener
                && socket.inode != 0
        })?;
        Some(Self { user: found.uid, inode: found.inode })
    }

    pub fn is_held_by(self, processes: &[Process]) -> bool {
        let tables =
            processes.iter().flat_map(|each| procfs::process::Process::new(each.pid as i32)?.fd());
        tables
            .flatten()
            .flatten()
            .any(|open| matches!(open.target, FDTarget::Socket(inode) if inode == self.inode))
    }

    pub fn is_this_users(self) -> bool {
        self.user == rustix::process::geteuid().as_raw()
    }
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
