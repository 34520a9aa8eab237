//! Reads the files of an app's folder, for an executor or a node to send them to the server in pieces.

use std::{
    fs::Metadata,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use bytes::Bytes;
use umbel_host::below;
use umbel_wire::umbel::runner::{PIECE_BYTES, Piece, path};
use walkdir::WalkDir;

/// The regular files, by their names inside the folder.
pub fn list(folder: &Path) -> impl Iterator<Item = (Bytes, Metadata)> {
    let entries = WalkDir::new(folder).follow_root_links(false).min_depth(1).into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).filter_map(move |entry| {
        let name = entry.path().strip_prefix(folder).ok()?.as_os_str().as_bytes();
        Some((Bytes::copy_from_slice(name), entry.metadata().ok()?))
    })
}

/// Follows no link, by which a confined app could get at a file that it may not read.
pub fn read(
    folder: &Path,
    name: Bytes,
) -> io::Result<impl Iterator<Item = io::Result<Piece>> + use<>> {
    let file = below::open(folder, path(&name))?.ok_or(io::ErrorKind::NotFound)?;
    let size = file.metadata()?.len();
    Ok((0..size.max(1)).step_by(PIECE_BYTES as usize).map(move |offset| {
        let mut content = Vec::new();
        (&file).take(PIECE_BYTES.min(size - offset)).read_to_end(&mut content)?;
        Ok(Piece { name: name.clone(), size, offset, content: content.into() })
    }))
}
