//! What this process keeps for the runs that it works for.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File},
    mem,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::Context;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use umbel_runner::attend::{
    attempt::AttemptFolders,
    files::{AppFiles, Folders},
    own_copy::{self, AppTree},
};
use umbel_runner::{
    frames::{Project, Run},
    payload::Payload,
};
use umbel_wire::{
    NODES_FOLDER,
    state_files::checkpoints::{TRIES, WRITES},
};

use super::{
    NativeOptions, Workplace,
    archive::Archive,
    contexts::Contexts,
    fork_server::ForkServer,
    sharing::{Destination, Sharing},
    unanswered::Unanswered,
    versions::{Turn, Versions},
    worker::{Reply, Task, Undoing},
    workers::Workers,
};
use crate::Name;

/// How long the end of a run waits for the server to take its ClientApps' last words.
const LAST_WORDS: Duration = Duration::from_secs(2);

pub(super) struct LiveRun {
    pub run: Run,
    pub working_dir: Option<PathBuf>,
    pub scope: Option<PathBuf>,
    /// The variables that lead a worker to the run's code, unless it inherits them.
    pub app_variables: BTreeMap<&'static str, PathBuf>,
    /// `UMBEL_RUN_DIR` of a real node's ClientApp. Each virtual node has a folder in it.
    pub run_dir: PathBuf,
    /// The partitions that have such a folder.
    made: Mutex<BTreeSet<u32>>,
    pub contexts: Mutex<Contexts>,
    pub versions: Versions,
    undo_folders: UndoFolders,
    /// Whether the run's log has been told what calls the ClientApp.
    pub has_named_runner: AtomicBool,
    sharing: Option<Arc<Sharing>>,
    /// Whether its ClientApps' files have to be sent, since they are not among the run's outputs.
    sends_files: bool,
    /// `None` once the run has ended.
    workers: tokio::sync::Mutex<Option<Workers>>,
    pub ended: CancellationToken,
}

/// See [`Undoing`].
struct UndoFolders {
    writes: Option<PathBuf>,
    holder: Option<PathBuf>,
    replaced: PathBuf,
}

impl UndoFolders {
    fn of(workplace: &Workplace, run: u64) -> Self {
        match workplace {
            Workplace::Own(folder, archive) => Self {
                writes: None,
                holder: archive.lineages_folder().map(Into::into),
                replaced: folder.join(format!("{run}.replaced")),
            },
            Workplace::WithServerApp(state_dir) => {
                let files = AppFiles::new(state_dir, run);
                let attempt = files.read::<AttemptFolders>();
                let lineage = attempt.as_ref().map(AttemptFolders::folder);
                Self {
                    writes: lineage.map(|folder| folder.join(WRITES)),
                    holder: lineage.and_then(Path::parent).map(Into::into),
                    replaced: files.output.with_file_name("replaced"),
                }
            }
            Workplace::InRun { states, .. } => Self {
                writes: Some(states.with_file_name(WRITES)),
                holder: None,
                replaced: PathBuf::new(),
            },
        }
    }
}

fn make_dir(path: &Path) -> anyhow::Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot make {}", path.display()))
}

fn copy_of_app(runs: &Path, run: u64) -> PathBuf {
    runs.join(format!("{run}.app"))
}

impl LiveRun {
    pub async fn call(
        &self,
        task: &Task<'_>,
        payload: Payload,
        context: &File,
    ) -> Result<Reply, Unanswered> {
        let mut workers = self.workers.lock().await;
        let workers = workers.as_mut().context("its run has ended")?;
        let outcome = workers.call(task, payload, context).await;
        if let Some(sharing) = self.sharing.as_ref().filter(|_| self.sends_files) {
            sharing.send_files(task.partition, task.run_dir).await;
        }
        Ok(outcome?)
    }

    pub fn undoing(&self, turn: Option<Turn<'_>>) -> Undoing<'_> {
        let UndoFolders { writes, holder, replaced } = &self.undo_folders;
        let tries = holder.as_ref().zip(turn);
        let tries =
            tries.map(|(holder, turn)| holder.join(turn.note.lineage.to_string()).join(TRIES));
        Undoing { writes: writes.as_deref(), tries, replaced, process: self.versions.process }
    }

    /// To be called before a reply is sent.
    pub async fn share_output(&self) {
        if let Some(sharing) = &self.sharing {
            sharing.send().await;
        }
    }

    /// `UMBEL_RUN_DIR` of a virtual node's ClientApp.
    pub fn dir_of(&self, partition: u32) -> anyhow::Result<PathBuf> {
        let (dir, mut made) = (self.run_dir.join(partition.to_string()), self.made.lock());
        if !made.contains(&partition) {
            make_dir(&dir)?;
            made.insert(partition);
        }
        Ok(dir)
    }

    /// A remark on why workers start slowly, unless the run's log has been told.
    pub fn take_slowdown(&self) -> Option<String> {
        let cause = self.workers.try_lock().ok()?.as_mut()?.take_obstacle()?;
        let text = format!("imports libraries anew for each worker, because {cause}");
        tracing::info!("run {}: the node {text}", self.run.run_id);
        Some(text)
    }

    /// Forks the next worker while the ServerApp aggregates. Trouble is left for the next message
    /// to meet again, and to report.
    pub async fn prepare_next(self: Arc<Self>) {
        let prepare = async {
            if let Some(workers) = &mut *self.workers.lock().await {
                let _ = workers.prepare().await;
            }
        };
        // A fork takes milliseconds, and giving up in the middle of one would cost the fork server.
        let patience = async {
            self.ended.cancelled().await;
            sleep(Duration::from_secs(1)).await;
        };
        tokio::select! {
            () = prepare => {}
            () = patience => {}
        }
    }
}

pub(super) struct Runs {
    options: Arc<NativeOptions>,
    live: Mutex<BTreeMap<u64, Arc<LiveRun>>>,
    /// Fork servers that no run uses. They are all for the same app, or have not been opened.
    spare: Arc<Mutex<Vec<ForkServer>>>,
    /// The tasks that end runs' workers.
    endings: TaskTracker,
    pub has_grown: Notify,
}

impl Runs {
    pub fn new(options: Arc<NativeOptions>) -> Self {
        // If Python cannot start, the first message tries again, and its reply says why.
        let spare = Arc::new(Mutex::new(Vec::from_iter(ForkServer::start(&options).ok())));
        let (live, endings, has_grown) = Default::default();
        Self { options, live, spare, endings, has_grown }
    }

