//! Defaults for when the binary is started under the name `flower-superlink`.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;
use umbel_host::python::environments::AppEnv;

use super::Flags;

/// The `N` of the `flwr` 1.N on `PATH`.
fn installed_minor() -> Option<u32> {
    if let Some(release) = AppEnv::on_path().and_then(|env| env.release()) {
        return Some(release.0);
    }
    // Slower, but it also finds one that is installed from its source.

    let output = Command::new("flwr").arg("--version").output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let version = text.split_whitespace().find_map(|word| word.strip_prefix("1."))?;
    version.split('.').next()?.parse().ok()
}

/// Listens where that release's own server would, and keeps state apart for each address.
pub fn apply_defaults(flags: &mut Flags) -> anyhow::Result<()> {
    let minor = installed_minor().unwrap_or(u32::MAX);
    let addresses = &mut flags.addresses;
    if flags.simulation {
        // Stock opens no Fleet API then, so its port may well be taken.
        addresses.fleet_api_address.get_or_insert("127.0.0.1:0".to_owned());
    }
    let is_on = |name: &str| env::var(name).is_ok_and(|value| value == "1");
    let grpc_listeners = [
        (&mut addresses.serverappio_api_address, 9091, minor <= 34),
        (
            &mut addresses.fleet_api_address,
            9092,
            minor <= 39 || is_on("FLWR_INTERNAL_GRPC_FLEET_API"),
        ),
        (
            &mut addresses.control_api_address,
            9093,
            minor <= 36 || is_on("FLWR_INTERNAL_GRPC_CONTROL_API"),
        ),
    ];
    for (address, port, is_open) in grpc_listeners {
        if is_open {
            address.get_or_insert(format!("0.0.0.0:{port}"));
        }
    }
    if minor >= 35 {
        addresses.port.get_or_insert(8000);
    }

    // `flwr` names this file for the server that it manages, and stock may have written it.
    if let Some(database) = &mut flags.database
        && Path::new(database).ends_with("local-superlink/state.db")
    {
        *database = Path::new(database).with_file_name("umbel.db").display().to_string();
    }
    if flags.dir.is_none() {
        let home = env::var_os("FLWR_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".flwr")));
        let control_port =
            addresses.control_api_address.as_deref().and_then(|a| a.rsplit(':').next());
        let port = addresses
            .port
            .map_or_else(|| control_port.unwrap_or_default().to_owned(), |port| port.to_string());
        let name = format!("umbel/{}-{port}", umbel_host::hostname());
        flags.dir = Some(
            home.context("set FLWR_HOME or --dir, for there is no home directory")?.join(name),
        );
    }
    Ok(())
}
