//! `umbel campaign`: many runs of one app, from one file.

mod hosted;
mod progress;
mod reading;
mod results;
mod run;
mod slurm;
mod steering;

use std::path::Path;

use umbel_campaign::{CampaignFile, Mistake};

use crate::{client::Target, exit::Status};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Do the runs of a campaign file, or carry on with them, and print the results
    Run(Box<run::Args>),
    /// Show how far a campaign is, or list the campaigns
    Status(reading::StatusArgs),
    /// Print a row for each run: its configuration, outcome and last metrics
    Results(reading::ResultsArgs),
    /// Write a campaign's page, with its table and curves, as one HTML file
    Report(reading::ReportArgs),
    /// Print the log of one of a campaign's runs
    Logs(reading::LogsArgs),
    /// Let the runs in progress finish, and start no others
    Pause(steering::Args),
    /// Carry on with a paused, suspended or cancelled campaign
    Resume(steering::Args),
    /// Stop the runs in progress, and start no others
    Cancel(steering::Args),
    /// Queue the runs that failed or were stopped again
    Retry(steering::RetryArgs),
    /// Drop a campaign that has ended, so that its name is free and its runs can be pruned
    Forget(steering::Args),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<Status> {
        match self {
            Self::Run(args) => run::run(*args).await,
            Self::Status(args) => reading::status(args).await,
            Self::Results(args) => reading::results(args).await,
            Self::Report(args) => reading::report(args).await,
            Self::Logs(args) => reading::logs(args).await,
            Self::Pause(args) => args.steer("pause", Vec::new()).await,
            Self::Resume(args) => args.steer("resume", Vec::new()).await,
            Self::Cancel(args) => args.steer("cancel", Vec::new()).await,
            Self::Retry(retry) => retry.args.steer("retry", retry.numbers).await,
            Self::Forget(args) => args.steer("forget", Vec::new()).await,
        }
    }
}

fn usage(mistake: Mistake) -> anyhow::Error {
    Status::Usage.because(mistake)
}

fn read_file(path: &Path) -> anyhow::Result<CampaignFile> {
    let file = CampaignFile::read(path).map_err(usage)?;
    umbel_messages::check_name("campaign", &file.name)
        .map_err(|fault| usage(file.name_origin.mistake(fault)))?;
    Ok(file)
}

/// A campaign, and the server that has it.
pub struct Located {
    pub name: String,
    pub target: Target,
    has_own_dir: bool,
}

impl Located {
    fn by_name(name: String, target: &Target) -> Self {
        let own = target.campaign_dirs().join(&name);
        let has_own_dir = target.server.is_none() && own.is_dir();
        let mut target = target.clone();
        if has_own_dir {
            let own = target.at(own);
            target = Target { token_file: target.token_file.or(own.token_file.clone()), ..own };
        }
        Self { name, target, has_own_dir }
    }

    pub fn by_file_or_name(campaign: &Path, target: &Target) -> anyhow::Result<Self> {
        let is_file = campaign.is_file() || campaign.extension().is_some_and(|end| end == "toml");
        let name = campaign.to_str().filter(|name| umbel_messages::check_name("", name).is_ok());
        Ok(match name {
            Some(name) if !is_file => Self::by_name(name.to_owned(), target),
            _ => Self::by_name(read_file(campaign)?.name, target),
        })
    }
}
