//! Defaults for when the binary is started under the name `flower-superlink`.

use std::{env, path::Path, process::Command};

use anyhow::Context;
use umbel_host::python::{environments::AppEnv, flwr};
use umbel_wire::flower::releases::Release;

use super::flags::Flags;

/// The release of the flwr on `PATH`.
fn installed_release() -> Option<Release> {
    if let Some(release) = AppEnv::on_path().and_then(|env| env.release()) {
        return Some(release);
    }
    // Slower, but it also finds one that is installed from its source.
    let output = Command::new("flwr").arg("--version").output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    text.split_whitespace().find_map(|word| word.parse().ok())
}

/// Listens where that release's own server would, and keeps state apart for each address.
pub fn apply_defaults(flags: &mut Flags) -> anyhow::Result<()> {
    let stock = installed_release().unwrap_or(Release::newest_known()).facts();
    let addresses = &mut flags.addresses;
    if flags.simulation {
        // Stock opens no Fleet API then, so its port may well be taken.
        addresses.fleet.get_or_insert("127.0.0.1:0".to_owned());
    }
    // These variables make later releases open the old ports again.
    let old = Release::oldest().facts();
    let if_on =
        |name, port: Option<u16>| port.filter(|_| env::var(name).is_ok_and(|value| value == "1"));
    let grpc_listeners = [
        (&mut addresses.runtime, stock.runtime_port),
        (
            &mut addresses.fleet,
            stock.fleet_port.or(if_on("FLWR_INTERNAL_GRPC_FLEET_API", old.fleet_port)),
        ),
        (
            &mut addresses.control,
            stock.control_port.or(if_on("FLWR_INTERNAL_GRPC_CONTROL_API", old.control_port)),
        ),
    ];
    for (address, port) in grpc_listeners {
        *address = address.take().or(port.map(|port| format!("0.0.0.0:{port}")));
    }
    addresses.port = addresses.port.or(stock.http_port);

    // `flwr` names this file for the server that it manages, and stock may have written it.
    if let Some(database) = &mut flags.database
        && Path::new(database).ends_with("local-superlink/state.db")
    {
        *database = Path::new(database).with_file_name("umbel.db").display().to_string();
    }
    if flags.dir.is_none() {
        let home = flwr::home(None).context("give --dir")?;
        let control_port = addresses.control.as_deref().and_then(|a| a.rsplit(':').next());
        let port = addresses
            .port
            .map_or_else(|| control_port.unwrap_or_default().to_owned(), |port| port.to_string());
        let name = format!("umbel/{}-{port}", umbel_host::hostname());
        flags.dir = Some(home.join(name));
    }
    Ok(())
}
