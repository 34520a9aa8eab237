//! `umbel campaign pause`, `resume`, `cancel`, `retry` and `forget`.

use std::path::PathBuf;

use umbel_server::config::Isolation;
use umbel_wire::umbel::{Campaign, CampaignAction, SteerCampaignRequest};

use super::{locate::Located, results};
use crate::{
    client::{Target, answer},
    exit::Status,
    job_server::JobServer,
    output::Output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The campaign's file or name
    campaign: PathBuf,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct RetryArgs {
    #[command(flatten)]
    pub args: Args,
    /// Do these runs again instead, even if they completed
    pub numbers: Vec<u32>,
}

async fn call(target: &Target, request: SteerCampaignRequest) -> anyhow::Result<Campaign> {
    answer(target.connect().await?.api.steer_campaign(request).await)
}

impl Args {
    pub async fn steer(self, action: CampaignAction, numbers: Vec<u32>) -> anyhow::Result<Status> {
        let Located { name, target, has_own_dir } =
            Located::by_file_or_name(&self.campaign, &self.target)?;
        let request = SteerCampaignRequest { name, action: action.into(), numbers };
        let campaign = match call(&target, request.clone()).await {
            // Between two jobs, a server is started for just this.
            Err(error) if has_own_dir && Status::of(&error) == Status::Unreachable => {
                let server = JobServer::start(&target.dir, &[], Default::default(), |config| {
                    config.prefer_plaintext();
                    config.apps.isolation = Isolation::Process;
                });
                let server = server.await?;
                let campaign = call(&target, request).await;
                server.shut_down(&format!("`umbel campaign {action}` ended")).await;
                campaign
            }
            other => other,
        }?;
        let words = |campaign: &Campaign| match action {
            CampaignAction::Forget => {
                format!("campaign {} is forgotten; its runs stay", campaign.name)
            }
            _ => results::verdict(campaign),
        };
        self.output.print(&campaign, words).map(|()| Status::Completed)
    }
}
