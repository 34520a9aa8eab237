//! Free space, and reads that never wait for the disk.

use std::{
    fs::File,
    io::{self, IoSliceMut},
    path::Path,
};

use rustix::io::{ReadWriteFlags, preadv2};

/// The bytes of a file system.
pub struct Space {
    pub total: u64,
    pub free: u64,
}

/// `None` on the network file systems that give no figures.
pub fn space(path: &Path) -> io::Result<Option<Space>> {
    let disk = rustix::fs::statvfs(path)?;
    let [total, free] = [disk.f_blocks, disk.f_bavail].map(|n| n.saturating_mul(disk.f_frsize));
    Ok((total > 0).then_some(Space { total, free }))
}

/// Reads as much as the kernel has in memory, and returns how many bytes that was.
pub fn read_cached(file: &File, buffer: &mut [u8], offset: u64) -> usize {
    preadv2(file, &mut [IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT).unwrap_or(0)
}
