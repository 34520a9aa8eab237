//! Follows one ServerApp from its start, or its adoption, until none of its processes is left.

use std::{io, path::PathBuf, time::Duration};

use tokio::{
    sync::Mutex,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use umbel_host::read_chunk;
use umbel_run_state::Blame;
use umbel_wire::umbel::runner::{AppendRequest, Offsets};

use super::{
    confine,
    files::AppFiles,
    mirror::{Gathered, Mirror, Pass},
    reports,
    shim_handle::{Shim, end_leftovers},
    verdict::Verdict,
};

const POLL: Duration = Duration::from_millis(200);
/// How long the ServerApp of a completed run may take over its own exit handlers.
const WIND_DOWN: Duration = Duration::from_secs(60);
/// In the place of [`WIND_DOWN`], after a [`Shutdown`].
const HASTY_WIND_DOWN: Duration = Duration::from_secs(2);

/// Where a ServerApp's log, reports and verdict go, and who says when its run is over.
#[expect(async_fn_in_trait, reason = "callers name their type, which shows that it is `Send`")]
pub trait Recipient {
    /// Stores both pieces, and returns how far each file has got. `None` gives up for now.
    ///
    /// An offset is committed with its piece, so nothing is lost or doubled wherever a server is killed.
    async fn append(&self, pieces: AppendRequest) -> Option<Offsets>;

    /// Takes lines for the run's log, and a warning to show beside its result.
    async fn annotate(&self, remarks: &[String], warning: Option<&str>);

    /// Waits until the run has no more work to do.
    async fn work_ended(&self) -> WorkEnd;

    /// Waits until this process is told to stop.
    async fn shutdown(&self) -> Shutdown;

    /// Comes at most once, and not for a run that has ended otherwise. The ServerApp's exit handlers
    /// may still be running.
    async fn conclude(&self, verdict: Verdict);
}

/// Why a run has no more work to do.
#[derive(Clone, Copy, PartialEq)]
pub enum WorkEnd {
    /// Its ServerApp has reported success, and the run waits for its verdict.
    Completing,
    /// It has completed already, as under an earlier server.
    Completed,
    /// It has failed, was stopped, or is forgotten.
    Ended,
}

/// Why a server or an executor stops.
#[derive(Clone, Debug)]
pub enum Shutdown {
    /// Its ServerApps go on, for the next server to adopt.
    Restart,
    /// Its ServerApps are ended, and their runs fail with this cause.
    Final(String),
}

/// What has become of a ServerApp.
#[derive(PartialEq)]
pub enum Fate {
    /// Its processes are gone, and all that it wrote is in the output folder.
    Ended,
    LeftForNextServer,
}

pub struct Life<'a, R> {
    recipient: &'a R,
    files: AppFiles,
    outputs: PathBuf,
    /// How far the recipient has got, once it has said so.
    offsets: Mutex<Option<Offsets>>,
}

impl<'a, R: Recipient> Life<'a, R> {
    pub fn new(recipient: &'a R, files: AppFiles, outputs: PathBuf) -> Self {
        Self { recipient, files, outputs, offsets: Mutex::default() }
    }

    /// `start` may be dropped halfway, so it must start the shim as its last step.
    pub async fn start(&self, start: impl Future<Output = anyhow::Result<Shim>>) -> Fate {
        tokio::select! {
            started = start => match started {
                Ok(shim) => return self.follow(shim).await,
                Err(error) => self.give_up("started", error).await,
            },
            _ = self.recipient.work_ended() => {}
            shutdown = self.recipient.shutdown() => match shutdown {
                Shutdown::Restart => return Fate::LeftForNextServer,
                Shutdown::Final(cause) => self.interrupt(cause).await,
            },
        }
        self.clean_up().await
    }

    /// For a ServerApp that an earlier server started.
    pub async fn adopt(&self, shim: anyhow::Result<Shim>) -> Fate {
        match shim {
            Ok(shim) => return self.follow(shim).await,
            Err(error) => self.give_up("adopted", error).await,
        }
        self.clean_up().await
    }

    async fn give_up(&self, verb: &str, error: anyhow::Error) {
        let details = format!("its ServerApp could not be {verb}: {error:#}");
        self.recipient.conclude(Verdict::failed(Blame::Infrastructure, details)).await;
    }

