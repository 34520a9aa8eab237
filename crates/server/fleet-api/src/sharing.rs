//! What a node or a group calls to share its ClientApps' output and files.

use umbel_coordinator::FilePiece;

use umbel_run_state::{self as state, RunId};
use umbel_wire::{Fault, umbel::runner::*};

use crate::admission::SignedCaller;

pub async fn share(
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
    let (pieces, uses) = (pieces.collect(), umbel_messages::uses(&uses));
    let share = state::Share { pieces, platform, worker, uses };
    let has_room = caller.coordinator.share(caller.by_key(), RunId(run_id), share).await?;
    Ok(ShareResponse { is_full: !has_room })
}

pub async fn share_file(
    caller: SignedCaller,
    ShareFileRequest { run_id, partition, name, offset, content, size }: ShareFileRequest,
) -> Result<ShareFileResponse, Fault> {
    let piece = FilePiece { name: path(&name).to_owned(), size, offset, content };
    let size = caller.coordinator.share_file(caller.by_key(), partition, RunId(run_id), piece);
    Ok(ShareFileResponse { size: size.await? })
}
