//! Answers a run's messages.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use anyhow::Context;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use umbel_wire::{
    NODES_FOLDER, flower,
    state_files::checkpoints::{TRIES, WRITES},
    umbel::runner::StateNote,
};

use super::{
    Archive, Globals, Line, Unanswered, bare_reply,
    contexts::Contexts,
    versions::{Turn, Versions},
    worker::{Task, Undoing},
};
use crate::{
    attend::{
        attempt::AttemptFolders,
        files::{AppFiles, Folders, SCOPE},
        own_copy::AppTree,
    },
    frames::{Batch, Run, Value, Values},
    payload::Payload,
};

pub(super) static MEMORY: LazyLock<u64> = LazyLock::new(umbel_host::resources::memory);

/// Where a run's ClientApps work.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RunFolders {
    /// `None` leaves a worker in this process's working directory.
    pub working: Option<PathBuf>,
    /// `UMBEL_RUN_DIR` of a real node. Each virtual node has a folder in it.
    pub run_dir: PathBuf,
    pub app: Option<AppTree>,
    /// Of a campaign's run: the file that says what counts for its fingerprint.
    pub scope: Option<PathBuf>,
    /// The lineage's record of writes, for nodes that share their ServerApp's files.
    pub writes: Option<PathBuf>,
    /// Takes the files outside `UMBEL_RUN_DIR` that the second try of a message replaces.
    pub replaced: PathBuf,
    /// `None` for a node that keeps nothing for after a restart.
    pub tries: Option<Tries>,
}

/// Where a node records what each message has written, in case it gets that again after a restart.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tries {
    /// The folders beside it are those of other nodes that may write to the same files.
    pub folder: PathBuf,
    /// Umbel's own files, which are never set back.
    pub left_out: Vec<PathBuf>,
}

impl RunFolders {
    /// For nodes that work where their ServerApp does. Also returns the folder for their states.
    pub fn with_server_app(files: &AppFiles) -> anyhow::Result<(Self, PathBuf)> {
        let (Folders { working, outputs, app }, attempt) =
            (files.read().zip(files.read::<AttemptFolders>()))
                .with_context(|| format!("cannot see the run's folder {}", files.dir.display()))?;
        let folders = Self {
            working: working.map(Into::into),
            run_dir: Path::new(&outputs).join(NODES_FOLDER),
            app,
            scope: files.dir.join(SCOPE).canonicalize().ok(),
            writes: Some(attempt.folder().join(WRITES)),
            replaced: std::path::absolute(files.output.with_file_name("replaced"))?,
            tries: Some(Tries {
                folder: attempt.folder().join(TRIES).join("job"),
                left_out: vec![std::path::absolute(&files.state_dir)?],
            }),
        };
        Ok((folders, attempt.node_states()))
    }
}

/// A virtual node's part of the data.
#[derive(Clone, Copy)]
pub struct Partition {
    pub id: u32,
    pub count: u32,
}

/// The node that a message is for.
#[derive(Clone, Copy)]
pub struct Addressee {
    pub id: u64,
    /// `None` for a real node.
    pub partition: Option<Partition>,
}

pub struct Answer {
    pub batch: Batch,
    pub payload: Payload,
    pub globals: Globals,
    /// The context has keys of secure aggregation, so the reply may have shares of them.
    pub has_secrets: bool,
}

pub struct Answerer {
    pub run: Run,
    folders: RunFolders,
    /// Lead a worker to the run's code.
    app_variables: BTreeMap<&'static str, PathBuf>,
    node_config: Values,
    contexts: Mutex<Contexts>,
    versions: Versions,
    /// The partitions whose folders have been made.
    made: Mutex<BTreeSet<u32>>,
}

fn make_dir(path: &Path) -> anyhow::Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot make {}", path.display()))
}

impl Answerer {
    /// Beyond `state_memory` bytes, the nodes' contexts go to a temporary file.
    pub fn new(
        run: Run,
        folders: RunFolders,
        node_config: Values,
        archive: Arc<Archive>,
        state_memory: u64,
    ) -> anyhow::Result<Self> {
        make_dir(&folders.run_dir)?;
        let variables = folders.app.iter().flat_map(AppTree::variables);
        Ok(Self {
            app_variables: variables.map(|(name, path)| (name, path.into())).collect(),
            contexts: Contexts::new(state_memory).into(),
            versions: Versions::new(archive),
            made: Mutex::default(),
            run,
            folders,
            node_config,
        })
    }

