//! `umbel campaign run`.

use std::{path::PathBuf, time::Duration};

use umbel_campaign::CampaignFile;
use umbel_client::{
    Status, Target, answer,
    campaign::{self, Located, Prepared, read_file},
    follow::WaitLimits,
    job::{CampaignJob, Job},
    usage,
};
use umbel_host::signals;
use umbel_run_state::{ChangedApp, HumanDuration, RunConfig};
use umbel_wire::umbel::Campaign;

use super::{host_flags::HostFlags, progress::Screen, results};
use crate::sheet::SheetOutput;

#[derive(clap::Args)]
pub struct Args {
    /// The campaign file
    file: PathBuf,
    /// Replace a key wherever the file has it; several values, as in lr=0.1,0.01 or
    /// 'seed=range(1,6)', sweep it
    #[arg(value_name = "KEY=VALUES")]
    overrides: Vec<String>,
    /// For the Python package: a JSON file with further configs.
    #[arg(long, hide = true)]
    further: Option<PathBuf>,
    /// For the Python package: the file stands for a dict, and its paths are from this folder.
    #[arg(long, hide = true)]
    paths_from: Option<PathBuf>,
    /// Make every check of the real command, list the runs, say how long they may take, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Take no checkpoints, as with `resume = false` under [policy]
    #[arg(long)]
    no_resume: bool,
    /// Sign the app with this SSH key, for sites that list it among their signers. Give the public
    /// key if the private one is in an agent
    #[arg(long, value_name = "KEY")]
    sign: Option<PathBuf>,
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
    if let Some(further) = &args.further {
        file.sweep.add_trials(&std::fs::read(further)?).map_err(usage)?;
    }
    if let Some(folder) = &args.paths_from {
        file.app = folder.join(file.app.strip_prefix(&file.folder).unwrap_or(&file.app));
        file.folder.clone_from(folder);
    }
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
    async fn prepare(&self, file: CampaignFile, home: &Target) -> anyhow::Result<Prepared> {
        campaign::prepare(file, self.changed_app, self.sign.as_deref(), &self.target.dir, home)
            .await
    }

    /// The server or the state directory that would have the campaign.
    fn home(&self, name: &str) -> Target {
        match self.host.is_asked_for() {
            true => self.target.at(self.target.campaign_dirs().join(name)),
            false => Located::by_name(name.to_owned(), &self.target).target,
        }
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
        let home = self.home(&name);
        let mut prepared = self.prepare(file, &home).await?;
        if is_hosted {
            self.host.options()?.complete(&mut prepared, job.as_ref())?;
        }
        let Prepared { request, manifest, configs, .. } = prepared;
        let forecast = match home.has_state() {
            true => Some(campaign::forecast(&home, request).await?),
            false => None,
        };
        match (is_hosted, forecast.as_ref().is_some_and(|forecast| forecast.has_server)) {
            (true, true) => anyhow::bail!(
                "campaign {name} is running in another job, with its state in {}",
                home.dir.display()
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
        let ahead = forecast.map(|forecast| work_ahead(&forecast.campaign)).unwrap_or_default();
        eprintln!("campaign {name} has {} runs{ahead}; none was started", configs.len());
        self.output.print(&configs, || umbel_results::rows::plan(&configs))
    }

    async fn run_on_server(&self, file: CampaignFile) -> anyhow::Result<(Campaign, Status)> {
        let (target, name) = (self.home(&file.name), file.name.clone());
        // A missing server is told before the build, which takes a while.
        target.connect().await.map_err(|error| {
            let began = if target.is_hosted { ", as this campaign did before" } else { "" };
            Status::of(&error).because(format!("{error}; --local N or --slurm starts one{began}"))
        })?;
        let request = self.prepare(file, &target).await?.request;
        let termination = signals::termination()?;
        let campaign = answer(target.connect().await?.api.submit_campaign(request).await)?;
        if self.detach {
            return Ok((campaign, Status::Completed));
        }
        let screen = Screen::default();
        let status = tokio::select! {
            status = screen.follow(&campaign, &target, self.limits) => status?,
            signal = termination => return Err(Status::Stopped.because(format!(
                "stopped by {signal}; the campaign goes on in the server until `umbel campaign cancel {name}`"
            ))),
        };
        Ok((campaign::fetch(&target, &name).await?, status))
    }

    async fn run_hosted(&self, job: Job, file: CampaignFile) -> anyhow::Result<(Campaign, Status)> {
        // A signal during the build is acted on as soon as there is a campaign to suspend.
        let signalled = signals::termination_or_warning()?;
        let (target, options) = (&self.home(&file.name), self.host.options()?);
        let (mut prepared, screen) = (self.prepare(file, target).await?, Screen::default());
        options.complete(&mut prepared, Some(&job))?;
        umbel_server::state_dir::storage::create_dir(&self.target.dir)?;
        let follow = async |first: &Campaign| screen.follow(first, target, self.limits).await;
        let job = CampaignJob { job, options, target };
        job.run(prepared, signalled, |line| screen.say(line), follow).await
    }
}
