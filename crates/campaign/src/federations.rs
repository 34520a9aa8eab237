//! Flower's own settings for a simulation.
//!
//! They are in the app's `[tool.flwr.federations]`, which `flwr build` leaves out of the FAB. From
//! release 1.26, any `flwr` command moves that table to `[superlink]` in Flower's `config.toml`.

use std::{
    collections::BTreeMap,
    fs, io,
    num::NonZeroU32,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use umbel_run_state::{GpuShare, Simulation};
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

/// The federations of one file.
#[derive(Default)]
struct Federations {
    file: PathBuf,
    default: Option<String>,
    /// The `options` of each one that has any.
    options: BTreeMap<String, toml::Value>,
    /// Those that simulate on this host and have no options.
    plain: Vec<String>,
}

/// The settings of one federation, and where they were found.
#[derive(Clone, Debug)]
pub struct Chosen {
    pub settings: Simulation,
    pub name: String,
    pub file: PathBuf,
}

impl Federations {
    fn of(file: PathBuf, table: Option<&toml::Value>) -> Self {
        let default = table.and_then(|all| all.get("default")?.as_str()).map(str::to_owned);
        let mut found = Self { file, default, ..Self::default() };
        for (name, entry) in table.and_then(toml::Value::as_table).into_iter().flatten() {
            let address = entry.get("address").and_then(toml::Value::as_str);
            match entry.get("options") {
                Some(options) => _ = found.options.insert(name.clone(), options.clone()),
                None if address.is_some_and(|it| it.starts_with(":local")) => {
                    found.plain.push(name.clone())
                }
                None => {}
            }
        }
        found
    }

    fn get(&self, name: &str) -> Result<Option<Chosen>, String> {
        let settings = match self.options.get(name) {
            Some(options) => settings_of(options).map_err(|cause| {
                format!("the options of federation `{name}` in {}: {cause}", self.file.display())
            })?,
            None if self.plain.iter().any(|plain| plain == name) => Simulation::default(),
            None => return Ok(None),
        };
        Ok(Some(Chosen { settings, name: name.to_owned(), file: self.file.clone() }))
    }

    /// The default one if it has options, or else any, as long as `given` makes them all alike.
    fn usual(&self, given: &Simulation) -> Result<Option<Chosen>, String> {
        match &self.default {
            Some(name) if self.options.contains_key(name) => return self.get(name),
            // Flower's own default, which the options of other apps must not disturb.
            Some(name) if self.plain.contains(name) && given.num_supernodes.is_some() => {
                return Ok(None);
            }
            _ => {}
        }
        let all = self.options.keys().filter_map(|name| self.get(name).transpose());
        let all = all.collect::<Result<Vec<_>, _>>()?;
        let outcome = |chosen: &Chosen| given.clone().over(chosen.settings.clone());
        if all.windows(2).any(|pair| outcome(&pair[0]) != outcome(&pair[1])) {
            let names: Vec<_> = all.iter().map(|chosen| chosen.name.as_str()).collect();
            return Err(format!(
                "{} has several federations that simulate, and none is the default; choose one with --federation: {}",
                self.file.display(),
                names.join(", ")
            ));
        }
        Ok(all.into_iter().next())
    }
}

fn read(file: &Path) -> Result<toml::Value, String> {
    let bytes = match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other.map_err(|error| error.to_string())?,
    };
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    nesting::check(&text).map_err(|error| error.to_string())?;
    text.parse()
        .map(toml::Value::Table)
        .map_err(|error: toml::de::Error| error.message().to_owned())
}

/// Both places where Flower keeps federations.
pub struct FlowerSettings {
    app: Federations,
    /// A fault in this file matters only if the app's own federations do not settle the choice.
    user: Result<Federations, String>,
}

impl FlowerSettings {
    /// `home` is Flower's own folder.
    pub fn read(app: &Path, home: Option<&Path>) -> Self {
        let file = app.join("pyproject.toml");
        // A FAB has no such file, and the build says what is wrong with one that cannot be read.
        let root = read(&file).ok();
        let table =
            root.as_ref().and_then(|root| root.get("tool")?.get("flwr")?.get("federations"));
        let user = home.map(|home| home.join("config.toml")).map(|file| match read(&file) {
            Ok(root) => Ok(Federations::of(file, root.get("superlink"))),
            Err(cause) => Err(format!("cannot read {}: {cause}", file.display())),
        });
        let user = user.unwrap_or_else(|| Ok(Federations::default()));
        Self { app: Federations::of(file, table), user }
    }

