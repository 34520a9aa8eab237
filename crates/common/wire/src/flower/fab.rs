//! Flower app bundles: zip files with a `pyproject.toml` at the top.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Cursor, Read},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::zip_directory;
use crate::nesting::{self, TooDeep};

/// Flower's own limit, which its CLI applies when it builds.
pub const MAX_FAB_BYTES: usize = 10 << 20;
/// Every node unpacks the FAB.
const MAX_UNPACKED_BYTES: u128 = 256 << 20;
const MAX_FILES: usize = 50_000;
const MAX_PYPROJECT_BYTES: u64 = 1 << 20;

/// A folder in a FAB with files that Umbel has added. They are not among the app's own.
pub const ADDED_FOLDER: &str = ".umbel-added";
/// Describes a script. It leaves the name `pyproject.toml` to the script's own project.
pub const SCRIPT_MANIFEST: &str = ".umbel-added/pyproject.toml";
/// The texts of a simulation's files of devices, as a JSON object by their names.
pub const DEVICE_FILES: &str = ".umbel-added/devices.json";

/// `[tool.umbel.script]`, which only Umbel writes. `server/script.py` reads it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Script {
    /// From the FAB's top. A script has either this or a `module`.
    pub path: Option<String>,
    pub module: Option<String>,
    /// `{KEY}` stands for a value of the run's config, and `{{` and `}}` for braces.
    pub args: Vec<String>,
    /// Where the FAB was packed from. A run outside a campaign executes the real files there.
    pub folder: Option<PathBuf>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Manifest {
    /// `publisher/name`
    pub app: String,
    pub version: String,
    /// `[tool.flwr.app.config]`, with nested keys joined by dots.
    pub config: toml::Table,
    /// `[tool.umbel.placement]`
    pub placement: toml::Table,
    /// `app-env` in `[tool.umbel]`
    pub app_env: Option<String>,
    /// `resume = false` in `[tool.umbel]`
    pub no_resume: bool,
    /// As pip reads them.
    pub dependencies: Vec<String>,
    /// `flwr-version-target`
    pub flwr_target: Option<String>,
    pub script: Option<Script>,
}

#[derive(Debug, thiserror::Error)]
pub enum FabError {
    #[error("the FAB is {0} bytes; the limit is {MAX_FAB_BYTES}")]
    TooLarge(usize),
    #[error(
        "the FAB unpacks to more than the limit of {MAX_UNPACKED_BYTES} bytes or {MAX_FILES} files"
    )]
    TooLargeUnpacked,
    #[error("the FAB's zip directory is wrong about {0}; build the FAB again with `flwr build`")]
    WrongDirectory(String),
    #[error("the FAB is not a zip file: {0}")]
    NotZip(zip::result::ZipError),
    #[error("cannot read pyproject.toml in the FAB: {0}")]
    Unreadable(std::io::Error),
    #[error("pyproject.toml in the FAB is larger than {MAX_PYPROJECT_BYTES} bytes")]
    LargePyproject,
    #[error("in pyproject.toml in the FAB, {0}")]
    TooDeep(#[from] TooDeep),
    #[error("pyproject.toml in the FAB does not describe a Flower ServerApp: {0}")]
    Invalid(#[from] toml::de::Error),
    #[error("run config key `{key}` is not in the app's [tool.flwr.app.config], which has {known}")]
    UnknownKey { key: String, known: String },
}

#[derive(Deserialize)]
struct Pyproject {
    project: Project,
    tool: Tool,
}

#[derive(Deserialize)]
struct Project {
    name: String,
    version: String,
    #[serde(default)]
    dependencies: Vec<String>,
}

#[derive(Deserialize)]
struct Tool {
    flwr: Flwr,
    #[serde(default)]
    umbel: UmbelTable,
}

/// A misspelt placement must not send the run to any node.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct UmbelTable {
    app_env: Option<String>,
    placement: toml::Table,
    resume: Option<bool>,
    script: Option<Script>,
    /// The runner reads this.
    #[serde(rename = "stateless")]
    _stateless: bool,
    #[serde(rename = "preload")]
    _preload: Vec<String>,
}

#[derive(Deserialize)]
struct Flwr {
    app: AppTable,
}

#[derive(Deserialize)]
struct AppTable {
    publisher: String,
    #[serde(rename = "flwr-version-target")]
    flwr_target: Option<String>,
    #[serde(default)]
    config: toml::Table,
    #[serde(rename = "components")]
    _components: Components,
}

#[derive(Deserialize)]
struct Components {
    #[serde(rename = "serverapp")]
    _server_app: String,
}

