//! The cores and GPUs that this process may use, and how workers share them.

use std::{
    env, ffi::OsString, fs, io, num::NonZeroUsize, os::unix::process::CommandExt, path::Path,
    process::Command, thread,
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};
use umbel_wire::umbel::runner::SimulationPlan;

use crate::{THIS_PROGRAM, gpus};

/// PyTorch, OpenBLAS and MKL all size their pools by this.
const THREADS: &str = "OMP_NUM_THREADS";
const MOST_DECLARED_GPUS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub cpus: usize,
    /// As `CUDA_VISIBLE_DEVICES` names them. `None` if neither a variable nor a driver says
    /// anything of GPUs.
    pub gpus: Option<Vec<String>>,
}

/// What one worker gets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seat {
    pub threads: Option<usize>,
    pub gpus: Option<String>,
}

impl Seat {
    /// A number of threads that the user has set stands.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let threads = self.threads.filter(|_| env::var_os(THREADS).is_none());
        let threads = threads.map(|count| (THREADS, count.to_string().into()));
        threads.into_iter().chain(self.gpus.iter().flat_map(|list| gpus::variables(list))).collect()
    }
}

/// Parses a number of GPUs for one worker.
pub fn gpu_share(text: &str) -> Result<f32, String> {
    let share = text.parse().ok().filter(|&share| is_gpu_share(share));
    share.ok_or_else(|| "give a fraction of one GPU, such as 0.25, or a whole number".to_owned())
}

fn is_gpu_share(share: f32) -> bool {
    (0.0..1.0).contains(&share) || (share >= 1.0 && share.fract() == 0.0)
}

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

impl Capacity {
    /// Follows this process's affinity, its cgroups and the variables that list GPUs.
    pub fn of_this_process() -> Self {
        Self { cpus: cores(), gpus: gpus::find() }
    }

    pub fn gpu_count(&self) -> usize {
        self.gpus.as_ref().map_or(0, Vec::len)
    }

    /// What a simulation's workers may use together. Its number of GPUs declares them if none can
    /// be found.
    fn allowed_by(&self, plan: &SimulationPlan) -> Self {
        let cpus = plan.most_cpus.map_or(self.cpus, |most| self.cpus.min(most as usize));
        let most = plan.most_gpus.map(|most| MOST_DECLARED_GPUS.min(most as usize));
        let mut gpus = self.gpus.clone().unwrap_or_else(|| gpus::numbered(most.unwrap_or(0)));
        gpus.truncate(most.unwrap_or(usize::MAX));
        Self { cpus, gpus: Some(gpus) }
    }

    /// Of each worker. More threads than cores would only get in each other's way.
    pub fn threads_for(&self, plan: &SimulationPlan) -> usize {
        self.cpus.min(plan.cpus as usize).max(1)
    }

    /// How many workers the cores allow on each GPU.
    pub fn workers_per_gpu(&self, plan: &SimulationPlan) -> usize {
        let allowed = self.allowed_by(plan);
        (allowed.cpus / self.threads_for(plan) / allowed.gpu_count().max(1)).max(1)
    }

    /// The `CUDA_VISIBLE_DEVICES` of each worker for which there are GPUs. Neighbours get different
    /// ones, so that few workers are spread over all of them.
    pub fn gpu_seats(&self, share: f32) -> Result<Vec<String>, String> {
        if !is_gpu_share(share) || share == 0.0 {
            return Err(format!("{share} is neither a fraction of one GPU nor a whole number"));
        }
        let all = self.gpus.as_deref().unwrap_or_default();
        if share >= 1.0 {
            return Ok(all.chunks_exact(share as usize).map(|gpus| gpus.join(",")).collect());
        }
        // 0.1 is a little more than a tenth as a float.
        let on_each = ((1.0 / share + 1e-3) as usize).min(1000);
        Ok(all.iter().cycle().take(on_each * all.len()).cloned().collect())
    }

    /// As many workers as fit. One that asks for more cores than there are still gets to work, and
    /// one that asks for no GPU sees none.
    pub fn seats_for(&self, plan: &SimulationPlan) -> Result<Vec<Seat>, String> {
        let (allowed, threads) = (self.allowed_by(plan), self.threads_for(plan));
        let count = (allowed.cpus / threads).min(plan.nodes as usize).max(1);
        let gpus = match plan.gpus {
            0.0 => vec![String::new(); count],
            share => allowed.gpu_seats(share)?,
        };
        if gpus.is_empty() {
            let (asked, found) = (plan.gpus, allowed.gpu_count());
            return Err(format!(
                "each virtual node asks for {asked} GPUs, and {found} are there; change that with --node-gpus"
            ));
        }
        let seat = |gpus| Seat { threads: Some(threads), gpus: Some(gpus) };
        Ok(gpus.into_iter().take(count).map(seat).collect())
    }
}

