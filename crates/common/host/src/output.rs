//! Reads a process's output file: in chunks for a log, and its end, which usually explains a failure.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
};

/// Every caller of the server waits for the commit that a chunk rides in.
const CHUNK_BYTES: u64 = 256 << 10;
const TAIL_BYTES: u64 = 4000;
/// Older releases print 30 lines between the name of a missing module and their exit.
const TAIL_LINES: usize = 40;

/// Ends before a character that has been written or read only in part.
pub fn read_chunk(path: &Path, offset: u64) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    file.take(CHUNK_BYTES).read_to_end(&mut bytes)?;
    let last = bytes.utf8_chunks().last().map(|chunk| chunk.invalid()).unwrap_or_default();
    if str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) {
        bytes.truncate(bytes.len() - last.len());
    }
    Ok(bytes)
}

fn read_end(path: &Path, bytes: u64) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes)))?;
    let mut end = Vec::new();
    file.take(bytes).read_to_end(&mut end)?;
    Ok(end)
}

fn last_lines(output: &[u8]) -> String {
    let text = String::from_utf8_lossy(&output[output.len().saturating_sub(TAIL_BYTES as usize)..]);
    let lines: Vec<_> = text.trim().lines().collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

fn quoted(tail: &str) -> String {
    if tail.is_empty() {
        " and printed nothing".to_owned()
    } else {
        format!(". Its output ended:\n{tail}")
    }
}

/// The end of a process's output, worded to follow "exited with status 1".
pub fn output_tail(path: &Path) -> String {
    quote_tail(&read_end(path, TAIL_BYTES).unwrap_or_default())
}

pub fn quote_tail(output: &[u8]) -> String {
    quoted(&last_lines(output))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_character_waits_for_its_other_half_and_a_stray_byte_does_not() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            read_chunk(file.path(), 1).unwrap()
        };
        assert_eq!(read(&"ab€".as_bytes()[..4]), b"b");
        assert_eq!(read("ab€".as_bytes()), "b€".as_bytes());
        assert_eq!(read(b"ab\xff"), b"b\xff");
    }
}
