//! `umbel campaign pause`, `resume`, `cancel`, `retry` and `forget`.

use std::path::PathBuf;

use umbel_wire::umbel::{Campaign, SteerCampaignRequest};

use super::{Located, results};
use crate::{
    client::{Target, answer},
    exit::Status,
    output::Output,
    site::Site,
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
    pub async fn steer(self, action: &str, numbers: Vec<u32>) -> anyhow::Result<Status> {
        let Located { name, target, has_own_dir } =
            Located::by_file_or_name(&self.campaign, &self.target)?;
        let request = SteerCampaignRequest { name, action: action.to_owned(), numbers };
        let campaign = match call(&target, request.clone()).await {
            // Between two jobs, a server is started for just this.
            Err(error) if has_own_dir && Status::of(&error) == Status::Unreachable => {
                let words = ["--insecure", "--isolation", "process"].map(Into::into);
                let site = Site::start(&target.dir, &words).await?;
                let campaign = call(&target, request).await;
                site.shut_down(&format!("`umbel campaign {action}` ended")).await;
                campaign
            }
            other => other,
        }?;
        let words = |campaign: &Campaign| match action {
            "forget" => format!("campaign {} is forgotten; its runs stay", campaign.name),
            _ => results::verdict(campaign),
        };
        self.output.print(&campaign, words).map(|()| Status::Completed)
    }
}
