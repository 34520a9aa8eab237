//! Opens a backup, if it is whole.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek},
    path::{Path, PathBuf},
};

use umbel_wire::flower::object::digest_of;

use super::{LAYOUT, MANIFEST, Manifest, TOTALS, Totals};
use crate::{Error, error::at, files::archive::BLOCK};

/// The seal's content, and the two empty blocks that end an archive.
const TRAILER: usize = 3 * BLOCK;

pub struct Backup {
    pub(super) path: PathBuf,
    pub(super) file: File,
    pub manifest: Manifest,
    pub totals: Totals,
}

impl Backup {
    /// Reads all of it to check its hash. Blocks.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let open = || {
            let file = File::open(path)?;
            check_seal(&file)?;
            let (manifest, totals) = describe(&file)?;
            Ok(Self { path: path.to_owned(), file, manifest, totals })
        };
        open().map_err(at(path))
    }
}

fn check_seal(file: &File) -> io::Result<()> {
    let sealed = file.metadata()?.len().saturating_sub(TRAILER as u64);
    let mut reader = BufReader::with_capacity(1 << 20, file);
    if !reader.fill_buf()?.starts_with(MANIFEST.as_bytes()) {
        return Err(io::Error::other("it is not an Umbel backup"));
    }
    let mut reader = reader.take(sealed);
    let mut expected = hex::encode(digest_of(&mut reader)?).into_bytes();
    expected.resize(TRAILER, 0);
    let mut trailer = Vec::new();
    reader.into_inner().read_to_end(&mut trailer)?;
    if trailer != expected {
        return Err(io::Error::other(
            "the backup is damaged or cut off: it does not match its hash",
        ));
    }
    Ok(())
}

fn describe(mut file: &File) -> io::Result<(Manifest, Totals)> {
    file.rewind()?;
    let (mut manifest, mut totals) = (None, None);
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        if *entry.path_bytes() == *MANIFEST.as_bytes() {
            let fields: serde_json::Value = serde_json::from_reader(BufReader::new(entry))?;
            if fields["layout"] != LAYOUT {
                return Err(io::Error::other("the backup was written by a newer Umbel"));
            }
            manifest = Some(serde_json::from_value(fields)?);
        } else if *entry.path_bytes() == *TOTALS.as_bytes() {
            totals = Some(serde_json::from_reader(BufReader::new(entry))?);
        }
    }
    manifest.zip(totals).ok_or_else(|| io::Error::other("the backup lacks its description"))
}
