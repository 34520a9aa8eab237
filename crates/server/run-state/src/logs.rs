//! What a ServerApp prints becomes its run's log.
//!
//! Text is accepted after the run's end too, since a ServerApp's last lines follow its result.

use std::ops::Range;

use crate::{PointStatus, RunId, State, Time};

impl State {
    /// Text that the ServerApp pushed. That of a launched one is in its output file already.
    pub fn append_log(&mut self, id: RunId, text: String, now: Time) {
        if self.pushes_log(id) {
            self.log_within_limit(id, text, now);
        }
    }

    /// The ServerApp pushed more at once than the server takes.
    pub fn note_dropped_log(&mut self, id: RunId, limit: usize, now: Time) {
        if self.pushes_log(id) {
            let notice =
                format!("the app sent over {limit} bytes of output at once, which were dropped");
            self.log_within_limit(id, format!("umbel: {notice}\n"), now);
        }
    }

    fn pushes_log(&self, id: RunId) -> bool {
        self.run(id).is_some_and(|run| run.output_offset.is_none())
    }

    /// The text at `bytes` of a launched ServerApp's output file. A repeat adds nothing.
    pub fn append_output(&mut self, id: RunId, bytes: Range<u64>, text: String, now: Time) {
        if self.run(id).is_some_and(|run| run.output_offset == Some(bytes.start)) {
            self.runs.edit(id).record.output_offset = Some(bytes.end);
            self.log_within_limit(id, text, now);
        }
    }

    /// Where to read on in a launched ServerApp's output file, while its log takes more.
    pub fn output_wanted_from(&self, id: RunId) -> Option<u64> {
        self.run(id).filter(|run| run.log_bytes <= self.settings.limits.log_bytes)?.output_offset
    }

    fn log_within_limit(&mut self, id: RunId, mut text: String, now: Time) {
        let limit = self.settings.limits.log_bytes;
        let Some(room) = limit.checked_sub(self.runs[&id].record.log_bytes) else { return };
        if text.is_empty() {
            return;
        }
        self.runs.edit(id).record.log_bytes += text.len() as u64;
        if text.len() as u64 <= room {
            return self.log(id, text, now);
        }
        // A refusal would only kill the app's log thread.
        text.truncate(text.floor_char_boundary(room as usize));
        if !text.is_empty() {
            self.log(id, format!("{}\n", text.trim_end_matches('\n')), now);
        }
        let notice = format!(
            "the log has reached its limit of {limit} bytes (--max-log-bytes); the app's further output is dropped"
        );
        self.tell(id, &notice, now);
    }

    /// Writes a line of Umbel's own into the log of a run that is still in memory.
    pub fn remark(&mut self, id: RunId, text: &str, now: Time) {
        if self.run(id).is_some() {
            self.tell(id, text, now);
        }
    }

    /// Like [`Self::remark`], and shows the text beside the run's result, in its campaign too.
    pub fn warn(&mut self, id: RunId, text: &str, now: Time) {
        let Some(run) = self.run(id).filter(|run| run.warning.as_deref() != Some(text)) else {
            return;
        };
        let campaign = run.terms.campaign.as_ref().and_then(|name| self.campaign(name).ok());
        let judged = campaign.and_then(|campaign| {
            let mut points = self.points(campaign.id);
            let point = points.find(|point| point.attempts.last() == Some(&id))?;
            (point.status == PointStatus::Completed).then_some((campaign.id, point.number))
        });
        self.runs.edit(id).record.warning = Some(text.to_owned());
        self.tell(id, &format!("warning: {text}"), now);
        if let Some(key) = judged {
            self.edit_point(key, now).reason = self.runs[&id].record.caveats();
        }
    }
}
