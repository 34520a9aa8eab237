//! The file that holds a frame's arrays and other bytes.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::FileExt,
    },
    sync::atomic::{AtomicU64, Ordering},
};

use serde::{Deserialize, Serialize};
use umbel_host::channel::memory_file;

/// An offset and a length in a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Span(pub u64, pub u64);

impl Span {
    pub(crate) fn pieces(self, most: u64) -> impl Iterator<Item = Span> {
        let Self(offset, len) = self;
        (0..len).step_by(most as usize).map(move |at| Span(offset + at, most.min(len - at)))
    }
}

pub struct Payload {
    file: File,
    len: AtomicU64,
}

impl Payload {
    pub fn new() -> io::Result<Self> {
        Self::of(memory_file()?)
    }

    pub fn of(file: File) -> io::Result<Self> {
        Ok(Self { len: file.metadata()?.len().into(), file })
    }

    /// Another handle to what it holds now.
    pub(crate) fn share(&self) -> io::Result<Self> {
        Self::of(self.file.try_clone()?)
    }

    #[expect(clippy::len_without_is_empty, reason = "an empty payload is no special case")]
    pub fn len(&self) -> u64 {
        self.len.load(Ordering::Relaxed)
    }

    /// Several threads may add to a payload at once.
    pub(crate) fn reserve(&self, len: u64) -> Span {
        Span(self.len.fetch_add(len, Ordering::Relaxed), len)
    }

    pub(crate) fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    pub(crate) fn append(&self, bytes: &[u8]) -> io::Result<Span> {
        let span = self.reserve(bytes.len() as u64);
        self.write(bytes, span.0).map(|()| span)
    }

    /// Spans come from the app's process, so they are not taken on trust.
    pub(crate) fn check(&self, Span(offset, len): Span) -> io::Result<()> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len.load(Ordering::Relaxed) => Ok(()),
            _ => Err(io::Error::other("a span reaches past the end of its payload")),
        }
    }

    /// Returns `start` with the span's bytes after it.
    pub(crate) fn read_after(&self, start: &[u8], span: Span) -> io::Result<Vec<u8>> {
        self.check(span)?;
        let mut bytes = vec![0; start.len() + span.1 as usize];
        bytes[..start.len()].copy_from_slice(start);
        self.read_into(&mut bytes[start.len()..], span.0).map(|()| bytes)
    }

    pub(crate) fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }
}

impl AsFd for Payload {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
