//! Follows a run to its end, across restarts of the server.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use umbel_wire::umbel::{ReadLogRequest, Run, RunRequest, RunStatus};

use crate::{
    client::{ApiClient, Target, answer, refusal},
    durations::duration,
    exit::Status,
    output::{inert, inert_log},
};

/// Reading a database without its server means copying it.
const READ_STORED_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, clap::Args)]
pub struct WaitLimits {
    /// Give up after this long with exit status 4; the run goes on
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// How long to wait for a server that has gone away
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = duration)]
    pub reconnect_timeout: Duration,
}

pub struct Follower<'a> {
    target: &'a Target,
    id: &'a str,
    log: Option<Box<dyn Write>>,
    /// The node whose output is copied in the log's place.
    node: Option<String>,
    cursor: i64,
    /// The run as last seen.
    latest: Option<Run>,
    /// A server has answered, if only to say that its database is away.
    has_met_server: bool,
    /// When the database was last read in the server's absence.
    stored_read_at: Option<Instant>,
}

/// `None` for a run that has not ended.
pub fn outcome(run: &Run) -> Option<Status> {
    run.finished_at.as_ref().map(|_| match run.status() {
        RunStatus::Completed => Status::Completed,
        RunStatus::Stopped => Status::Stopped,
        _ => Status::Failed,
    })
}

/// What makes a run less than whole: a word or two for a list, and a sentence.
pub fn caveats(run: &Run) -> Vec<(String, String)> {
    let short =
        run.short.as_ref().map(|loss| ("short".to_owned(), format!("the run is short: {loss}")));
    let errors = run.client_error.as_ref().map(|first| match run.error_replies {
        0 | 1 => ("1 error".to_owned(), first.clone()),
        count => {
            (format!("{count} errors"), format!("{count} replies were errors, and first {first}"))
        }
    });
    let absent = (!run.absent.is_empty()).then(|| {
        (
            format!("{} absent", run.absent.len()),
            format!("it started without {}", run.absent.join(", ")),
        )
    });
    [short, errors, absent].into_iter().flatten().collect()
}

pub fn verdict(run: &Run) -> String {
    let mut text = format!("run {} {}", run.id, run.status());
    if !run.details.is_empty() {
        text += &format!(": {}", run.details);
    }
    for (_, caveat) in caveats(run) {
        text += &format!("\nwarning: {caveat}");
    }
    inert(&text)
}

/// How an attempt began: a few words for a list, and a sentence. `None` for a first attempt.
pub fn beginning(run: &Run) -> Option<(String, String)> {
    let Some(from) = &run.resumed else {
        let cause = run.started_over.as_ref()?;
        return Some(("started over".to_owned(), format!("it started over, because {cause}")));
    };
    let nodes = if run.other_nodes.is_some() { " with other nodes" } else { "" };
    let mark = format!("resumed after round {}{nodes}", from.round);
    Some((mark, format!("it was resumed after round {} of run {}{nodes}", from.round, from.run)))
}

/// The verdict, and how the attempt began unless the verdict says that.
pub fn report(run: &Run) -> String {
    match beginning(run).filter(|(_, sentence)| !run.details.contains(sentence)) {
        Some((_, sentence)) => format!("{}\n{}", verdict(run), inert(&sentence)),
        None => verdict(run),
    }
}

impl<'a> Follower<'a> {
    /// `log` is where to copy the run's log.
    pub fn new(target: &'a Target, id: &'a str, log: Option<Box<dyn Write>>) -> Self {
        Self {
            target,
            id,
            log,
            node: None,
            cursor: 0,
            latest: None,
            has_met_server: false,
            stored_read_at: None,
        }
    }

    pub fn of_node(self, node: Option<String>) -> Self {
        Self { node, ..self }
    }

    /// For a run that has just been submitted, whose server is known to have been there.
    pub fn knowing(self, run: &Run) -> Self {
        Self { latest: Some(run.clone()), has_met_server: true, ..self }
    }

    /// The run when it has ended, or as it is at the timeout.
    pub async fn follow(mut self, limits: WaitLimits) -> anyhow::Result<Run> {
        let (target, request) = (self.target, RunRequest { run: self.id.to_owned() });
        let following = self.until_end(limits.reconnect_timeout);
        let Some(limit) = limits.timeout else { return following.await };
        if let Ok(ended) = tokio::time::timeout(limit, following).await {
            return ended;
        }
        let fresh = async { answer(target.connect().await?.api.get_run(request).await) };
        fresh.await.or_else(|error| self.latest.ok_or(error))
    }

    async fn until_end(&mut self, reconnect_timeout: Duration) -> anyhow::Result<Run> {
        let mut lost_at = None;
        loop {
            let error = match self.attempt(&mut lost_at).await {
                Err(error) if Status::of(&error) == Status::Unreachable && self.has_met_server => {
                    error
                }
                other => return other,
            };
            if lost_at.is_none() {
                eprintln!("lost the server ({error}); waiting for it to return");
            }
            if lost_at.get_or_insert_with(Instant::now).elapsed() > reconnect_timeout {
                return Err(error);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn attempt(&mut self, lost_at: &mut Option<Instant>) -> anyhow::Result<Run> {
        let mut client = match self.stored_read_at {
            Some(at) if at.elapsed() < READ_STORED_EVERY => self.target.connect().await?,
            _ => self.target.connect_or_read().await?,
        };
        let is_live = client.stored.is_none();
        self.has_met_server |= is_live;
        self.stored_read_at = (!is_live).then(Instant::now);
        let request = || RunRequest { run: self.id.to_owned() };
        let (get, wait) = (request(), request());
        let attempt = async {
            let mut run = answer(client.api.get_run(get).await)?;
            if is_live {
                self.latest = Some(run.clone());
                *lost_at = None;
            }
            self.copy_log(&mut client.api, true).await?;
            while is_live && outcome(&run).is_none() {
                run = answer(client.api.wait_for_run(wait.clone()).await)?;
            }
            match outcome(&run) {
                Some(_) => Ok(run),
                None => Err(Status::Unreachable
                    .because(format!("no server is running, and run {} has not ended", run.id))),
            }
        };
        let result = attempt.await;
        client.close().await;
        result
    }

    pub async fn copy_log(&mut self, api: &mut ApiClient, follow: bool) -> anyhow::Result<()> {
        let Some(log) = &mut self.log else { return Ok(()) };
        let (run, node) = (self.id.to_owned(), self.node.clone());
        let request = ReadLogRequest { run, after: self.cursor, follow, node };
        let mut chunks = answer(api.read_log(request).await)?;
        while let Some(chunk) = chunks.message().await.map_err(refusal)? {
            log.write_all(inert_log(&chunk.text).as_bytes())?;
            log.flush()?;
            self.cursor = chunk.cursor;
        }
        Ok(())
    }
}