    /// `batch` has one message. A node must not be given another before this returns.
    pub async fn answer(
        &self,
        to: Addressee,
        (batch, payload): (Batch, Arc<Payload>),
        line: &mut Line,
    ) -> Result<Answer, Unanswered> {
        let own = to.partition.into_iter().flat_map(|Partition { id, count }| {
            [("partition-id", id), ("num-partitions", count)]
                .map(|(key, number)| (key.to_owned(), Value::Int(number.into())))
        });
        let node_config = &own.chain(self.node_config.clone()).collect();
        let message = batch.messages.first().context("a batch has no message")?;
        let (note, is_simulated) =
            (message.note.clone(), to.partition.is_some() && message.seed.is_some());
        let turn = note.as_ref().map(|note| Turn { node_id: to.id, node_config, note });
        if let Some(turn) = turn {
            if turn.note.is_probe {
                let reply = bare_reply(&message.metadata.clone().into(), None);
                let batch = reply.with_note(Some(self.versions.probe(turn).await));
                let payload = Payload::new().map_err(anyhow::Error::from)?;
                return Ok(Answer {
                    batch,
                    payload,
                    globals: Globals::default(),
                    has_secrets: false,
                });
            }
            self.versions.recall(turn, |context| self.contexts.lock().put(to.id, context)).await?;
        }
        let RunFolders { working, scope, writes, replaced, tries, .. } = &self.folders;
        let tries = tries.as_ref().filter(|_| turn.is_some() && !is_simulated);
        let task = Task {
            run: &self.run,
            node_id: to.id,
            partition: to.partition.map(|partition| partition.id),
            simulation_memory: is_simulated.then(|| *MEMORY),
            node_config,
            working_dir: working.as_deref(),
            run_dir: &self.run_dir(to)?,
            scope: scope.as_deref(),
            app_variables: &self.app_variables,
            batch,
            is_successor: turn.is_some_and(Turn::is_continued),
            needs_new_noise: turn.is_some_and(|turn| turn.note.needs_new_noise),
            undoing: Undoing {
                writes: writes.as_deref(),
                tries: tries.map(|tries| &*tries.folder),
                left_out: tries.map_or(&[], |tries| &tries.left_out),
                replaced,
                process: self.versions.process,
            },
        };
        let context = self.contexts.lock().get(to.id)?;
        let reply = line.call(&task, payload, &context).await?;
        if let Some(turn) = turn {
            // A simulated node never restarts, so only a checkpoint can need its state.
            let is_needed = !(is_simulated && turn.note.has_no_checkpoints);
            self.versions.record(turn, is_needed.then_some(&reply.context)).await?;
        }
        let has_secrets = reply.context.without_secrets.is_some();
        match reply.context.without_secrets {
            Some(_) => self.contexts.lock().put_in_memory(to.id, &reply.context.whole)?,
            None => self.contexts.lock().put(to.id, reply.context.whole)?,
        }
        let batch = reply.batch.with_note(self.note(to, note.as_ref()));
        Ok(Answer { batch, payload: reply.payload, globals: reply.globals, has_secrets })
    }

    /// What the node answers in the place of a ClientApp that gave no reply.
    pub fn error_reply(
        &self,
        to: Addressee,
        (metadata, note): (&flower::Metadata, Option<&StateNote>),
        why: Unanswered,
        name: &str,
    ) -> Option<Batch> {
        Some(why.error_reply(metadata, name)?.with_note(self.note(to, note)))
    }

    fn note(&self, to: Addressee, asked: Option<&StateNote>) -> Option<StateNote> {
        self.versions.note(to.id, asked?)
    }

    /// The node's `UMBEL_RUN_DIR`.
    pub fn run_dir(&self, to: Addressee) -> anyhow::Result<PathBuf> {
        let Some(Partition { id, .. }) = to.partition else {
            return Ok(self.folders.run_dir.clone());
        };
        let (dir, mut made) = (self.folders.run_dir.join(id.to_string()), self.made.lock());
        if !made.contains(&id) {
            make_dir(&dir)?;
            made.insert(id);
        }
        Ok(dir)
    }

    /// Removes the nodes' folders in which the app has left nothing.
    pub fn tidy(&self) {
        let (own, made) = (&self.folders.run_dir, self.made.lock());
        let all_nodes = own.parent().filter(|parent| parent.ends_with(NODES_FOLDER));
        let virtual_dirs = made.iter().map(|partition| own.join(partition.to_string()));
        for dir in virtual_dirs.chain([own.clone()]).chain(all_nodes.map(Into::into)) {
            let _ = fs::remove_dir(dir);
        }
    }
}
