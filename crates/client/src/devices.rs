//! Checks a simulation's devices before anything runs, and stores their files with the app.

use std::{collections::BTreeMap, fs::File, io::Read, num::NonZeroU32, path::Path};

use bytes::Bytes;
use umbel_devices::{Fleet, files_of};
use umbel_run_state::Simulation;
use umbel_wire::flower::{fab, repack};

const MOST_BYTES: u64 = 64 << 20;

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
    match read.map_err(|error| format!("cannot read {}: {error}", path.display()))? as u64 {
        ..=MOST_BYTES => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
        _ => Err(format!("{} is larger than the limit of {MOST_BYTES} bytes", path.display())),
    }
}

/// The FAB with the files that these simulations name, which are found from `folder`. Without a
/// folder, the FAB must have them already.
pub fn pack(
    fab: Bytes,
    simulations: &[Simulation],
    folder: Option<&Path>,
) -> Result<Bytes, String> {
    let mut files = match folder {
        Some(_) => BTreeMap::new(),
        None => fab::device_files(&fab).map_err(|error| error.to_string())?,
    };
    let mut checked = Vec::new();
    for simulation in simulations {
        let Some(devices) = simulation.devices.as_ref().filter(|_| !checked.contains(&simulation))
        else {
            continue;
        };
        for (name, folder) in files_of(devices).filter_map(|name| Some((name, folder?))) {
            if !files.contains_key(name) {
                files.insert(name.to_owned(), read(&folder.join(name))?);
            }
        }
        let nodes = simulation.num_supernodes.filter(|_| !simulation.is_script());
        Fleet::read(devices, &files)?.require(nodes.map_or(0, NonZeroU32::get))?;
        checked.push(simulation);
    }
    if files.is_empty() || folder.is_none() {
        return Ok(fab);
    }
    let json = serde_json::to_vec(&files).map_err(|error| error.to_string())?;
    let packed = repack::with(Some(&fab), &[(fab::DEVICE_FILES.to_owned(), json)].into());
    let checked = packed.and_then(|fab| fab::check_size(&fab).map(|()| fab));
    checked.map_err(|error| format!("with its files of devices, {error}"))
}
