//! Sends a run's outputs to the server, and ends the run once they are there.

use std::{ffi::OsStr, fs::File, io::Read, os::unix::ffi::OsStrExt, path::Path};

use anyhow::anyhow;
use bytes::Bytes;
use tonic::Status;
use umbel_wire::{
    flower::Empty,
    umbel::runner::{
        ConcludeRequest, ConcludeResponse, PIECE_BYTES, PutOutputRequest, conclude_request::Output,
    },
};
use walkdir::WalkDir;

use crate::link::{Link, Rpc};

const PUT: Rpc<PutOutputRequest, Empty> = Rpc::large("/umbel.v1.runner.Executor/PutOutput");
const CONCLUDE: Rpc<ConcludeRequest, ConcludeResponse> =
    Rpc::large("/umbel.v1.runner.Executor/Conclude");

/// A file has to be sent again if another replica takes over meanwhile.
const MOST_TRIES: u32 = 3;

pub(super) async fn conclude_with(
    link: &Link,
    folder: &Path,
    mut request: ConcludeRequest,
) -> Result<(), Status> {
    // Only regular files count, as in the server's own output folders.
    let entries = WalkDir::new(folder).follow_root_links(false).min_depth(1).into_iter().flatten();
    let files = entries.filter(|entry| entry.file_type().is_file()).filter_map(|entry| {
        let name = entry.path().strip_prefix(folder).ok()?.as_os_str().as_bytes();
        Some(Output { name: Bytes::copy_from_slice(name), size: entry.metadata().ok()?.len() })
    });
    request.outputs = files.collect();
    for tries in 0.. {
        let missing = link.call(&CONCLUDE, request.clone()).await?.missing;
        if missing.is_empty() {
            break;
        }
        for name in missing {
            let path = Path::new(OsStr::from_bytes(&name));
            let sent = match tries < MOST_TRIES {
                true => send(link, &folder.join(path), &name).await,
                false => Err(anyhow!("it did not arrive whole")),
            };
            if let Err(error) = sent {
                request
                    .warnings
                    .push(format!("its output {} was not kept whole: {error}", path.display()));
                request.outputs.retain(|output| output.name != name);
            }
        }
    }
    Ok(())
}

async fn send(link: &Link, path: &Path, name: &Bytes) -> anyhow::Result<()> {
    let file = File::open(path)?;
    for offset in (0..file.metadata()?.len().max(1)).step_by(PIECE_BYTES as usize) {
        let mut content = Vec::new();
        (&file).take(PIECE_BYTES).read_to_end(&mut content)?;
        let piece = PutOutputRequest { name: name.clone(), offset, content: content.into() };
        link.call(&PUT, piece).await.map_err(|status| anyhow!("{}", status.message()))?;
    }
    Ok(())
}
