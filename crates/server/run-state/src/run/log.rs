//! A run's log: what its ServerApp prints, and lines of Umbel's own.
//!
//! Text is accepted after the run's end too, since a ServerApp's last lines follow its result.

use std::ops::Range;

use super::Runs;
use crate::{LogEntry, RunId, Time, Topic, context::Context};

/// Past this, a run gets no further warnings.
const MOST_WARNING_BYTES: usize = 12_000;
/// A reader takes whole entries into memory, so a longer text becomes several.
const MOST_ENTRY_BYTES: usize = 256 << 10;

impl Runs {
    /// Adds text that the ServerApp pushed. A launched ServerApp's pushes are ignored, because the
    /// same text is in its output file.
    pub(crate) fn append_pushed(&mut self, id: RunId, text: String, cx: &mut Context, now: Time) {
        if self.get(id).is_some_and(|run| run.output_offset.is_none()) {
            self.append_within_limit(id, text, cx, now);
        }
    }

    /// Adds the text at `bytes` of a launched ServerApp's output file. A repeat adds nothing.
    pub(crate) fn append_output(
        &mut self,
        id: RunId,
        bytes: Range<u64>,
        text: String,
        cx: &mut Context,
        now: Time,
    ) {
        if self.get(id).is_some_and(|run| run.output_offset == Some(bytes.start)) {
            self.edit(id).output_offset = Some(bytes.end);
            self.append_within_limit(id, text, cx, now);
        }
    }

    fn append_within_limit(&mut self, id: RunId, mut text: String, cx: &mut Context, now: Time) {
        let limit = cx.settings.limits.log_bytes;
        let Some(room) = limit.checked_sub(self.runs[&id].record.log_bytes) else { return };
        if text.is_empty() {
            return;
        }
        self.runs.edit(id).record.log_bytes += text.len() as u64;
        if text.len() as u64 <= room {
            return self.append(id, &text, cx, now);
        }
        // A refusal would only kill the app's log thread.
        text.truncate(text.floor_char_boundary(room as usize));
        if !text.is_empty() {
            self.append(id, &format!("{}\n", text.trim_end_matches('\n')), cx, now);
        }
        let notice = format!(
            "the log has reached its limit of {limit} bytes (--max-log-bytes); the app's further output is dropped"
        );
        self.tell(id, &notice, cx, now);
    }

    /// Writes a line of Umbel's own.
    pub(crate) fn tell(&mut self, id: RunId, text: &str, cx: &mut Context, now: Time) {
        self.append(id, &format!("umbel: {text}\n"), cx, now);
    }

    /// Like [`Self::tell`], and keeps the text to show beside the run's result. Returns whether the
    /// warning is new.
    pub(crate) fn warn(&mut self, id: RunId, text: &str, cx: &mut Context, now: Time) -> bool {
        let has_room = |known: &String| known.len() < MOST_WARNING_BYTES && !known.contains(text);
        let is_new = self.get(id).is_some_and(|run| run.warning.as_ref().is_none_or(has_room));
        if is_new {
            let warning = &mut self.edit(id).warning;
            *warning =
                Some(warning.take().map_or(text.to_owned(), |known| format!("{known}; {text}")));
            self.tell(id, &format!("warning: {text}"), cx, now);
        }
        is_new
    }

    fn append(&mut self, run: RunId, text: &str, cx: &mut Context, now: Time) {
        let mut rest = text;
        while !rest.is_empty() {
            let (entry, later) = rest.split_at(rest.floor_char_boundary(MOST_ENTRY_BYTES));
            let record = self.edit(run);
            let at = now.max(Time(record.logged_at.0 + 1));
            record.logged_at = at;
            self.new_logs.push(LogEntry { run, at, text: entry.to_owned() });
            rest = later;
        }
        cx.wake(Topic::Log(run));
    }
}
