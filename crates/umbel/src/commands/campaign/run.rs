//! `umbel campaign run`.

use std::{path::PathBuf, time::Duration};

use umbel_campaign::{CampaignFile, hosts::Job};
use umbel_host::signals;
use umbel_run_state::{ChangedApp, HumanDuration, RunConfig};
use umbel_wire::umbel::{Campaign, SubmitCampaignRequest};

use super::{
    hosted::HostFlags,
    locate::{Located, read_file, usage},
    progress::Progress,
    request::{
        Prepared, {self},
    },
    results,
};
use crate::{
    client::{Target, answer},
    commands::follow::WaitLimits,
    exit::Status,
    sheet::SheetOutput,
};

#[derive(clap::Args)]
pub struct Args {
    /// The campaign file
    file: PathBuf,
    /// Replace a key wherever the file has it; several values, as in lr=0.1,0.01 or
    /// 'seed=range(1,6)', sweep it
    #[arg(value_name = "KEY=VALUES")]
    overrides: Vec<String>,
    /// Make every check of the real command, list the runs, say how long they may take, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Take no checkpoints, as with `resume = false` under [policy]
    #[arg(long)]
    no_resume: bool,
    /// Hand the campaign to the server, and do not wait for it
    #[arg(long, conflicts_with = "hosted")]
    detach: bool,
    /// If the app or its setup has changed since the campaign began: refuse, keep the old one, mix in the new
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

fn work_ahead(&Campaign { total, queued, seconds_left, .. }: &Campaign) -> String {
    let time = seconds_left.map(|all| HumanDuration(Duration::from_secs(all.ceil() as u64)));
    match (queued, time) {
        (0, _) => ", which have all ended".to_owned(),
        (_, Some(time)) => format!(", of which {queued} are left and would take about {time}"),
        (_, None) if queued < total => format!(", of which {queued} are left"),
        (_, None) => String::new(),
    }
}

fn changed_app(word: &str) -> Result<ChangedApp, &'static str> {
    word.parse().map_err(|_| "give refuse, keep, mix or redo")
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let mut file = read_file(&args.file)?;
    args.overrides.iter().try_for_each(|text| file.sweep.apply(text)).map_err(usage)?;
    file.policy.resume &= !args.no_resume;
    // These mistakes are told before the build, which takes a while.
    file.sweep.configs().map_err(usage)?;
    args.host.settle_simulation(&mut file)?;
    if args.dry_run {
        return args.dry_run(file).await.map(|()| Status::Completed);
    }

    let (campaign, status) = match args.host.job(&file).await? {
        Some(job) => args.run_hosted(job, file).await?,
        None => args.run_on_server(file).await?,
    };
    results::print(&campaign, &[], args.output)?;
    if campaign.failed > 0 {
        eprintln!(
            "a failed run stays failed, even after a change to [policy], until `umbel campaign retry {}` queues it again",
            campaign.name
        );
    }
    eprintln!("{}", results::verdict(&campaign));
    Ok(status)
}

impl Args {
    async fn prepare(&self, file: CampaignFile, job: Option<&Job>) -> anyhow::Result<Prepared> {
        let home = self.home(&file.name)?;
        let mut prepared =
            request::prepare(file, self.changed_app, &self.target, home.as_ref()).await?;
        if self.host.is_asked_for() {
            self.host.complete(&mut prepared, job)?;
        }
        Ok(prepared)
    }

    /// The server or the state directory that would have the campaign, unless there is neither yet.
    fn home(&self, name: &str) -> anyhow::Result<Option<Target>> {
        let target = match self.host.is_asked_for() {
            true => self.own_dir(name),
            false => Located::by_name(name.to_owned(), &self.target).target,
        };
        let exists = target.server.is_some()
            || target.locate().is_ok()
            || target.stored_database()?.is_some();
        Ok(exists.then_some(target))
    }

    fn own_dir(&self, name: &str) -> Target {
        self.target.at(self.target.campaign_dirs().join(name))
    }

    /// Has the server, or the state that it left, refuse all that it would refuse otherwise.
    async fn dry_run(&self, file: CampaignFile) -> anyhow::Result<()> {
        let job = match self.host.lacks_allocation() {
            true => {
                eprintln!("outside an allocation, the job's nodes cannot be checked");
                None
            }
            false => self.host.job(&file).await?,
        };
        let (name, is_hosted) = (file.name.clone(), self.host.is_asked_for());
        let Prepared { request, manifest, configs, .. } = self.prepare(file, job.as_ref()).await?;
        let (mut has_server, mut forecast) = (false, None);
        if let Some(target) = self.home(&name)? {
            let mut session = target.connect_or_read().await?;
            has_server = session.stored.is_none();
            let checked = session
                .api
                .submit_campaign(SubmitCampaignRequest { dry_run: true, ..request })
                .await;
            session.close().await;
            forecast = Some(answer(checked)?);
        }
        match (is_hosted, has_server) {
            (true, true) => anyhow::bail!(
                "campaign {name} is running in another job, with its state in {}",
                self.own_dir(&name).dir.display()
            ),
            (false, false) => {
                eprintln!("no server is running; the campaign needs one, or --local N or --slurm")
            }
            (true, false) | (false, true) => {}
        }

        let defaults = umbel_coordinator::defaults_of(&manifest);
        let configs: Vec<RunConfig> = configs
            .into_iter()
            .map(|config| defaults.clone().into_iter().chain(config).collect())
            .collect();
        let ahead = forecast.as_ref().map(work_ahead).unwrap_or_default();
        eprintln!("campaign {name} has {} runs{ahead}; none was started", configs.len());
        self.output.print(&configs, || umbel_results::rows::plan(&configs))
    }

    async fn run_on_server(&self, file: CampaignFile) -> anyhow::Result<(Campaign, Status)> {
        let Located { name, target, has_own_dir } =
            Located::by_name(file.name.clone(), &self.target);
        // A missing server is told before the build, which takes a while.
        target.connect().await.map_err(|error| {
            let began = if has_own_dir { ", as this campaign did before" } else { "" };
            Status::of(&error).because(format!("{error}; --local N or --slurm starts one{began}"))
        })?;
        let request = self.prepare(file, None).await?.request;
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

    async fn run_hosted(&self, job: Job, file: CampaignFile) -> anyhow::Result<(Campaign, Status)> {
        // A signal during the build is acted on as soon as there is a campaign to suspend.
        let signalled = signals::termination_or_warning()?;
        let prepared = self.prepare(file, Some(&job)).await?;
        umbel_server::state_dir::storage::create_dir(&self.target.dir)?;
        self.host
            .run(job, &self.own_dir(&prepared.request.name), prepared, self.limits, signalled)
            .await
    }
}