    /// `None` if no federation of that name simulates.
    pub fn named(&self, name: &str) -> Result<Option<Chosen>, String> {
        match self.app.get(name)? {
            None => self.user.as_ref()?.get(name),
            own => Ok(own),
        }
    }

    /// For a command that names no federation. `given` are the settings that win over Flower's.
    pub fn usual(&self, given: &Simulation) -> Result<Option<Chosen>, String> {
        match self.app.options.is_empty() {
            true => self.user.as_ref()?.usual(given),
            false => self.app.usual(given),
        }
    }

    /// For a run in one of a server's federations, which has settings of its own to fall back on.
    pub fn of_app(&self) -> Result<Option<Chosen>, String> {
        let has_default =
            self.app.default.as_ref().is_some_and(|it| self.app.options.contains_key(it));
        match has_default || self.app.options.len() == 1 {
            true => self.app.usual(&Simulation::default()),
            false => Ok(None),
        }
    }

    /// The federations that have options.
    pub fn names(&self) -> Vec<&str> {
        let files = [&self.app].into_iter().chain(&self.user);
        files.flat_map(|file| file.options.keys()).map(String::as_str).collect()
    }
}

fn settings_of(options: &toml::Value) -> Result<Simulation, String> {
    let Options { num_supernodes, backend: Backend { client_resources, init_args } } = options
        .clone()
        .try_into()
        .map_err(|error: toml::de::Error| error.to_string().trim().replace('\n', " "))?;
    // Ray takes fractions of a core, and a worker here has at least one.
    let whole = |count: Option<f32>| count.map(|count| count.ceil() as u32);
    let settings = Simulation {
        num_supernodes,
        client_resources_num_cpus: whole(client_resources.num_cpus).map(|count| count.max(1)),
        client_resources_num_gpus: client_resources.num_gpus.map(GpuShare::Fixed),
        init_args_num_cpus: whole(init_args.num_cpus),
        init_args_num_gpus: whole(init_args.num_gpus),
        ..Simulation::default()
    };
    settings.check().map(|()| settings).map_err(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "small.options.num-supernodes = 3\nlarge.options.num-supernodes = 50\n";

    fn flower(app: &str, user: &str) -> FlowerSettings {
        let of = |text: &str| {
            Federations::of("file".into(), Some(&toml::Value::Table(text.parse().unwrap())))
        };
        FlowerSettings { app: of(app), user: Ok(of(user)) }
    }

    fn nodes(chosen: Result<Option<Chosen>, String>) -> Option<u32> {
        chosen.unwrap()?.settings.num_supernodes.map(NonZeroU32::get)
    }

    #[test]
    fn the_default_federation_counts_and_then_the_only_one_that_simulates() {
        let usual = |app, user| nodes(flower(app, user).usual(&Simulation::default()));
        let large = format!("default = 'large'\n{TWO}");
        let only = "default = 'far'\nfar.address = 'a:1'\nsmall.options.num-supernodes = 3";
        assert_eq!(usual(&large, ""), Some(50));
        assert_eq!(usual(only, &large), Some(3));
        assert_eq!(usual("far.address = 'a:1'", &large), Some(50));
        assert_eq!(usual("", ""), None);
    }

    #[test]
    fn a_choice_between_several_is_refused_unless_it_changes_nothing() {
        let given = Simulation { num_supernodes: NonZeroU32::new(7), ..Simulation::default() };
        for flower in [flower(TWO, ""), flower("", TWO)] {
            let refusal = flower.usual(&Simulation::default()).unwrap_err();
            assert!(refusal.ends_with("--federation: large, small"), "{refusal}");
            assert!(flower.usual(&given).is_ok());
            assert_eq!(nodes(flower.named("small")), Some(3));
            assert_eq!(nodes(flower.named("other")), None);
        }
        let stock = format!("default = 'local'\nlocal.address = ':local:'\n{TWO}");
        assert_eq!(nodes(flower("", &stock).usual(&given)), None);
    }

    #[test]
    fn resources_are_read_in_both_spellings_and_a_wrong_value_is_named() {
        let text = "a.options.backend.client-resources = { num-cpus = 0.5, num_gpus = 1 }";
        let settings = flower(text, "").named("a").unwrap().unwrap().settings;
        assert_eq!(settings.client_resources_num_cpus, Some(1));
        assert_eq!(settings.client_resources_num_gpus, Some(GpuShare::Fixed(1.0)));
        let refusal = flower("a.options.num-supernodes = 'x'", "").named("a").unwrap_err();
        assert!(refusal.contains("num-supernodes"));
    }
}