    pub fn ids(&self) -> Vec<u64> {
        self.live.lock().keys().copied().collect()
    }

    pub fn get(&self, id: u64) -> Option<Arc<LiveRun>> {
        self.live.lock().get(&id).cloned()
    }

    /// `node` is `None` for virtual nodes.
    pub fn begin(
        &self,
        run: Run,
        project: Project,
        node: Option<&Name>,
        destination: Destination,
    ) -> anyhow::Result<Arc<LiveRun>> {
        let (working_dir, run_dir, app, archive) = match &self.options.workplace {
            Workplace::Own(folder, archive) => {
                let app = own_copy::make(&project.folder, &copy_of_app(folder, run.run_id))
                    .context("cannot make the run's copy of the app")?;
                (None, folder.join(run.run_id.to_string()), Some(app), archive.clone())
            }
            Workplace::WithServerApp(state_dir) => {
                let files = AppFiles::new(state_dir, run.run_id);
                let (Folders { working, outputs, app }, attempt) =
                    (files.read().zip(files.read::<AttemptFolders>())).with_context(|| {
                        format!("cannot see the run's folder in {}", state_dir.display())
                    })?;
                let mut dir = PathBuf::from(outputs).join(NODES_FOLDER);
                dir.extend(node.map(Name::to_string));
                (
                    working.map(Into::into),
                    dir,
                    app,
                    Archive::with_checkpoints(attempt.node_states()),
                )
            }
            Workplace::InRun { outputs, states, .. } => {
                (None, outputs.join(NODES_FOLDER), None, Archive::with_checkpoints(states.clone()))
            }
        };
        make_dir(&run_dir)?;
        let variables = app.iter().flat_map(AppTree::variables);

        let mut spare = self.spare.lock();
        spare.retain(|server| server.project.as_ref().is_none_or(|known| *known == project));
        let sharing = self.options.shares_output.then(|| Sharing::new(destination, run.run_id));
        let workers = Workers::new(self.options.clone(), project, spare.pop(), sharing.clone());
        let (made, contexts, has_named_runner, ended) = Default::default();
        let workers = Some(workers).into();
        let versions = Versions::new(archive, &self.options);
        let run_id = run.run_id;
        let live = Arc::new(LiveRun {
            undo_folders: UndoFolders::of(&self.options.workplace, run.run_id),
            run,
            app_variables: variables.map(|(name, path)| (name, path.into())).collect(),
            working_dir,
            scope: self.options.workplace.scope(run_id),
            run_dir,
            made,
            contexts,
            versions,
            has_named_runner,
            sharing,
            sends_files: matches!(self.options.workplace, Workplace::Own(..)),
            workers,
            ended,
        });
        if let Some(sharing) = live.sharing.clone() {
            tokio::spawn(live.ended.clone().run_until_cancelled_owned(sharing.keep_sending()));
        }
        self.live.lock().insert(live.run.run_id, live.clone());
        self.has_grown.notify_one();
        Ok(live)
    }

    /// Returns at once. The run's workers end in the background.
    pub fn end(&self, id: u64) {
        let Some(live) = self.live.lock().remove(&id) else { return };
        live.ended.cancel();
        if let Workplace::Own(_, archive) = &self.options.workplace {
            archive.is_due.notify_one();
        }
        let (spare, options) = (self.spare.clone(), self.options.clone());
        self.endings.spawn(async move {
            let Some(workers) = live.workers.lock().await.take() else { return };
            let server = workers.end().await.filter(|_| !options.recycle);
            // These fail unless the app has left nothing there.
            let made = mem::take(&mut *live.made.lock());
            let virtual_dirs =
                made.iter().map(|partition| live.run_dir.join(partition.to_string()));
            let all_nodes = live.run_dir.parent().filter(|parent| parent.ends_with(NODES_FOLDER));
            for dir in virtual_dirs.chain([live.run_dir.clone()]).chain(all_nodes.map(Into::into)) {
                let _ = fs::remove_dir(dir);
            }
            if let Workplace::Own(folder, _) = &options.workplace {
                let copy = copy_of_app(folder, id);
                if own_copy::written(&copy).is_empty() {
                    let _ = fs::remove_dir_all(copy);
                }
            }
            if let Some(server) = server {
                let mut spare = spare.lock();
                spare.retain(|other| other.project == server.project);
                spare.push(server);
            }
            let _ = timeout(LAST_WORDS, live.share_output()).await;
        });
    }

    pub async fn end_all(&self) {
        self.ids().into_iter().for_each(|id| self.end(id));
        self.endings.close();
        self.endings.wait().await;
        self.endings.reopen();
        let spare = mem::take(&mut *self.spare.lock());
        join_all(spare.into_iter().map(ForkServer::kill)).await;
    }
}
