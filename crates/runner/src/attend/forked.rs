//! Starts a campaign's ServerApps from a process that has imported their libraries.
//! `server/fork_server.py` is the other side.
//!
//! No run waits for that process. Until it is ready, and for an app whose libraries cannot be
//! forked, a ServerApp starts as a new program.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{self, Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::{process::Command, sync::Mutex, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use umbel_host::{
    THIS_PROGRAM,
    channel::{Channel, file_with},
    preload,
    python::environments::AppEnv,
};

use super::files::AppFiles;
use crate::{
    frames::Project,
    transfer::blocking,
    workers::{Component, ForkServer},
};

/// Tells a shim the process id of its ServerApp, which waits at the other end of its standard input.
const FORKED: &str = "UMBEL_FORKED_APP";
/// Runs that are further apart than this gain little, and an idle server should not hold PyTorch.
const IDLE_LIMIT: Duration = Duration::from_mins(15);

/// An app in an environment.
#[derive(Clone)]
pub struct Forkable {
    pub(super) python: PathBuf,
    pub(super) env: AppEnv,
    pub(super) project: Project,
    pub(super) fab: Bytes,
}

impl Forkable {
    /// A project's folder is named by the FAB's hash.
    fn is(&self, other: &Self) -> bool {
        (&self.env, &self.project) == (&other.env, &other.project)
    }
}

enum Stage {
    Importing(AbortOnDropHandle<Option<ForkServer>>),
    Ready(Box<ForkServer>),
    Unfit,
}

struct Kept {
    app: Forkable,
    stage: Stage,
    _expiry: AbortOnDropHandle<()>,
}

/// Serves the app that was started last.
#[derive(Default)]
pub struct AppForks(Arc<Mutex<Option<Kept>>>);

impl AppForks {
    /// Returns the shim's process id and a channel that tells of its exit, unless the caller is to
    /// start it. No ServerApp may see the variables in `withheld`.
    pub async fn start(
        &self,
        app: Forkable,
        shim: &Command,
        files: &AppFiles,
        withheld: &[OsString],
    ) -> Option<(u32, Channel)> {
        let mut kept = self.0.lock().await;
        let stage = match kept.take().filter(|kept| kept.app.is(&app)).map(|kept| kept.stage) {
            Some(Stage::Importing(task)) if task.is_finished() => {
                let server = task.now_or_never().and_then(|server| server.ok().flatten());
                server.map_or(Stage::Unfit, |server| Stage::Ready(server.into()))
            }
            Some(stage) => stage,
            None => import(&app, withheld),
        };
        let (stage, started) = match stage {
            Stage::Ready(mut server) => match fork(&mut server, &app, shim, files).await {
                Ok(Some(started)) => (Stage::Ready(server), Some(started)),
                // Packages have changed, or the process has gone.
                Ok(None) | Err(_) => (import(&app, withheld), None),
            },
            stage => (stage, None),
        };
        let own = Arc::downgrade(&self.0);
        let expiry = tokio::spawn(async move {
            sleep(IDLE_LIMIT).await;
            if let Some(own) = own.upgrade() {
                own.lock().await.take();
            }
        });
        *kept = Some(Kept { app, stage, _expiry: AbortOnDropHandle::new(expiry) });
        started
    }
}

fn import(app: &Forkable, withheld: &[OsString]) -> Stage {
    let (Forkable { python, env, project, fab }, withheld) = (app.clone(), withheld.to_vec());
    let import = async move {
        let project = blocking(move || project.install(&fab)).await?;
        let adjust = |command: &mut Command| {
            withheld.iter().for_each(|name| _ = command.env_remove(name));
            command.stdout(Stdio::null()).stderr(Stdio::null());
        };
        let mut server = ForkServer::spawn(&python, &env, "server", None, adjust)?;
        server.open(&project).await?;
        let preloaded = server.preload(&Vec::new(), Some(Component::ServerApp)).await?;
        preloaded.obstacle.map_or(Ok(server), |cause| Err(anyhow::Error::msg(cause)))
    };
    let tell = |why: &_| tracing::info!("each ServerApp imports its libraries anew: {why:#}");
    let import = import.map(move |server| server.inspect_err(tell).ok());
    Stage::Importing(AbortOnDropHandle::new(tokio::spawn(import)))
}

async fn fork(
    server: &mut ForkServer,
    app: &Forkable,
    shim: &Command,
    files: &AppFiles,
) -> anyhow::Result<Option<(u32, Channel)>> {
    if !server.open(&app.project).await? {
        return Ok(None);
    }
    let (shim, here) = (shim.as_std(), env::current_dir()?);
    let program = Path::new("/proc").join(fs::read_link("/proc/self")?).join("exe");
    debug_assert_eq!(shim.get_program(), THIS_PROGRAM);
    let places = [&path::absolute(&files.dir)?, shim.get_current_dir().unwrap_or(&here), &program];
    let words = places.into_iter().map(Path::as_os_str).chain([OsStr::new("umbel")]);
    let words = file_of(words.chain(shim.get_args()))?;
    let variables = variables(shim.get_envs().map(|(name, it)| (name.into(), it.map(Into::into))))?;
    let (exits, teller) = Channel::pair()?;
    let pid = server.start_shim(&[teller.as_fd(), words.as_fd(), variables.as_fd()]).await?;
    Ok(Some((pid, exits)))
}

fn file_of(words: impl Iterator<Item = impl AsRef<OsStr>>) -> io::Result<File> {
    file_with(&Vec::from_iter(words.map(|word| word.as_ref().as_bytes().to_vec())).join(&0))
}

/// This process's variables, with these set or removed.
fn variables(changes: impl Iterator<Item = (OsString, Option<OsString>)>) -> io::Result<File> {
    let own = env::vars_os().map(|(name, value)| (name, Some(value)));
    let all: BTreeMap<_, _> = own.chain(changes).collect();
    file_of(all.into_iter().filter_map(|(name, value)| Some([name, value?].join(OsStr::new("=")))))
}

/// In a shim. Lets its ServerApp begin and returns its process id, if that has been forked.
pub(super) async fn release(input: &OwnedFd, output: &File) -> io::Result<Option<u32>> {
    let Some(pid) = env::var(FORKED).ok().and_then(|pid| pid.parse().ok()) else { return Ok(None) };
    let (name, library) = preload::variable()?;
    let changes = [(name.into(), Some(library)), (FORKED.into(), None)];
    let variables = variables(changes.into_iter())?;
    let app = Channel::new(io::stdin().as_fd().try_clone_to_owned()?)?;
    let frame = serde_json::json!({ "release": {} });
    app.send(&frame, &[input.as_fd(), output.as_fd(), variables.as_fd()]).await?;
    Ok(Some(pid))
}
