//! The process's own log.

use std::{env, fs::File, io, path::Path, sync::Arc};

use anyhow::Context;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// `FLWR_LOG_LEVEL` sets how much Umbel says; its libraries say only what is wrong.
pub fn start(to_stderr: bool, file: Option<&Path>) -> anyhow::Result<()> {
    let level = match env::var("FLWR_LOG_LEVEL").unwrap_or_default().to_uppercase().as_str() {
        "DEBUG" => LevelFilter::DEBUG,
        "WARN" | "WARNING" => LevelFilter::WARN,
        "ERROR" | "CRITICAL" => LevelFilter::ERROR,
        _ => LevelFilter::INFO,
    };
    let open = |path| {
        let file = File::options().create(true).append(true).open(path);
        file.with_context(|| format!("cannot open the log file {}", Path::display(path)))
    };
    let file = file.map(open).transpose()?;
    let layer = || fmt::layer().with_target(false).with_ansi(false).log_internal_errors(false);
    tracing_subscriber::registry()
        .with(Vec::from_iter(
            [
                to_stderr.then(|| layer().with_writer(io::stderr).boxed()),
                file.map(|file| layer().with_writer(Arc::new(file)).boxed()),
            ]
            .into_iter()
            .flatten(),
        ))
        .with(Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("umbel", level))
        .init();
    Ok(())
}
