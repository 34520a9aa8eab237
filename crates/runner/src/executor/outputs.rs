//! Sends a run's outputs to the server, and ends the run once they are there.

use std::path::Path;

use anyhow::anyhow;
use bytes::Bytes;
use tonic::Status;
use umbel_wire::{
    flower::Empty,
    umbel::runner::{
        ConcludeRequest, ConcludeResponse, Piece, PutOutputRequest, conclude_request::Output, path,
    },
};

use crate::{
    link::{Link, Rpc, refused},
    pieces,
};

const PUT: Rpc<PutOutputRequest, Empty> = Rpc::large("/umbel.v1.runner.Executor/PutOutput");
const CONCLUDE: Rpc<ConcludeRequest, ConcludeResponse> =
    Rpc::large("/umbel.v1.runner.Executor/Conclude");

/// A file has to be sent again if another replica takes over meanwhile.
const MOST_TRIES: u32 = 3;

/// `folder` is `None` for a run that never got one.
pub(super) async fn conclude(
    link: &Link,
    mut request: ConcludeRequest,
    folder: Option<&Path>,
) -> Result<(), Status> {
    let files = folder.into_iter().flat_map(pieces::list);
    request.outputs = files.map(|(name, meta)| Output { name, size: meta.len() }).collect();
    for tries in 0.. {
        let missing = link.call(&CONCLUDE, request.clone()).await?.missing;
        if missing.is_empty() {
            break;
        }
        for name in missing {
            let path = path(&name);
            let sent = match folder {
                Some(folder) if tries < MOST_TRIES => send(link, folder, name.clone()).await,
                _ => Err(anyhow!("it did not arrive whole")),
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

async fn send(link: &Link, folder: &Path, name: Bytes) -> anyhow::Result<()> {
    for piece in pieces::read(folder, name)? {
        let Piece { name, offset, content, .. } = piece?;
        link.call(&PUT, PutOutputRequest { name, offset, content }).await.map_err(refused)?;
    }
    Ok(())
}
