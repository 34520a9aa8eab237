//! Fetches a run's outputs, from its server or from where that has left them.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
};

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::{runtime::Handle, task::spawn_blocking};
use umbel_run_state::RunId;
use umbel_server::config::StoreConfig;
use umbel_store::{Model, Stores, unpack};
use umbel_wire::umbel::{ArchivePiece, PullRequest, Run, RunRequest, RunStatus};

use super::folder::{Pulled, PulledFile, fill, require_free};
use crate::{ApiClient, Target, answer, refusal, text::one_line};

type Archive = BoxStream<'static, anyhow::Result<Bytes>>;

pub enum OutputSource {
    Server(ApiClient),
    /// The outputs need no database, so this also works beside a Postgres that is out of reach.
    Stored(Stores, Option<Model>),
}

impl OutputSource {
    pub async fn open(target: &Target, stores: &StoreConfig) -> anyhow::Result<Self> {
        match target.connect().await {
            Err(absent) if target.may_read_instead(&absent) && target.dir.is_dir() => {
                target.tell_of_absence();
                Ok(Self::Stored(stores.visit(&target.dir, &target.dir)?, None))
            }
            connected => Ok(Self::Server(connected?.api)),
        }
    }

    /// Has the next pull of all outputs give the model of the run's last checkpoint, as a server does
    /// unasked, and says if the run did not complete. With no server running, this means
    /// copying the database.
    pub async fn look_up(
        &mut self,
        target: &Target,
        run: RunId,
        within: &Path,
    ) -> anyhow::Result<()> {
        let Self::Stored(stores, model) = self else { return Ok(()) };
        let mut session = match target.connect_or_read().await {
            Ok(session) => session,
            Err(error) => {
                eprintln!(
                    "cannot tell how run {run} ended, or whether it has a checkpoint with a model: {error:#}"
                );
                return Ok(());
            }
        };
        if let Ok(state) = answer(session.api.get_run(RunRequest { run: run.to_string() }).await) {
            tell_unless_completed(&state);
        }
        let record = match session.stored.as_ref().filter(|_| within == "") {
            Some(stored) => stored.history().run(run).await,
            None => Ok(None),
        };
        session.close().await;
        // A run that its server left unfinished has a model too.
        if let Some(record) = record? {
            *model = stores.checkpoints().model_of(&record).await?;
        }
        Ok(())
    }

    /// Fills `folder` with what the run's outputs have `within` that folder of theirs.
    pub async fn pull(
        &mut self,
        run: RunId,
        within: &Path,
        folder: &Path,
    ) -> anyhow::Result<Pulled> {
        let (archive, ArchivePiece { left_out, model_round, .. }) =
            self.archive(run, within).await?;
        for name in &left_out {
            let name = one_line(name);
            eprintln!("left out {name}: it is not a regular file that the server can read");
        }
        let (place, within, runtime) = (folder.to_owned(), within.to_owned(), Handle::current());
        let reader = Reader { archive, runtime, piece: Bytes::new(), failure: None };
        let files = spawn_blocking(move || save(reader, &within, &place)).await??;
        let mut pulled = Pulled::new(run, folder, files, left_out);
        pulled.model_round = model_round;
        Ok(pulled)
    }

    /// The piece has no data, and says what the archive holds and lacks.
    async fn archive(
        &mut self,
        run: RunId,
        within: &Path,
    ) -> anyhow::Result<(Archive, ArchivePiece)> {
        match self {
            Self::Server(api) => {
                let state = answer(api.get_run(RunRequest { run: run.to_string() }).await)?;
                tell_unless_completed(&state);
                let request =
                    PullRequest { run: state.id, folder: Some(within.display().to_string()) };
                let mut pieces = answer(api.pull_outputs(request).await)?;
                let first = pieces.message().await.map_err(refusal)?.unwrap_or_default();
                Ok((pieces.map_ok(|piece| piece.data).map_err(refusal).boxed(), first))
            }
            Self::Stored(stores, model) => {
                let outputs = stores.outputs();
                let mut listing = outputs.list(run).await?;
                listing.narrow(within);
                let left_out =
                    listing.left_out.iter().map(|name| name.display().to_string()).collect();
                let model = model.take().filter(|model| listing.has_room_for(model));
                let model_round = model.as_ref().map(|model| model.round);
                let archive =
                    outputs.archive(run, listing, model, PathBuf::new()).err_into().boxed();
                Ok((archive, ArchivePiece { data: Bytes::new(), left_out, model_round }))
            }
        }
    }
}

/// An app may save a model that it never trained.
fn tell_unless_completed(run: &Run) {
    let (id, details) = (&run.id, one_line(run.details.lines().next().unwrap_or_default()));
    match run.status() {
        _ if run.finished_at.is_none() => {
            eprintln!("run {id} has not ended, so its files may be incomplete")
        }
        RunStatus::Failed => {
            crate::warning!("run {id} failed, so its files are no result: {details}")
        }
        RunStatus::Stopped => crate::warning!("run {id} was stopped before its end"),
        _ => {}
    }
}

fn save(mut reader: Reader, within: &Path, folder: &Path) -> anyhow::Result<Vec<PulledFile>> {
    let inner =
        |name: &Path| name.strip_prefix(within).map(Path::to_owned).map_err(io::Error::other);
    let saved = fill(folder, within, |draft| {
        let files = unpack(&mut reader, draft, |name| require_free(folder, &inner(name)?))?;
        io::copy(&mut reader, &mut io::sink())?;
        files.into_iter().map(|(name, size)| Ok(PulledFile::new(&inner(&name)?, size))).collect()
    });
    reader.failure.map_or(saved, Err)
}

/// The archive, for a thread that may block.
struct Reader {
    archive: Archive,
    runtime: Handle,
    piece: Bytes,
    /// Kept whole, since it may carry an exit status.
    failure: Option<anyhow::Error>,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            match self.runtime.block_on(self.archive.next()) {
                None => return Ok(0),
                Some(Ok(piece)) => self.piece = piece,
                Some(Err(failure)) => {
                    self.failure = Some(failure);
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
            }
        }
        (&mut self.piece).reader().read(buffer)
    }
}
