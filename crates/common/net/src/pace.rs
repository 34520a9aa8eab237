//! Leaves a fast sender's bytes in the kernel until a handler is ready for them.
//!
//! A long link needs large HTTP/2 windows, and hyper reads all that they allow into memory, however
//! slowly it is used. So a handler can pause its connection, and TCP holds the sender back.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
};

use futures_util::task::AtomicWaker;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::metrics::METRICS;

/// How much is read before the handlers get a turn, in which they may pause the connection.
pub(crate) const BURST_BYTES: usize = 256 << 10;

const INTERIM: &[u8] = b"HTTP/1.1 102 Processing\r\n\r\n";

#[derive(Default)]
pub(crate) struct Pace {
    pauses: AtomicUsize,
    reader: AtomicWaker,
    /// An interim answer is to be written at the next flush, unless the real one comes first.
    pub owes_interim: AtomicBool,
}

/// Nothing is read from the connection while this lives, so it must not wait for the peer.
#[must_use]
pub struct Pause(Arc<Pace>);

impl Pause {
    pub(crate) fn new(pace: Arc<Pace>) -> Self {
        pace.pauses.fetch_add(1, Ordering::SeqCst);
        Self(pace)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        if self.0.pauses.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.0.reader.wake();
        }
    }
}

pub(crate) struct Paced {
    stream: TcpStream,
    pace: Arc<Pace>,
    burst: usize,
}

impl Paced {
    pub fn new(stream: TcpStream, pace: Arc<Pace>) -> Self {
        Self { stream, pace, burst: 0 }
    }
}

impl AsyncRead for Paced {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Pace { pauses, reader, .. } = &*self.pace;
        if pauses.load(Ordering::SeqCst) > 0 {
            reader.register(cx.waker());
            if pauses.load(Ordering::SeqCst) > 0 {
                self.burst = 0;
                return Poll::Pending;
            }
        }
        if self.burst >= BURST_BYTES {
            self.burst = 0;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let count = buffer.filled().len() - before;
        self.burst += count;
        METRICS.received_bytes.inc_by(count as u64);
        Poll::Ready(Ok(()))
    }
}

fn count_sent(count: usize) -> usize {
    METRICS.sent_bytes.inc_by(count as u64);
    count
}

impl AsyncWrite for Paced {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.pace.owes_interim.store(false, Ordering::Relaxed);
        Pin::new(&mut self.stream).poll_write(cx, bytes).map_ok(count_sent)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.pace.owes_interim.store(false, Ordering::Relaxed);
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices).map_ok(count_sent)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper has no call for an interim answer, but it flushes each time that it has polled a
        // handler. A socket too full for these few bytes has a peer that is not waiting for them.
        if self.pace.owes_interim.swap(false, Ordering::Relaxed)
            && self.stream.try_write(INTERIM).is_ok_and(|count| count < INTERIM.len())
        {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    #[tokio::test]
    async fn reading_resumes_when_the_last_pause_ends() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (stream, _) = listener.accept().await.unwrap();
        client.write_all(b"x").await.unwrap();
        stream.readable().await.unwrap();

        let pace = Arc::<Pace>::default();
        let (first, last) = (Pause::new(pace.clone()), Pause::new(pace.clone()));
        let mut paced = Paced::new(stream, pace);
        drop(first);
        assert!(paced.read_u8().now_or_never().is_none());

        let reader = tokio::spawn(async move { paced.read_u8().await.unwrap() });
        tokio::task::yield_now().await;
        drop(last);
        assert_eq!(reader.await.unwrap(), b'x');
    }
}
