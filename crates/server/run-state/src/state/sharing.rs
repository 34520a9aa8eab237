//! What nodes share of their work for a run: their ClientApps' output, and their platform.

use super::State;
use crate::{NodeId, NodeLogRecord, Platform, PlatformRecord, Refusal, RunId, Time, Use, Witness};

/// A piece of what a ClientApp printed, as its node sends it.
pub struct Printed {
    /// Which of a group's virtual nodes.
    pub partition: Option<u32>,
    pub position: i64,
    pub text: String,
    pub is_traceback: bool,
}

/// What a node shares in one call.
pub struct Share {
    pub pieces: Vec<Printed>,
    /// Where this one of the node's workers runs.
    pub platform: Option<Platform>,
    pub worker: u32,
    pub uses: Vec<Use>,
}

impl State {
    /// The name of the node that calls, or of one of its virtual nodes.
    pub fn name_of_sharer(
        &self,
        caller: NodeId,
        partition: Option<u32>,
        run: RunId,
    ) -> Result<String, Refusal> {
        let id = partition.map_or(Some(caller), |partition| self.nodes.member(caller, partition));
        let name = id.and_then(|id| self.nodes.get(id)?.record.name.clone());
        name.ok_or(Refusal::NotYourRun(run))
    }

    /// Takes these after the run's end too, since one node's error ends it for the others. Returns
    /// whether there is room for more.
    pub fn share(
        &mut self,
        caller: NodeId,
        run: RunId,
        Share { pieces, platform, worker, uses }: Share,
        now: Time,
    ) -> Result<bool, Refusal> {
        self.note_usage(run, Witness::Node(caller), uses, now);
        self.runs.get(run).ok_or(Refusal::NotRunning(run))?;
        if let Some(platform) = platform {
            let node = Some(self.name_of_sharer(caller, None, run)?);
            self.runs.keep_platform(PlatformRecord { run, node, worker, platform });
        }
        let mut has_room = true;
        for Printed { partition, position, text, is_traceback } in pieces {
            let node = self.name_of_sharer(caller, partition, run)?;
            let record = NodeLogRecord { run, node, position, text, is_traceback };
            has_room = self.runs.keep_node_log(record, &mut self.cx, now);
        }
        Ok(has_room)
    }
}
