//! `umbel pull`.

use std::{
    fs,
    io::{
        Read, {self},
    },
    path::{Path, PathBuf},
};

use anyhow::Context;
use bytes::{Buf, Bytes};
use bytesize::ByteSize;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use serde::Serialize;
use tokio::{runtime::Handle, task::spawn_blocking};
use umbel_run_state::RunId;
use umbel_store::unpack;
use umbel_wire::umbel::RunRequest;

use crate::{
    client::{Target, answer, refusal},
    exit::Status,
    output::{Output, one_line, table},
    store_flags::StoreFlags,
};

#[derive(clap::Args)]
pub struct Args {
    /// The run's id
    run: RunId,
    /// The folder to fill. Nothing in it is replaced [default: one named after the run]
    #[arg(long, value_name = "FOLDER")]
    to: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    stores: StoreFlags,
}

#[derive(Serialize)]
struct PullSummary {
    run: String,
    folder: String,
    files: Vec<PulledFile>,
    left_out: Vec<String>,
}

#[derive(Serialize)]
struct PulledFile {
    name: String,
    bytes: u64,
}

type Archive = BoxStream<'static, anyhow::Result<Bytes>>;

pub async fn run(Args { run, to, output, target, stores }: Args) -> anyhow::Result<Status> {
    let target = target.of_run(&run.to_string());
    let (archive, left_out) = match target.connect().await {
        Err(absent) if target.may_read_instead(&absent) => {
            from_dir(&target.dir, &stores, run, absent).await?
        }
        connected => {
            let (mut api, request) = (connected?.api, RunRequest { run: run.to_string() });
            if answer(api.get_run(request.clone()).await)?.finished_at.is_none() {
                eprintln!("run {run} has not ended, so its files may be incomplete");
            }
            let mut pieces = answer(api.pull_outputs(request).await)?;
            let first = pieces.message().await.map_err(refusal)?.unwrap_or_default();
            (pieces.map_ok(|piece| piece.data).map_err(refusal).boxed(), first.left_out)
        }
    };
    for name in &left_out {
        eprintln!("left out {}: it is not a regular file that the server can read", one_line(name));
    }
    let folder = to.unwrap_or_else(|| run.to_string().into());
    let (place, runtime) = (folder.clone(), Handle::current());
    let reader = Reader { archive, runtime, piece: Bytes::new(), failure: None };
    let files = spawn_blocking(move || save(reader, &place)).await??;
    if files.is_empty() {
        anyhow::bail!("run {run} has no outputs; a ServerApp writes them to $UMBEL_RUN_DIR");
    }

    let files = files
        .into_iter()
        .map(|(name, bytes)| PulledFile { name: name.display().to_string(), bytes });
    let pulled = PullSummary {
        run: run.to_string(),
        folder: folder.display().to_string(),
        files: files.collect(),
        left_out,
    };
    let row = |file: &PulledFile| {
        [folder.join(&file.name).display().to_string(), ByteSize(file.bytes).to_string()]
    };
    output.print(&pulled, |pulled| table(["FILE", "SIZE"], pulled.files.iter().map(row)))?;
    Ok(Status::Completed)
}

/// Needs no database, so it also works beside a Postgres that is out of reach.
async fn from_dir(
    dir: &Path,
    stores: &StoreFlags,
    run: RunId,
    absent: anyhow::Error,
) -> anyhow::Result<(Archive, Vec<String>)> {
    if !dir.is_dir() {
        return Err(absent);
    }
    eprintln!("no server is running; this is what it last stored");
    let outputs = stores.config().visit(dir, dir)?.outputs();
    let listing = outputs.list(run).await?;
    let left_out = listing.left_out.iter().map(|name| name.display().to_string()).collect();
    Ok((outputs.archive(run, listing, PathBuf::new()).err_into().boxed(), left_out))
}

/// The files appear only when all have arrived.
fn save(mut reader: Reader, folder: &Path) -> anyhow::Result<Vec<(PathBuf, u64)>> {
    let is_new = !folder.exists();
    let saved = fs::create_dir_all(folder).and_then(|()| fill(&mut reader, folder));
    if is_new {
        // Only if it stayed empty.
        let _ = fs::remove_dir(folder);
    }
    match reader.failure {
        Some(failure) => Err(failure),
        None => saved.with_context(|| format!("cannot fill {}", folder.display())),
    }
}

fn fill(reader: &mut Reader, folder: &Path) -> io::Result<Vec<(PathBuf, u64)>> {
    // Never writing into a folder that was there keeps its links from leading anywhere.
    let require_free = |name: &Path| {
        let top = name.iter().next().unwrap_or_default();
        match folder.join(top).symlink_metadata() {
            Ok(_) => {
                Err(io::Error::other(format!("it has {top:?} already; name another with --to")))
            }
            Err(_) => Ok(()),
        }
    };
    let draft = tempfile::Builder::new().prefix(".umbel-pull-").tempdir_in(folder)?;
    let files = unpack(&mut *reader, draft.path(), require_free)?;
    io::copy(reader, &mut io::sink())?;
    for entry in fs::read_dir(draft.path())?.collect::<io::Result<Vec<_>>>()? {
        require_free(entry.file_name().as_ref())?;
        fs::rename(entry.path(), folder.join(entry.file_name()))?;
    }
    Ok(files)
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
