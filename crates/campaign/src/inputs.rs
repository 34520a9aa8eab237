//! What the patterns in a campaign's `inputs` match when it is submitted.

use std::{collections::BTreeMap, path::PathBuf};

use prost::Message;
use umbel_coordinator::MOST_INPUT_BYTES;
use umbel_host::inputs::Input;
use umbel_wire::umbel::Files;

use crate::{CampaignFile, Mistake};

#[derive(Default)]
pub struct Inputs {
    /// The campaign file's folder, as an absolute path.
    pub folder: PathBuf,
    /// For each pattern, one hash over the names and contents of its files.
    pub hashes: BTreeMap<String, String>,
    /// With these the server can tell that a pattern need not be hashed again.
    pub stamps: BTreeMap<String, String>,
    /// The files of those patterns for which there is room, in the file's order.
    pub kept: BTreeMap<String, Files>,
}

impl CampaignFile {
    pub fn read_inputs(&self) -> Result<Inputs, Mistake> {
        let folder = self.folder.join(".").canonicalize();
        let folder = folder.map_err(|error| self.inputs_origin.mistake(error))?;
        let (mut inputs, mut room) = (Inputs { folder, ..Inputs::default() }, MOST_INPUT_BYTES);
        for pattern in &self.inputs {
            let mistake =
                |error| self.inputs_origin.mistake(format!("input `{pattern}`: {error:#}"));
            let input = Input::find(&inputs.folder, pattern).map_err(mistake)?;
            let (hash, files) = input.read(room).map_err(mistake)?;
            inputs.hashes.insert(pattern.clone(), hash);
            inputs.stamps.insert(pattern.clone(), input.stamp());
            if let Some(files) = files.filter(|files| files.encoded_len() <= room) {
                room -= files.encoded_len();
                inputs.kept.insert(pattern.clone(), files);
            }
        }
        Ok(inputs)
    }
}
