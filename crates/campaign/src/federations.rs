//! The simulation settings in an app's `[tool.flwr.federations]`.
//!
//! They are read from the app's folder, since `flwr build` leaves that table out of the FAB.

use std::{collections::BTreeMap, fs, num::NonZeroU32, path::Path};

use serde::Deserialize;
use umbel_run_state::Simulation;
use umbel_wire::nesting;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Options {
    #[serde(alias = "num_supernodes")]
    num_supernodes: Option<NonZeroU32>,
    backend: Backend,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Backend {
    #[serde(alias = "client_resources")]
    client_resources: Resources,
    #[serde(alias = "init_args")]
    init_args: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Resources {
    #[serde(alias = "num_cpus")]
    num_cpus: Option<f32>,
    #[serde(alias = "num_gpus")]
    num_gpus: Option<f32>,
}

/// Those of the default federation, or else of the only one that simulates.
pub fn simulation_defaults(app: &Path) -> Result<Simulation, String> {
    let file = app.join("pyproject.toml");
    // A FAB has no such file, and the build says what is wrong with one that cannot be read.
    let Ok(bytes) = fs::read(&file) else { return Ok(Simulation::default()) };
    parse(&encoding_rs::UTF_8.decode(&bytes).0)
        .map_err(|cause| format!("[tool.flwr.federations] in {}: {cause}", file.display()))
}

fn parse(text: &str) -> Result<Simulation, String> {
    let root = nesting::check(text).ok().and_then(|()| text.parse::<toml::Table>().ok());
    let federations = root
        .as_ref()
        .and_then(|root| root.get("tool")?.get("flwr")?.get("federations")?.as_table());
    let Some(federations) = federations else { return Ok(Simulation::default()) };
    let simulating: BTreeMap<_, _> = federations
        .iter()
        .filter_map(|(name, table)| Some((name.as_str(), table.get("options")?)))
        .collect();
    let default = federations.get("default").and_then(|name| simulating.get(name.as_str()?));
    let Some(&chosen) = default.or(simulating.values().next().filter(|_| simulating.len() == 1))
    else {
        return Ok(Simulation::default());
    };
    let Options { num_supernodes, backend: Backend { client_resources, init_args } } = chosen
        .clone()
        .try_into()
        .map_err(|error: toml::de::Error| error.to_string().trim().replace('\n', " "))?;
    // Ray takes fractions of a core, and a worker here has at least one.
    let whole = |count: Option<f32>| count.map(|count| count.ceil() as u32);
    let settings = Simulation {
        num_supernodes,
        client_resources_num_cpus: whole(client_resources.num_cpus).map(|count| count.max(1)),
        client_resources_num_gpus: client_resources.num_gpus,
        init_args_num_cpus: whole(init_args.num_cpus),
        init_args_num_gpus: whole(init_args.num_gpus),
        ..Simulation::default()
    };
    settings.check().map(|()| settings).map_err(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(default: &str, rest: &str) -> Result<Simulation, String> {
        parse(&format!(
            "[tool.flwr.federations]\ndefault = '{default}'\nremote.address = 'a:1'\n{rest}"
        ))
    }

    #[test]
    fn the_default_federation_counts_and_then_the_only_one_that_simulates() {
        let (small, large) =
            ("small.options.num-supernodes = 3\n", "large.options.num-supernodes = 50\n");
        let nodes =
            |default, rest: &str| read(default, rest).unwrap().num_supernodes.map(NonZeroU32::get);
        assert_eq!(nodes("large", &[small, large].concat()), Some(50));
        assert_eq!(nodes("remote", small), Some(3));
        assert_eq!(nodes("remote", &[small, large].concat()), None);
    }

    #[test]
    fn resources_are_read_in_both_spellings_and_a_wrong_value_is_named() {
        let text = "a.options.backend.client-resources = { num-cpus = 0.5, num_gpus = 1 }";
        let settings = read("a", text).unwrap();
        assert_eq!(settings.client_resources_num_cpus, Some(1));
        assert_eq!(settings.client_resources_num_gpus, Some(1.0));
        assert!(
            read("a", "a.options.num-supernodes = 'x'").unwrap_err().contains("num-supernodes")
        );
    }
}
