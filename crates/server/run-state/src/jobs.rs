//! A server inside a batch job, whose nodes and ServerApps end when the job does.

use crate::{Blame, CampaignStatus, State, Time};

/// This server was started for a campaign, together with its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosting {
    /// The nodes are starting.
    Gathering,
    /// `ends_at` is when the job will be ended.
    Ready { ends_at: Option<Time> },
}

impl State {
    /// Ends what an earlier job left unfinished. The script that submitted those runs is gone, and
    /// will submit them again.
    pub fn begin_serving(&mut self, now: Time) {
        self.stop_hosting("its job ended", now);
        let left: Vec<_> = (self.runs())
            .filter(|run| run.job != self.settings.job)
            .filter_map(|run| Some((run.id, run.job.clone()?)))
            .collect();
        for (run, job) in left {
            self.blame(run, Blame::Interruption, format!("interrupted: {job} ended"), now);
        }
    }

    pub fn host(&mut self, hosting: Hosting) {
        self.hosting = Some(hosting);
    }

    /// The runs in progress are done again in the next job, and that costs them no retry.
    pub fn stop_hosting(&mut self, cause: &str, now: Time) {
        self.hosting = None;
        let hosted = self.campaigns().filter(|campaign| campaign.hosted);
        for (id, status) in hosted.map(|c| (c.id, c.status)).collect::<Vec<_>>() {
            self.withdraw_attempts(id, now, |state, run| {
                state.blame(run, Blame::Interruption, format!("interrupted: {cause}"), now);
            });
            if status == CampaignStatus::Running {
                self.suspend(id, cause, now);
            }
        }
    }
}
