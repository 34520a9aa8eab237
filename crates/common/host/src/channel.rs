//! Frames between Umbel and the runner's Python processes.
//!
//! A frame is one packet on a Unix socket, with JSON and any number of files. JSON that is too long
//! for the packet is in the first file instead. Large data is in files that exist only in memory, so
//! it is never copied through the socket and never counts towards this process's memory.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::fs::{FileExt, PermissionsExt},
    },
    path::Path,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    net::{
        AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, accept_with,
        bind, connect, listen, recv, recvmsg, sendmsg, socket_with, socketpair,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{io::Interest, net::UnixDatagram};

const MOST_FILES: usize = 32;
const PACKET_BYTES: usize = 32 << 10;
/// Stands in the packet for JSON that is in the first file.
const IN_FILE: &[u8] = b".";
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MOST_FILES));

pub fn memory_file() -> io::Result<File> {
    Ok(memfd_create("umbel", MemfdFlags::CLOEXEC)?.into())
}

pub fn file_with(bytes: &[u8]) -> io::Result<File> {
    let mut file = memory_file()?;
    file.write_all(bytes).map(|()| file)
}

/// Opens the file anew, so that the descriptor has its own locks and cannot write.
pub fn read_only(file: &File) -> io::Result<File> {
    file.set_permissions(PermissionsExt::from_mode(0o400))?;
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// Reads all of a file without moving its offset, which another process shares.
pub fn contents(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

/// tokio has no type for a sequenced-packet socket. This one serves to wait until it is ready.
pub struct Channel(UnixDatagram);

impl Channel {
    /// This process's end, and the one to give away.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (own, other) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self::new(own)?, other))
    }

    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        UnixDatagram::from_std(socket.into()).map(Self)
    }

    /// Fails at once unless a [`Listener`] is there.
    pub fn connect(path: &Path) -> io::Result<Self> {
        Self::new(socket_at(path, |socket, address| connect(socket, address))?)
    }

    /// Both ends can still read what has been sent.
    pub fn close(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }

    /// Whether the other end is open, and has sent nothing that is unread.
    pub fn is_silent(&self) -> bool {
        recv(&self.0, &mut [0], RecvFlags::PEEK) == Err(rustix::io::Errno::AGAIN)
    }

    pub async fn send(&self, frame: &impl Serialize, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.send_json(&serde_json::to_vec(frame)?, files).await
    }

    pub async fn send_json(&self, json: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let overflow = (json.len() > PACKET_BYTES).then(|| file_with(json)).transpose()?;
        let packet = if overflow.is_some() { IN_FILE } else { json };
        let files: Vec<_> = overflow.iter().map(AsFd::as_fd).chain(files.to_vec()).collect();
        let send = || {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !files.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(&files));
            }
            Ok(sendmsg(&self.0, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL)?)
        };
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    /// Fails with `UnexpectedEof` once the other end has closed. A call that is cancelled loses no frame.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<File>)> {
        let (json, files) = self.receive_json().await?;
        Ok((serde_json::from_slice(&json)?, files))
    }

    pub async fn receive_json(&self) -> io::Result<(Vec<u8>, Vec<File>)> {
        let receive = || {
            let (mut packet, mut space) =
                ([0; PACKET_BYTES], [MaybeUninit::uninit(); CONTROL_BYTES]);
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC;
            let got = recvmsg(&self.0, &mut [IoSliceMut::new(&mut packet)], &mut control, flags)?;
            let rights = control.drain().filter_map(|message| match message {
                RecvAncillaryMessage::ScmRights(files) => Some(files),
                _ => None,
            });
            Ok((packet[..got.bytes].to_vec(), rights.flatten().map(File::from).collect::<Vec<_>>()))
        };
        let (packet, mut files) = self.0.async_io(Interest::READABLE, receive).await?;
        match &packet[..] {
            [] => Err(io::ErrorKind::UnexpectedEof.into()),
            IN_FILE if !files.is_empty() => Ok((contents(&files.remove(0))?, files)),
            _ => Ok((packet, files)),
        }
    }
}

/// A socket's path may have only 107 bytes, so this reaches it through its open folder.
fn socket_at(
    path: &Path,
    join: impl Fn(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<OwnedFd> {
    let folder = File::open(path.with_file_name(""))?;
    let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string());
    let address = SocketAddrUnix::new(short.join(path.file_name().unwrap_or_default()))?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    join(&socket, &address)?;
    Ok(socket)
}

/// Makes a channel to each process that connects to a path.
pub struct Listener(UnixDatagram);

impl Listener {
    /// Takes the place of an earlier one.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let _ = std::fs::remove_file(path);
        let socket = socket_at(path, |socket, address| bind(socket, address))?;
        listen(&socket, 8)?;
        UnixDatagram::from_std(socket.into()).map(Self)
    }

    pub async fn accept(&self) -> io::Result<Channel> {
        let accept = || Ok(accept_with(&self.0, SocketFlags::CLOEXEC)?);
        Channel::new(self.0.async_io(Interest::READABLE, accept).await?)
    }
}
