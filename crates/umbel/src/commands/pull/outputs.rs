//! Fetches a run's outputs, from its server or from where that has left them.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
};

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::{runtime::Handle, task::spawn_blocking};
use umbel_run_state::RunId;
use umbel_store::{Checkpoints, Model, Stores, unpack};
use umbel_wire::umbel::{ArchivePiece, PullRequest, RunRequest};

use super::{
    Pulled,
    folder::{FileList, fill, require_free},
};
use crate::{
    client::{ApiClient, Target, answer, refusal},
    output::one_line,
    store_flags::StoreFlags,
};

type Archive = BoxStream<'static, anyhow::Result<Bytes>>;

pub enum OutputSource {
    Server(ApiClient),
    /// The outputs need no database, so this also works beside a Postgres that is out of reach.
    Stored(Stores, Option<Model>),
}

impl OutputSource {
    pub async fn open(target: &Target, stores: &StoreFlags) -> anyhow::Result<Self> {
        match target.connect().await {
            Err(absent) if target.may_read_instead(&absent) && target.dir.is_dir() => {
                target.tell_of_absence();
                Ok(Self::Stored(stores.config().visit(&target.dir, &target.dir)?, None))
            }
            connected => Ok(Self::Server(connected?.api)),
        }
    }

    /// Has the next pull give the model of the run's last checkpoint, as a server does unasked.
    /// With no server running, finding the model means copying the database.
    pub async fn find_model(&mut self, target: &Target, run: RunId) -> anyhow::Result<()> {
        if let Self::Stored(stores, model) = self {
            *model = stored_model(target, &stores.checkpoints(), run).await?;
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
        Ok(Pulled { model_round, ..Pulled::new(run, folder, files, left_out) })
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
                if state.finished_at.is_none() {
                    eprintln!("run {run} has not ended, so its files may be incomplete");
                }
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

/// A run that its server left unfinished has one too.
async fn stored_model(
    target: &Target,
    checkpoints: &Checkpoints,
    run: RunId,
) -> anyhow::Result<Option<Model>> {
    if checkpoints.lineages().await?.is_empty() {
        return Ok(None);
    }
    let session = match target.connect_or_read().await {
        Ok(session) => session,
        Err(error) => {
            eprintln!("cannot tell whether run {run} has a checkpoint with a model: {error:#}");
            return Ok(None);
        }
    };
    let Some(stored) = &session.stored else { return Ok(None) };
    let record = stored.history().run(run).await;
    session.close().await;
    let Some(record) = record? else { return Ok(None) };
    Ok(checkpoints.model_of(&record).await?)
}

fn save(mut reader: Reader, within: &Path, folder: &Path) -> anyhow::Result<FileList> {
    let inner =
        |name: &Path| name.strip_prefix(within).map(Path::to_owned).map_err(io::Error::other);
    let saved = fill(folder, within, |draft| {
        let files = unpack(&mut reader, draft, |name| require_free(folder, &inner(name)?))?;
        io::copy(&mut reader, &mut io::sink())?;
        files.into_iter().map(|(name, size)| Ok((inner(&name)?, size))).collect()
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