/// Refuses a FAB whose directory admits to more than the limits.
fn open(fab: &[u8]) -> Result<zip::ZipArchive<Cursor<&[u8]>>, FabError> {
    if fab.len() > MAX_FAB_BYTES {
        return Err(FabError::TooLarge(fab.len()));
    }
    let mut zip = zip::ZipArchive::new(Cursor::new(fab)).map_err(FabError::NotZip)?;
    let files = zip.len();
    let sizes = (0..files).map(|index| zip.by_index_raw(index).map(|file| u128::from(file.size())));
    if files > MAX_FILES
        || sizes.sum::<Result<u128, _>>().map_err(FabError::NotZip)? > MAX_UNPACKED_BYTES
    {
        return Err(FabError::TooLargeUnpacked);
    }
    Ok(zip)
}

/// Checks the size, packed and unpacked. It unpacks each file to count its bytes, so it blocks.
pub fn check_size(fab: &[u8]) -> Result<(), FabError> {
    let mut zip = open(fab)?;
    if zip_directory::count_entries(fab, zip.central_directory_start()) != Some(zip.len()) {
        return Err(FabError::WrongDirectory("which files there are".to_owned()));
    }
    let mut packed_left = fab.len() as u64;
    for index in 0..zip.len() {
        let mut file = zip.by_index(index).map_err(FabError::NotZip)?;
        // Files that share their packed bytes could take hours to unpack, and yield nothing.
        packed_left = (packed_left.checked_sub(file.compressed_size()))
            .ok_or_else(|| FabError::WrongDirectory("the packed sizes".to_owned()))?;
        let size = file.size();
        if io::copy(&mut file.by_ref().take(size + 1), &mut io::sink()).ok() != Some(size) {
            let what = format!("the size or checksum of {:?}", file.name());
            return Err(FabError::WrongDirectory(what));
        }
    }
    Ok(())
}

fn manifest_name(zip: &zip::ZipArchive<Cursor<&[u8]>>) -> &'static str {
    zip.index_for_name(SCRIPT_MANIFEST).map_or("pyproject.toml", |_| SCRIPT_MANIFEST)
}

/// The content of the file that [`Manifest::read`] reads.
pub fn manifest_file(fab: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let name = manifest_name(&zip::ZipArchive::new(Cursor::new(fab))?);
    Ok(read_files(fab, [name])?.remove(name))
}

/// By their names.
pub fn device_files(fab: &[u8]) -> io::Result<BTreeMap<String, String>> {
    let file = read_files(fab, [DEVICE_FILES])?.remove(DEVICE_FILES);
    Ok(file.map(|json| serde_json::from_slice(&json)).transpose()?.unwrap_or_default())
}

impl Manifest {
    pub fn read(fab: &[u8]) -> Result<Self, FabError> {
        let mut zip = open(fab)?;
        let name = manifest_name(&zip);
        let file = zip.by_name(name).map_err(|e| FabError::Unreadable(e.into()))?;
        let mut text = String::new();
        file.take(MAX_PYPROJECT_BYTES + 1)
            .read_to_string(&mut text)
            .map_err(FabError::Unreadable)?;
        if text.len() as u64 > MAX_PYPROJECT_BYTES {
            return Err(FabError::LargePyproject);
        }
        nesting::check(&text)?;
        let Pyproject { project, tool } = toml::from_str(&text)?;
        let app = tool.flwr.app;
        let config = flatten(app.config);
        Ok(Self {
            app: format!("{}/{}", app.publisher, project.name),
            version: project.version,
            config,
            placement: tool.umbel.placement,
            app_env: tool.umbel.app_env,
            no_resume: tool.umbel.resume == Some(false),
            dependencies: project.dependencies,
            flwr_target: app.flwr_target,
            script: tool.umbel.script.filter(|_| name == SCRIPT_MANIFEST),
        })
    }

    /// A script declares no keys, and so takes any.
    pub fn check_override(&self, key: &str) -> Result<(), FabError> {
        if self.script.is_some() || self.config.contains_key(key) {
            return Ok(());
        }
        let known: Vec<_> = self.config.keys().map(String::as_str).collect();
        let known = if known.is_empty() { "no keys".to_owned() } else { known.join(", ") };
        Err(FabError::UnknownKey { key: key.to_owned(), known })
    }
}

pub fn file_names(fab: &[u8]) -> Result<Vec<String>, FabError> {
    let zip = zip::ZipArchive::new(Cursor::new(fab)).map_err(FabError::NotZip)?;
    Ok(zip.file_names().map(str::to_owned).collect())
}

/// The contents of those of the named files that the FAB has.
pub fn read_files<'a>(
    fab: &[u8],
    names: impl IntoIterator<Item = &'a str>,
) -> io::Result<BTreeMap<String, Vec<u8>>> {
    let (mut zip, mut files) = (zip::ZipArchive::new(Cursor::new(fab))?, BTreeMap::new());
    for name in names {
        let Some(index) = zip.index_for_name(name) else { continue };
        let file = zip.by_index(index)?;
        let size = file.size();
        file.take(size).read_to_end(files.entry(name.to_owned()).or_default())?;
    }
    Ok(files)
}

