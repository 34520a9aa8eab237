//! Follows a run to its end, across restarts of the server.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use umbel_coordinator::LogExtent;
use umbel_host::breakpoints::Terminal;
use umbel_run_state::HumanDuration;
use umbel_wire::umbel::{ReadLogRequest, Run, RunRequest, RunStatus};

use crate::{ApiClient, Status, Target, answer, refusal, text::inert_log};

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

/// `90` (seconds), `500ms`, `5m` or `1h30m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    Ok(text.parse::<HumanDuration>()?.0)
}

/// Since when a server that was being followed has been away.
#[derive(Default)]
pub struct Absence(Option<Instant>);

impl Absence {
    pub fn end(&mut self) {
        self.0 = None;
    }

    /// Pauses before the next try. Returns the error instead if it does not mean that the server is
    /// away, or if the server has been away for too long.
    pub async fn wait_out(
        &mut self,
        error: anyhow::Error,
        limits: WaitLimits,
        say: impl Fn(&str),
    ) -> anyhow::Result<()> {
        if Status::of(&error) != Status::Unreachable {
            return Err(error);
        }
        if self.0.is_none() {
            say(&format!("lost the server ({error}); waiting for it to return"));
        }
        if self.0.get_or_insert_with(Instant::now).elapsed() > limits.reconnect_timeout {
            return Err(error);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok(())
    }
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
        _ => run
            .exit_status
            .filter(|&code| code > 1)
            .map_or(Status::Failed, |code| Status::Script(code as u8)),
    })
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
        let _terminal = self.log.as_ref().and_then(|_| Terminal::lend(self.id.parse().ok()?));
        let following = self.until_end(limits);
        let Some(limit) = limits.timeout else { return following.await };
        if let Ok(ended) = tokio::time::timeout(limit, following).await {
            return ended;
        }
        let fresh = async { answer(target.connect().await?.api.get_run(request).await) };
        fresh.await.or_else(|error| self.latest.ok_or(error))
    }

    async fn until_end(&mut self, limits: WaitLimits) -> anyhow::Result<Run> {
        let mut absence = Absence::default();
        loop {
            match self.attempt(&mut absence).await {
                Err(error) if self.has_met_server => {
                    absence.wait_out(error, limits, |line| eprintln!("{line}")).await?
                }
                other => return other,
            }
        }
    }

    async fn attempt(&mut self, absence: &mut Absence) -> anyhow::Result<Run> {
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
                absence.end();
            }
            self.copy_log(&mut client.api, LogExtent::UntilEnd).await?;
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

    /// Copies as much of the log as there is now.
    pub async fn copy_log_so_far(mut self) -> anyhow::Result<()> {
        let target = self.target;
        target
            .with_session(async |session| self.copy_log(&mut session.api, LogExtent::SoFar).await)
            .await
    }

    async fn copy_log(&mut self, api: &mut ApiClient, extent: LogExtent) -> anyhow::Result<()> {
        let Some(log) = &mut self.log else { return Ok(()) };
        let (run, node) = (self.id.to_owned(), self.node.clone());
        let follow = matches!(extent, LogExtent::UntilEnd);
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
