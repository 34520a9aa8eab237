//! Cuts a channel's frames into numbered chunks, and puts them together again. A chunk may be asked
//! for or delivered twice.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Write},
    mem,
    os::{fd::AsFd, unix::fs::FileExt},
    sync::Arc,
};

use futures_util::FutureExt;
use tokio::sync::Mutex;
use umbel_host::channel::{Channel, contents, file_with, memory_file};
use umbel_wire::umbel::runner::{Chunk, PIECE_BYTES, RelayPlace, chunk::Part};

/// A `server_fn` app sends its model once for each node. A file of this size that equals the last
/// one does not cross again.
const LARGE_BYTES: u64 = 16 << 10;
/// What a part takes beside its content.
const PART_BYTES: u64 = 16;

pub(super) struct Tunnel {
    channel: Channel,
    outgoing: Mutex<Outgoing>,
    incoming: Mutex<Incoming>,
}

#[derive(Default)]
struct Outgoing {
    last: Chunk,
    /// The rest of the current frame: its JSON and its files. `None` repeats the last large file.
    files: VecDeque<Option<Arc<File>>>,
    offset: u64,
    last_large: Option<Arc<File>>,
}

#[derive(Default)]
struct Incoming {
    next_chunk: u64,
    /// Of the current frame.
    files: Vec<Arc<File>>,
    unfinished: Option<File>,
    last_large: Option<Arc<File>>,
}

fn len(file: &File) -> u64 {
    file.metadata().map_or(0, |meta| meta.len())
}

fn piece(file: &File, offset: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; most.min(len(file) - offset) as usize];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}

fn are_equal(one: &File, other: &File) -> bool {
    let is_same = |offset| {
        let pieces =
            piece(one, offset, LARGE_BYTES).ok().zip(piece(other, offset, LARGE_BYTES).ok());
        pieces.is_some_and(|(one, other)| one == other)
    };
    len(one) == len(other) && (0..len(one)).step_by(LARGE_BYTES as usize).all(is_same)
}

impl Outgoing {
    fn begin(&mut self, (json, files): (Vec<u8>, Vec<File>)) -> io::Result<()> {
        self.files.push_back(Some(file_with(&json)?.into()));
        for file in files.into_iter().map(Arc::new) {
            let last = (len(&file) >= LARGE_BYTES).then(|| self.last_large.replace(file.clone()));
            let is_repeated = last.flatten().is_some_and(|last| are_equal(&last, &file));
            self.files.push_back((!is_repeated).then_some(file));
        }
        Ok(())
    }

    fn next_part(&mut self, room: u64) -> io::Result<Part> {
        let mut part = Part { ends_file: true, is_repeated: true, ..Part::default() };
        if let Some(Some(file)) = self.files.front() {
            part.content = piece(file, self.offset, room)?.into();
            self.offset += part.content.len() as u64;
            (part.ends_file, part.is_repeated) = (self.offset == len(file), false);
        }
        if part.ends_file {
            self.files.pop_front();
            (self.offset, part.ends_frame) = (0, self.files.is_empty());
        }
        Ok(part)
    }
}

impl Tunnel {
    pub fn new(channel: Channel) -> Self {
        Self { channel, outgoing: Mutex::default(), incoming: Mutex::default() }
    }

    pub fn close(&self) {
        self.channel.close();
    }

    /// Waits for a frame, and adds all that are there. This may be cancelled.
    pub async fn read(&self, place: RelayPlace) -> Chunk {
        let outgoing = &mut *self.outgoing.lock().await;
        if outgoing.last.place.is_some_and(|last| last.chunk >= place.chunk) {
            return outgoing.last.clone();
        }
        let (mut chunk, mut room) = (Chunk { place: Some(place), ..Chunk::default() }, PIECE_BYTES);
        while room > 0 && !chunk.is_last {
            let frame = match (outgoing.files.is_empty(), chunk.parts.is_empty()) {
                (false, _) => None,
                (true, true) => Some(self.channel.receive_json().await),
                (true, false) => match self.channel.receive_json().now_or_never() {
                    None => break,
                    frame => frame,
                },
            };
            let begun = frame.map_or(Ok(()), |frame| outgoing.begin(frame?));
            match begun.and_then(|()| outgoing.next_part(room)) {
                Ok(part) => {
                    room = room.saturating_sub(part.content.len() as u64 + PART_BYTES);
                    chunk.parts.push(part);
                }
                Err(_) => chunk.is_last = true,
            }
        }
        outgoing.last = chunk.clone();
        chunk
    }

    pub async fn write(&self, chunk: Chunk) {
        let incoming = &mut *self.incoming.lock().await;
        if chunk.place.is_none_or(|place| place.chunk != incoming.next_chunk) {
            return;
        }
        incoming.next_chunk += 1;
        for part in chunk.parts {
            if self.write_part(incoming, part).await.is_err() {
                return self.close();
            }
        }
        if chunk.is_last {
            self.close();
        }
    }

    async fn write_part(&self, incoming: &mut Incoming, part: Part) -> io::Result<()> {
        let mut file = incoming.unfinished.take().map_or_else(memory_file, Ok)?;
        file.write_all(&part.content)?;
        match &incoming.last_large {
            _ if !part.ends_file => incoming.unfinished = Some(file),
            Some(last) if part.is_repeated => incoming.files.push(last.clone()),
            _ => {
                let file = Arc::new(file);
                if len(&file) >= LARGE_BYTES && !incoming.files.is_empty() {
                    incoming.last_large = Some(file.clone());
                }
                incoming.files.push(file);
            }
        }
        if part.ends_frame {
            let files = mem::take(&mut incoming.files);
            let (json, files) = files.split_first().ok_or(io::ErrorKind::InvalidData)?;
            let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
            self.channel.send_json(&contents(json)?, &files).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn frames_arrive_whole_and_once_and_a_repeated_model_crosses_once() {
        let end = || Channel::pair().map(|(own, other)| (own, Channel::new(other).unwrap()));
        let ((sender, near), (receiver, far)) = (end().unwrap(), end().unwrap());
        let (near, far) = (Tunnel::new(near), Tunnel::new(far));
        let size = PIECE_BYTES as usize + 5;
        let other = [vec![1; size - 1], vec![2]].concat();
        let payloads = [vec![1; size], vec![], vec![1; size], other];
        for (number, payload) in payloads.iter().enumerate() {
            sender.send(&number, &[file_with(payload).unwrap().as_fd()]).await.unwrap();
        }
        drop(sender);

        let mut crossed = 0;
        for number in 0.. {
            let place = RelayPlace { chunk: number, ..RelayPlace::default() };
            let chunk = near.read(place).await;
            crossed += chunk.parts.iter().map(|part| part.content.len()).sum::<usize>();
            far.write(near.read(place).await).await;
            far.write(chunk.clone()).await;
            if chunk.is_last {
                break;
            }
        }

        for (number, payload) in payloads.iter().enumerate() {
            let (frame, files) = receiver.receive::<usize>().await.unwrap();
            assert!(frame == number && contents(&files[0]).unwrap() == *payload, "{number}");
        }
        assert!(receiver.receive::<usize>().await.is_err());
        assert_eq!(crossed, 2 * size + payloads.len());
    }
}
