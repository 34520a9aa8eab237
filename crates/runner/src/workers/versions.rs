//! Which version of its context each node is at in one run.
//!
//! Each reply names the version that it leaves behind, and each message names the last that the
//! ServerApp has heard of. So a checkpoint needs no call to any node, and a node that has restarted
//! knows where to go on. `node_states.py` is the other side.
//!
//! A version is a hash of the node's config, then `-` and the hash of the context. The second part is
//! missing while the ClientApp has left the context as it was, and nothing is stored for that.

use std::{collections::HashMap, fs::File, sync::Arc};

use crate::{frames::Values, transfer::blocking};
use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use umbel_host::channel::memory_file;
use umbel_wire::{flower::object::digest, umbel::runner::StateNote};

use super::{
    archive::{Archive, hash},
    worker::NewContext,
};

pub(super) struct Versions {
    pub archive: Arc<Archive>,
    /// Drawn anew by a node that restarts.
    pub process: u64,
    /// By the id that the app knows.
    nodes: Mutex<HashMap<u64, Current>>,
}

/// What the node has in memory.
#[derive(Clone, Default)]
struct Current {
    epoch: u32,
    version: String,
    count: u64,
    trouble: Option<String>,
}

/// One message to one node.
#[derive(Clone, Copy)]
pub(super) struct Turn<'a> {
    pub node_id: u64,
    pub node_config: &'a Values,
    pub note: &'a StateNote,
}

impl Turn<'_> {
    /// Whether the node has answered before, or an earlier attempt's nodes have.
    pub fn is_continued(self) -> bool {
        self.note.epoch > 0 || !self.note.version.is_empty()
    }

    fn setup(&self) -> String {
        hex::encode(&digest(&serde_json::to_vec(self.node_config).unwrap_or_default())[..4])
    }
}

fn stored_name(version: &str) -> Option<&str> {
    version.split_once('-').map(|(_, name)| name)
}

impl Versions {
    pub fn new(archive: Arc<Archive>) -> Self {
        Self { archive, process: uuid::Uuid::new_v4().as_u64_pair().1, nodes: Mutex::default() }
    }

    async fn load(&self, turn: Turn<'_>) -> anyhow::Result<File> {
        let version = &turn.note.version;
        ensure!(
            version.is_empty() || version.starts_with(&turn.setup()),
            "its node config has changed"
        );
        let Some(name) = stored_name(version).map(str::to_owned) else { return Ok(memory_file()?) };
        ensure!(hex::decode(&name).is_ok(), "{version:.80?} is no version");
        let (archive, owner) = (self.archive.clone(), (turn.note.lineage, turn.node_id));
        blocking(move || Ok(archive.get(owner, &name)?)).await
    }

    /// The answer to a probe.
    pub async fn probe(&self, turn: Turn<'_>) -> StateNote {
        let trouble = self.load(turn).await.err();
        let trouble = trouble.map(|cause| format!("cannot restore its context.state: {cause:#}"));
        StateNote { trouble, ..StateNote::default() }
    }

    /// Hands `replace` the context to start from, unless that is the one in memory. A node that has
    /// lost it fails this message, and starts the next from an empty one.
    pub async fn recall(
        &self,
        turn: Turn<'_>,
        replace: impl FnOnce(File) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Turn { node_id, note, .. } = turn;
        if self.nodes.lock().get(&node_id).is_some_and(|own| own.epoch == note.epoch) {
            return Ok(());
        }
        let (context, version, outcome) = match self.load(turn).await {
            Ok(context) => (context, note.version.clone(), Ok(())),
            Err(cause) => (memory_file()?, turn.setup(), Err(cause)),
        };
        replace(context)?;
        let mut nodes = self.nodes.lock();
        let own = nodes.entry(node_id).or_default();
        (own.epoch, own.version, own.trouble) = (note.epoch, version, None);
        outcome.map_err(|cause| anyhow!("its context.state is lost: {cause:#}"))
    }

    /// Stores the context that a ClientApp has left, without its secrets. Trouble with storing it
    /// costs only the run's checkpoints.
    pub async fn record(&self, turn: Turn<'_>, context: Option<&NewContext>) -> anyhow::Result<()> {
        let context = context.map(|new| new.without_secrets.as_ref().unwrap_or(&new.whole));
        let before = self.nodes.lock().get(&turn.node_id).cloned().unwrap_or_default();
        let (mut version, mut trouble) = (turn.setup(), None);
        if context.is_none() {
            trouble = Some("has not stored its context.state".to_owned());
        } else if let Some(context) = context
            && context.metadata()?.len() > 0
        {
            let (archive, note, node) = (self.archive.clone(), turn.note.clone(), turn.node_id);
            let context = context.try_clone()?;
            let store = move || {
                let name = hash(&context).context("cannot read the context")?;
                let kept = note.kept.iter().chain([&note.version, &before.version]);
                let kept: Vec<_> = kept.filter_map(|version| stored_name(version)).collect();
                let is_stored =
                    stored_name(&before.version) == Some(&name) && before.trouble.is_none();
                let stored =
                    (!is_stored).then(|| archive.put((note.lineage, node), &name, &context, &kept));
                Ok((name, stored.and_then(Result::err)))
            };
            let (name, error) = blocking(store).await?;
            trouble = error.map(|error| format!("cannot store its context.state in {error}"));
            version = format!("{version}-{name}");
        }
        let mut nodes = self.nodes.lock();
        let own = nodes.entry(turn.node_id).or_default();
        (own.version, own.trouble, own.count) = (version, trouble, own.count + 1);
        Ok(())
    }

    /// For the node's reply. `None` if its state is not known.
    pub fn note(&self, node_id: u64, asked: &StateNote) -> Option<StateNote> {
        let nodes = self.nodes.lock();
        let Current { version, count, trouble, .. } =
            nodes.get(&node_id).filter(|own| own.epoch == asked.epoch)?.clone();
        Some(StateNote { version, process: self.process, count, trouble, ..StateNote::default() })
    }
}
