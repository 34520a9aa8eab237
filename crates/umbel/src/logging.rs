//! The process's own log.

use std::{env, fs::File, io, path::Path, sync::Arc};

use anyhow::Context;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    EnvFilter,
    fmt::{
        format::debug_fn,
        writer::BoxMakeWriter,
        {self},
    },
    prelude::*,
};
use umbel_client::usage;

use crate::output::inert;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// `RUST_LOG` decides if it is set. Otherwise `FLWR_LOG_LEVEL` sets how much Umbel says, and its
/// libraries say only what is wrong.
fn filter() -> anyhow::Result<EnvFilter> {
    if let Some(directives) = env::var(EnvFilter::DEFAULT_ENV).ok().filter(|text| !text.is_empty())
    {
        return EnvFilter::try_new(directives).map_err(|error| usage(format!("RUST_LOG: {error}")));
    }
    let level = match env::var("FLWR_LOG_LEVEL").unwrap_or_default().to_uppercase().as_str() {
        "DEBUG" => LevelFilter::DEBUG,
        "WARN" | "WARNING" => LevelFilter::WARN,
        "ERROR" | "CRITICAL" => LevelFilter::ERROR,
        _ => LevelFilter::INFO,
    };
    Ok(EnvFilter::new(format!("{},umbel={level}", level.min(LevelFilter::WARN))))
}

/// Whether standard error gets the log too. A job's command has its own things to say there.
#[derive(PartialEq)]
pub enum Stderr {
    Logged,
    Quiet,
}

pub fn start(stderr: Stderr, file: Option<&Path>, format: LogFormat) -> anyhow::Result<()> {
    let open = |path| {
        let file = File::options().create(true).append(true).open(path);
        file.with_context(|| format!("cannot open the log file {}", Path::display(path)))
    };
    let layer = |writer: BoxMakeWriter| {
        let layer = fmt::layer()
            .with_target(false)
            .with_ansi(false)
            .log_internal_errors(false)
            .with_writer(writer);
        match format {
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
            LogFormat::Text => layer
                .fmt_fields(debug_fn(|line, field, value| match field.name() {
                    "message" => line.write_str(&inert(&format!("{value:?}"))),
                    // These repeat what the sentence says.
                    "event" | "run" | "node" => Ok(()),
                    name => write!(line, " {name}={}", inert(&format!("{value:?}"))),
                }))
                .boxed(),
        }
    };
    let file = file.map(open).transpose()?.map(|file| BoxMakeWriter::new(Arc::new(file)));
    let stderr = (stderr == Stderr::Logged).then(|| BoxMakeWriter::new(io::stderr));
    tracing_subscriber::registry()
        .with(Vec::from_iter(stderr.into_iter().chain(file).map(layer)))
        .with(filter()?)
        .init();
    Ok(())
}
