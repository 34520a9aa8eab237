//! `umbel campaign pause`, `resume`, `cancel`, `retry` and `forget`.

use std::path::PathBuf;

use umbel_client::{Status, Target, campaign::Located};
use umbel_wire::umbel::{Campaign, CampaignAction};

use super::results;
use crate::{commands::serve::flags::Flags, output::Output};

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

impl Args {
    pub async fn steer(self, action: CampaignAction, numbers: Vec<u32>) -> anyhow::Result<Status> {
        let located = Located::by_file_or_name(&self.campaign, &self.target)?;
        let campaign = located.steer(action, numbers, || Flags::for_job(&[])).await?;
        let words = |campaign: &Campaign| match action {
            CampaignAction::Forget => {
                format!("campaign {} is forgotten; its runs stay", campaign.name)
            }
            _ => results::verdict(campaign),
        };
        self.output.print(&campaign, words).map(|()| Status::Completed)
    }
}