/// The bytes of memory that this process and its children may use: the least of the host's, its
/// cgroups' limits, and `ulimit -m`, which SLURM sets.
pub fn memory() -> u64 {
    use procfs::{Current, Meminfo};
    let own = procfs::process::Process::myself().and_then(|process| process.cgroups());
    let limits = own.into_iter().flat_map(|groups| groups.0).flat_map(|group| {
        let folders = Vec::from_iter(Path::new(&group.pathname).ancestors().map(Path::to_owned));
        folders.into_iter().flat_map(|folder| {
            let folder = folder.display();
            [format!("{folder}/memory.max"), format!("/memory{folder}/memory.limit_in_bytes")]
        })
    });
    let read = |name| fs::read_to_string(format!("/sys/fs/cgroup{name}")).ok()?.trim().parse().ok();
    let resident = rustix::process::getrlimit(rustix::process::Resource::Rss).current;
    let host = Meminfo::current().ok().map(|info| info.mem_total);
    limits.filter_map(read).chain(resident).chain(host).min().unwrap_or(u64::MAX)
}

/// The `number`th of `of` equal parts. Parts overlap if there is too little for all.
pub fn part_of<T>(all: &[T], number: usize, of: usize) -> &[T] {
    let start = number * all.len() / of;
    &all[start..((number + 1) * all.len() / of).max(start + 1)]
}

/// Confines the calling thread, and all that it starts, to the `number`th of `of` parts of its
/// cores. Returns the seat of that part, with `gpus` of the visible GPUs.
fn take_part(number: usize, of: usize, gpus: Option<f32>) -> io::Result<Seat> {
    let (capacity, allowed) = (Capacity::of_this_process(), sched_getaffinity(None)?);
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let mut own = CpuSet::new();
    part_of(&cores, number % of, of).iter().for_each(|&core| own.set(core));
    sched_setaffinity(None, &own)?;
    let gpus = gpus.map(|share| match share {
        0.0 => Ok(String::new()),
        _ => capacity.gpu_seats(share)?.into_iter().nth(number).ok_or_else(|| {
            format!("{of} nodes with {share} GPUs each do not fit on {} GPUs", capacity.gpu_count())
        }),
    });
    let gpus = gpus.transpose().map_err(io::Error::other)?;
    Ok(Seat { threads: Some((capacity.cpus / of).max(1)), gpus })
}

/// Becomes `umbel` with these arguments, on the `number`th of `of` parts of this host.
pub fn exec_pinned(
    number: usize,
    of: usize,
    gpus: Option<f32>,
    arguments: &[OsString],
) -> io::Error {
    match take_part(number, of, gpus) {
        Ok(seat) => {
            Command::new(THIS_PROGRAM).arg0("umbel").args(arguments).envs(seat.variables()).exec()
        }
        Err(error) => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seats(cpus: usize, list: &str, share: (u32, f32)) -> Result<Vec<String>, String> {
        let plan = SimulationPlan { nodes: 99, cpus: share.0, gpus: share.1, ..Default::default() };
        let seats = Capacity { cpus, gpus: Some(gpus::visible(list)) }.seats_for(&plan)?;
        Ok(seats.into_iter().filter_map(|seat| seat.gpus).collect())
    }

    #[test]
    fn the_scarcer_of_cores_and_gpus_limits_the_workers() {
        assert_eq!(seats(8, "2,5", (2, 0.0)).unwrap(), ["", "", "", ""]);
        assert_eq!(seats(8, "2,5", (1, 0.5)).unwrap(), ["2", "5", "2", "5"]);
        assert_eq!(seats(3, "2,5", (1, 0.5)).unwrap(), ["2", "5", "2"]);
        assert_eq!(seats(8, "0,1,2,3,4", (1, 2.0)).unwrap(), ["0,1", "2,3"]);
        assert_eq!(seats(64, "GPU-8f", (1, 0.1)).unwrap().len(), 10);
        assert_eq!(seats(1, "", (4, 0.0)).unwrap(), [""]);
    }

    #[test]
    fn gpus_that_are_not_there_are_refused() {
        for list in ["", "-1", "NoDevFiles", "-1,0"] {
            assert!(seats(8, list, (1, 0.5)).unwrap_err().contains("0 are there"), "{list}");
        }
        assert!(seats(8, "0,1,2", (1, 1.5)).unwrap_err().contains("whole number"));
    }

    #[test]
    fn a_number_of_gpus_declares_them_only_where_nothing_tells_of_any() {
        let plan = SimulationPlan { nodes: 9, gpus: 1.0, most_gpus: Some(2), ..Default::default() };
        let count = |gpus| Capacity { cpus: 8, gpus }.seats_for(&plan).map(|seats| seats.len());
        assert_eq!(count(None), Ok(2));
        assert_eq!(count(Some(gpus::numbered(1))), Ok(1));
        assert_eq!(count(Some(gpus::numbered(4))), Ok(2));
        assert!(count(Some(Vec::new())).is_err());
    }

    #[test]
    fn the_gpus_share_the_cores_that_workers_may_use() {
        let on_each = |most_cpus| {
            let plan = SimulationPlan { nodes: 99, cpus: 2, most_cpus, ..Default::default() };
            Capacity { cpus: 26, gpus: Some(gpus::numbered(4)) }.workers_per_gpu(&plan)
        };
        assert_eq!([None, Some(16), Some(2)].map(on_each), [3, 2, 1]);
    }

    #[test]
    fn parts_cover_all_cores_and_none_is_empty() {
        let cores = [4, 5, 6, 7, 9];
        let parts = |of| (0..of).map(|number| part_of(&cores, number, of)).collect::<Vec<_>>();
        assert_eq!(parts(2), [&cores[..2], &cores[2..]]);
        assert!(parts(8).iter().all(|part| part.len() == 1));
    }
}
