//! What a node or a group calls to share its ClientApps' output and files.

use std::sync::Arc;

use umbel_coordinator::FilePiece;
use umbel_net::{Routes, Rpc};
use umbel_run_state::{self as state, RunId};
use umbel_wire::{Fault, umbel::runner::*};

use crate::{Fleet, admission::SignedCaller};

pub fn with_sharing(service: Routes<Fleet>) -> Routes<Fleet> {
    service
        .unary(Rpc::limited("Share", 2 * INLINE_BYTES as usize), share)
        .unary(Rpc::limited("ShareFile", 2 * PIECE_BYTES as usize), share_file)
}

async fn share(
    api: Arc<Fleet>,
    caller: SignedCaller,
    ShareRequest { run_id, pieces, platform, worker, uses }: ShareRequest,
) -> Result<ShareResponse, Fault> {
    if pieces.iter().any(|piece| piece.text.len() > PRINTED_BYTES) {
        return Err(Fault::malformed(format!("a piece has at most {PRINTED_BYTES} bytes")));
    }
    let platform = platform.as_deref().map(umbel_messages::platform).transpose()?;
    let pieces = pieces.into_iter().map(|Printed { partition, position, text, is_traceback }| {
        state::Printed { partition, position, text, is_traceback }
    });
    let (node, platform) = (caller.by_key(), platform.map(|platform| (worker, platform)));
    let (pieces, uses) = (pieces.collect(), umbel_messages::uses(&uses));
    let has_room = api.coordinator.share(node, RunId(run_id), pieces, platform, uses).await?;
    Ok(ShareResponse { is_full: !has_room })
}

async fn share_file(
    api: Arc<Fleet>,
    caller: SignedCaller,
    ShareFileRequest { run_id, partition, name, offset, content, size }: ShareFileRequest,
) -> Result<ShareFileResponse, Fault> {
    let piece = FilePiece { name: path(&name).to_owned(), size, offset, content };
    let size = api.coordinator.share_file(caller.by_key(), partition, RunId(run_id), piece);
    Ok(ShareFileResponse { size: size.await? })
}
