//! What a campaign asks of SLURM.

use std::{
    env,
    ffi::OsString,
    net::{IpAddr, SocketAddr},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::process::Command;
use umbel_host::{Exit, resources::Capacity};

use super::{gres::Gpus, step_variables};
use crate::{follow::duration, usage};

/// A busy controller can keep its clients waiting.
const ANSWER_LIMIT: Duration = Duration::from_mins(1);
/// For a warning asked for two minutes before the end, which SLURM may send a minute early.
const USUAL_MARGIN: Duration = Duration::from_mins(3);
/// A host may have to be woken first, or run a prolog.
const SURVEY_LIMIT: Duration = Duration::from_mins(5);
const SURVEYS_AT_ONCE: usize = 16;

/// What a step gets of the job's share of its host.
#[derive(Clone, Copy)]
pub(super) enum Claim {
    /// What the job has asked for each task.
    AsAsked,
    /// All of it, since Umbel deals it out.
    WholeHost,
}

#[derive(Clone, Debug)]
pub(super) struct Host {
    pub name: String,
    /// Its part of a heterogeneous job.
    pub component: Option<u32>,
}

#[derive(Clone, clap::Args)]
pub struct SlurmOptions {
    /// Start nodes on the server's host too
    #[arg(long, requires = "slurm")]
    pub use_server_host: bool,
    /// A word for each node's srun, as in --srun-arg=--gpus=1; may be repeated
    #[arg(long, requires = "slurm", value_name = "WORD", allow_hyphen_values = true)]
    pub srun_arg: Vec<OsString>,
    /// The network interface, such as ib0, by which nodes reach the server [default: by host name]
    #[arg(long, requires = "slurm", value_name = "NAME")]
    pub interface: Option<String>,
    /// Put the job back in SLURM's queue when its time is up and runs are left
    #[arg(long, requires = "slurm")]
    pub requeue: bool,
    /// Plan no run into the job's last so long, in which the warning signal may come
    /// [default: 3m, or a tenth of the time left if that is less]
    #[arg(long, requires = "slurm", value_name = "TIME", value_parser = duration)]
    pub time_margin: Option<Duration>,
}

pub struct Allocation {
    job: String,
    /// Those for nodes, in the allocation's order.
    pub(super) hosts: Vec<Host>,
    gpus: Gpus,
    /// The server's, on the interface that the user has named.
    pub(super) address: Option<IpAddr>,
    options: SlurmOptions,
}

pub(super) async fn ask(words: &[&str]) -> anyhow::Result<String> {
    answer(Command::new(words[0]).args(&words[1..]), &words.join(" "), ANSWER_LIMIT).await
}

async fn answer(command: &mut Command, shown: &str, limit: Duration) -> anyhow::Result<String> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = (tokio::time::timeout(limit, output).await)
        .with_context(|| format!("`{shown}` did not answer"))?
        .with_context(|| format!("cannot start {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "`{shown}` {}: {}",
        Exit::from(output.status),
        complaint.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// IPv4 if it has that.
fn address_of(interface: &str) -> anyhow::Result<IpAddr> {
    let all = if_addrs::get_if_addrs().context("cannot list the network interfaces")?;
    let own = all.iter().filter(|each| each.name == interface && !each.is_link_local());
    own.map(|each| each.ip()).min_by_key(IpAddr::is_ipv6).ok_or_else(|| {
        let known: Vec<_> =
            all.iter().map(|each| format!("{} ({})", each.name, each.ip())).collect();
        let known = known.join(", ");
        usage(format!("this host has no address on `{interface}`; it has {known}"))
    })
}

/// `[[days-]hours:]minutes:seconds`, as squeue prints it.
fn parse_time(text: &str) -> Option<Duration> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = parts.map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit));
    seconds.sum::<Option<_>>().map(Duration::from_secs)
}

impl Allocation {
    pub async fn find(options: SlurmOptions) -> anyhow::Result<Self> {
        let variable = |name: &str| {
            env::var(name).map_err(|_| {
                usage(format!(
                    "--slurm works inside an allocation of sbatch or salloc, and {name} is not set"
                ))
            })
        };
        let job = variable("SLURM_JOB_ID")?;
        let components = match env::var("SLURM_HET_SIZE").ok().and_then(|size| size.parse().ok()) {
            Some(size) => (0..size).map(Some).collect(),
            None => vec![None],
        };
        let mut hosts = Vec::new();
        for component in components {
            let suffix = component.map_or(String::new(), |number| format!("_HET_GROUP_{number}"));
            let list = variable(&format!("SLURM_JOB_NODELIST{suffix}"))?;
            let names = ask(&["scontrol", "show", "hostnames", &list]).await?;
            hosts.extend(names.lines().map(|name| Host { name: name.to_owned(), component }));
        }
        // Not set under salloc on a login host, where every host of the job is another.
        let own = env::var("SLURMD_NODENAME").unwrap_or_default();
        // A job with one host has its nodes there in any case.
        if hosts.len() > 1 && !options.use_server_host {
            hosts.retain(|host| host.name != own);
        }
        let address = options.interface.as_deref().map(address_of).transpose()?;
        Ok(Self { gpus: Gpus::of_job(&job).await?, job, hosts, address, options })
    }