    async fn interrupt(&self, cause: String) {
        let verdict = Verdict::failed(Blame::Interruption, format!("interrupted: {cause}"));
        self.recipient.conclude(verdict).await;
    }

    async fn follow(&self, shim: Shim) -> Fate {
        let keep_forwarding = async {
            loop {
                self.forward().await;
                sleep(POLL).await;
            }
        };
        let fate = tokio::select! {
            fate = self.watch(shim) => fate,
            never = keep_forwarding => never,
        };
        match fate {
            Fate::Ended => self.clean_up().await,
            Fate::LeftForNextServer => fate,
        }
    }

    async fn watch(&self, mut shim: Shim) -> Fate {
        let end = tokio::select! {
            biased;
            end = self.recipient.work_ended() => end,
            () = shim.gone() => {
                self.conclude(Verdict::of_ending(&self.files)).await;
                return Fate::Ended;
            }
            shutdown = self.recipient.shutdown() => {
                let Shutdown::Final(cause) = shutdown else { return Fate::LeftForNextServer };
                tokio::join!(self.interrupt(cause), shim.end());
                return Fate::Ended;
            }
        };
        if end == WorkEnd::Completing {
            self.conclude(Verdict::default()).await;
        }
        if end != WorkEnd::Ended {
            tokio::select! {
                _ = timeout(WIND_DOWN, shim.gone()) => {}
                () = async { self.recipient.shutdown().await; sleep(HASTY_WIND_DOWN).await } => {}
            }
        }
        shim.end().await;
        Fate::Ended
    }

    /// Whoever hears of the run's end finds its log and its outputs stored.
    async fn conclude(&self, verdict: Verdict) {
        let has_completed = verdict.blame.is_none();
        self.gather(Pass::First { has_completed }).await;
        let offset = self.offsets.lock().await.and_then(|offsets| offsets.reports);
        // The disk may have been full.
        if has_completed && offset.is_some_and(|at| !reports::are_complete(&self.files, at)) {
            self.recipient.annotate(&[], Some("its last figures may be missing")).await;
        }
        self.recipient.conclude(verdict).await;
    }

    async fn clean_up(&self) -> Fate {
        end_leftovers(&self.files).await;
        self.gather(Pass::Last).await;
        confine::clean_up(&self.files);
        Fate::Ended
    }

    /// Brings what the ServerApp has printed into the log, and what it has written into the outputs.
    async fn gather(&self, pass: Pass) {
        self.forward().await;
        let Some(mut mirror) = self.files.read::<Mirror>() else { return };
        let outputs = self.outputs.clone();
        let gather = spawn_blocking(move || (mirror.gather(&outputs, pass), mirror)).await;
        let Ok((Gathered { remarks, warning }, mirror)) = gather else { return };
        self.recipient.annotate(&remarks, warning.as_deref()).await;
        // If this fails, the remarks are merely made again.
        let _ = self.files.write(&mirror);
    }

    /// Forwards what the two files hold now. An app that goes on printing does not keep this waiting.
    async fn forward(&self) -> Option<()> {
        let size = |path: PathBuf| path.metadata().map_or(0, |meta| meta.len());
        let output_end = size(self.files.output.clone());
        let reports_end = size(self.files.reports());
        let mut known = self.offsets.lock().await;
        loop {
            let mut pieces = AppendRequest::default();
            if let Some(Offsets { output, reports }) = *known {
                let from = Offsets {
                    output: output.filter(|&offset| offset < output_end),
                    reports: reports.filter(|&offset| offset < reports_end),
                };
                let files = self.files.clone();
                let read =
                    (from != Offsets::default()).then_some(move || read_pieces(&files, from));
                pieces = spawn_blocking(read?).await.ok()?;
                if pieces.output.is_empty() && pieces.reports.is_empty() {
                    return None;
                }
            }
            *known = Some(self.recipient.append(pieces).await?);
        }
    }
}

fn read_pieces(files: &AppFiles, from: Offsets) -> AppendRequest {
    let or_nothing = |read: Option<io::Result<Vec<u8>>>| {
        let complain = |error: &_| tracing::error!("cannot read a ServerApp's output: {error}");
        read.and_then(|read| read.inspect_err(complain).ok()).unwrap_or_default().into()
    };
    AppendRequest {
        from: Some(from),
        output: or_nothing(from.output.map(|offset| read_chunk(&files.output, offset))),
        reports: or_nothing(from.reports.map(|offset| reports::read(files, offset))),
    }
}
