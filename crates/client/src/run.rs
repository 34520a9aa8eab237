//! Submits, resumes and lists single runs.

use std::path::Path;

use umbel_campaign::conform;
use umbel_messages::ToProto;
use umbel_run_state::{ConfigValue, Execution, Placement, Refusal, RunId, SEED_KEY};
use umbel_wire::{
    flower::fab::{self, Manifest, Script},
    umbel::{ListRunsRequest, ResumeRunRequest, Run, RunRequest, SubmitRunRequest},
};

use crate::{Target, answer, build, checkout, devices, run_config::Overrides, script, sign, usage};

/// What the user has asked of a new run.
pub struct NewRun<'a> {
    /// A Flower app's folder, or a FAB. For a script, the working directory.
    pub app: &'a Path,
    pub script: Option<Script>,
    pub config: Overrides,
    pub placement: Placement,
    pub execution: Execution,
    pub no_resume: bool,
    /// The SSH key to sign the app with.
    pub signing_key: Option<&'a Path>,
}

impl NewRun<'_> {
    /// Builds the app, leaving out `state_dir`, and checks the config against it.
    pub async fn prepare(self, state_dir: &Path) -> anyhow::Result<Submission> {
        let (fab, folder) = match &self.script {
            Some(own) => {
                script::pack(own, self.app, state_dir, true).map(|it| (it.fab, it.folder))?
            }
            None => (build::fab(self.app, state_dir).await?, self.app.to_owned()),
        };
        let manifest = Manifest::read(&fab).map_err(usage)?;
        let mut config = self.config.conform(&manifest).map_err(usage)?;
        if let Some((seed, default)) = self.execution.seed.zip(manifest.config.get(SEED_KEY)) {
            let value =
                conform(SEED_KEY, &ConfigValue::Integer(seed.into()), &seed.to_string(), default);
            if config.insert(SEED_KEY.to_owned(), value.map_err(usage)?).is_some() {
                return Err(usage("--seed sets the key `seed`, which --run-config sets too"));
            }
        }
        let fab = devices::pack(fab, self.execution.simulation.as_slice(), Some(".".as_ref()))
            .map_err(usage)?;
        let (fab, signature) = sign::with(self.signing_key, fab).await?;
        Ok(Submission::New(Box::new(SubmitRunRequest {
            checkout: checkout::of(&folder, &fab::file_names(&fab)?).await,
            fab,
            signature,
            config: Some(config.to_proto()),
            placement: Some(self.placement.to_proto()),
            execution: Some(self.execution.to_proto()),
            no_resume: self.no_resume,
        })))
    }
}

/// A request that makes a run.
pub enum Submission {
    New(Box<SubmitRunRequest>),
    Resume(ResumeRunRequest),
}

impl Submission {
    pub async fn send(self, target: &Target) -> anyhow::Result<Run> {
        match (self, target.connect().await) {
            (Self::New(request), session) => answer(session?.api.submit_run(*request).await),
            (Self::Resume(request), Err(absent)) if target.may_read_instead(&absent) => {
                Err(refusal_for_campaign(target, request.run).await.unwrap_or(absent))
            }
            (Self::Resume(request), session) => answer(session?.api.resume_run(request).await),
        }
    }
}

/// Between two jobs a campaign has no server, and starting one would not help.
async fn refusal_for_campaign(target: &Target, run: String) -> Option<anyhow::Error> {
    let id: RunId = run.parse().ok()?;
    let stored = target.read_quietly(async |api| api.get_run(RunRequest { run }).await).await;
    Some(usage(Refusal::ResumedByCampaign(id, stored.ok()?.campaign?)))
}

/// The runs of the server and of its folder's jobs, newest first. A `limit` of 0 gives all.
pub async fn list(target: &Target, limit: u32) -> anyhow::Result<Vec<Run>> {
    let most = if limit == 0 { usize::MAX } else { limit as usize };
    let local = target.local_dirs().into_iter().take(most).map(|dir| target.at(dir));
    let jobs: Vec<_> = local.chain(target.hosted_campaigns()).collect();
    let list = async |own: &Target| {
        own.read(async |api| api.list_runs(ListRunsRequest { limit }).await).await
    };
    let mut runs = match !jobs.is_empty() && !target.has_state() {
        true => Vec::new(),
        false => list(target).await?.runs,
    };
    for job in jobs {
        match list(&job).await {
            Ok(list) => runs.extend(list.runs),
            Err(error) => eprintln!("left out the runs in {}: {error:#}", job.dir.display()),
        }
    }
    runs.sort_by(|a, b| b.submitted_at.cmp(&a.submitted_at));
    runs.truncate(most);
    Ok(runs)
}
