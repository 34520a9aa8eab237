//! `umbel campaign`: many runs of one app, from one file.

mod export;
pub mod figures;
mod host_flags;
mod metrics;
mod progress;
mod pull;
mod reading;
mod results;
mod run;
mod steering;
mod table;

use umbel_client::Status;
use umbel_wire::umbel::CampaignAction;

#[derive(clap::Subcommand)]
pub enum CampaignSubcommand {
    /// Do the runs of a campaign file, or carry on with them, and print the results
    Run(Box<run::Args>),
    /// Show how far a campaign is, or list the campaigns
    Status(reading::StatusArgs),
    /// Print a row for each run, or with --over the mean and deviation over seeds
    Results(table::Args),
    /// Print every round of every run, with its config
    Metrics(metrics::Args),
    /// Download the outputs of the completed runs, into folders named after their configs
    Pull(pull::Args),
    /// Write the completed runs to MLflow, TensorBoard or Weights & Biases
    Export(export::Args),
    /// Write a campaign's page, with its table and curves, as one HTML file
    Report(reading::ReportArgs),
    /// Print the log of one of a campaign's runs
    Logs(reading::CampaignLogsArgs),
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

impl CampaignSubcommand {
    pub async fn run(self) -> anyhow::Result<Status> {
        match self {
            Self::Run(args) => run::run(*args).await,
            Self::Status(args) => reading::status(args).await,
            Self::Results(args) => table::run(args).await,
            Self::Metrics(args) => metrics::run(args).await,
            Self::Pull(args) => pull::run(args).await,
            Self::Export(args) => export::run(args).await,
            Self::Report(args) => reading::report(args).await,
            Self::Logs(args) => reading::logs(args).await,
            Self::Pause(args) => args.steer(CampaignAction::Pause, Vec::new()).await,
            Self::Resume(args) => args.steer(CampaignAction::Resume, Vec::new()).await,
            Self::Cancel(args) => args.steer(CampaignAction::Cancel, Vec::new()).await,
            Self::Retry(retry) => retry.args.steer(CampaignAction::Retry, retry.numbers).await,
            Self::Forget(args) => args.steer(CampaignAction::Forget, Vec::new()).await,
        }
    }
}
