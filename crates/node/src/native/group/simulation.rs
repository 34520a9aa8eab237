//! The virtual nodes that a simulation brings. They run beside its ServerApp, and have its token.

use std::{env, fs, path::Path, sync::Arc};

use anyhow::{Context, anyhow};
use tokio_util::sync::CancellationToken;
use umbel_host::{
    python::{environments::AppEnv, runner},
    resources::{Capacity, Seat},
};
use umbel_runner::attend::files::{SCOPE, VirtualNodes};
use umbel_runner::{
    server_app::{link_with_token, location},
    simulation::{BRING_NODES, DESCRIBE},
};
use umbel_wire::flower::Empty;

use super::{Group, GroupOptions, STATE_MEMORY, calls};
use crate::native::{NativeOptions, Workplace, end_all};

/// Returns only when `stop` is cancelled, or with an error that the run must fail with. The
/// ServerApp meets the same refusals of the server, and reports them.
pub async fn serve_simulation(
    settings: VirtualNodes,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let VirtualNodes { server, token_file, states, installs_dependencies } = settings;
    let token = fs::read_to_string(&token_file).context("cannot read the run's token")?;
    let link = Arc::new(link_with_token(Arc::new(move || location(server.clone())), &token)?);
    if let Some(Ok(plan)) = stop.run_until_cancelled(link.call(&DESCRIBE, Empty {})).await {
        let env = AppEnv::on_path().context("flwr is not on PATH")?;
        let native = NativeOptions {
            python: runner::interpreter(&env).await.map_err(|obstacle| anyhow!(obstacle))?,
            env,
            is_warm: plan.is_warm,
            recycle: true,
            installs_dependencies,
            shares_output: true,
            node_config: Vec::new(),
            workplace: Workplace::InRun {
                outputs: env::var_os("UMBEL_RUN_DIR").context("no run")?.into(),
                states: states.into(),
                scope: Path::new(&token_file).with_file_name(SCOPE),
            },
            seat: Seat::default(),
        };
        let options = GroupOptions {
            partitions: 0..plan.nodes,
            all_partitions: plan.nodes,
            seats: Capacity::of_this_process().seats_for(&plan).map_err(|text| anyhow!(text))?,
            set: 0,
            state_memory: STATE_MEMORY,
        };
        let pool = native.pool(&options.seats);
        let work = async {
            let mask = link.call(&BRING_NODES, Empty {}).await.ok()?.into();
            let standing = Group::standing(&link, &native, &options, &pool);
            Some(Group { calls: &calls::OF_SIMULATION, mask, ..standing }.serve().await)
        };
        stop.run_until_cancelled(work).await;
        end_all(&pool).await;
    }
    stop.cancelled().await;
    Ok(())
}
