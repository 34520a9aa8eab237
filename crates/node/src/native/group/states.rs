//! The `Context` of each of a lane's virtual nodes, between two of its messages.
//!
//! A real node keeps its context in an open file. Thousands of nodes would run out of descriptors.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Seek, SeekFrom},
    os::unix::fs::FileExt,
};

use anyhow::{Context, bail};
use umbel_host::channel::{contents, memory_file};

enum Place {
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

pub struct States {
    places: HashMap<u32, Place>,
    free_memory: u64,
    /// It has no name, so nothing is left of it however this process ends.
    disk: Option<File>,
    disk_end: u64,
}

impl States {
    pub fn new(memory: u64) -> Self {
        Self { places: HashMap::new(), free_memory: memory, disk: None, disk_end: 0 }
    }

    /// A copy for a worker. It is empty before the node's first reply.
    pub fn get(&mut self, partition: u32) -> anyhow::Result<File> {
        let mut copy = memory_file()?;
        match self.places.get(&partition) {
            None => {}
            Some(Place::Memory(bytes) | Place::Secret(bytes)) => copy.write_all_at(bytes, 0)?,
            Some(&Place::Disk { offset, len, .. }) => {
                io::copy(&mut io::Read::take(self.disk_at(offset)?, len), &mut copy)?;
            }
            Some(Place::Lost) => bail!("its context.state could not be stored earlier"),
        }
        Ok(copy)
    }

    fn take_out(&mut self, partition: u32) -> Option<Place> {
        let old = self.places.insert(partition, Place::Lost);
        if let Some(Place::Memory(bytes)) = &old {
            self.free_memory += bytes.len() as u64;
        }
        old
    }

    /// For a context with secrets.
    pub fn put_in_memory(&mut self, partition: u32, context: &File) -> anyhow::Result<()> {
        self.take_out(partition);
        self.places.insert(partition, Place::Secret(contents(context)?));
        Ok(())
    }

    pub fn put(&mut self, partition: u32, mut context: File) -> anyhow::Result<()> {
        let old = self.take_out(partition);
        let len = context.metadata()?.len();
        let (offset, room) = match old {
            Some(Place::Disk { offset, room, .. }) if len <= room => (offset, room),
            _ if len <= self.free_memory => {
                self.places.insert(partition, Place::Memory(contents(&context)?));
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
        self.places.insert(partition, Place::Disk { offset, len, room });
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
        let (mut states, mut last) = (States::new(1000), HashMap::new());
        for step in 0..500_u32 {
            let (partition, len) = (step * step % 13, step * 7919 % 701);
            let expected = last.get(&partition).cloned().unwrap_or_default();
            assert_eq!(contents(&states.get(partition).unwrap()).unwrap(), expected, "{step}");

            let (context, bytes) = (memory_file().unwrap(), vec![step as u8; len as usize]);
            context.write_all_at(&bytes, 0).unwrap();
            states.put(partition, context).unwrap();
            last.insert(partition, bytes);
            let in_memory = states.places.values().map(|place| match place {
                Place::Memory(bytes) => bytes.len(),
                Place::Secret(_) | Place::Disk { .. } | Place::Lost => 0,
            });
            assert!(in_memory.sum::<usize>() <= 1000);
        }
        assert!(states.disk.is_some());
    }

    #[test]
    fn a_context_with_secrets_stays_off_the_disk_beyond_the_budget() {
        let (mut states, context) = (States::new(0), memory_file().unwrap());
        context.write_all_at(b"key", 0).unwrap();
        states.put_in_memory(3, &context).unwrap();
        assert_eq!(contents(&states.get(3).unwrap()).unwrap(), b"key");
        assert!(states.disk.is_none());
    }

    #[test]
    fn a_node_whose_context_could_not_be_stored_does_not_get_an_older_one() {
        let mut states = States::new(0);
        states.disk = File::options().write(true).open("/dev/full").ok();
        let context = memory_file().unwrap();
        context.write_all_at(b"state", 0).unwrap();
        assert!(states.put(3, context).is_err());
        assert!(states.get(3).is_err());
    }
}
