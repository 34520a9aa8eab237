//! A campaign in a job: what the job adds to it, and what happens when the job's time is up.

use umbel_host::{
    python::{environments::AppEnv, runner::Runner},
    signals::EndSignal,
};
use umbel_messages::ToProto;
use umbel_run_state::Hosting;
use umbel_wire::umbel::{Campaign, CampaignStatus};

use super::{
    hosts::Job,
    last_checkpoints,
    nodes::NodeSettings,
    server::{JobEnd, JobServer, ServerSetup},
};
use crate::{
    Status, Target, answer,
    campaign::{Prepared, fetch, outcome},
    run_config::Overrides,
    usage,
};

/// What the user has asked of a job's server and nodes.
pub struct JobOptions {
    pub server: ServerSetup,
    /// Node config beside `partition-id` and `num-partitions`.
    pub node_config: Vec<String>,
    pub runner: Option<Runner>,
    /// Whether each node starts its Python anew between runs.
    pub recycle: bool,
}

impl JobOptions {
    /// Adds what follows from the job's own nodes and environment, and refuses what they cannot meet.
    /// A dry run outside an allocation has no `job`.
    pub fn complete(&self, prepared: &mut Prepared, job: Option<&Job>) -> anyhow::Result<()> {
        prepared.request.flwr = self.app_env(prepared)?.version();
        let Prepared { request, placement, .. } = prepared;
        if let Some(job) = job {
            request.placement = Some(job.fit(placement.clone())?.to_proto());
            request.nodes = Some(job.node_count());
        }
        let config = Overrides::of_node(&self.node_config).map_err(usage)?;
        let is_own = |key: &&String| ["partition-id", "num-partitions"].contains(&key.as_str());
        if let Some(key) =
            config.keys().find(is_own).filter(|_| job.is_some_and(|job| job.simulation.is_some()))
        {
            return Err(usage(format!(
                "--node-config cannot set {key}, which each virtual node has for itself"
            )));
        }
        request.node_config = Some(self.node_config.join(" "));
        request.warm = Some(self.runner == Some(Runner::Warm));
        Ok(())
    }

    fn app_env(&self, Prepared { request, manifest, .. }: &Prepared) -> anyhow::Result<AppEnv> {
        let asked = request.execution.as_ref().and_then(|execution| execution.app_env.as_deref());
        Ok(self.server.config.apps.environments.choose(asked, manifest).map_err(usage)?.0)
    }

    fn node_settings(&self, job: &Job, prepared: &Prepared) -> anyhow::Result<NodeSettings> {
        // A simulation's ClientApps have the environment of its ServerApp.
        let path =
            job.simulation.map(|_| anyhow::Ok(self.app_env(prepared)?.path()?)).transpose()?;
        let (runner, config) = (self.runner.unwrap_or_default(), self.node_config.clone());
        Ok(NodeSettings { runner, recycle: self.recycle, config, path })
    }
}

pub struct CampaignJob<'a> {
    pub job: Job,
    pub options: JobOptions,
    /// The campaign's own state directory.
    pub target: &'a Target,
}

impl CampaignJob<'_> {
    /// Works on the campaign until `follow` returns or a signal comes, and then suspends it unless it
    /// has ended. `say` gets the job's own news in the meantime. `prepared` must have passed
    /// [`JobOptions::complete`].
    pub async fn run(
        self,
        prepared: Prepared,
        signalled: impl Future<Output = EndSignal>,
        say: impl Fn(&str),
        follow: impl AsyncFnOnce(&Campaign) -> anyhow::Result<Status>,
    ) -> anyhow::Result<(Campaign, Status)> {
        let Self { job, mut options, target } = self;
        let (nodes, request) = (options.node_settings(&job, &prepared)?, prepared.request);
        options.server.follow_nodes(options.runner.unwrap_or_default());
        let (name, mut has_progressed) = (request.name.clone(), false);

        let life = async |server: &mut JobServer| {
            let coordinator = server.coordinator();
            let reached_before = last_checkpoints::reached(&coordinator).await?;
            coordinator.host(Hosting::Gathering).await?;
            let first = answer(target.connect().await?.api.submit_campaign(request).await)?;
            let work = async {
                tokio::select! {
                    status = follow(&first) => status,
                    never = job.keep_time(&coordinator, &say) => never,
                }
            };
            let end = match outcome(&first) {
                Some(status) => Ok(JobEnd::Done(status)),
                None => server.work_with_nodes(nodes, signalled, &say, work).await,
            };
            let stopped = coordinator.stop_hosting(&server.cause_of_end()).await;
            let (end, (), last) = (end?, stopped?, fetch(target, &name).await?);
            let reached = last_checkpoints::reached(&coordinator).await?;
            has_progressed = last.queued < first.queued || !reached.is_subset(&reached_before);
            Ok((end, last))
        };
        let (end, campaign) = JobServer::live(&job, target, options.server, life).await?;

        let status = match (end, outcome(&campaign)) {
            (JobEnd::Done(status), _) => status,
            (_, Some(ended @ (Status::Completed | Status::Failed))) => ended,
            (JobEnd::Signal(EndSignal::Warning), _) => Status::TimedOut,
            (JobEnd::Signal(_), _) => Status::Stopped,
        };
        eprintln!("state, logs and outputs are in {}", target.dir.display());
        let needs_time =
            status == Status::TimedOut && campaign.status() == CampaignStatus::Suspended;
        match job.allocation.filter(|_| needs_time) {
            None => {}
            Some(allocation) if !allocation.may_requeue() => {
                eprintln!("submit the job again to carry on")
            }
            Some(allocation) if has_progressed => allocation.requeue().await?,
            // It could go round for ever.
            Some(_) => eprintln!(
                "not requeued, since this job finished no run and kept no further round: its time limit may be too short"
            ),
        }
        Ok((campaign, status))
    }
}
