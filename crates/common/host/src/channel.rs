//! Frames between Umbel and the runner's Python processes.
//!
//! A frame is one packet on a Unix socket, and all its content is in the files that it carries. The
//! first holds JSON. Large data is in files that exist only in memory, so it is never copied through
//! the socket and never counts towards this process's memory.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::FileExt,
    },
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    net::{
        AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{io::Interest, net::UnixDatagram};

const MOST_FILES: usize = 8;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MOST_FILES));

pub fn memory_file() -> io::Result<File> {
    Ok(memfd_create("umbel", MemfdFlags::CLOEXEC)?.into())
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

    pub async fn send(&self, frame: &impl Serialize, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut json = memory_file()?;
        json.write_all(&serde_json::to_vec(frame)?)?;
        let files = [&[json.as_fd()], files].concat();
        let send = || {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&files));
            let flags = SendFlags::NOSIGNAL;
            Ok(sendmsg(&self.0, &[IoSlice::new(b".")], &mut control, flags)?)
        };
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    /// Fails with `UnexpectedEof` once the other end has closed. A call that is cancelled loses no frame.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<File>)> {
        let receive = || {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC;
            recvmsg(&self.0, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
            let rights = control.drain().filter_map(|message| match message {
                RecvAncillaryMessage::ScmRights(files) => Some(files),
                _ => None,
            });
            Ok(rights.flatten().map(File::from).collect::<Vec<_>>())
        };
        let mut files = self.0.async_io(Interest::READABLE, receive).await?.into_iter();
        let json = files.next().ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok((serde_json::from_slice(&contents(&json)?)?, files.collect()))
    }
}
