//! What a node's ClientApps may reach on its host.
//!
//! Without a policy that is everything but the node's own files. With one, it is only the system,
//! the Python environment, and what the policy lists.

use std::{
    env,
    ffi::OsString,
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use tempfile::TempDir;
use umbel_host::{
    confine::{Boundary, Extent, Hiding, Network, Preload, Remedies},
    python::folders::PythonFolders,
};
use umbel_runner::workers::Confinement;
use umbel_wire::state_files;

use super::{Policy, audit::Audit};
use crate::NodeFiles;

/// With these, an app could sign in at the proxy.
const PROXY_VARIABLES: [&str; 7] = [
    "all_proxy",
    "ALL_PROXY",
    "grpc_proxy",
    "http_proxy",
    "HTTP_PROXY",
    "https_proxy",
    "HTTPS_PROXY",
];
/// Libraries would otherwise keep these caches in the home folder, which a policy does not open.
const CACHE_VARIABLES: [&str; 6] = [
    "CUDA_CACHE_PATH",
    "FLWR_HOME",
    "MPLCONFIGDIR",
    "NUMBA_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "UV_CACHE_DIR",
];
const HOME_FOLDERS: [&str; 4] = [".cache", ".config", ".flwr", ".local"];
const LOOK_AT_COVERS_EVERY: Duration = Duration::from_millis(100);

/// Whose apps a node gets.
#[derive(Clone, Copy, PartialEq)]
pub enum Serves {
    /// It shares the directory of a server that has no accounts.
    ItsOwnUser,
    OtherPeople,
}

#[derive(Clone)]
pub struct Confiner {
    /// Without any run's own folders.
    boundary: Boundary,
    /// The directory that the node may share with a server that has accounts.
    dir: PathBuf,
    /// The join token and the policy's files, as the operator has named them. A link among them may
    /// lead to another file later.
    secrets: Vec<PathBuf>,
    withheld: Vec<&'static str>,
    private: PathBuf,
}

/// The folders that one run may use among the node's own.
#[derive(Default)]
pub(crate) struct RunPaths {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
}

impl Confiner {
    /// `secrets` are further files to keep from apps, and `withheld` variables.
    pub fn new(
        files: &NodeFiles,
        dir: &Path,
        secrets: Vec<PathBuf>,
        withheld: &[&'static str],
    ) -> anyhow::Result<Self> {
        let dir = dir.canonicalize().or_else(|_| path::absolute(dir))?;
        let folder = NodeFiles::folder_in(&dir);
        let mut protected = vec![folder.canonicalize().unwrap_or(folder)];
        if !files.key().starts_with(&protected[0]) {
            // The key lies among other files, and a mount can cover only what is there.
            for folder in files.folders() {
                umbel_host::make_private_dir(&folder)
                    .with_context(|| format!("cannot make {}", folder.display()))?;
            }
            protected.extend(files.folders().into_iter().chain([files.key().into()]));
            protected.extend(Some(files.audit()).filter(|it| !it.starts_with(files.site())));
        }
        Audit::of(files).open().context("cannot make the node's audit")?;
        protected.extend(real_files(&secrets));
        // A folder that is not there has nothing to hide.
        protected.retain(|path| path.is_file() || path.is_dir());
        let boundary = Boundary { protected, ..Boundary::default() };
        Ok(Self { boundary, dir, secrets, withheld: withheld.into(), private: files.runs() })
    }

    /// For a node without a policy. `None` if it works for its own user, on a host where confining
    /// those apps would get in their way.
    pub fn by_default(mut self, serves: Serves) -> anyhow::Result<Option<Self>> {
        self.boundary.extent = Extent::Everything(Hiding::Mounts);
        let Err(obstacle) = self.boundary.try_out() else {
            let watcher = self.clone();
            thread::spawn(move || watcher.keep_covered());
            return Ok(Some(self));
        };
        if serves == Serves::ItsOwnUser {
            tracing::info!("its user's own ClientApps run unconfined ({obstacle})");
            return Ok(None);
        }
        self.boundary.extent = Extent::Everything(Hiding::Rules);
        if let Err(obstacle) = self.boundary.try_out() {
            bail!(
                "other people's ClientApps could read this node's key and change its audit ({obstacle}). \
                 To accept that, give --no-confinement"
            );
        }
        // An app could not make them, if the home folder is above the node's files.
        for folder in env::home_dir().iter().flat_map(|home| HOME_FOLDERS.map(|it| home.join(it))) {
            let _ = fs::create_dir_all(folder);
        }
        self.warn_of_closed_folders(env::current_dir().ok().as_slice());
        Ok(Some(self))
    }

    pub async fn by_policy(mut self, policy: &Policy, python: &Path) -> anyhow::Result<Self> {
        self.secrets.extend(policy.files.iter().cloned());
        let boundary = &mut self.boundary;
        boundary.protected.extend(real_files(&policy.files));
        for path in policy.read.iter().chain(&policy.write) {
            let Ok(real) = path.canonicalize() else {
                tracing::warn!("the policy lists {}, which does not exist", path.display());
                continue;
            };
            let is_own = boundary.protected.iter().any(|own| real.starts_with(own));
            ensure!(!is_own, "the policy cannot open {}, which is the node's own", path.display());
        }
        // An app that may write to an allowed folder could otherwise replace one inside it with a link.
        let fixed = |paths: &[PathBuf]| {
            Vec::from_iter(paths.iter().map(|path| path.canonicalize().unwrap_or(path.clone())))
        };
        (boundary.readable, boundary.writable) = (fixed(&policy.read), fixed(&policy.write));
        boundary.readable.retain(|path| !boundary.writable.iter().any(|it| path.starts_with(it)));
        let writable = boundary.writable.clone();
        boundary
            .writable
            .retain(|path| !writable.iter().any(|it| it != path && path.starts_with(it)));
        boundary.readable.extend(PythonFolders::of(python).await?.code);
        boundary.readable.push(python.to_owned());
        boundary.network = policy.network;
        if policy.network == Network::Closed {
            self.withheld.extend(PROXY_VARIABLES);
        }
        self.boundary.try_out().context("this host cannot enforce the policy")?;
        self.warn_of_closed_folders(&self.boundary.writable);
        Ok(self)
    }

    fn warn_of_closed_folders(&self, folders: &[PathBuf]) {
        for folder in folders {
            if let Some(own) = self.boundary.protected.iter().find(|it| it.starts_with(folder)) {
                tracing::warn!(
                    "ClientApps cannot add files directly to {}, because {} is inside it; keep that \
                     elsewhere to change this",
                    folder.display(),
                    own.display()
                );
            }
        }
    }

    /// The server may start, or get its accounts, after the node.
    fn boundary_now(&self) -> Boundary {
        let mut boundary = self.boundary.clone();
        if boundary.extent == Extent::System || state_files::has_accounts(&self.dir) {
            let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
            let own = entries.filter(|it| it.file_name().to_str().is_some_and(state_files::is_own));
            boundary.protected.extend(own.map(|entry| entry.path()));
        }
        boundary.protected.extend(real_files(&self.secrets));
        boundary.protected.sort();
        boundary.protected.dedup();
        boundary.note_covered();
        boundary
    }

    /// Closes a new join token, or a new file of the server, to the apps that are already at work.
    /// It asks again and again, because a network file system gives no notice of changes.
    fn keep_covered(&self) -> ! {
        let mut known = self.boundary_now();
        loop {
            thread::sleep(LOOK_AT_COVERS_EVERY);
            let now = self.boundary_now();
            if !known.can_become(&now) {
                if let Err(error) = now.cover_again() {
                    tracing::warn!(
                        "ended an app from which a new secret could not be hidden: {error}"
                    );
                }
                known = now;
            }
        }
    }

    /// The words to put before a SuperNode, which has no use for any of the node's files.
    pub(crate) fn prefix(&self) -> io::Result<Vec<OsString>> {
        self.boundary_now().prefix(Preload::Nothing)
    }

    pub(crate) fn withheld(&self) -> &[&'static str] {
        &self.withheld
    }

    /// For a fork server that is to get a run's folders later. `None` if that cannot be done here.
    pub(crate) fn between_runs(&self) -> Option<Confinement> {
        let has_mounts = self.boundary.can_become(&self.boundary);
        let (confinement, _) = has_mounts.then(|| self.for_run("", RunPaths::default()))?.ok()?;
        Some(Confinement { account: None, ..confinement })
    }

    /// Also returns the run's temporary folder, if it cannot use the host's.
    pub(crate) fn for_run(
        &self,
        account: &str,
        paths: RunPaths,
    ) -> io::Result<(Confinement, Option<TempDir>)> {
        umbel_host::make_private_dir(&self.private)?;
        let (mut boundary, mut variables) = (self.boundary_now(), Vec::new());
        paths.writable.iter().try_for_each(|folder| umbel_host::make_private_dir(folder))?;
        boundary.readable.extend(paths.readable);
        boundary.writable.extend(paths.writable);

        // The path of a socket among the node's files could be too long.
        let mut temporary = tempfile::Builder::new();
        temporary.prefix("umbel-").permissions(fs::Permissions::from_mode(0o700));
        let has_hosts = boundary.extent == Extent::Everything(Hiding::Mounts);
        let temporary = (!has_hosts).then(|| temporary.tempdir()).transpose()?;
        if let Some(folder) = temporary.as_ref().map(TempDir::path) {
            boundary.writable.push(folder.to_owned());
            variables.push(("TMPDIR", folder.into()));
            let caches = CACHE_VARIABLES.into_iter().filter(|_| boundary.extent == Extent::System);
            variables.extend(caches.map(|name| (name, folder.join(name.to_lowercase()).into())));
        }
        if boundary.network == Network::Closed {
            // Hugging Face's libraries then use their cache at once, without minutes of retries.
            variables.push(("HF_HUB_OFFLINE", "1".into()));
        }
        let (name, explanation) = boundary.explanation(remedies(&boundary));
        variables.push((name, explanation.into()));
        let (withheld, private) = (self.withheld.clone(), self.private.clone());
        Ok((
            Confinement {
                boundary,
                variables,
                withheld,
                private,
                account: Some(account.to_owned()),
            },
            temporary,
        ))
    }
}

/// The files that these paths lead to now. A token may come through a pipe, which is none.
fn real_files(paths: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
    paths.iter().filter_map(|path| path.canonicalize().ok()).filter(|path| path.is_file())
}

fn remedies(boundary: &Boundary) -> Remedies {
    if boundary.extent != Extent::System {
        let remedy = "on this host, the site must keep its --dir outside that folder to allow that";
        let denier = "the node's confinement".to_owned();
        return Remedies {
            denier,
            read: remedy.to_owned(),
            write: remedy.to_owned(),
            network: None,
        };
    }
    Remedies {
        denier: "the site's policy".to_owned(),
        read: "its key `read` would allow that".to_owned(),
        write: "its key `write` would allow that".to_owned(),
        network: (boundary.network == Network::Closed)
            .then(|| "its key `network` would allow that".to_owned()),
    }
}
