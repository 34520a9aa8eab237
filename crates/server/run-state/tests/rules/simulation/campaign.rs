//! The owner of a campaign, who submits and steers it, and what must hold of the campaign's queue.

use std::num::NonZeroU32;

use umbel_run_state::*;

use super::{network::Network, server::Server, store::Store};
use crate::samples::*;

const ID: CampaignId = CampaignId(5);

pub struct Owner {
    plan: Plan,
    on_change: ChangedApp,
    /// Each server is a job's, whose script submits the campaign.
    is_hosted: bool,
    /// Whether it has been cancelled, retried or changed, or its job has ended.
    was_steered: bool,
}

impl Owner {
    /// With `limit`, no attempt waits for ever.
    pub fn new(limit: Option<Timeout>, net: &mut Network) -> Self {
        let policy = Policy {
            retries: net.below(3) as u8,
            concurrency: NonZeroU32::new(1 + net.below(2) as u32).unwrap(),
            require_all_nodes: net.chance(0.6),
            run_timeout: limit,
            ..Policy::default()
        };
        let mut plan = plan(&[1, 2], policy);
        plan.placement.wait = limit.map(|_| Timeout(Some(secs(60))));
        let on_change = if net.chance(0.5) { ChangedApp::Redo } else { ChangedApp::Mix };
        Self { plan, on_change, is_hosted: net.chance(0.3), was_steered: false }
    }

    pub fn status(state: &State) -> Option<CampaignStatus> {
        state.campaigns().iter().next().map(|campaign| campaign.status)
    }

    pub fn submit(&mut self, state: &mut State, now: Time) {
        if self.is_hosted {
            state.host(Hosting::Ready { ends_at: None });
        }
        self.was_steered |= Self::status(state).is_some();
        state.plan_campaign(ID, self.plan.clone(), self.on_change, now).unwrap();
    }

    pub fn meddle(&mut self, state: &mut State, net: &mut Network) {
        let command = match net.below(10) {
            0 => CampaignCommand::Pause,
            1 => CampaignCommand::Resume,
            2 => CampaignCommand::Cancel,
            3 => CampaignCommand::Retry(Vec::new()),
            4 => CampaignCommand::Retry(vec![1 + net.below(3) as u32]),
            5 => {
                self.plan.configs[net.below(2)] = config(&[("seed", 1 + net.below(3) as i64)]);
                return self.submit(state, net.now);
            }
            6..9 => {
                self.plan.app.fab = FabHash(bytes(net.below(3) as u64));
                self.plan.fingerprint = Fingerprint::of_app(self.plan.app.fab);
                return self.submit(state, net.now);
            }
            _ => return self.submit(state, net.now),
        };
        self.was_steered |= !matches!(command, CampaignCommand::Pause);
        Self::steer(state, command, net.now);
    }

    pub fn steer(state: &mut State, command: CampaignCommand, now: Time) {
        if Self::status(state).is_some() {
            _ = state.steer_campaign(ID, command, now);
        }
    }

    /// To be called after a tick.
    pub fn check(&self, Server { state, store, .. }: &Server) {
        let Some(campaign) = state.campaigns().iter().next() else { return };
        let points: Vec<_> = state.campaigns().points(ID).collect();
        let with = |status| points.iter().filter(move |point| point.status == status);
        let running: Vec<_> =
            with(PointStatus::Running).map(|point| point.attempts.last()).collect();
        for run in state.runs().iter().filter(|run| run.options.campaign.is_some()) {
            assert!(
                run.outcome().is_some() || running.contains(&Some(&run.id)),
                "an orphan: {run:?}"
            );
        }
        let room = campaign.policy.concurrency.get() as usize;
        let has_work = with(PointStatus::Queued).any(|point| point.listed);
        let is_whole =
            points.iter().all(|point| !point.listed || point.status == PointStatus::Completed);
        let is_right = match campaign.status {
            CampaignStatus::Running if has_work => running.len() == room,
            CampaignStatus::Running => (1..=room).contains(&running.len()),
            CampaignStatus::Paused | CampaignStatus::Suspended => has_work || !running.is_empty(),
            CampaignStatus::Cancelled => running.is_empty() && has_work,
            CampaignStatus::Completed => running.is_empty() && is_whole,
            CampaignStatus::Failed => running.is_empty() && !has_work && !is_whole,
        };
        assert!(is_right, "the campaign is {} with {points:#?}", campaign.status);
        points.iter().for_each(|point| self.check_point(campaign, point, state, store));
    }

    fn check_point(
        &self,
        campaign: &CampaignRecord,
        point: &PointRecord,
        state: &State,
        store: &Store,
    ) {
        let record = |id: &RunId| state.runs().get(*id).unwrap_or_else(|| &store.runs[id]);
        let attempts: Vec<_> = point.attempts.iter().map(record).collect();
        let Some((last, earlier)) = attempts.split_last() else { return };
        let is_fault =
            |run: &&&RunRecord| matches!(run.blame, Some(Blame::Infrastructure | Blame::Placement));
        let (faults, retries) =
            (attempts.iter().filter(is_fault).count(), campaign.policy.retries.into());
        let is_right = match (point.status, last.outcome(), last.blame) {
            (PointStatus::Completed, outcome, _) => {
                let is_current = last.app == campaign.app;
                outcome == Some(Outcome::Completed)
                    && campaign.config_of(point) == campaign.resolve(&last.config)
                    && point.fab == Some(last.app.fab)
                    && (is_current || !point.listed || self.on_change == ChangedApp::Mix)
            }
            (PointStatus::Failed, _, blame) => {
                blame == Some(Blame::App)
                    || blame == Some(Blame::Infrastructure) && faults > retries
            }
            (PointStatus::Stopped, outcome, _) => outcome == Some(Outcome::Stopped),
            (PointStatus::Queued | PointStatus::Running, ..) => true,
            // These campaigns have no search.
            (PointStatus::Paused | PointStatus::Pruned, ..) => false,
        };
        assert!(is_right, "{point:#?} after {last:#?}");
        if !self.was_steered {
            let is_spared =
                |run: &&RunRecord| is_fault(&run) || run.blame == Some(Blame::Interruption);
            assert!(earlier.iter().all(is_spared), "tried again in vain: {point:#?}");
            assert!(
                earlier.iter().filter(is_fault).count() <= retries,
                "too many retries: {point:#?}"
            );
            assert_eq!(
                last.options.attempt.as_ref().unwrap().lineage,
                attempts[0].id,
                "work was lost"
            );
        }
    }
}
