//! Reads a run's log a page at a time, so that memory does not grow with its length.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream, stream::BoxStream};
use umbel_run_state::{LogEntry, RunId, State, Time, Topic};
use umbel_wire::Fault;

use crate::{Coordinator, store_fault};

const PAGE_ENTRIES: u64 = 2000;
const PAGE_BYTES: u64 = 1 << 20;
/// `flwr log --show` gives up after a few seconds, and a backlog is counted before it is sent.
const BACKLOG_ENTRIES: usize = 200_000;
/// A protobuf message must stay below 2 GiB.
const BACKLOG_BYTES: usize = 1 << 30;

/// How much of a log is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogExtent {
    SoFar,
    /// Until its run has ended.
    UntilEnd,
}

/// What a log holds already, for a caller that must announce its length.
pub struct Backlog {
    pub bytes: usize,
    /// The cursor for what follows.
    pub until: Time,
    /// Gives exactly `bytes`, or an error.
    pub text: BoxStream<'static, Result<String, Fault>>,
}

fn joined(entries: Vec<LogEntry>) -> Option<LogEntry> {
    let &LogEntry { run, at, .. } = entries.last()?;
    Some(LogEntry { run, at, text: entries.into_iter().map(|entry| entry.text).collect() })
}

impl Coordinator {
    /// The run's log after a cursor, in chunks.
    pub async fn log(
        &self,
        id: RunId,
        after: Time,
        extent: LogExtent,
    ) -> Result<impl Stream<Item = Result<LogEntry, Fault>> + use<>, Fault> {
        self.run(id).await?;
        let follow = extent == LogExtent::UntilEnd && self.is_serving();
        Ok(stream::try_unfold((self.clone(), after), move |(coordinator, after)| async move {
            if follow {
                coordinator.wait_for_log(id, after).await?;
            }
            let chunk = joined(coordinator.log_page(id, after).await?);
            Ok(chunk.map(|chunk| {
                let after = chunk.at;
                (chunk, (coordinator, after))
            }))
        }))
    }

    /// Reads the log twice: now to count its bytes, and again as the text is taken.
    pub async fn log_backlog(&self, id: RunId, after: Time) -> Result<Backlog, Fault> {
        self.run(id).await?;
        let (mut entries, mut bytes, mut until) = (0, 0, after);
        while entries < BACKLOG_ENTRIES && bytes < BACKLOG_BYTES {
            let page = self.log_page(id, until).await?;
            let Some(last) = page.last() else { break };
            until = last.at;
            entries += page.len();
            bytes += page.iter().map(|entry| entry.text.len()).sum::<usize>();
        }
        let start = (self.clone(), after);
        let text = stream::try_unfold(start, move |(coordinator, after)| async move {
            if after == until {
                return Ok(None);
            }
            let mut page = coordinator.log_page(id, after).await?;
            page.retain(|entry| entry.at <= until);
            let pruned = || Fault::unavailable("the run was pruned while its log was being read");
            let chunk = joined(page).ok_or_else(pruned)?;
            Ok(Some((chunk.text, (coordinator, chunk.at))))
        });
        Ok(Backlog { bytes, until, text: text.boxed() })
    }

    async fn log_page(&self, id: RunId, after: Time) -> Result<Vec<LogEntry>, Fault> {
        self.history.log(id, after, PAGE_ENTRIES, PAGE_BYTES).await.map_err(store_fault)
    }

    /// Returns once the log goes on past the cursor, or the run has ended.
    async fn wait_for_log(&self, id: RunId, after: Time) -> Result<(), Fault> {
        let has_news = |state: &mut State, _| {
            let is_quiet = state.runs().unfinished(id).is_ok_and(|run| run.logged_at <= after);
            Ok((!is_quiet).then_some(()))
        };
        let hour = Duration::from_hours(1);
        while self.hold(Topic::Log(id), self.now() + hour, has_news).await?.is_none() {}
        Ok(())
    }
}
