//! `umbel serve`.

pub mod flags;
mod replica_flags;
mod security_flags;
mod stock_flags;
mod superlink;

use std::io::{self, Write};

use umbel_client::Status;

use self::flags::Flags;
use crate::logging::{self, LogFormat};

pub async fn run(flags: Flags) -> anyhow::Result<Status> {
    logging::start(logging::Stderr::Logged, flags.log_file.as_deref(), flags.log_format)?;
    // Whoever asked for a file or for JSON may read nothing else.
    let is_log_read = flags.log_file.is_some() || flags.log_format == LogFormat::Json;
    match serve(flags).await {
        Err(error) if is_log_read => {
            tracing::error!("{error:#}");
            Ok(Status::of(&error))
        }
        outcome => outcome,
    }
}

async fn serve(mut flags: Flags) -> anyhow::Result<Status> {
    flags.stock.check()?;
    if flags.as_superlink {
        superlink::apply_defaults(&mut flags)?;
    }
    umbel_server::serve(&flags.into()).await.map(|()| Status::Completed)
}

pub async fn print_routes() -> anyhow::Result<Status> {
    let dir = tempfile::tempdir()?;
    let mut config = Flags::for_job(&[])?.config.for_job(dir.path().to_owned());
    config.prefer_plaintext();
    writeln!(io::stdout(), "{}", umbel_server::routes(&config).await?.join("\n"))?;
    Ok(Status::Completed)
}
