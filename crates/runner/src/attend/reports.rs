//! Reads the file in which the runner's hooks write down what a ServerApp does.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
};

use umbel_host::Signal;
use umbel_wire::umbel::reports::{CHUNK_BYTES, Report, parse};

use super::files::AppFiles;

const ENDING_SIGNALS: [Signal; 4] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];

/// The whole lines at `offset`.
pub fn read(files: &AppFiles, offset: u64) -> io::Result<Vec<u8>> {
    let mut file = File::open(files.reports())?;
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    file.take(CHUNK_BYTES as u64).read_to_end(&mut bytes)?;
    match bytes.iter().rposition(|&byte| byte == b'\n') {
        Some(last) => bytes.truncate(last + 1),
        None if bytes.len() < CHUNK_BYTES => bytes.clear(),
        None => {}
    }
    Ok(bytes)
}

fn size(files: &AppFiles) -> u64 {
    files.reports().metadata().map_or(0, |meta| meta.len())
}

/// Whether the ServerApp's main function has returned. Threads that it left behind may report later.
pub fn has_returned(files: &AppFiles) -> bool {
    let end = read(files, size(files).saturating_sub(CHUNK_BYTES as u64));
    end.is_ok_and(|lines| parse(&lines).any(|report| report == Report::Returned))
}

/// Whether the reports up to `offset` are all that there should be.
pub fn are_complete(files: &AppFiles, offset: u64) -> bool {
    offset >= size(files) && has_returned(files)
}

/// Whether the ServerApp was told to end. Newer releases catch the signal, and exit with status 0.
pub fn was_signalled(files: &AppFiles) -> bool {
    let Ok(file) = File::open(files.signals()) else { return false };
    let mut numbers = BufReader::new(file.take(1 << 20)).bytes().map_while(Result::ok);
    numbers.any(|number| ENDING_SIGNALS.map(Signal::as_raw).contains(&number.into()))
}
