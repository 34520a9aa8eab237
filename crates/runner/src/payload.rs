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
use umbel_host::channel::{memory_file, read_only};

/// Small enough to stay in the processor's cache, and for the allocator to use the same memory again.
pub(crate) const PIECE_BYTES: u64 = 64 << 10;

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

    /// A handle to what it holds now, through which an app cannot change that. Its lock lasts until
    /// the last copy and the last mapping of its descriptor are gone, in whichever process.
    pub(crate) fn lend(&self) -> io::Result<Self> {
        self.file.set_len(self.len())?;
        let file = read_only(&self.file)?;
        file.lock_shared().and_then(|()| Self::of(file))
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.file.try_lock().is_err() || self.file.unlock().is_err()
    }

    /// An empty payload, in the file of `spare` unless that is lent. Its pages cost a third of new ones.
    pub(crate) fn reusing(spare: Option<Self>) -> io::Result<Self> {
        match spare.filter(|spare| !spare.is_lent()) {
            Some(Self { file, .. }) => Ok(Self { file, len: 0.into() }),
            None => Self::new(),
        }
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
        self.file.read_exact_at(&mut bytes[start.len()..], span.0).map(|()| bytes)
    }

    pub(crate) fn each_piece(
        &self,
        span: Span,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; PIECE_BYTES.min(span.1) as usize];
        span.pieces(PIECE_BYTES).try_for_each(|Span(offset, len)| {
            let piece = &mut buffer[..len as usize];
            self.file.read_exact_at(piece, offset).and_then(|()| take(piece))
        })
    }

    /// A copy that the app which filled this one cannot change any more. Blocks.
    pub fn snapshot(&self) -> io::Result<Self> {
        let copy = Self::new()?;
        copy.copy(self, Span(0, self.len())).map(|_| copy)
    }

    /// Appends a span of another payload.
    pub(crate) fn copy(&self, other: &Self, span: Span) -> io::Result<Span> {
        let copy @ Span(mut offset, _) = self.reserve(span.1);
        other.each_piece(span, |piece| {
            self.write(piece, offset).map(|()| offset += piece.len() as u64)
        })?;
        Ok(copy)
    }
}

impl AsFd for Payload {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
