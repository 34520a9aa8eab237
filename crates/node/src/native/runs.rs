//! What one seat keeps for the runs that it works for.

use std::{
    collections::BTreeMap,
    fs, mem,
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
use umbel_runner::{
    attend::{files::AppFiles, own_copy},
    frames::{Batch, Project, Run},
    link::Link,
    payload::Payload,
    transfer::Announced,
    workers::{
        Addressee, Answerer, Archive, ForkServer, Forker, Lifetime, Line, RunFolders, Unanswered,
    },
};

use super::{NativeOptions, Workplace, sharing::Sender};
use crate::Name;

/// How long the end of a run waits for the server to take its ClientApps' last words.
const LAST_WORDS: Duration = Duration::from_secs(2);

pub(super) struct LiveRun {
    options: Arc<NativeOptions>,
    answerer: Answerer,
    pub forker: Arc<Forker>,
    /// `None` once the run has ended.
    line: tokio::sync::Mutex<Option<Line>>,
    sender: Option<Arc<Sender>>,
    /// Whether the run's log has been told what calls the ClientApp.
    pub has_named_runner: AtomicBool,
    pub ended: CancellationToken,
}

fn copy_of_app(runs: &Path, run: u64) -> PathBuf {
    runs.join(format!("{run}.app"))
}

impl LiveRun {
    pub async fn answer(
        &self,
        to: Addressee,
        (batch, payload): (Batch, Payload),
    ) -> Result<(Batch, Payload), Unanswered> {
        let mut line = self.line.lock().await;
        let line = line.as_mut().context("its run has ended")?;
        let answer = self.answerer.answer(to, (batch, payload.into()), line).await;
        // The files of a node that works with its ServerApp are among the run's outputs already.
        if let (Some(sender), Workplace::Own(..)) = (&self.sender, &self.options.workplace) {
            let partition = to.partition.map(|partition| partition.id);
            sender.send_files(partition, &self.answerer.run_dir(to)?).await;
        }
        answer.map(|answer| (self.with_warmth(answer.batch), answer.payload))
    }

    /// `None` if the server would refuse it.
    pub fn error_reply(
        &self,
        to: Addressee,
        message: &Announced,
        why: Unanswered,
        name: &str,
    ) -> Option<Batch> {
        let asked = (&message.metadata, message.note.as_ref());
        self.answerer.error_reply(to, asked, why, name).map(|batch| self.with_warmth(batch))
    }

    fn with_warmth(&self, mut batch: Batch) -> Batch {
        let notes = batch.messages.iter_mut().filter_map(|message| message.note.as_mut());
        notes.for_each(|note| note.is_warm = self.options.workers.lifetime == Lifetime::Warm);
        batch
    }

    /// To be called before a reply is sent.
    pub async fn share_output(&self) {
        if let Some(sender) = &self.sender {
            sender.send().await;
        }
    }

    /// Forks the next worker while the ServerApp aggregates. Trouble is left for the next message
    /// to meet again, and to report.
    pub async fn prepare_next(self: Arc<Self>) {
        let prepare = async {
            if let Some(line) = &mut *self.line.lock().await {
                let _ = line.prepare().await;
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
    /// Its place among its group's seats.
    seat: u32,
    state_memory: u64,
    live: Mutex<BTreeMap<u64, Arc<LiveRun>>>,
    /// Fork servers that no run uses. They are all for the same app, or have not been opened.
    spare: Arc<Mutex<Vec<ForkServer>>>,
    /// The tasks that end runs' workers.
    endings: TaskTracker,
    pub has_grown: Notify,
}

impl Runs {
    pub fn new(options: NativeOptions, seat: u32, state_memory: u64) -> Self {
        // If Python cannot start, the first message tries again, and its reply says why.
        let spare = Arc::new(Mutex::new(Vec::from_iter(ForkServer::start(&options.workers).ok())));
        let (live, endings, has_grown) = Default::default();
        Self { options: options.into(), seat, state_memory, live, spare, endings, has_grown }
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
        link: &Arc<Link>,
    ) -> anyhow::Result<Arc<LiveRun>> {
        let (options, id) = (self.options.clone(), run.run_id);
        let (folders, archive) = match &options.workplace {
            Workplace::Own(folder, archive) => {
                let app = own_copy::make(&project.folder, &copy_of_app(folder, id))
                    .context("cannot make the run's copy of the app")?;
                let folders = RunFolders {
                    run_dir: folder.join(id.to_string()),
                    app: Some(app),
                    replaced: folder.join(format!("{id}.replaced")),
                    ..RunFolders::default()
                };
                (folders, archive.clone())
            }
            Workplace::WithServerApp(state_dir) => {
                let (mut folders, states) =
                    RunFolders::with_server_app(&AppFiles::new(state_dir, id))?;
                folders.run_dir.extend(node.map(Name::to_string));
                (folders, Archive::with_checkpoints(states))
            }
        };
        let config = options.node_config.clone();
        let answerer = Answerer::new(run, folders, config, archive, self.state_memory)?;
        let (workers, spare) = (options.workers.clone().into(), self.spare.lock().pop());
        let forker = Forker::new(workers, project, spare, self.seat);
        let live = Arc::new(LiveRun {
            line: Some(Line::new(forker.clone())).into(),
            sender: forker.sharing.clone().map(|sharing| Sender::new(link.clone(), id, sharing)),
            has_named_runner: false.into(),
            ended: CancellationToken::new(),
            options,
            answerer,
            forker,
        });
        if let Some(sender) = live.sender.clone() {
            tokio::spawn(live.ended.clone().run_until_cancelled_owned(sender.keep_sending()));
        }
        self.live.lock().insert(id, live.clone());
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
        let spare = self.spare.clone();
        self.endings.spawn(async move {
            let Some(line) = live.line.lock().await.take() else { return };
            line.end().await;
            live.answerer.tidy();
            if let Workplace::Own(folder, _) = &live.options.workplace {
                let copy = copy_of_app(folder, id);
                if own_copy::written(&copy).is_empty() {
                    let _ = fs::remove_dir_all(copy);
                }
            }
            if let Some(server) = live.forker.end().await.filter(|_| !live.options.recycle) {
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
