//! Each node's `Context` in one run, between two of its messages.
//!
//! A worker never changes the context that it is given, and hands back a new one with its reply. So
//! a worker's death leaves the last context whole.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Seek, SeekFrom},
    os::unix::fs::FileExt,
};

use anyhow::{Context, bail};
use umbel_host::channel::{contents, memory_file};

/// How much of a run's `context.state` virtual nodes keep in memory, unless they are told otherwise.
pub const STATE_MEMORY: u64 = 1 << 30;
/// A context of this size stays in the file that it came in, which saves two copies. But thousands
/// of nodes with a file each would run out of descriptors.
const LARGE_BYTES: u64 = 256 << 10;
const MOST_OPEN: usize = 128;

enum Place {
    Open(File, u64),
    Memory(Vec<u8>),
    /// In memory beside the budget, since it must not go to a disk.
    Secret(Vec<u8>),
    /// The node's next context goes to the same offset, if it fits the room there.
    Disk {
        offset: u64,
        len: u64,
        room: u64,
    },
    /// It could not be stored. The node must not go on from an older one.
    Lost,
}

pub struct Contexts {
    places: HashMap<u64, Place>,
    free_memory: u64,
    open_files: usize,
    /// It has no name, so nothing is left of it however this process ends.
    disk: Option<File>,
    disk_end: u64,
}

impl Contexts {
    pub fn new(memory: u64) -> Self {
        Self { places: HashMap::new(), free_memory: memory, open_files: 0, disk: None, disk_end: 0 }
    }

    /// A file for a worker. It is empty before the node's first reply.
    pub fn get(&mut self, node: u64) -> anyhow::Result<File> {
        let mut copy = memory_file()?;
        match self.places.get(&node) {
            None => {}
            Some(Place::Open(file, _)) => return Ok(file.try_clone()?),
            Some(Place::Memory(bytes) | Place::Secret(bytes)) => copy.write_all_at(bytes, 0)?,
            Some(&Place::Disk { offset, len, .. }) => {
                io::copy(&mut io::Read::take(self.disk_at(offset)?, len), &mut copy)?;
            }
            Some(Place::Lost) => bail!("its context.state could not be stored earlier"),
        }
        Ok(copy)
    }

    fn take_out(&mut self, node: u64) -> Option<Place> {
        let old = self.places.insert(node, Place::Lost);
        self.open_files -= usize::from(matches!(old, Some(Place::Open(..))));
        self.free_memory += match &old {
            Some(Place::Memory(bytes)) => bytes.len() as u64,
            Some(Place::Open(_, len)) => *len,
            _ => 0,
        };
        old
    }

    /// For a context with secrets.
    pub fn put_in_memory(&mut self, node: u64, context: &File) -> anyhow::Result<()> {
        self.take_out(node);
        self.places.insert(node, Place::Secret(contents(context)?));
        Ok(())
    }

    pub fn put(&mut self, node: u64, mut context: File) -> anyhow::Result<()> {
        let old = self.take_out(node);
        let len = context.metadata()?.len();
        let (offset, room) = match old {
            Some(Place::Disk { offset, room, .. }) if len <= room => (offset, room),
            _ if len <= self.free_memory => {
                let place = match len {
                    LARGE_BYTES.. if self.open_files < MOST_OPEN => {
                        self.open_files += 1;
                        Place::Open(context, len)
                    }
                    _ => Place::Memory(contents(&context)?),
                };
                self.places.insert(node, place);
                self.free_memory -= len;
                return Ok(());
            }
            // Room that is never written takes no space.
            _ => (self.disk_end, len.next_power_of_two()),
        };
        self.disk_end = self.disk_end.max(offset + room);
        (context.rewind().and_then(|()| io::copy(&mut context, &mut self.disk_at(offset)?)))
            .with_context(|| {
                format!("cannot store its context.state in {}", std::env::temp_dir().display())
            })?;
        self.places.insert(node, Place::Disk { offset, len, room });
        Ok(())
    }

    fn disk_at(&mut self, offset: u64) -> io::Result<&File> {
        let file = self.disk.take().map_or_else(tempfile::tempfile, Ok)?;
        let mut file = &*self.disk.insert(file);
        file.seek(SeekFrom::Start(offset)).map(|_| file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_gets_its_last_context_back_and_memory_stays_in_its_budget() {
        let (mut states, mut last) = (Contexts::new(1000), HashMap::new());
        for step in 0..500_u64 {
            let (node, len) = (step * step % 13, step * 7919 % 701);
            let expected = last.get(&node).cloned().unwrap_or_default();
            assert_eq!(contents(&states.get(node).unwrap()).unwrap(), expected, "{step}");

            let (context, bytes) = (memory_file().unwrap(), vec![step as u8; len as usize]);
            context.write_all_at(&bytes, 0).unwrap();
            states.put(node, context).unwrap();
            last.insert(node, bytes);
            let in_memory = states.places.values().map(|place| match place {
                Place::Memory(bytes) => bytes.len(),
                _ => 0,
            });
            assert!(in_memory.sum::<usize>() <= 1000);
        }
        assert!(states.disk.is_some());
    }

    #[test]
    fn a_context_with_secrets_stays_off_the_disk_beyond_the_budget() {
        let (mut states, context) = (Contexts::new(0), memory_file().unwrap());
        context.write_all_at(b"key", 0).unwrap();
        states.put_in_memory(3, &context).unwrap();
        assert_eq!(contents(&states.get(3).unwrap()).unwrap(), b"key");
        assert!(states.disk.is_none());
    }

    #[test]
    fn a_node_whose_context_could_not_be_stored_does_not_get_an_older_one() {
        let mut states = Contexts::new(0);
        states.disk = File::options().write(true).open("/dev/full").ok();
        let context = memory_file().unwrap();
        context.write_all_at(b"state", 0).unwrap();
        assert!(states.put(3, context).is_err());
        assert!(states.get(3).is_err());
    }
}
