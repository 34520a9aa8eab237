//! Catches what a worker prints, for a node that shares its output.

use std::{
    io::{self, ErrorKind, Write},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use encoding_rs::{Decoder, UTF_8};
use parking_lot::Mutex;
use tokio::net::unix::pipe::Receiver;

use super::sharing::Sharing;

const READ_BYTES: usize = 16 << 10;
/// A worker writes each line by itself, and would be slowed by waking this process each time.
const PAUSE: Duration = Duration::from_millis(2);
/// More than a pipe holds. With this bound, an app that prints without end cannot keep the node busy.
const MOST_READS: usize = 80;

pub(super) struct Capture {
    pipe: Receiver,
    sharing: Arc<Sharing>,
    speaker: Mutex<Speaker>,
}

struct Speaker {
    /// The virtual node that the worker works for, or last did.
    partition: Option<u32>,
    /// Holds a character of which only a part has come.
    decoder: Decoder,
}

impl Capture {
    /// Returns the end that becomes the worker's stdout and stderr. It is read until all have closed it.
    pub fn start(sharing: Arc<Sharing>) -> io::Result<(Arc<Self>, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        let pipe = Receiver::from_owned_fd(reader.into())?;
        let decoder = UTF_8.new_decoder_without_bom_handling();
        let speaker = Speaker { partition: None, decoder }.into();
        let capture = Arc::new(Self { pipe, sharing, speaker });
        tokio::spawn(capture.clone().read_to_end());
        Ok((capture, writer.into()))
    }

    async fn read_to_end(self: Arc<Self>) {
        while self.pipe.readable().await.is_ok() {
            match self.pipe.try_io(|| self.read()) {
                Ok(READ_BYTES) => tokio::task::yield_now().await,
                Ok(1..) => tokio::time::sleep(PAUSE).await,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return,
            }
        }
    }

    /// Takes in all that has been printed so far.
    pub fn drain(&self) {
        for _ in 0..MOST_READS {
            if !matches!(self.read(), Ok(1..)) {
                return;
            }
        }
    }

    /// What is printed from now on is this virtual node's.
    pub fn turn_to(&self, partition: Option<u32>) {
        self.drain();
        self.speaker.lock().partition = partition;
    }

    fn read(&self) -> io::Result<usize> {
        let (speaker, mut bytes) = (&mut *self.speaker.lock(), [0; READ_BYTES]);
        let count = rustix::io::read(&self.pipe, &mut bytes)?;
        // The node's own log has it too, as it does where nothing is shared.
        let _ = io::stdout().write_all(&bytes[..count]).and_then(|()| io::stdout().flush());
        let room = speaker.decoder.max_utf8_buffer_length(count).ok_or(ErrorKind::OutOfMemory)?;
        let mut text = String::with_capacity(room);
        let _ = speaker.decoder.decode_to_string(&bytes[..count], &mut text, false);
        self.sharing.add_output(speaker.partition, &text);
        Ok(count)
    }
}
