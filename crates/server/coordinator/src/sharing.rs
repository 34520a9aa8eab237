//! What nodes share of their work for a run.

use umbel_run_state::{Refusal, RunId, Share};
use umbel_store::FilePiece;
use umbel_wire::{Fault, FaultKind, node_folder};

use crate::{Coordinator, NodeCaller, fault, store_fault};

impl Coordinator {
    /// Returns whether there is room for more.
    pub async fn share(&self, caller: NodeCaller, run: RunId, share: Share) -> Result<bool, Fault> {
        self.require_part_in(caller, run).await?;
        self.as_node(caller, |state, node, now| state.share(node, run, share, now)).await
    }

    /// Stores a piece of a file in the node's folder among the run's outputs, and returns its size.
    pub async fn share_file(
        &self,
        caller: NodeCaller,
        partition: Option<u32>,
        run: RunId,
        piece: FilePiece,
    ) -> Result<u64, Fault> {
        self.require_part_in(caller, run).await?;
        let node = self.as_node(caller, |state, node, _| {
            // The outputs of a run that has ended are put away, and must not change.
            state.runs().running(run)?;
            state.name_of_sharer(node, partition, run)
        });
        let folder = node_folder(&node.await?);
        if piece.name.is_absolute() || piece.name.as_os_str().is_empty() {
            return Err(Fault::malformed("a file's name is a path inside its node's folder"));
        }
        self.require_room(piece.content.len() as u64)?;
        let written = self
            .outputs()?
            .replace(run, FilePiece { name: folder.join(&piece.name), ..piece })
            .await;
        written.map_err(|error| Fault::new(FaultKind::Conflict, error))
    }

    async fn require_part_in(&self, caller: NodeCaller, run: RunId) -> Result<(), Fault> {
        let known = self.peek(|state, _| {
            let node = caller.id(state).ok()?;
            Some((node, state.runs().get(run).map(|_| state.nodes().has_part_in(node, run))))
        })?;
        match known.ok_or_else(|| fault(Refusal::UnknownKey))? {
            (_, Some(true)) => Ok(()),
            // The state forgets a run's nodes as soon as it ends.
            (node, Some(false))
                if self.history.has_sent_to(run, node).await.map_err(store_fault)? =>
            {
                Ok(())
            }
            _ => Err(fault(Refusal::NotYourRun(run))),
        }
    }
}
