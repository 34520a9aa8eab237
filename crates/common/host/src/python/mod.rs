//! The Python environments that have flwr, and how their programs are started.

pub mod environments;
pub mod flwr;
pub mod folders;
pub mod install;
pub mod runner;

use std::{fs, io, path::Path};

/// Writes Python code that the binary carries to where an interpreter can run it.
pub fn write_embedded<Files: rust_embed::Embed>(folder: &Path) -> io::Result<()> {
    Files::iter().try_for_each(|name| {
        let path = folder.join(&*name);
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(path, Files::get(&name).ok_or(io::ErrorKind::NotFound)?.data)
    })
}
