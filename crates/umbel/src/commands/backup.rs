//! `umbel backup` and `umbel restore`.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use serde::Serialize;
use tempfile::NamedTempFile;
use umbel_client::{DatabasePassword, Status, Target, answer, refusal, usage};
use umbel_coordinator::Clock;
use umbel_server::{
    config::StoreConfig,
    state_dir::{
        secrets::Secrets,
        storage::{Storage, blob_dir},
    },
};
use umbel_store::{Backup, Original, Totals};
use umbel_wire::umbel::BackupRequest;

use crate::output::{Output, local_time};

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The file to write, which must not exist
    file: PathBuf,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    stores: StoreConfig,
}

pub async fn backup(args: BackupArgs) -> anyhow::Result<Status> {
    let BackupArgs { file, output, target, stores } = args;
    if file.symlink_metadata().is_ok() {
        return Err(usage(format!("{} exists already", file.display())));
    }
    if let dirs @ [first, ..] = &target.hosted_dirs()[..] {
        eprintln!(
            "left out: the state of {} servers that --local or --slurm started; back each up with a --dir such as {}",
            dirs.len(),
            first.display()
        );
    }
    let folder = std::path::absolute(&file)?.with_file_name("");
    let cannot_write = || format!("cannot write {}", file.display());
    let mut draft =
        NamedTempFile::with_prefix_in(".umbel-backup-", &folder).with_context(cannot_write)?;
    match target.connect().await {
        Err(absent) if target.may_read_instead(&absent) => {
            let Some(database) = target.stored_database()? else { return Err(absent) };
            let stores = stores.visit(&target.dir, &blob_dir(&target.dir, &database))?;
            let original = (Original::visit(
                &database,
                &stores,
                Secrets(&target.dir).accounts_marker().exists(),
            )
            .await)
                .map_err(|error| {
                    Status::Unreachable
                        .because(format!("{absent}, and its state cannot be read: {error}"))
                })?;
            eprintln!("no server is running; this is what it last stored");
            copy(original.back_up(Clock::wall(), ()).err_into(), &mut draft).await
        }
        connected => {
            let pieces = answer(connected?.api.backup(BackupRequest {}).await)?;
            copy(pieces.map_ok(|piece| piece.data).map_err(refusal), &mut draft).await
        }
    }
    .with_context(cannot_write)?;

    let backup = Backup::open(draft.path())?;
    draft.persist_noclobber(&file).with_context(cannot_write)?;
    std::fs::File::open(folder).and_then(|folder| folder.sync_all()).with_context(cannot_write)?;
    report(output, "wrote", &file, &backup)
}

async fn copy(
    pieces: impl Stream<Item = anyhow::Result<Bytes>>,
    file: &mut NamedTempFile,
) -> anyhow::Result<()> {
    let mut pieces = std::pin::pin!(pieces);
    while let Some(piece) = pieces.try_next().await? {
        file.write_all(&piece)?;
    }
    Ok(file.as_file().sync_all()?)
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A file that `umbel backup` wrote
    file: PathBuf,
    /// Only check that the backup is whole, and say what it holds
    #[arg(long)]
    check: bool,
    /// The state directory of the server to be
    #[arg(long, env = "UMBEL_DIR", default_value = ".umbel")]
    dir: PathBuf,
    /// A SQLite path that does not exist, or a postgres:// URL without tables [default: DIR/umbel.db]
    #[arg(long, env = "UMBEL_DATABASE", hide_env_values = true)]
    database: Option<String>,
    #[command(flatten)]
    password: DatabasePassword,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    stores: StoreConfig,
}

pub async fn restore(args: RestoreArgs) -> anyhow::Result<Status> {
    let backup = Backup::open(&args.file)?;
    if args.check {
        return report(args.output, "checked", &args.file, &backup);
    }
    let mut storage = Storage::claim(&args.dir, args.database.as_deref()).await?;
    storage.database = args.password.apply(storage.database)?;
    ensure!(storage.is_lasting(), "a database in memory would forget the backup at once");
    let stores = args.stores.open(&storage.dir, &storage.blob_dir).await?;
    let has_accounts = backup.restore(&storage.database, &stores).await?;
    if has_accounts {
        Secrets(&storage.dir).require_accounts()?;
    }
    storage.leave_trail()?;
    args.stores.leave_trail(&storage.dir)?;
    if has_accounts {
        eprintln!("the restored server requires accounts, as the original did");
    }
    eprintln!("a backup has no certificates or admin token: copy them, or run `umbel init`");
    report(args.output, "restored", &args.file, &backup)
}

#[derive(Serialize)]
struct BackupSummary<'a> {
    file: String,
    format: i64,
    version: &'a str,
    created_at: &'a str,
    #[serde(flatten)]
    totals: &'a Totals,
}

fn report(output: Output, verb: &str, file: &Path, backup: &Backup) -> anyhow::Result<Status> {
    let (manifest, totals) = (&backup.manifest, &backup.totals);
    let Totals { rows, blobs, blobs_missing, outputs, outputs_left_out } = totals;
    if *blobs_missing > 0 {
        eprintln!(
            "blobs that were lost before the backup, and whose messages will get error replies: {blobs_missing}"
        );
    }
    if *outputs_left_out > 0 {
        eprintln!(
            "outputs left out, as they are not regular files that the server can read: {outputs_left_out}"
        );
    }
    let report = BackupSummary {
        file: file.display().to_string(),
        format: manifest.format,
        version: &manifest.version,
        created_at: &manifest.created_at,
        totals,
    };
    let count = |table| rows.get(table).copied().unwrap_or_default();
    output.print(&report, |BackupSummary { file, format, created_at, .. }| {
        let (time, runs, nodes) = (local_time(created_at), count("runs"), count("nodes"));
        format!(
            "{verb} {file}: the state of {time} in format {format}, with {runs} runs, {nodes} nodes, {outputs} output files and {blobs} blobs"
        )
    })?;
    Ok(Status::Completed)
}
