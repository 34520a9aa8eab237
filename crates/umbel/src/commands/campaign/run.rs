//! `umbel campaign run`.

use std::{collections::HashSet, path::PathBuf};

use bytes::Bytes;
use umbel_campaign::{CampaignFile, hosts::Job};
use umbel_host::signals;
use umbel_messages::ToProto;
use umbel_run_state::{ChangedApp, Placement, RunConfig};
use umbel_wire::{
    flower::fab::Manifest,
    umbel::{Campaign, SubmitCampaignRequest},
};

use super::{
    hosted::HostFlags,
    locate::{Located, read_file, usage},
    progress::Progress,
    results,
};
use crate::{
    client::{Target, answer},
    commands::{build, follow::WaitLimits},
    exit::Status,
    sheet::SheetOutput,
};

#[derive(clap::Args)]
pub struct Args {
    /// The campaign file
    file: PathBuf,
    /// Replace a key wherever the file has it; several values, as in lr=0.1,0.01, sweep it
    #[arg(value_name = "KEY=VALUES")]
    overrides: Vec<String>,
    /// Check the file against the app, list its runs, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Hand the campaign to the server, and do not wait for it
    #[arg(long, conflicts_with = "hosted")]
    detach: bool,
    /// If the app has changed since the campaign began: refuse, keep the old one, mix in the new
    /// one for the runs that are left, or redo every run
    #[arg(long, value_name = "refuse|keep|mix|redo", default_value = "refuse", value_parser = changed_app)]
    changed_app: ChangedApp,
    #[command(flatten)]
    limits: WaitLimits,
    #[command(flatten)]
    output: SheetOutput,
    #[command(flatten)]
    host: HostFlags,
    #[command(flatten)]
    target: Target,
}

fn changed_app(word: &str) -> Result<ChangedApp, &'static str> {
    word.parse().map_err(|_| "give refuse, keep, mix or redo")
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let mut file = read_file(&args.file)?;
    args.overrides.iter().try_for_each(|text| file.sweep.apply(text)).map_err(usage)?;
    let configs = file.sweep.configs().map_err(usage)?;
    if args.dry_run {
        args.build(&file).await?;
        eprintln!("campaign {} has {} runs; none was started", file.name, configs.len());
        return args
            .output
            .print(&configs, || umbel_campaign::results::plan(&configs))
            .map(|()| Status::Completed);
    }

    let (campaign, status) = match args.host.job(file.execution.simulation.as_mut()).await? {
        Some(job) => args.run_hosted(job, &file, &configs).await?,
        None => args.run_on_server(&file, &configs).await?,
    };
    results::print(&campaign, args.output)?;
    eprintln!("{}", results::verdict(&campaign));
    Ok(status)
}

impl Args {
    /// The FAB, and the placement together with the app's own.
    async fn build(&self, file: &CampaignFile) -> anyhow::Result<(Bytes, Placement)> {
        let at_app = |error: &dyn std::fmt::Display| usage(file.app_origin.mistake(error));
        let fab = build::fab(&file.app, &self.target.dir).await.map_err(|error| {
            if Status::of(&error) == Status::Usage { at_app(&error) } else { error }
        })?;
        let manifest = Manifest::read(&fab).map_err(|error| at_app(&error))?;
        file.sweep.check(&manifest).map_err(usage)?;
        let placement = umbel_coordinator::place(file.placement.clone(), &manifest);
        Ok((fab, placement.map_err(|error| at_app(&error))?))
    }

    fn request(
        &self,
        file: &CampaignFile,
        configs: &[RunConfig],
        (fab, placement): (Bytes, Placement),
    ) -> anyhow::Result<SubmitCampaignRequest> {
        let Located { target, .. } = Located::by_name(file.name.clone(), &self.target);
        let written =
            umbel_server::launcher::written_by_runs(&target.dir, &file.app.canonicalize()?);
        let written: HashSet<_> = written.iter().filter_map(|name| name.to_str()).collect();
        let mut written_by_runs = umbel_wire::flower::fab::file_names(&fab)?;
        written_by_runs.retain(|name| written.contains(name.as_str()));
        Ok(SubmitCampaignRequest {
            written_by_runs,
            name: file.name.clone(),
            fab,
            configs: configs.iter().map(ToProto::to_proto).collect(),
            placement: Some(placement.to_proto()),
            policy: Some(file.policy.to_proto()),
            execution: Some(file.execution.to_proto()),
            changed_app: self.changed_app.to_proto(),
        })
    }

    async fn run_on_server(
        &self,
        file: &CampaignFile,
        configs: &[RunConfig],
    ) -> anyhow::Result<(Campaign, Status)> {
        let Located { name, target, has_own_dir } =
            Located::by_name(file.name.clone(), &self.target);
        // A missing server is told before the build, which takes a while.
        target.connect().await.map_err(|error| {
            let began = if has_own_dir { ", as this campaign did before" } else { "" };
            Status::of(&error).because(format!("{error}; --local N or --slurm starts one{began}"))
        })?;
        let request = self.request(file, configs, self.build(file).await?)?;
        let termination = signals::termination()?;
        let campaign = answer(target.connect().await?.api.submit_campaign(request).await)?;
        if self.detach {
            return Ok((campaign, Status::Completed));
        }
        let progress = Progress::new(&campaign);
        let status = tokio::select! {
            status = progress.follow(&target, self.limits) => status?,
            signal = termination => return Err(Status::Stopped.because(format!(
                "stopped by {signal}; the campaign goes on in the server until `umbel campaign cancel {name}`"
            ))),
        };
        drop(progress);
        Ok((results::fetch(&target, &name).await?, status))
    }

    async fn run_hosted(
        &self,
        job: Job,
        file: &CampaignFile,
        configs: &[RunConfig],
    ) -> anyhow::Result<(Campaign, Status)> {
        // A signal during the build is acted on as soon as there is a campaign to suspend.
        let signalled = signals::termination_or_warning()?;
        let (fab, placement) = self.build(file).await?;
        let request = self.request(file, configs, (fab, job.fit(placement)?))?;
        umbel_server::state_dir::storage::create_dir(&self.target.dir)?;
        let dir = self.target.campaign_dirs().join(&file.name);
        self.host.run(job, &self.target.at(dir), request, self.limits, signalled).await
    }
}
