//! The GPUs that SLURM has given a job. Its variables tell only those of the first host.

use std::collections::HashMap;

use anyhow::ensure;
use umbel_host::resources::Capacity;

use super::slurm::ask;

pub(super) struct Gpus {
    /// Hosts that have none are left out.
    pub by_host: HashMap<String, u32>,
    /// Whether they were asked for as a total, with `--gpus`.
    pub are_for_the_job: bool,
}

impl Gpus {
    pub async fn of_job(job: &str) -> anyhow::Result<Self> {
        let shown = ask(&["scontrol", "--details", "show", "job", job]).await?;
        let mut by_host = HashMap::new();
        for (list, count) in own_lines(&shown, job).filter_map(gpus_in) {
            let hosts = ask(&["scontrol", "show", "hostnames", list]).await?;
            by_host.extend(hosts.lines().map(|host| (host.to_owned(), count)));
        }
        let is_total =
            |line: &str| field(line, "TresPerJob").is_some_and(|all| all.contains("gpu"));
        Ok(Self { by_host, are_for_the_job: own_lines(&shown, job).any(is_total) })
    }

    /// Refuses a host on which a step sees other GPUs than the job has there. A cluster that does
    /// not count its GPUs leaves nothing to compare with.
    pub fn compare(&self, host: &str, seen: &mut Capacity) -> anyhow::Result<()> {
        match self.by_host.get(host) {
            Some(&given) => ensure!(
                seen.gpu_count() == given as usize,
                "the job has {given} GPUs on {host}, but its step there sees {}; to use only those, name them, as in --srun-arg=--gres=gpu:N",
                seen.gpu_count()
            ),
            // Any GPUs on that host are other jobs'.
            None if !self.by_host.is_empty() => seen.gpus = Some(Vec::new()),
            None => {}
        }
        Ok(())
    }
}

fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

/// An array's first job has the id of the whole array, and scontrol shows them all.
fn own_lines<'a>(shown: &'a str, job: &'a str) -> impl Iterator<Item = &'a str> {
    let is_own =
        move |block: &&str| ["JobId", "HetJobId"].iter().any(|key| field(block, key) == Some(job));
    shown.split("\n\n").filter(is_own).flat_map(str::lines)
}

/// A list of hosts, and the GPUs on each of them.
fn gpus_in(line: &str) -> Option<(&str, u32)> {
    let count = |resource: &str| {
        let name_and_count = resource.strip_prefix("gpu:")?.split('(').next()?;
        name_and_count.rsplit(':').next()?.parse::<u32>().ok()
    };
    let count: u32 = field(line, "GRES")?.split(',').filter_map(count).sum();
    Some((field(line, "Nodes")?, count)).filter(|_| count > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_gpus_of_all_types_and_only_those_of_this_job() {
        let shown = "JobId=7 ArrayJobId=7\n JOB_GRES=gpu:9\n \
            Nodes=n[2-3] CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0,2)\n \
            Nodes=n4 CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),gpu:a100:4(IDX:0-3),gpu:t4:1(IDX:4)\n \
            Nodes=n5 CPU_IDs=0 Mem=0 GRES=\n\n\
            JobId=8 ArrayJobId=7\n Nodes=n4 CPU_IDs=1 Mem=0 GRES=gpu:1(IDX:5)";
        let found: Vec<_> = own_lines(shown, "7").filter_map(gpus_in).collect();
        assert_eq!(found, [("n[2-3]", 2), ("n4", 5)]);
    }
}
