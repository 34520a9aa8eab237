//! Which processes a job has for its nodes, where they run, and what each gets of its host.

use std::{num::NonZeroU16, ops::Range};

use umbel_host::resources::{Capacity, part_of};
use umbel_wire::umbel::runner::SimulationPlan;

use super::slurm::Host;
use crate::usage;

/// How the user wants nodes to share a host. By default, a real node has a host to itself.
#[derive(Clone, Copy, Default)]
pub struct Packing {
    pub nodes_per_host: Option<NonZeroU16>,
    /// For each node.
    pub gpus: Option<f32>,
}

/// One `umbel node` or `umbel workers`.
#[derive(Debug)]
pub(super) struct Place {
    pub name: String,
    /// `None` is the server's host, without SLURM.
    pub host: Option<Host>,
    pub role: Role,
}

#[derive(Debug)]
pub(super) enum Role {
    /// With the arguments for `umbel pin`, if it gets only a part of its host.
    Real(Option<Vec<String>>),
    /// With these of its host's seats, for one of the simulations that go on at once.
    /// `most_cpus` is for the workers of all those together.
    Workers { team: usize, seats: Range<usize>, most_cpus: Option<u32> },
}

impl Packing {
    pub(super) fn is_given(self) -> bool {
        self.nodes_per_host.is_some() || self.gpus.is_some()
    }

    /// How many nodes have GPUs on a host, if they ask for any.
    fn room(self, capacity: &Capacity) -> anyhow::Result<Option<usize>> {
        let seats = self.gpus.filter(|&share| share > 0.0).map(|share| capacity.gpu_seats(share));
        Ok(seats.transpose().map_err(usage)?.map(|seats| seats.len()))
    }

    fn refusal(self, count: usize, host: &str, capacity: &Capacity) -> anyhow::Error {
        let (asked, found) = (self.gpus.unwrap_or_default(), capacity.gpu_count());
        usage(format!(
            "{count} nodes with {asked} GPUs each do not fit on the {found} GPUs of {host}"
        ))
    }

    fn parts(self, prefix: &str, host: Option<&Host>, count: usize) -> Vec<Place> {
        let part = |number: usize| {
            let mut pin = vec![number.to_string(), count.to_string()];
            pin.extend(self.gpus.map(|share| format!("--gpus={share}")));
            let role = Role::Real(self.is_given().then_some(pin));
            Place { name: format!("{prefix}-{number}"), host: host.cloned(), role }
        };
        (0..count).map(part).collect()
    }

    pub(super) fn local(self, count: usize, capacity: &Capacity) -> anyhow::Result<Vec<Place>> {
        match self.room(capacity)? {
            Some(room) if room < count => Err(self.refusal(count, "this host", capacity)),
            _ => Ok(self.parts("local", None, count)),
        }
    }

    /// A host without the GPUs for one node is left out, as is the CPU part of a heterogeneous job.
    pub(super) fn spread(self, hosts: &[(Host, Capacity)]) -> anyhow::Result<Vec<Place>> {
        let mut places = Vec::new();
        for (host, capacity) in hosts {
            let asked = self.nodes_per_host.map(|count| usize::from(count.get()));
            let count = match (asked, self.room(capacity)?) {
                (_, Some(0)) => 0,
                (Some(asked), Some(room)) if room < asked => {
                    return Err(self.refusal(asked, &host.name, capacity));
                }
                (asked, room) => asked.or(room).unwrap_or(1),
            };
            places.extend(self.parts(&host.name, Some(host), count));
        }
        match places.is_empty() {
            true => Err(lack_of_gpus(self.gpus.unwrap_or_default())),
            false => Ok(places),
        }
    }
}

fn lack_of_gpus(share: f32) -> anyhow::Error {
    usage(format!("each node asks for {share} GPUs, and no host for nodes has them"))
}

