//! Follows a campaign: a bar on a terminal, and a line for each thing that happens.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use chrono::Local;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use umbel_client::{
    ApiClient, Status, Target, answer,
    campaign::outcome,
    follow::{Absence, WaitLimits},
    notices::Notice,
};
use umbel_host::breakpoints::{self, Terminal};
use umbel_results::rows;
use umbel_run_state::HumanDuration;
use umbel_wire::umbel::{
    Campaign, CampaignRequest, CampaignRun, CampaignStatus, PointStatus, RunRequest, RunStatus,
};

use super::results;
use crate::output::one_line;

const POLL: Duration = Duration::from_millis(300);
/// A wait is told once it has lasted this long, and again each time that it has doubled.
const FIRST_WORD: Duration = Duration::from_secs(5);

/// Standard error, where lines go above the bar while there is one.
#[derive(Default)]
pub struct Screen(MultiProgress);

struct Progress<'a> {
    screen: &'a Screen,
    bar: ProgressBar,
    /// As it was submitted.
    first: &'a Campaign,
    /// The config keys that tell its runs apart.
    keys: BTreeSet<String>,
}

#[derive(Default)]
struct Seen {
    status: PointStatus,
    attempts: usize,
    /// Since when it has had a wait to tell of, and at what age that is told next.
    wait: Option<(Instant, Duration)>,
}

/// What has been told so far.
struct Told {
    cursor: i64,
    status: CampaignStatus,
    runs: HashMap<u32, Seen>,
    absence: Absence,
    /// For the breakpoints of the attempts in progress.
    terminals: HashMap<u64, Option<Terminal>>,
}

fn human(seconds: f64) -> HumanDuration {
    HumanDuration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

fn ended(campaign: &Campaign) -> u32 {
    campaign.completed + campaign.failed + campaign.stopped + campaign.pruned
}

fn time_left(campaign: &Campaign) -> String {
    campaign.seconds_left.map(|left| format!("; about {} left", human(left))).unwrap_or_default()
}

impl Screen {
    pub fn say(&self, line: &str) {
        self.0.suspend(|| eprintln!("{} {}", Local::now().format("%F %T"), one_line(line)));
    }

    /// Until the campaign has ended or stands still, across restarts of the server.
    pub async fn follow(
        &self,
        first: &Campaign,
        target: &Target,
        limits: WaitLimits,
    ) -> anyhow::Result<Status> {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}");
        let bar = ProgressBar::new(first.total.into())
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        let keys = rows::varying(&Vec::from_iter(first.runs.iter().map(rows::config)));
        let Campaign { name, total, .. } = first;
        Notice::Submitted { id: name, dir: &target.dir }.give();
        self.say(&format!("campaign {name}: {total} runs, {} ended before", ended(first)));
        Progress { screen: self, bar: self.0.add(bar), first, keys }.follow(target, limits).await
    }
}