    /// Asks each host what a step may use there. With `needs_gpus`, that must be all the GPUs that
    /// the job has there, since their number decides how many nodes or workers there are.
    pub(super) async fn survey(&self, needs_gpus: bool) -> anyhow::Result<Vec<(Host, Capacity)>> {
        let ask = async |host: &Host| {
            let mut step = self.step(host, "survey", Claim::WholeHost)?;
            let said =
                answer(step.arg("capacity"), &format!("srun on {}", host.name), SURVEY_LIMIT)
                    .await?;
            // A task prolog may print lines of its own.
            let capacity = said.lines().find_map(|line| serde_json::from_str(line).ok());
            let mut capacity: Capacity =
                capacity.with_context(|| format!("{} says `{said}`", host.name))?;
            if needs_gpus && !self.has_flag(&["--gpu", "--gres", "--tres", "-G"]) {
                self.gpus.compare(&host.name, &mut capacity)?;
            }
            Ok((host.clone(), capacity))
        };
        stream::iter(&self.hosts).map(ask).buffered(SURVEYS_AT_ONCE).try_collect().await
    }

    /// Whether the user has given `srun` a flag that starts in one of these ways.
    fn has_flag(&self, starts: &[&str]) -> bool {
        let mut words = self.options.srun_arg.iter().map(|word| word.as_encoded_bytes());
        words.any(|word| starts.iter().any(|start| word.starts_with(start.as_bytes())))
    }

    /// The server listens on every interface, for the login host may not be on the fast network.
    pub fn listening_host(&self) -> &'static str {
        if self.address.is_some_and(|ip| ip.is_ipv6()) { "::" } else { "0.0.0.0" }
    }

    pub fn server_address(&self, host: &str, port: u16) -> String {
        self.address.map_or(format!("{host}:{port}"), |ip| SocketAddr::new(ip, port).to_string())
    }

    /// `umbel` on one host, as a step of its own: one node's trouble then ends no other.
    pub(super) fn step(&self, host: &Host, name: &str, claim: Claim) -> anyhow::Result<Command> {
        let mut command = Command::new("srun");
        command.args(host.component.map(|number| format!("--het-group={number}")));
        command.args(["--nodes=1", "--ntasks=1", "--overlap", "--unbuffered", "--export=ALL"]);
        command.args([format!("--nodelist={}", host.name), format!("--job-name=umbel-{name}")]);
        let is_whole = matches!(claim, Claim::WholeHost);
        command.args(is_whole.then_some("--cpu-bind=none"));
        // Left to itself, a step asks its one host for all that `sbatch --gpus` has asked for.
        if is_whole || self.gpus.are_for_the_job {
            match self.gpus.by_host.get(&host.name) {
                _ if self.has_flag(&["--gpus", "--gres", "-G"]) => {}
                Some(count) => _ = command.arg(format!("--gres=gpu:{count}")),
                None => _ = command.args(self.gpus.are_for_the_job.then_some("--gres=none")),
            }
            let is_withheld =
                if is_whole { step_variables::may_narrow } else { step_variables::is_about_gpus };
            step_variables::withhold(&mut command, is_withheld);
        }
        command.args(&self.options.srun_arg).arg(env::current_exe()?).args(["step", "--"]);
        Ok(command)
    }

    /// What is left for runs. `None` for a job without a limit.
    pub async fn time_left(&self) -> anyhow::Result<Option<Duration>> {
        Ok(self.time_to_limit().await?.map(|left| {
            left.saturating_sub(self.options.time_margin.unwrap_or(USUAL_MARGIN.min(left / 10)))
        }))
    }

    /// `None` for a job without a limit.
    pub async fn time_to_limit(&self) -> anyhow::Result<Option<Duration>> {
        // An array's first job has the id of the whole array, and squeue would list them all.
        let listed = ask(&["squeue", "--noheader", "--jobs", &self.job, "--format=%A %L"]).await?;
        let own = listed.lines().find_map(|line| line.strip_prefix(&self.job)?.strip_prefix(' '));
        let left = match own {
            Some("UNLIMITED" | "NOT_SET") => return Ok(None),
            // The job is past its limit.
            Some("INVALID") => Some(Duration::ZERO),
            other => other.and_then(parse_time),
        };
        left.with_context(|| format!("squeue says `{listed}`")).map(Some)
    }

    pub fn may_requeue(&self) -> bool {
        self.options.requeue
    }

    pub async fn requeue(&self) -> anyhow::Result<()> {
        let own = match (env::var("SLURM_ARRAY_JOB_ID"), env::var("SLURM_ARRAY_TASK_ID")) {
            (Ok(array), Ok(task)) => format!("{array}_{task}"),
            _ => self.job.clone(),
        };
        eprintln!("requeueing job {own}");
        ask(&["scontrol", "requeue", &own]).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_form_of_the_time_left() {
        for (text, seconds) in [("0:59", 59), ("1:02:03", 3723), ("2-00:00:01", 172_801)] {
            assert_eq!(parse_time(text), Some(Duration::from_secs(seconds)), "{text}");
        }
        assert_eq!(parse_time("soon"), None);
    }
}
