//! The flags that make `umbel node` a group of virtual nodes.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    ops::Range,
};

use anyhow::{anyhow, ensure};
use bytesize::ByteSize;
use umbel_host::resources::{Capacity, gpu_share};
use umbel_node::native::GroupOptions;
use umbel_runner::workers::STATE_MEMORY;
use umbel_wire::umbel::runner::SimulationPlan;

#[derive(clap::Args)]
#[command(next_help_heading = "Virtual nodes")]
pub struct GroupFlags {
    /// Be N nodes, with the partition ids 0 to N-1
    #[arg(long = "virtual", id = "virtual", value_name = "N", conflicts_with = "command")]
    pub count: Option<NonZeroU32>,
    /// Be only the Ith of so many equal parts of those nodes, counted from 0
    #[arg(long, requires = "virtual", value_name = "I/PARTS", value_parser = shard)]
    shard: Option<Shard>,
    /// Be only the nodes with these partition ids, without END
    #[arg(long, requires = "virtual", conflicts_with = "shard", value_name = "FIRST..END", value_parser = range)]
    partitions: Option<Range<u32>>,
    /// The cores of each worker
    #[arg(long, requires = "virtual", value_name = "N", default_value = "2")]
    node_cpus: NonZeroU32,
    /// The GPUs of each worker, such as 1 or 0.25
    #[arg(long, requires = "virtual", value_name = "N", default_value = "0", value_parser = gpu_share)]
    node_gpus: f32,
    /// Have at most so many workers [default: as many as fit]
    #[arg(long, requires = "virtual", value_name = "N")]
    workers: Option<NonZeroUsize>,
    /// Keep so much of a run's `context.state` in memory, and the rest in TMPDIR
    #[arg(long, requires = "virtual", value_name = "SIZE", default_value_t = ByteSize(STATE_MEMORY))]
    state_memory: ByteSize,
}

#[derive(Clone, Copy)]
struct Shard {
    part: u32,
    parts: u32,
}

fn pair(text: &str, between: &str) -> Option<(u32, u32)> {
    let (first, second) = text.split_once(between)?;
    first.parse().ok().zip(second.parse().ok()).filter(|(first, second)| first < second)
}

fn shard(text: &str) -> Result<Shard, &'static str> {
    pair(text, "/")
        .map(|(part, parts)| Shard { part, parts })
        .ok_or("give a part and the number of parts, from 0/4 to 3/4 for example")
}

fn range(text: &str) -> Result<Range<u32>, &'static str> {
    pair(text, "..").map(|(first, end)| first..end).ok_or("give a range, such as 0..50")
}

impl GroupFlags {
    pub fn options(&self) -> anyhow::Result<Option<GroupOptions>> {
        let Some(count) = self.count.map(NonZeroU32::get) else { return Ok(None) };
        let Shard { part, parts } = self.shard.unwrap_or(Shard { part: 0, parts: 1 });
        let bound = |part| (u64::from(part) * u64::from(count) / u64::from(parts)) as u32;
        let partitions = self.partitions.clone().unwrap_or(bound(part)..bound(part + 1));
        ensure!(
            !partitions.is_empty(),
            "{count} virtual nodes leave none for shard {part}/{parts}"
        );
        ensure!(partitions.end <= count, "--partitions reaches past the {count} virtual nodes");
        let plan = SimulationPlan {
            nodes: partitions.len() as u32,
            cpus: self.node_cpus.get(),
            gpus: self.node_gpus,
            ..SimulationPlan::default()
        };
        let mut seats =
            Capacity::of_this_process().seats_for(&plan).map_err(|text| anyhow!(text))?;
        seats.truncate(self.workers.map_or(usize::MAX, NonZeroUsize::get));
        Ok(Some(GroupOptions {
            partitions,
            all_partitions: count,
            seats,
            state_memory: self.state_memory.0,
        }))
    }
}
