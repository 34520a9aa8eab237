//! A run's deadlines.

use std::time::Duration;

use super::{LiveRun, Runs};
use crate::{Claimant, ClockStep, HumanDuration, Phase, RunId, SiteWait, Time, context::Context};

/// How long a launched ServerApp gets to exit after it has reported a failure.
const EXIT_WAIT: Duration = Duration::from_secs(10);
/// How long `umbel executor` may be silent while it stores the results of a completed run.
const STORING_WAIT: Duration = Duration::from_mins(10);

impl Runs {
    /// Whether its ServerApp has reported success, and the executor that was to store its results
    /// seems to be gone.
    pub(crate) fn is_left_incomplete(&self, id: RunId, cx: &Context, now: Time) -> bool {
        let LiveRun { record, activity } = &self.runs[&id];
        matches!(record.phase, Phase::Completing { .. })
            && record.claimed_by(Claimant::Executor)
            && cx.uptime_since(activity.last_call.unwrap_or_default(), now) > STORING_WAIT
    }

    /// Says which deadline the run has missed, if any.
    pub(crate) fn overdue(&self, id: RunId, cx: &Context, now: Time) -> Option<String> {
        let LiveRun { record, activity } = &self.runs[&id];
        match &record.phase {
            Phase::Pending => {
                let limit = cx.exceeded(record.submitted_at, cx.settings.claim_timeout, now)?;
                // Time spent waiting for nodes is not the SuperExec's fault.
                cx.exceeded(activity.last_held_back, cx.settings.claim_timeout, now)?;
                Some(format!("no SuperExec claimed it within {limit}"))
            }
            Phase::Starting => {
                let limit =
                    cx.exceeded(record.claim.as_ref()?.at, cx.settings.start_timeout, now)?;
                Some(format!("its ServerApp did not call in within {limit} of being started"))
            }
            Phase::Running => match activity.last_call {
                Some(last_call) => {
                    let limit = cx.exceeded(last_call, cx.settings.app_timeout, now)?;
                    Some(format!(
                        "its ServerApp has not called for {limit}: it died, froze or was cut off"
                    ))
                }
                None => {
                    let limit = cx.settings.app_timeout.map(|t| t.max(cx.settings.restart_grace));
                    let is_outside = record.claimed_by(Claimant::Executor);
                    let short = cx.outage.short_wait(&cx.settings).filter(|_| is_outside);
                    short
                        .and_then(|(since, wait)| cx.exceeded(since, Some(wait), now))
                        .or_else(|| cx.exceeded(cx.started_at, limit, now))?;
                    let limit = HumanDuration(now.since(cx.started_at));
                    let silence = format!(
                        "its ServerApp has not called in the {limit} since the server restarted"
                    );
                    Some(match is_outside {
                        true => format!("result lost: {silence}; it may have ended meanwhile"),
                        false => silence,
                    })
                }
            },
            Phase::Failing { details, at } => {
                cx.exceeded(*at, Some(EXIT_WAIT), now).map(|_| details.clone())
            }
            Phase::Completing { .. } | Phase::Finished { .. } => None,
        }
    }

    pub(crate) fn follow_clock(&mut self, step: ClockStep) {
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            let LiveRun { record, activity: app } = self.runs.edit(id);
            if let Phase::Failing { at, .. } | Phase::Finished { at, .. } = &mut record.phase {
                step.apply([at]);
            }
            if let Some(SiteWait::EndedAt(at)) = &mut record.site_wait {
                step.apply([at]);
            }
            step.apply(record.claim.iter_mut().map(|claim| &mut claim.at));
            step.apply([&mut record.submitted_at].into_iter().chain(&mut record.started_at));
            step.apply([&mut app.last_progress, &mut app.last_held_back, &mut app.report_at]);
            step.apply([&mut app.last_call, &mut app.last_poll].into_iter().flatten());
            step.apply(app.last_listing.iter_mut().map(|(at, _)| at));
        }
    }
}
