//! The Python environments that ServerApps are started in, and the choice among them.

use std::{
    collections::BTreeSet,
    fs,
    path::{self, Path, PathBuf},
    str::FromStr,
};
use std::{env, io};
use std::{ffi::OsString, os::unix::ffi::OsStringExt, process::Command, sync::OnceLock};

use pep440_rs::{Version, VersionSpecifiers};
use umbel_wire::flower::{fab::Manifest, releases::Release};

pub const SERVER_APP: &str = "flwr-serverapp";
/// The name of the environment on the server's `PATH`.
const DEFAULT: &str = "default";

#[derive(Clone, Debug, PartialEq)]
pub struct AppEnv {
    pub name: String,
    /// Absolute, since a ServerApp may be started in its output folder.
    pub bin: PathBuf,
}

/// `NAME=PATH`
impl FromStr for AppEnv {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, folder) = (text.split_once('=').filter(|(name, _)| !name.is_empty())).ok_or(
            "give a name and the folder of a Python environment, as in old=/opt/flwr-1.22",
        )?;
        let bin = path::absolute(folder).map_err(|error| error.to_string())?.join("bin");
        if !bin.join(SERVER_APP).is_file() {
            return Err(format!(
                "there is no {}; install flwr there",
                bin.join(SERVER_APP).display()
            ));
        }
        Ok(Self { name: name.to_owned(), bin })
    }
}

impl AppEnv {
    pub fn on_path() -> Option<Self> {
        Self::of_program(SERVER_APP)
    }

    /// That of the `python` on `PATH`, since flwr has had programs of its own only from release 1.13.
    pub fn for_scripts() -> Option<Self> {
        Self::of_program("python").or_else(|| Self::of_program("python3"))
    }

    /// The environment that has this program, which is looked up as a shell would.
    pub fn of_program(program: &str) -> Option<Self> {
        let bin = path::absolute(which::which(program).ok()?.parent()?).ok()?;
        let bin = behind_shims(&bin).filter(|real| real.join(program).is_file()).unwrap_or(bin);
        Some(Self { name: DEFAULT.to_owned(), bin })
    }

    /// The version of its flwr. It is read from the package's record, since starting Python takes
    /// seconds. `None` if there is no record, or if several Pythons here have different versions.
    pub fn version(&self) -> Option<String> {
        let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
        let pythons = entries(&self.bin.with_file_name("lib"));
        let packages = pythons.flat_map(|python| {
            ["site-packages", "dist-packages"].map(|name| python.path().join(name))
        });
        let versions = packages.flat_map(|folder| entries(&folder)).filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let (package, version) = name.strip_suffix(".dist-info")?.split_once('-')?;
            ["flwr", "flwr_nightly"].contains(&package).then(|| version.to_owned())
        });
        let mut versions: BTreeSet<_> = versions.collect();
        versions.pop_first().filter(|_| versions.is_empty())
    }

    /// `PATH` with this environment in front.
    pub fn path(&self) -> io::Result<OsString> {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let folders = [self.bin.clone()].into_iter().chain(env::split_paths(&inherited));
        env::join_paths(folders).map_err(io::Error::other)
    }

    pub fn release(&self) -> Option<Release> {
        self.version()?.parse().ok()
    }
}

/// pyenv, asdf and mise put a folder of stand-ins on `PATH`. This finds the folder with the real
/// programs, and asks only once because that takes a tenth of a second.
fn behind_shims(bin: &Path) -> Option<PathBuf> {
    const PRINT_FOLDER: &str = "import sysconfig; print(sysconfig.get_path('scripts'), end='')";
    static REAL: OnceLock<Option<PathBuf>> = OnceLock::new();
    let ask = || {
        let answer = Command::new(bin.join("python3")).args(["-c", PRINT_FOLDER]).output().ok()?;
        answer.status.success().then(|| OsString::from_vec(answer.stdout).into())
    };
    bin.ends_with("shims").then(|| REAL.get_or_init(ask).clone())?
}

/// Those given with `--app-env`. The one on `PATH` is looked up each time.
#[derive(Clone, Debug, Default)]
pub struct AppEnvs(pub Vec<AppEnv>);

impl AppEnvs {
    pub fn names(&self) -> Vec<String> {
        let others = self.0.iter().map(|env| env.name.as_str()).filter(|&name| name != DEFAULT);
        [DEFAULT].into_iter().chain(others).map(Into::into).collect()
    }

    /// The default comes first.
    fn all(&self) -> Vec<AppEnv> {
        let (default, others): (Vec<_>, Vec<_>) =
            self.0.iter().cloned().partition(|env| env.name == DEFAULT);
        default.into_iter().next().or_else(AppEnv::on_path).into_iter().chain(others).collect()
    }