impl Progress<'_> {
    async fn follow(&self, target: &Target, limits: WaitLimits) -> anyhow::Result<Status> {
        let earlier = self.first.runs.iter().map(|run| {
            let is_running = run.status() == PointStatus::Running;
            let (status, attempts) = (run.status(), run.attempts.len() - usize::from(is_running));
            let status = if is_running { PointStatus::Unspecified } else { status };
            (run.number, Seen { status, attempts, wait: None })
        });
        let (status, runs) = (self.first.status(), earlier.collect());
        let mut told = Told {
            cursor: self.first.cursor,
            status,
            runs,
            absence: Absence::default(),
            terminals: HashMap::new(),
        };
        let following = async {
            loop {
                match self.watch(target, &mut told).await {
                    Err(error) => {
                        told.absence.wait_out(error, limits, |line| self.screen.say(line)).await?
                    }
                    ended => return ended,
                }
            }
        };
        let limit = limits.timeout.unwrap_or(Duration::MAX);
        tokio::time::timeout(limit, following).await.unwrap_or(Ok(Status::TimedOut))
    }

    async fn watch(&self, target: &Target, told: &mut Told) -> anyhow::Result<Status> {
        let mut api = target.connect().await?.api;
        loop {
            let (name, after) = (self.first.name.clone(), told.cursor);
            let request = CampaignRequest { name, after, metrics: false };
            let mut campaign = answer(api.get_campaign(request).await)?;
            // What has ended is told before what started in its place.
            campaign.runs.sort_by_key(|run| run.status() == PointStatus::Running);
            for run in &campaign.runs {
                let seen = told.runs.entry(run.number).or_default();
                self.tell(&mut api, &campaign, run, seen).await?;
            }
            let running = campaign.runs.iter().filter(|run| run.status() == PointStatus::Running);
            let running =
                Vec::from_iter(running.filter_map(|run| run.attempts.last()?.parse().ok()));
            told.terminals.retain(|run, _| running.contains(run));
            for &run in &running {
                told.terminals.entry(run).or_insert_with(|| Terminal::lend(run));
            }
            told.cursor = campaign.cursor;
            told.absence.end();
            if let Some(status) = outcome(&campaign) {
                return Ok(status);
            }
            if told.status != campaign.status() {
                self.screen.say(&results::verdict(&campaign));
                told.status = campaign.status();
            }
            // Drawing the bar would wipe out what is being typed.
            if running.into_iter().any(breakpoints::is_at_prompt) {
                tokio::time::sleep(POLL).await;
                continue;
            }
            self.bar.set_length(campaign.total.into());
            self.bar.set_position(ended(&campaign).into());
            let (status, failed) = (campaign.status(), campaign.failed);
            let failed = if failed > 0 { format!(", {failed} failed") } else { String::new() };
            self.bar.set_message(format!("{status}{failed}{}", time_left(&campaign)));
            tokio::time::sleep(POLL).await;
        }
    }

    async fn tell(
        &self,
        api: &mut ApiClient,
        campaign: &Campaign,
        run: &CampaignRun,
        seen: &mut Seen,
    ) -> anyhow::Result<()> {
        let say = |what: String| {
            let label = rows::label(&rows::config(run), &self.keys);
            let label = if label.is_empty() { label } else { format!(" ({label})") };
            self.screen.say(&format!(
                "[{}/{}] run {}{label} {what}",
                ended(campaign),
                campaign.total,
                run.number
            ));
        };
        let is_news = (seen.status, seen.attempts) != (run.status(), run.attempts.len());
        for (index, id) in run.attempts.iter().enumerate().skip(seen.attempts) {
            // An attempt that fails is followed by the next at once, so its end is never seen.
            if let Some(last) = index.checked_sub(1).filter(|_| seen.status == PointStatus::Running)
            {
                let request = RunRequest { run: run.attempts[last].clone() };
                let last = answer(api.get_run(request).await)?;
                let verb =
                    if last.status() == RunStatus::Stopped { "goes on" } else { "is tried again" };
                say(format!("{verb}: {}", last.details));
            }
            let attempt =
                if index > 0 { format!(", attempt {}", index + 1) } else { String::new() };
            say(format!("starts as {id}{attempt}"));
            *seen = Seen { status: PointStatus::Running, attempts: index + 1, wait: None };
        }
        let colon = if run.details.is_empty() { "" } else { ": " };
        match run.status() {
            PointStatus::Running if run.details.is_empty() => seen.wait = None,
            PointStatus::Running => {
                let (since, next) = seen.wait.get_or_insert((Instant::now(), FIRST_WORD));
                if since.elapsed() >= *next {
                    *next = (*next * 2).max(Duration::from_mins(1));
                    say(format!("is {}", run.details));
                }
            }
            _ if !is_news => {}
            PointStatus::Queued => say(format!("is queued{colon}{}", run.details)),
            status => {
                let took = run.seconds.map(|took| format!(" after {}", human(took)));
                let (took, left) = (took.unwrap_or_default(), time_left(campaign));
                let resumed =
                    run.resumed_after.map(|round| format!(" (resumed after round {round})"));
                let resumed = resumed.unwrap_or_default();
                say(format!("{status}{took}{resumed}{left}{colon}{}", run.details));
            }
        }
        seen.status = run.status();
        Ok(())
    }
}
