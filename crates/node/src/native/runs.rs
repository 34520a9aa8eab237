//! What a node or a group keeps for the runs that it works for.

use std::{collections::BTreeMap, fs, mem, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use umbel_host::resources::Seat;
use umbel_runner::{
    attend::{files::AppFiles, own_copy},
    cache::ObjectCache,
    frames::{Batch, Project},
    payload::Payload,
    spool::Spool,
    transfer::Announced,
    workers::{
        Addressee, Answer, Answerer, Archive, ForkServer, Forker, Lifetime, Line, RunFolders,
        Tries, Unanswered, WorkerOptions,
    },
};
use umbel_wire::flower;

use super::{
    GroupOptions, NativeOptions, Workplace, apps::install_app, gate::Gate, sharing::Sender,
};
use crate::{
    site::{Confiner, RunPaths, Site},
    upstream::Upstream,
};

/// How long the end of a run waits for the server to take its ClientApps' last words.
const LAST_WORDS: Duration = Duration::from_secs(2);
const REMARK_LETTERS: usize = 500;

pub(super) struct LiveRun {
    options: Arc<NativeOptions>,
    answerer: Answerer,
    lanes: Vec<LaneWorkers>,
    pub cache: ObjectCache,
    /// What calls the ClientApp, until the run's log has been told.
    introduction: Mutex<Option<String>>,
    pub ended: CancellationToken,
    /// `None` on a job's node.
    pub gate: Option<Gate>,
    _temporary: Option<TempDir>,
}

/// What one lane has for one run.
struct LaneWorkers {
    forker: Arc<Forker>,
    /// `None` once the run has ended.
    line: tokio::sync::Mutex<Option<Line>>,
    sender: Option<Arc<Sender>>,
}

fn copy_of_app(site: &Site, run: u64) -> PathBuf {
    site.files.runs().join(format!("{run}.app"))
}

fn replaced_files(site: &Site, run: u64) -> PathBuf {
    site.files.runs().join(format!("{run}.replaced"))
}

/// Those of a run at a site. Only a node that `keeps_tries` outlasts its restart.
fn own_folders(
    site: &Site,
    run: u64,
    project: &Project,
    keeps_tries: bool,
) -> anyhow::Result<RunFolders> {
    let app = own_copy::make(&project.folder, &copy_of_app(site, run))
        .context("cannot make the run's copy of the app")?;
    let tries = Tries { folder: site.files.tries(run), left_out: site.files.folders().into() };
    Ok(RunFolders {
        run_dir: site.files.runs().join(run.to_string()),
        app: Some(app),
        replaced: replaced_files(site, run),
        tries: keeps_tries.then_some(tries),
        ..RunFolders::default()
    })
}

fn run_paths(site: &Site, project: &Project, folders: &RunFolders) -> RunPaths {
    let mut writable = vec![folders.run_dir.clone()];
    writable.extend(folders.app.iter().map(|app| PathBuf::from(&app.folder)));
    writable.extend(project.environments.clone());
    if let Some(Tries { folder, .. }) = &folders.tries {
        // Under a policy, the app must not see copies of what other nodes' policies have opened.
        let shared = folder.parent().filter(|_| site.policy.is_none()).map(PathBuf::from);
        writable.extend(shared.into_iter().chain([folder.clone(), folders.replaced.clone()]));
    }
    RunPaths { readable: vec![project.folder.clone()], writable }
}

impl LiveRun {
    pub async fn answer(
        &self,
        lane: usize,
        to: Addressee,
        (batch, payload): (Batch, Payload),
    ) -> Result<Answer, Unanswered> {
        let LaneWorkers { line, sender, .. } = &self.lanes[lane];
        let mut line = line.lock().await;
        let line = line.as_mut().context("its run has ended")?;
        let answer = self.answerer.answer(to, (batch, payload.into()), line).await;
        // The files of a node that works with its ServerApp are among the run's outputs already.
        if let (Some(sender), Workplace::Own(..)) = (sender, &self.options.workplace) {
            let partition = to.partition.map(|partition| partition.id);
            sender.send_files(partition, &self.answerer.run_dir(to)?).await;
        }
        answer.map(|answer| Answer { batch: self.with_warmth(answer.batch), ..answer })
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

    /// For the run's log. The first lane speaks for all, since they import the same libraries.
    pub fn take_remarks(&self, lane: usize) -> Vec<String> {
        let slowdown = self.lanes[lane].forker.take_slowdown().filter(|_| lane == 0);
        // Its text is the fork server's, which may have run the app's installer.
        let slowdown = slowdown.map(|text| text.chars().take(REMARK_LETTERS).collect());
        self.introduction.lock().take().into_iter().chain(slowdown).collect()
    }

    /// To be called before a reply is sent.
    pub async fn share_output(&self, lane: usize) {
        if let Some(sender) = &self.lanes[lane].sender {
            sender.send().await;
        }
    }

    /// Forks the next worker while the ServerApp aggregates. Trouble is left for the next message
    /// to meet again, and to report.
    pub async fn prepare_next(self: Arc<Self>, lane: usize) {
        let prepare = async {
            if let Some(line) = &mut *self.lanes[lane].line.lock().await {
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

/// What one lane keeps between runs.
struct Station {
    workers: Arc<WorkerOptions>,
    /// Fork servers that no run uses. They are all for the same app, or have not been opened.
    spare: Mutex<Vec<ForkServer>>,
}

pub(super) struct Runs {
    options: Arc<NativeOptions>,
    pub group: Option<GroupOptions>,
    stations: Arc<[Station]>,
    live: Mutex<BTreeMap<u64, Arc<LiveRun>>>,
    /// Each stays until the server says that its run has ended, even beyond this process.
    spools: Mutex<BTreeMap<u64, Arc<Spool>>>,
    /// Held while a run begins, since all lanes may get their first message of it at once.
    beginning: tokio::sync::Mutex<()>,
    /// The tasks that end runs' workers.
    endings: TaskTracker,
    pub has_grown: Notify,
}

impl Runs {
    /// Starts Python for each seat, unless its confinement would fit no run.
    pub fn new(mut options: NativeOptions, group: Option<GroupOptions>) -> Self {
        let confiner = options.site().and_then(|site| site.confiner.as_ref());
        let confinement = confiner.map(Confiner::between_runs);
        let is_per_run = matches!(confinement, Some(None));
        options.recycle |= is_per_run;
        options.workers.confinement = confinement.flatten().map(Arc::new);
        let seats = group.as_ref().map_or(vec![Seat::default()], |group| group.seats.clone());
        let stations = seats.into_iter().map(|seat| {
            let workers = Arc::new(WorkerOptions { seat, ..options.workers.clone() });
            // If Python cannot start, the first message tries again, and its reply says why.
            let spare = (!is_per_run).then(|| ForkServer::start(&workers).ok()).flatten();
            Station { spare: Vec::from_iter(spare).into(), workers }
        });
        let stations = stations.collect();
        let (live, beginning, endings, has_grown) = Default::default();
        let mut spools = options.spools.as_deref().map(Spool::left_in).unwrap_or_default();
        if let Some((site, parent)) = options.site().zip(options.spools.as_deref()) {
            for run in site.files.runs_with_tries() {
                spools.entry(run).or_insert_with(|| Spool::new(parent, run));
            }
        }
        let (options, spools) = (options.into(), spools.into());
        Self { options, group, stations, live, spools, beginning, endings, has_grown }
    }

    pub fn lanes(&self) -> usize {
        self.stations.len()
    }

    pub fn ids(&self) -> Vec<u64> {
        self.live.lock().keys().copied().collect()
    }

    pub fn spools(&self) -> BTreeMap<u64, Arc<Spool>> {
        self.spools.lock().clone()
    }

    /// Removes what the node has kept of an ended run for the case of a restart.
    pub fn discard_kept(&self, id: u64) {
        self.spools.lock().remove(&id).inspect(|spool| spool.discard());
        if let Some(tries) = self.options.site().map(|site| site.files.tries(id)) {
            let _ = fs::remove_dir_all(&tries);
            tries.parent().map(fs::remove_dir);
        }
    }

    pub fn get(&self, id: u64) -> Option<Arc<LiveRun>> {
        self.live.lock().get(&id).cloned()
    }

    /// `holder` has one of the run's messages, and so may fetch its app.
    pub async fn begin(
        &self,
        run: &flower::Run,
        upstream: &Upstream,
        holder: Option<flower::Node>,
    ) -> Result<Arc<LiveRun>, Unanswered> {
        let _beginning = self.beginning.lock().await;
        if let Some(live) = self.get(run.run_id) {
            return Ok(live);
        }
        let gate = self.options.site().map(|site| Gate::new(site.clone(), run.clone()));
        let approval = gate.as_ref().map(Gate::admit).transpose()?;
        let project = install_app(&self.options, run, &upstream.link, holder).await?;
        match gate.as_ref().zip(approval) {
            Some((gate, approval)) => gate.record_run(approval)?,
            None => {
                tracing::info!("run {}: working for {} {}", run.run_id, run.fab_id, run.fab_version)
            }
        }
        let live = Arc::new(self.prepare(run, project, gate, upstream)?);
        self.live.lock().insert(run.run_id, live.clone());
        self.has_grown.notify_one();
        Ok(live)
    }

    fn prepare(
        &self,
        run: &flower::Run,
        project: Project,
        gate: Option<Gate>,
        Upstream { identity, link, .. }: &Upstream,
    ) -> anyhow::Result<LiveRun> {
        let (options, id, group) = (self.options.clone(), run.run_id, self.group.as_ref());
        let (folders, archive) = match &options.workplace {
            Workplace::Own(site, archive) => {
                (own_folders(site, id, &project, options.spools.is_some())?, archive.clone())
            }
            Workplace::WithServerApp(state_dir) => {
                let (mut folders, states) =
                    RunFolders::with_server_app(&AppFiles::new(state_dir, id))?;
                folders.run_dir.extend(group.is_none().then(|| identity.name.to_string()));
                (folders, Archive::with_checkpoints(states))
            }
        };
        let confine = |site: &Arc<Site>| {
            Some(
                site.confiner
                    .as_ref()?
                    .for_run(&run.account_name, run_paths(site, &project, &folders)),
            )
        };
        let confined = options.site().and_then(confine).transpose();
        let (confinement, temporary) = confined.context("cannot make the run's folders")?.unzip();
        let confinement = confinement.map(Arc::new);
        let config = options.node_config.clone();
        let state_memory = group.map_or(u64::MAX, |group| group.state_memory);
        let answerer = Answerer::new(run.clone().into(), folders, config, archive, state_memory)?;
        let ended = CancellationToken::new();
        let lanes = self.stations.iter().zip(0..).map(|(Station { workers, spare }, number)| {
            let workers = WorkerOptions { confinement: confinement.clone(), ..(**workers).clone() };
            let forker = Forker::new(workers.into(), project.clone(), spare.lock().pop(), number);
            let sender = forker.sharing.clone();
            let sender = sender.map(|sharing| Sender::new(link.clone(), id, sharing, gate.clone()));
            if let Some(sender) = sender.clone() {
                tokio::spawn(ended.clone().run_until_cancelled_owned(sender.keep_sending()));
            }
            LaneWorkers { line: Some(Line::new(forker.clone())).into(), forker, sender }
        });
        let spool = options.spools.as_ref().map(|parent| Spool::new(parent, id));
        self.spools.lock().extend(spool.clone().map(|spool| (id, spool)));
        Ok(LiveRun {
            lanes: lanes.collect(),
            cache: ObjectCache::new(spool),
            introduction: Some(self.introduction()).into(),
            options,
            answerer,
            ended,
            gate,
            _temporary: temporary.flatten(),
        })
    }

    /// Continues a sentence that starts with the name of the node or group.
    fn introduction(&self) -> String {
        let (runner, lanes) = (self.options.workers.lifetime.name(), self.lanes());
        let Some(group) = &self.group else { return format!("has runner {runner}") };
        let (nodes, plural) = (group.partitions.len(), if lanes == 1 { "" } else { "s" });
        format!("has {nodes} virtual nodes on {lanes} {runner} worker{plural}")
    }

    /// Returns at once. The run's workers end in the background.
    pub fn end(&self, id: u64) {
        let Some(live) = self.live.lock().remove(&id) else { return };
        live.ended.cancel();
        if let Workplace::Own(_, archive) = &self.options.workplace {
            archive.is_due.notify_one();
        }
        let stations = self.stations.clone();
        self.endings.spawn(async move {
            let end_line = async |lane: &LaneWorkers| {
                if let Some(line) = lane.line.lock().await.take() {
                    line.end().await;
                }
            };
            join_all(live.lanes.iter().map(end_line)).await;
            live.answerer.tidy();
            if let Some(site) = live.options.site() {
                let _ = fs::remove_dir(replaced_files(site, id));
                let copy = copy_of_app(site, id);
                if own_copy::written(&copy).is_empty() {
                    let _ = fs::remove_dir_all(copy);
                }
            }
            for (LaneWorkers { forker, .. }, station) in live.lanes.iter().zip(&*stations) {
                if let Some(server) = forker.end().await.filter(|_| !live.options.recycle) {
                    let mut spare = station.spare.lock();
                    spare.retain(|other| other.project == server.project);
                    spare.push(server);
                }
            }
            let last_words = (0..stations.len()).map(|lane| live.share_output(lane));
            let _ = timeout(LAST_WORDS, join_all(last_words)).await;
        });
    }

    pub async fn end_all(&self) {
        self.ids().into_iter().for_each(|id| self.end(id));
        self.endings.close();
        self.endings.wait().await;
        self.endings.reopen();
        let spare = self.stations.iter().flat_map(|station| mem::take(&mut *station.spare.lock()));
        join_all(spare.map(ForkServer::kill)).await;
    }
}
