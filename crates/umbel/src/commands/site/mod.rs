//! `umbel site`. It works on a node's own files, so it needs neither the server nor an account.

mod audit;
mod code;

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use umbel_client::Status;
use umbel_host::usage_error;
use umbel_node::{
    Name, NodeFiles,
    site::{
        apps::Apps,
        audit::{Audit, Event, now},
        desk::{Decision, Desk, Waiting},
    },
};
use umbel_run_state::FabHash;

use crate::output::{Output, local_time, one_line, table};

/// Shorter starts of a hash are too easy for a submitter to match.
const LEAST_DIGITS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// The node's directory
    #[arg(long, global = true, env = "UMBEL_DIR", default_value = ".umbel")]
    dir: PathBuf,
    /// Which node, if the directory has several
    #[arg(long, global = true)]
    name: Option<Name>,
    /// The node's --key-file, if it was given one
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "name")]
    key_file: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the apps that wait for a decision, and those that have one (the default)
    List,
    /// Print an app's code, after what has changed since its last approved version
    Show { hash: String },
    /// Print only what has changed since the app's last approved version
    Diff { hash: String },
    /// Let the app with this hash run here
    Approve { hash: String },
    /// Keep the app with this hash from running here, also if it was approved or is signed
    Refuse {
        hash: String,
        /// What to tell the submitter
        #[arg(long, default_value = "a person at the site has refused the app")]
        reason: String,
    },
    /// Take no more messages. The node finishes those that it holds
    Pause {
        /// What to tell the server's users
        #[arg(long, default_value = "")]
        reason: String,
    },
    /// End a pause
    Resume,
    /// Print what has reached the node and what has left it
    Audit {
        /// Only of this run
        #[arg(long)]
        run: Option<u64>,
    },
}

#[derive(Serialize)]
struct Listing {
    pause: Option<String>,
    apps: Vec<App>,
}

#[derive(Serialize)]
struct App {
    hash: FabHash,
    app: String,
    version: String,
    #[serde(flatten)]
    decision: Option<Decision>,
    /// The runs that wait for a decision on it.
    waiting: Vec<Waiting>,
}

struct SiteFiles {
    apps: Apps,
    desk: Desk,
    audit: Audit,
}

pub fn run(args: Args) -> anyhow::Result<Status> {
    let files = args.files().map_err(usage_error)?;
    let site =
        SiteFiles { apps: Apps::of(&files), desk: Desk::of(&files), audit: Audit::of(&files) };
    let find = |hash: &str| site.find(hash).map_err(usage_error);
    let said = match args.action.unwrap_or(Action::List) {
        Action::List => {
            return args.output.print(&site.list()?, listing).map(|()| Status::Completed);
        }
        Action::Audit { run } => return audit::print(&site.audit, run, args.output),
        Action::Show { hash } => {
            let app = site.app(find(&hash)?)?;
            let whole = code::whole(&site.apps.code(app.hash)?);
            format!("{}\n{}\nAll of its code:\n{whole}", heading(&app), site.changes(&app)?)
        }
        Action::Diff { hash } => site.changes(&site.app(find(&hash)?)?)?,
        Action::Approve { hash } => {
            let hash = find(&hash)?;
            site.audit.record(Event::Approved { hash: hash.to_string() })?;
            site.desk.decide(hash, &Decision::Approved { time: now() })?;
            format!("approved {hash}")
        }
        Action::Refuse { hash, reason } => {
            let hash = find(&hash)?;
            site.desk.decide(hash, &Decision::Refused { time: now(), reason: reason.clone() })?;
            site.audit.record(Event::Refused { hash: hash.to_string(), reason })?;
            format!("refused {hash}")
        }
        Action::Pause { reason } => {
            site.desk.begin_pause(&reason)?;
            site.audit.record(Event::Paused { reason })?;
            "paused: the node finishes what it holds, and takes nothing new".to_owned()
        }
        Action::Resume if site.desk.pause().is_none() => "the node is not paused".to_owned(),
        Action::Resume => {
            site.audit.record(Event::Resumed)?;
            site.desk.end_pause().context("cannot end the pause")?;
            "resumed".to_owned()
        }
    };
    writeln!(io::stdout(), "{}", said.trim_end())?;
    Ok(Status::Completed)
}

impl Args {
    fn files(&self) -> anyhow::Result<NodeFiles> {
        let (names, dir) = (NodeFiles::names_in(&self.dir), self.dir.display());
        let files = match (&self.key_file, &self.name, &names[..]) {
            (Some(key), ..) => NodeFiles::with_key(key.clone()),
            (None, Some(name), _) | (None, None, [name]) => NodeFiles::in_dir(&self.dir, name),
            (None, None, []) => bail!("no node has run in {dir}; give the node's --dir"),
            (None, None, names) => {
                let mut names = Vec::from_iter(names.iter().map(Name::to_string));
                names.sort();
                bail!("{dir} has the nodes {}; choose one with --name", names.join(", "))
            }
        };
        ensure!(files.key().exists(), "no node has the key {}", files.key().display());
        Ok(files)
    }
}

