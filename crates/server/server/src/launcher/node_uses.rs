//! What ClientApps on Ray and on a job's stock SuperNodes have used. Their replies cannot carry
//! that, so `client/stock.py` appends it to a file for each host.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::PathBuf,
};

use umbel_run_state::Use;
use umbel_runner::attend::files::AppFiles;

const FOLDER: &str = "uses";

/// How far each host's file has been read.
#[derive(Default)]
pub(crate) struct NodeUses(HashMap<PathBuf, u64>);

impl NodeUses {
    pub fn are_watched(&self) -> bool {
        !self.0.is_empty()
    }

    /// Those that have been added since the last call.
    pub fn read(&mut self, files: &AppFiles) -> io::Result<Vec<Use>> {
        let entries = match fs::read_dir(files.dir.join(FOLDER)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let (mut offsets, mut lines) = (self.0.clone(), Vec::new());
        for entry in entries {
            let path = entry?.path();
            let (mut file, mut text) = (File::open(&path)?, String::new());
            let offset = offsets.entry(path).or_default();
            file.seek(SeekFrom::Start(*offset))?;
            file.read_to_string(&mut text)?;
            // The last line may be half written.
            text.truncate(text.rfind('\n').map_or(0, |end| end + 1));
            *offset += text.len() as u64;
            lines.extend(text.lines().map(str::to_owned));
        }
        self.0 = offsets;
        Ok(umbel_messages::uses(&lines))
    }
}
