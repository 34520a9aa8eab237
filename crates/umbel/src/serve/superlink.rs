//! Defaults for when the binary is started under the name `flower-superlink`.

use std::{env, path::PathBuf, process::Command};

use anyhow::Context;

use super::Flags;

/// The `N` of the `flwr` 1.N on `PATH`.
fn installed_minor() -> Option<u32> {
    let output = Command::new("flwr").arg("--version").output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let version = text.split_whitespace().find_map(|word| word.strip_prefix("1."))?;
    version.split('.').next()?.parse().ok()
}

/// Listens where that release's own server would, and keeps state apart for each address.
pub fn apply_defaults(flags: &mut Flags) -> anyhow::Result<()> {
    let minor = installed_minor().unwrap_or(u32::MAX);
    let addresses = &mut flags.addresses;
    let grpc_listeners = [
        (&mut addresses.serverappio_api_address, 9091, 34),
        (&mut addresses.fleet_api_address, 9092, 39),
        (&mut addresses.control_api_address, 9093, 36),
    ];
    for (address, port, last_minor) in grpc_listeners {
        if minor <= last_minor {
            address.get_or_insert(format!("0.0.0.0:{port}"));
        }
    }
    if minor >= 35 {
        addresses.port.get_or_insert(8000);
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
        let name = format!("umbel/{}-{port}", crate::server_file::this_host());
        flags.dir = Some(
            home.context("set FLWR_HOME or --dir, for there is no home directory")?.join(name),
        );
    }
    Ok(())
}