impl SiteFiles {
    /// A whole hash may be that of an app which has not come yet.
    fn find(&self, start: &str) -> anyhow::Result<FabHash> {
        let start = start.trim().to_lowercase();
        if let Ok(whole) = start.parse() {
            return Ok(whole);
        }
        ensure!(
            start.len() >= LEAST_DIGITS,
            "give at least {LEAST_DIGITS} digits of the app's hash"
        );
        let mut known = self.apps.hashes();
        known.retain(|hash| hash.to_string().starts_with(&start));
        match known[..] {
            [hash] => Ok(hash),
            [] => bail!("no app's hash starts with {start:?}; `umbel site` lists them"),
            _ => bail!("the hashes of {} apps start with {start}; give more of it", known.len()),
        }
    }

    fn app(&self, hash: FabHash) -> anyhow::Result<App> {
        let (manifest, decision) = (self.apps.manifest(hash)?, self.desk.decision(hash)?);
        let mut waiting = self.desk.waiting()?;
        waiting.retain(|run| run.hash == hash && decision.is_none());
        Ok(App { hash, app: manifest.app, version: manifest.version, decision, waiting })
    }

    fn list(&self) -> anyhow::Result<Listing> {
        let mut apps = Vec::new();
        for hash in self.apps.hashes() {
            match self.app(hash) {
                Ok(app) if app.decision.is_none() && app.waiting.is_empty() => {}
                Ok(app) => apps.push(app),
                Err(error) => umbel_client::warning!("app {hash}: {error:#}"),
            }
        }
        apps.sort_by_key(|app| (app.waiting.is_empty(), std::cmp::Reverse(app.time().to_owned())));
        Ok(Listing { pause: self.desk.pause(), apps })
    }

    fn changes(&self, app: &App) -> anyhow::Result<String> {
        let is_earlier_version = |other: &App| {
            let is_approved = matches!(other.decision, Some(Decision::Approved { .. }));
            is_approved && other.app == app.app && other.hash != app.hash
        };
        let Some(last) = self.list()?.apps.into_iter().find(is_earlier_version) else {
            return Ok("No other version of this app is approved here.\n".to_owned());
        };
        let changes = code::changes(&self.apps.code(last.hash)?, &self.apps.code(app.hash)?);
        let (hash, time) = (last.hash.to_string(), local_time(last.time()));
        let changes = if changes.is_empty() { "none\n" } else { &changes };
        Ok(format!("Changes since {hash:.16}, which was approved at {time}:\n{changes}"))
    }
}

impl App {
    fn time(&self) -> &str {
        match &self.decision {
            Some(Decision::Approved { time } | Decision::Refused { time, .. }) => time,
            None => self.waiting.iter().map(|run| &*run.since).min().unwrap_or_default(),
        }
    }

    fn state(&self) -> &'static str {
        match &self.decision {
            Some(Decision::Approved { .. }) => "approved",
            Some(Decision::Refused { .. }) => "refused",
            None if self.waiting.is_empty() => "not decided",
            None => "waiting",
        }
    }
}

fn heading(app: &App) -> String {
    let name = code::visible(&format!("{} {}", app.app, app.version));
    let mut text = format!("{name}, {}\nHash: {}\n", app.state(), app.hash);
    for Waiting { run, submitter, overrides, .. } in &app.waiting {
        let overrides = serde_json::Value::from(overrides.clone());
        let said =
            format!("run {run} is from {submitter}, and overrides the config with {overrides}");
        text += &format!("The server says that {}\n", code::visible(&said));
    }
    text
}

fn listing(Listing { pause, apps }: &Listing) -> String {
    let rows = apps.iter().map(|app| {
        let runs = app.waiting.iter().map(|run| format!("{} ({})", run.run, run.submitter));
        [
            format!("{:.16}", app.hash.to_string()),
            app.app.clone(),
            app.version.clone(),
            app.state().to_owned(),
            local_time(app.time()),
            Vec::from_iter(runs).join(", "),
        ]
    });
    let apps = match apps.is_empty() {
        true => "no app waits".to_owned(),
        false => table(["HASH", "APP", "VERSION", "STATE", "SINCE", "RUNS THAT WAIT"], rows),
    };
    match pause.as_deref() {
        None => apps,
        Some("") => format!("the node is paused\n{apps}"),
        Some(reason) => format!("the node is paused: {}\n{apps}", one_line(reason)),
    }
}