    /// The environment for an app and, where there was a choice, why that one.
    pub fn choose(
        &self,
        asked: Option<&str>,
        app: &Manifest,
    ) -> Result<(AppEnv, Option<String>), String> {
        let mut all = self.all();
        if app.script.is_some() && self.0.iter().all(|env| env.name != DEFAULT) {
            all.retain(|env| env.name != DEFAULT);
            all.insert(0, AppEnv::for_scripts().ok_or("python is not on the server's PATH")?);
        }
        let listed = || {
            let each = all
                .iter()
                .map(|env| format!("{} (flwr {})", env.name, env.version().unwrap_or("?".into())));
            Some(each.collect::<Vec<_>>().join(", "))
                .filter(|text| !text.is_empty())
                .unwrap_or("none".into())
        };
        if let Some(name) = asked.or(app.app_env.as_deref()) {
            let env = all.iter().find(|env| env.name == name).ok_or_else(|| {
                format!("the server has no environment `{name}` (--app-env); it has {}", listed())
            })?;
            return Ok((env.clone(), Some("it was asked for".to_owned())));
        }

        let first = all.first().cloned().ok_or_else(|| {
            format!("{SERVER_APP} is not on the server's PATH; install flwr and start the server in that environment")
        })?;
        let wanted = match flwr_requirement(&app.dependencies) {
            _ if self.0.is_empty() => return Ok((first, None)),
            None if app.flwr_target.is_none() => {
                return Ok((first, Some("the app asks for no release".to_owned())));
            }
            wanted => wanted.unwrap_or_default(),
        };
        let specifiers: VersionSpecifiers = wanted
            .parse()
            .map_err(|_| format!("cannot read the app's requirement `flwr{wanted}`"))?;
        // Templates give the release that they were written for as a lower bound.
        let target = app.flwr_target.as_deref().and_then(|version| version.parse::<Release>().ok());
        let fitting = all.iter().filter_map(|env| {
            let version: Version = env.version()?.parse().ok()?;
            let release = env.release()?;
            let distance = target.map(|target| (release < target, release.0.abs_diff(target.0)));
            specifiers.contains(&version).then_some(((distance, version), env))
        });
        let (_, env) = fitting.min_by(|a, b| a.0.cmp(&b.0)).ok_or_else(|| {
            format!("the app needs flwr{wanted}, and the server has {}; add one with --app-env, or name one for the run", listed())
        })?;
        let reason = match &app.flwr_target {
            Some(version) => {
                format!("it is the nearest to the app's flwr-version-target {version}")
            }
            None => format!("it is the oldest with flwr{wanted}"),
        };
        Ok((env.clone(), Some(reason)))
    }
}

/// The `>=1.22` of `flwr[simulation]>=1.22`, if flwr is required in some versions only.
fn flwr_requirement(dependencies: &[String]) -> Option<String> {
    dependencies.iter().find_map(|line| {
        let line = line.split(';').next()?.replace([' ', '(', ')'], "");
        let (package, versions) = line.split_at(line.find(['<', '>', '=', '!', '~', '@'])?);
        let is_flwr = package.split('[').next()?.eq_ignore_ascii_case("flwr");
        (is_flwr && !versions.starts_with('@')).then(|| versions.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(
        asked: Option<&str>,
        dependency: &str,
        target: Option<&str>,
    ) -> Result<String, String> {
        let root = tempfile::tempdir().unwrap();
        let envs =
            [("default", "1.32.0"), ("old", "1.22.0"), ("new", "1.42.0")].map(|(name, version)| {
                let packages = root.path().join(name).join("lib/python3.11/site-packages");
                fs::create_dir_all(packages.join("flwr_datasets-0.5.0.dist-info")).unwrap();
                fs::create_dir_all(packages.join(format!("flwr-{version}.dist-info"))).unwrap();
                AppEnv { name: name.to_owned(), bin: root.path().join(name).join("bin") }
            });
        let app = Manifest {
            dependencies: vec!["flwr-datasets>=9".to_owned(), dependency.to_owned()],
            flwr_target: target.map(Into::into),
            ..Manifest::default()
        };
        AppEnvs(envs.into()).choose(asked, &app).map(|(env, _)| env.name)
    }

    #[test]
    fn the_name_decides_then_the_target_then_the_requirement() {
        assert_eq!(chosen(Some("new"), "flwr==1.22.0", None).unwrap(), "new");
        assert_eq!(chosen(None, "flwr>=1.22", Some("1.40.0")).unwrap(), "new");
        assert_eq!(
            chosen(None, "Flwr[simulation] (>= 1.21, <2); os_name == 'posix'", None).unwrap(),
            "old"
        );
        assert_eq!(chosen(None, "flwr>1.32.0", None).unwrap(), "new");
        assert_eq!(chosen(None, "flwr", None).unwrap(), "default");
    }

    #[test]
    fn a_wish_that_none_meets_is_told_with_what_there_is() {
        for error in [chosen(Some("gpu"), "flwr", None), chosen(None, "flwr~=1.25.0", None)] {
            assert!(error.unwrap_err().contains("default (flwr 1.32.0), old (flwr 1.22.0)"));
        }
    }
}
