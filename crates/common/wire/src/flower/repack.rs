//! Takes Umbel's own files out of a FAB, and adds those that a run needs.

use std::{
    collections::{BTreeMap, HashSet},
    io::{Cursor, Read, Write},
};

use bytes::Bytes;
use zip::{CompressionMethod, ZipArchive, ZipWriter, result::ZipResult, write::SimpleFileOptions};

use crate::{
    flower::fab::FabError,
    state_files::{self, SERVER_FILE},
};

/// Flower's list of the other files, as `path,hash,size` lines. A node checks each that it names.
const CONTENT: &str = ".info/CONTENT";
/// A signature over that list.
const SIGNATURE: &str = ".info/CONTENT.jwt";
const MOST_CONTENT_BYTES: u64 = 32 << 20;
const MOST_SERVER_FILE_BYTES: u64 = 8 << 10;
/// All but one in 20,000 run ids have this many digits, and a timestamp in seconds has fewer.
const RUN_ID_DIGITS: usize = 16;

type FabArchive<'a> = ZipArchive<Cursor<&'a [u8]>>;

fn read(zip: &mut FabArchive<'_>, name: &str, limit: u64) -> ZipResult<String> {
    let mut text = String::new();
    zip.by_name(name)?.take(limit).read_to_string(&mut text)?;
    Ok(text)
}

/// The folders, with a slash at their end, that hold the `server.json` of a running server.
fn state_dirs<'n>(zip: &mut FabArchive<'_>, names: &'n [String]) -> HashSet<&'n str> {
    let dirs = names.iter().filter_map(|name| {
        let dir = name.strip_suffix(SERVER_FILE)?;
        let text = read(zip, name, MOST_SERVER_FILE_BYTES).ok()?;
        let file: serde_json::Value = serde_json::from_str(&text).ok()?;
        (file["instance"].is_string() && file["addresses"]["fleet"].is_string()).then_some(dir)
    });
    dirs.collect()
}

/// Whether a folder of this name holds the outputs of a run.
pub fn is_run_id(name: &str) -> bool {
    name.len() >= RUN_ID_DIGITS && name.parse::<u64>().is_ok()
}

fn is_state(name: &str, state_dirs: &HashSet<&str>) -> bool {
    let mut start = 0;
    name.split('/').any(|part| {
        let is_folder = start + part.len() < name.len();
        // A folder that is named after a run has its outputs, kept by a server or pulled from one.
        let is_own = part == state_files::DIR
            || (state_files::is_own(part) && state_dirs.contains(&name[..start]))
            || (is_folder && is_run_id(part));
        start += part.len() + 1;
        is_own
    })
}

/// The FAB without any state directory's files, and without those that `is_unwanted` picks. One
/// that has none of them, or that is signed, stays as it is.
pub fn without(fab: Bytes, is_unwanted: impl Fn(&str) -> bool) -> Result<Bytes, FabError> {
    let repack = || {
        let mut zip = ZipArchive::new(Cursor::new(&*fab))?;
        let names: Vec<_> = zip.file_names().map(str::to_owned).collect();
        let dirs = state_dirs(&mut zip, &names);
        let dropped: HashSet<_> = (names.iter().map(String::as_str))
            .filter(|name| is_state(name, &dirs) || is_unwanted(name))
            .collect();
        if dropped.is_empty() || zip.index_for_name(SIGNATURE).is_some() {
            return Ok(fab.clone());
        }

        let mut packed = ZipWriter::new(Cursor::new(Vec::new()));
        for (index, name) in names.iter().enumerate() {
            if name == CONTENT {
                let list = read(&mut zip, CONTENT, MOST_CONTENT_BYTES)?;
                let is_kept = |line: &&str| {
                    !line.rsplitn(3, ',').last().is_some_and(|path| dropped.contains(path))
                };
                let options = SimpleFileOptions::default()
                    .compression_method(CompressionMethod::Stored)
                    .last_modified_time(zip::DateTime::default());
                packed.start_file(CONTENT, options)?;
                packed.write_all(
                    list.lines().filter(is_kept).collect::<Vec<_>>().join("\n").as_bytes(),
                )?;
            } else if !dropped.contains(name.as_str()) {
                packed.raw_copy_file(zip.by_index_raw(index)?)?;
            }
        }
        Ok(packed.finish()?.into_inner().into())
    };
    repack().map_err(FabError::NotZip)
}

/// A FAB with these files beside those of `base`. Equal files give equal bytes.
pub fn with(base: Option<&[u8]>, files: &BTreeMap<String, Vec<u8>>) -> Result<Bytes, FabError> {
    let pack = || {
        let mut packed = ZipWriter::new(Cursor::new(Vec::new()));
        if let Some(base) = base {
            let mut zip = ZipArchive::new(Cursor::new(base))?;
            for index in 0..zip.len() {
                let file = zip.by_index_raw(index)?;
                if !files.contains_key(file.name()) {
                    packed.raw_copy_file(file)?;
                }
            }
        }
        let options = SimpleFileOptions::default().last_modified_time(zip::DateTime::default());
        for (name, content) in files {
            packed.start_file(name, options)?;
            packed.write_all(content)?;
        }
        Ok(packed.finish()?.into_inner().into())
    };
    pack().map_err(FabError::NotZip)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER: &str = r#"{"instance": "a", "addresses": {"fleet": "b"}}"#;

    fn pack(files: &[(&str, &str)]) -> Bytes {
        let list: Vec<_> = files.iter().map(|(name, _)| format!("{name},hash,8")).collect();
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        for (name, text) in files.iter().chain([&(CONTENT, &*list.join("\n"))]) {
            zip.start_file(*name, SimpleFileOptions::default()).unwrap();
            zip.write_all(text.as_bytes()).unwrap();
        }
        zip.finish().unwrap().into_inner().into()
    }

    #[test]
    fn state_goes_under_any_name_and_the_users_files_beside_it_stay() {
        let kept = [
            ("a,b.py", ""),
            ("conf/server.json", "{}"),
            ("outputs/2026/x.json", ""),
            ("state/notes.md", ""),
        ];
        let state = [
            ("sub/.umbel/anything.py", ""),
            ("state/server.json", SERVER),
            ("state/outputs/7/model.json", ""),
            ("12345678901234567890/model.json", ""),
        ];
        let fab = without(pack(&[kept, state].concat()), |_| false).unwrap();
        let mut zip = ZipArchive::new(Cursor::new(&*fab)).unwrap();
        assert!(zip.file_names().eq(kept.iter().map(|file| file.0).chain([CONTENT])));
        let list = kept.map(|(name, _)| format!("{name},hash,8")).join("\n");
        assert_eq!(read(&mut zip, CONTENT, 999).unwrap(), list);
        // Its hash must not depend on what a server has written since.
        assert_eq!(without(pack(&[&kept, &state[..1]].concat()), |_| false).unwrap(), fab);
    }

    #[test]
    fn a_clean_or_signed_fab_stays_as_it_is() {
        for fab in [pack(&[("a.py", "")]), pack(&[(".umbel/a.py", ""), (SIGNATURE, "")])] {
            assert_eq!(without(fab.clone(), |_| false).unwrap(), fab);
        }
    }
}