/// Calls `take` with the name and the content of each file that flwr installs.
pub fn each_file(
    fab: &[u8],
    mut take: impl FnMut(&Path, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let mut zip = zip::ZipArchive::new(Cursor::new(fab))?;
    for index in 0..zip.len() {
        let file = zip.by_index(index)?;
        let name = file.enclosed_name().ok_or(io::ErrorKind::InvalidFilename)?;
        if file.is_file() && !name.starts_with(".info") {
            let size = file.size();
            take(&name, &mut file.take(size))?;
        }
    }
    Ok(())
}

/// Writes the app's files below `folder`, as flwr does when it installs the app.
pub fn unpack(fab: &[u8], folder: &Path) -> io::Result<()> {
    each_file(fab, |name, content| {
        let path = folder.join(name);
        fs::create_dir_all(path.with_file_name(""))?;
        io::copy(content, &mut File::create(path)?).map(drop)
    })
}

/// The files that are in one FAB only, or whose size or checksum differs. `is_result` picks
/// files that do not count if only the new FAB has them.
pub fn changed_files(
    old: &[u8],
    new: &[u8],
    is_result: impl Fn(&str) -> bool,
) -> Result<Vec<String>, FabError> {
    let files = |fab| {
        let mut zip = zip::ZipArchive::new(Cursor::new(fab))?;
        let entries = (0..zip.len()).map(|index| {
            zip.by_index_raw(index).map(|file| (file.name().to_owned(), file.size(), file.crc32()))
        });
        entries.collect::<Result<BTreeSet<_>, _>>()
    };
    let (old, new) = (files(old).map_err(FabError::NotZip)?, files(new).map_err(FabError::NotZip)?);
    let differing = old.symmetric_difference(&new);
    let counted = differing.filter(|file| old.contains(*file) || !is_result(&file.0));
    let mut names: Vec<_> = counted.map(|file| file.0.clone()).collect();
    names.dedup();
    // Flower's own list of the other files.
    names.retain(|name| !name.starts_with(".info/"));
    Ok(names)
}

fn table_of(file: &[u8]) -> Option<toml::Table> {
    std::str::from_utf8(file).ok()?.parse().ok()
}

/// flwr writes a FAB's `pyproject.toml` anew, without comments and federations.
pub fn is_packed_form_of(packed: &[u8], live: &[u8]) -> bool {
    let without_federations = |file| {
        let mut table = table_of(file)?;
        table.get_mut("tool")?.get_mut("flwr")?.as_table_mut()?.remove("federations");
        Some(table)
    };
    without_federations(packed).is_some_and(|table| Some(table) == without_federations(live))
}

/// Such a file may lie in an app's folder, and is no part of the app.
pub fn is_campaign_file(file: &[u8]) -> bool {
    let has_text = |table: &toml::Table, key| table.get(key).is_some_and(toml::Value::is_str);
    table_of(file).is_some_and(|table| {
        has_text(&table, "name")
            && ["app", "script", "module"].iter().any(|key| has_text(&table, key))
    })
}

/// Joins the keys of nested tables with dots, as Flower does for run configs.
pub fn flatten(table: toml::Table) -> toml::Table {
    let mut flat = toml::Table::new();
    for (key, value) in table {
        match value {
            toml::Value::Table(inner) => {
                flat.extend(flatten(inner).into_iter().map(|(k, v)| (format!("{key}.{k}"), v)));
            }
            value => drop(flat.insert(key, value)),
        }
    }
    flat
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const PYPROJECT: &str = r#"
        project = { name = "digits", version = "1.0" }
        [tool.flwr.app]
        publisher = "lab"
        components.serverapp = "a:app"
        config = { rounds = 3, optimizer.lr = 0.1 }
    "#;

    fn read(name: &str, text: &str) -> Result<Manifest, FabError> {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(text.as_bytes()).unwrap();
        Manifest::read(&zip.finish().unwrap().into_inner())
    }

    #[test]
    fn knows_the_app_and_its_nested_keys() {
        let manifest = read("pyproject.toml", &PYPROJECT.replace('\n', "\r\n")).unwrap();
        assert_eq!((&*manifest.app, &*manifest.version), ("lab/digits", "1.0"));
        manifest.check_override("optimizer.lr").unwrap();
        let error = manifest.check_override("lr").unwrap_err().to_string();
        assert!(error.contains("`lr`") && error.ends_with("optimizer.lr, rounds"), "{error}");
    }

    #[test]
    fn refuses_what_cannot_run() {
        assert!(matches!(Manifest::read(b"text"), Err(FabError::NotZip(_))));
        assert!(matches!(read("other.toml", PYPROJECT), Err(FabError::Unreadable(_))));
        let bomb = "#".repeat(2 << 20);
        assert!(matches!(read("pyproject.toml", &bomb), Err(FabError::LargePyproject)));
        let error = read("pyproject.toml", &PYPROJECT.replace("serverapp", "agentapp"));
        assert!(error.unwrap_err().to_string().contains("serverapp"));
    }
}
