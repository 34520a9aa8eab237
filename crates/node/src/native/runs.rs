//! What this process keeps for the runs that it works for.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    mem,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::Arc,
};

use anyhow::Context;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use umbel_host::app::files::{AppFiles, Folders};
use umbel_runner::frames::{Project, Run};

use super::{
    NativeOptions, Workplace, contexts::Contexts, fork_server::ForkServer, workers::Workers,
};
use crate::Name;

pub(super) struct LiveRun {
    pub run: Run,
    pub working_dir: Option<PathBuf>,
    /// `UMBEL_RUN_DIR` of its ClientApp.
    pub run_dir: PathBuf,
    pub contexts: Mutex<Contexts>,
    /// `None` once the run has ended.
    pub workers: tokio::sync::Mutex<Option<Workers>>,
    pub ended: CancellationToken,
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

    pub fn begin(&self, run: Run, project: Project, node: &Name) -> anyhow::Result<Arc<LiveRun>> {
        let (working_dir, run_dir) = match &self.options.workplace {
            Workplace::Own(folder) => (None, folder.join(run.run_id.to_string())),
            Workplace::WithServerApp(state_dir) => {
                let Folders { working, outputs } = (AppFiles::new(state_dir, run.run_id).read())
                    .with_context(|| {
                        format!("cannot see the run's folder in {}", state_dir.display())
                    })?;
                (
                    working.map(Into::into),
                    PathBuf::from(outputs).join("nodes").join(node.to_string()),
                )
            }
        };
        (DirBuilder::new().recursive(true).mode(0o700).create(&run_dir))
            .with_context(|| format!("cannot make {}", run_dir.display()))?;

        let mut spare = self.spare.lock();
        spare.retain(|server| server.project.as_ref().is_none_or(|known| *known == project));
        let workers = Workers::new(self.options.clone(), project, spare.pop());
        let (contexts, ended) = Default::default();
        let workers = Some(workers).into();
        let live = Arc::new(LiveRun { run, working_dir, run_dir, contexts, workers, ended });
        self.live.lock().insert(live.run.run_id, live.clone());
        self.has_grown.notify_one();
        Ok(live)
    }

    /// Returns at once. The run's workers end in the background.
    pub fn end(&self, id: u64) {
        let Some(live) = self.live.lock().remove(&id) else { return };
        live.ended.cancel();
        let (spare, options) = (self.spare.clone(), self.options.clone());
        self.endings.spawn(async move {
            let Some(workers) = live.workers.lock().await.take() else { return };
            let server = workers.end().await.filter(|_| !options.recycle);
            // These fail unless the app has left nothing there.
            let _ = fs::remove_dir(&live.run_dir);
            if let Workplace::WithServerApp(_) = options.workplace {
                let _ = fs::remove_dir(live.run_dir.with_file_name(""));
            }
            if let Some(server) = server {
                let mut spare = spare.lock();
                spare.retain(|other| other.project == server.project);
                spare.push(server);
            }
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
