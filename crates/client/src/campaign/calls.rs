//! The calls about campaigns that work whether or not a server is running.

use umbel_server::config::Isolation;
use umbel_wire::umbel::{
    Campaign, CampaignAction, CampaignRequest, CampaignStatus, ListCampaignsRequest,
    SteerCampaignRequest, SubmitCampaignRequest,
};

use super::locate::Located;
use crate::{
    Status, Target, answer,
    job::{Job, JobServer, ServerSetup},
};

/// With each run's figures.
pub async fn fetch(target: &Target, name: &str) -> anyhow::Result<Campaign> {
    let request = CampaignRequest { name: name.to_owned(), after: 0, metrics: true };
    target.read(async |api| api.get_campaign(request).await).await
}

/// `None` while the campaign may go on by itself.
pub fn outcome(campaign: &Campaign) -> Option<Status> {
    match campaign.status() {
        CampaignStatus::Completed => Some(Status::Completed),
        CampaignStatus::Failed => Some(Status::Failed),
        CampaignStatus::Cancelled => Some(Status::Stopped),
        CampaignStatus::Suspended => Some(Status::TimedOut),
        CampaignStatus::Running | CampaignStatus::Paused | CampaignStatus::Unspecified => None,
    }
}

/// The campaigns of the server and of its folder's jobs, newest first.
pub async fn list(target: &Target) -> anyhow::Result<Vec<Campaign>> {
    let own = target.hosted_campaigns();
    let mut campaigns = Vec::new();
    for each in own.iter().chain([target]) {
        match each.read(async |api| api.list_campaigns(ListCampaignsRequest {}).await).await {
            Ok(list) => campaigns.extend(list.campaigns),
            Err(error) if own.is_empty() => return Err(error),
            // The folder above the campaigns need never have had a server.
            Err(error) if each.dir == target.dir && Status::of(&error) == Status::Unreachable => {}
            Err(error) => crate::warning!("{}: {error:#}", each.dir.display()),
        }
    }
    campaigns.sort_by(|a, b| b.created_at.cmp(&a.created_at));
    Ok(campaigns)
}

/// What a submission would lead to.
pub struct Forecast {
    pub campaign: Campaign,
    /// Otherwise the answer comes from the state that a server has left.
    pub has_server: bool,
}

/// Changes nothing, but refuses all that a real submission would.
pub async fn forecast(home: &Target, request: SubmitCampaignRequest) -> anyhow::Result<Forecast> {
    let request = SubmitCampaignRequest { dry_run: true, ..request };
    home.with_session(async |session| {
        let campaign = answer(session.api.submit_campaign(request).await)?;
        Ok(Forecast { campaign, has_server: session.stored.is_none() })
    })
    .await
}

impl Located {
    /// Without the runs' figures.
    pub async fn overview(&self) -> anyhow::Result<Campaign> {
        let request = CampaignRequest { name: self.name.clone(), ..CampaignRequest::default() };
        self.target.read(async |api| api.get_campaign(request).await).await
    }

    /// Between two jobs, a server is started from `setup` for just this call.
    pub async fn steer(
        &self,
        action: CampaignAction,
        numbers: Vec<u32>,
        setup: impl FnOnce() -> anyhow::Result<ServerSetup>,
    ) -> anyhow::Result<Campaign> {
        let Self { name, target } = self;
        let request = SteerCampaignRequest { name: name.clone(), action: action.into(), numbers };
        let call =
            async || answer(target.connect().await?.api.steer_campaign(request.clone()).await);
        match call().await {
            Err(error) if target.is_hosted && Status::of(&error) == Status::Unreachable => {
                let mut setup = setup()?;
                setup.config.apps.isolation = Isolation::Process;
                JobServer::live(&Job::without_nodes(None), target, setup, async |_| call().await)
                    .await
            }
            other => other,
        }
    }
}