/// Deals the hosts' workers out to `teams`, each of which serves one simulation at a time.
pub(super) fn workers(
    hosts: Vec<(Option<Host>, Capacity)>,
    mut plan: SimulationPlan,
    workers_per_host: Option<NonZeroU16>,
    teams: usize,
) -> anyhow::Result<Vec<Place>> {
    let limit =
        workers_per_host.map(|count| u32::from(count.get()).saturating_mul(plan.cpus.max(1)));
    plan.most_cpus = plan.most_cpus.into_iter().chain(limit).min();
    if plan.gpus > 0.0 {
        Capacity { cpus: 1, gpus: None }.gpu_seats(plan.gpus).map_err(usage)?;
    }
    let unbounded = SimulationPlan { nodes: u32::MAX, ..plan };
    let seats = hosts.iter().enumerate().flat_map(|(place, (_, capacity))| {
        let count = capacity.seats_for(&unbounded).map_or(0, |seats| seats.len());
        (0..count).map(move |seat| (place, seat))
    });
    let seats: Vec<_> = seats.collect();
    if seats.is_empty() {
        return Err(lack_of_gpus(plan.gpus));
    }
    // Neither run would know that the other's workers have taken the memory.
    if plan.fills_gpus && seats.len() < teams {
        return Err(usage(format!(
            "--node-gpus auto needs a GPU for each of the {teams} runs that go on at once, and there is room for {}; lower `concurrency`, or give a fraction",
            seats.len()
        )));
    }
    let (mut places, nodes) = (Vec::new(), plan.nodes as usize);
    for team in 0..teams {
        let own = part_of(&seats, team, teams);
        for on_host in own[..own.len().min(nodes)].chunk_by(|a, b| a.0 == b.0) {
            let (place, first) = on_host[0];
            let host = hosts[place].0.clone();
            let name = host.as_ref().map_or("local", |host| &host.name);
            let name = if teams == 1 { name.to_owned() } else { format!("{name}-{team}") };
            places.push(Place {
                name,
                host,
                role: Role::Workers {
                    team,
                    seats: first..first + on_host.len(),
                    most_cpus: plan.most_cpus,
                },
            });
        }
    }
    Ok(places)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(sizes: &[(usize, usize)]) -> Vec<(Host, Capacity)> {
        let host = |(&(cpus, gpus), number)| {
            let gpus = Some((0..gpus).map(|index: usize| index.to_string()).collect());
            (Host { name: format!("h{number}"), component: None }, Capacity { cpus, gpus })
        };
        sizes.iter().zip(1..).map(host).collect()
    }

    fn seats(sizes: &[(usize, usize)], nodes: u32, gpus: f32, teams: usize) -> Vec<String> {
        let hosts = hosts(sizes).into_iter().map(|(host, capacity)| (Some(host), capacity));
        let plan = SimulationPlan { nodes, cpus: 1, gpus, ..Default::default() };
        let places = workers(hosts.collect(), plan, None, teams).unwrap();
        let show = |Place { name, role, .. }| match role {
            Role::Workers { seats, .. } => format!("{name} {seats:?}"),
            Role::Real(_) => name,
        };
        places.into_iter().map(show).collect()
    }

    #[test]
    fn a_simulation_gets_every_seat_that_fits_and_no_more_than_it_has_nodes() {
        assert_eq!(seats(&[(2, 0), (6, 0)], 100, 0.0, 1), ["h1 0..2", "h2 0..6"]);
        assert_eq!(seats(&[(8, 0), (8, 1), (8, 2)], 10, 0.5, 1), ["h2 0..2", "h3 0..4"]);
        assert_eq!(seats(&[(4, 0), (4, 0), (4, 0)], 2, 0.0, 1), ["h1 0..2"]);
    }

    #[test]
    fn each_run_that_goes_on_at_once_has_seats_of_its_own_if_there_are_enough() {
        let sizes = [(4, 4), (4, 2)];
        assert_eq!(seats(&sizes, 9, 1.0, 2), ["h1-0 0..3", "h1-1 3..4", "h2-1 0..2"]);
        assert_eq!(seats(&[(1, 0)], 5, 0.0, 2), ["h1-0 0..1", "h1-1 0..1"]);
    }

    #[test]
    fn real_nodes_fill_the_gpus_or_are_refused() {
        let names = |per_host, gpus| {
            let packing = Packing { nodes_per_host: NonZeroU16::new(per_host), gpus };
            let places =
                packing.spread(&hosts(&[(4, 0), (4, 2)])).map_err(|error| error.to_string())?;
            Ok::<_, String>(
                places.into_iter().map(|place| place.name).collect::<Vec<_>>().join(" "),
            )
        };
        assert_eq!(names(0, Some(0.5)).unwrap(), "h2-0 h2-1 h2-2 h2-3");
        assert_eq!(names(2, None).unwrap(), "h1-0 h1-1 h2-0 h2-1");
        assert!(names(3, Some(1.0)).unwrap_err().contains("the 2 GPUs of h2"));
        assert!(names(0, Some(4.0)).unwrap_err().contains("no host"));
    }
}
