//! Delivers replies, also those that the node's last process had no time for.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::sleep;
use umbel_runner::{
    link::{Link, Rpc},
    pack::Packed,
    spool::Spool,
    transfer::{FLEET, Transfer, TransferError},
    workers::LIST_SPENT,
};
use umbel_wire::umbel::runner::*;

const REPLY: Rpc<ReplyRequest, MissingObjects> = Rpc::large("/umbel.v1.runner.NodeRunner/Reply");

pub(super) async fn deliver(
    transfer: Transfer<'_>,
    (messages, packed): (Messages, Arc<Packed>),
) -> Result<(), TransferError> {
    let request = ReplyRequest { node: transfer.node(), messages: Some(messages) };
    let missing = transfer.link.call(&REPLY, request).await?;
    transfer.upload(&packed, missing.ids).await
}

/// To be called before the node joins, which makes the server drop a half-uploaded reply and offer its
/// message again. Until then, these calls look like the last process's retries. So the run sees a node
/// that has restarted just after its reply, with the state and the files that go with that.
pub(super) async fn deliver_left(link: &Link, spools: BTreeMap<u64, Arc<Spool>>) {
    let deliver = async |(run_id, spool, node_id): (u64, &Arc<Spool>, u64)| {
        let transfer = Transfer { link, calls: &FLEET, node_id, run_id };
        match spool.reply(node_id).await {
            Ok(reply) => {
                tracing::info!("run {run_id}: going on with a reply from before the restart");
                // If the server still wants a reply after this, it offers the message again.
                let _ = deliver(transfer, reply).await;
            }
            Err(error) => tracing::warn!("run {run_id}: cannot use a stored reply: {error:#}"),
        }
        spool.forget_reply(node_id).await;
    };
    let left = spools
        .iter()
        .flat_map(|(&run, spool)| spool.replies().into_iter().map(move |node| (run, spool, node)));
    // Hashing a large reply may take longer than the server waits for a sign of life. This call is one,
    // and needs no node id.
    let heartbeats = async {
        loop {
            let _ = link.call(&LIST_SPENT, Lineages::default()).await;
            sleep(Duration::from_secs(2)).await;
        }
    };
    tokio::select! {
        biased;
        _ = join_all(left.map(deliver)) => {}
        () = heartbeats => {}
    }
}
