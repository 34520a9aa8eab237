//! Which of the job's variables `srun` sees when it starts one of Umbel's steps.
//!
//! `srun` takes many variables for options, and each release of SLURM adds some. One that binds GPUs
//! or cores to tasks would leave a step a part of its host, and the experiment fewer nodes. Apps may
//! need any of them, so a variable that is withheld from `srun` travels under another name.

use std::{env, ffi::OsString, io, os::unix::process::CommandExt};

use tokio::process::Command;
use umbel_host::THIS_PROGRAM;

const WITHHELD: &str = "UMBEL_WITHHELD_";
/// The starts of the names that are known to leave a step all of the job's share of its host. They
/// say which job and cluster this is, how to reach it, and what limits and container a step has.
const HARMLESS: &[&str] = &[
    "SLURM_ARRAY_",
    "SLURM_CLUSTER_NAME",
    "SLURM_CONF",
    "SLURM_CONTAINER",
    "SLURM_CPUS_ON_NODE",
    "SLURM_CPU_FREQ_REQ",
    "SLURM_DEBUG",
    "SLURM_GPUS_ON_NODE",
    "SLURM_GPU_FREQ",
    "SLURM_HET_SIZE",
    "SLURM_JOBID",
    "SLURM_JOB_",
    "SLURM_JWT",
    "SLURM_MEM_PER_",
    "SLURM_MPI_TYPE",
    "SLURM_NETWORK",
    "SLURM_NNODES",
    "SLURM_NODELIST",
    "SLURM_NODE_ALIASES",
    "SLURM_OOM_KILL_STEP",
    "SLURM_PRIO_PROCESS",
    "SLURM_RLIMIT_",
    "SLURM_RUNTIME",
    "SLURM_SACK_",
    "SLURM_SPANK_",
    "SLURM_STEPMGR",
    "SLURM_SUBMIT_",
    "SLURM_TASKS_PER_NODE",
    "SLURM_TASK_EPILOG",
    "SLURM_TASK_PROLOG",
    "SLURM_THREADS_PER_CORE",
    "SLURM_UMASK",
    "SLURM_WORKING_CLUSTER",
    "SRUN_CONTAINER",
    "SRUN_RUNTIME",
];
/// `srun` would add these to the GPUs that a step names, or narrow those.
const ABOUT_GPUS: &[&str] =
    &["SLURM_GPUS", "SLURM_GPU_BIND", "SLURM_NTASKS_PER_GPU", "SLURM_TRES_BIND"];

fn is_among(name: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.starts_with(start))
}

/// Whether the variable might leave a step less than all that the job has on its host.
pub(super) fn may_narrow(name: &str) -> bool {
    is_among(name, &["SLURM_", "SRUN_"]) && !is_among(name, HARMLESS)
}

pub(super) fn is_about_gpus(name: &str) -> bool {
    is_among(name, ABOUT_GPUS) && may_narrow(name)
}

pub(super) fn withhold(srun: &mut Command, is_withheld: fn(&str) -> bool) {
    for (name, value) in env::vars_os() {
        if let Some(name) = name.to_str().filter(|name| is_withheld(name)) {
            srun.env_remove(name).env(format!("{WITHHELD}{name}"), value);
        }
    }
}

/// Becomes `umbel` with these arguments, and with the withheld variables under their own names.
/// Those that SLURM has set for the step stand.
pub fn exec_in_step(arguments: &[OsString]) -> io::Error {
    let mut command = std::process::Command::new(THIS_PROGRAM);
    for (carrier, value) in env::vars_os() {
        if let Some(name) = carrier.to_str().and_then(|it| it.strip_prefix(WITHHELD)) {
            command.env_remove(&carrier).env(name, env::var_os(name).unwrap_or(value));
        }
    }
    command.arg0("umbel").args(arguments).exec()
}
