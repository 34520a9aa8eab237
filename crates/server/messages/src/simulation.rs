//! The settings of a simulation, as Flower sends them and as the runner needs them.

use std::num::NonZeroU32;

use umbel_run_state::{Engine, GpuShare, Simulation};
use umbel_wire::{Fault, flower::SimulationConfig, umbel::runner::SimulationPlan};

pub fn simulation(config: SimulationConfig) -> Result<Simulation, Fault> {
    let nodes = config.num_supernodes.map(NonZeroU32::try_from).transpose();
    let settings = Simulation {
        num_supernodes: nodes
            .map_err(|_| Fault::malformed("`num-supernodes` must be 1 or more"))?,
        client_resources_num_cpus: config.client_resources_num_cpus,
        client_resources_num_gpus: config.client_resources_num_gpus.map(GpuShare::Fixed),
        backend: config.backend,
        verbose: config.verbose,
        init_args_num_cpus: config.init_args_num_cpus,
        init_args_num_gpus: config.init_args_num_gpus,
        init_args_logging_level: config.init_args_logging_level,
        init_args_log_to_driver: config.init_args_log_to_driver,
        ..Simulation::default()
    };
    settings.check().map_err(Fault::malformed).map(|()| settings)
}

pub fn simulation_config(settings: Simulation) -> SimulationConfig {
    SimulationConfig {
        num_supernodes: settings.num_supernodes.map(NonZeroU32::get),
        client_resources_num_cpus: settings.client_resources_num_cpus,
        client_resources_num_gpus: settings.client_resources_num_gpus.map(GpuShare::number),
        backend: settings.backend,
        verbose: settings.verbose,
        init_args_num_cpus: settings.init_args_num_cpus,
        init_args_num_gpus: settings.init_args_num_gpus,
        init_args_logging_level: settings.init_args_logging_level,
        init_args_log_to_driver: settings.init_args_log_to_driver,
    }
}

pub fn simulation_plan(settings: &Simulation) -> SimulationPlan {
    let settings = settings.clone().over(Simulation::usual());
    SimulationPlan {
        is_for_ray: settings.engine() == Engine::Ray,
        is_warm: settings.warm.unwrap_or(true),
        nodes: settings.num_supernodes.map_or(1, NonZeroU32::get),
        cpus: settings.client_resources_num_cpus.unwrap_or(1),
        gpus: settings.client_resources_num_gpus.map_or(0.0, GpuShare::number),
        fills_gpus: settings.client_resources_num_gpus == Some(GpuShare::Auto),
        most_cpus: settings.init_args_num_cpus,
        most_gpus: settings.init_args_num_gpus,
        is_for_script: settings.is_script(),
    }
}
