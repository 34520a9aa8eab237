//! No answer leaves before everything that it rests on is committed.

use std::{
    env,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;
use umbel_run_state::{Actor, Incident, KeyId, Settings};
use umbel_store::{Database, History, Stores, Writer};
use umbel_wire::FaultKind;

use crate::{Committer, Coordinator, NodeCaller};

const SIGABRT: i32 = 6;

async fn open(dir: &Path) -> (Coordinator, Committer) {
    let writer = Writer::open(&Database::Sqlite(dir.join("umbel.db"))).await.unwrap();
    let stores =
        Stores { dir: dir.to_owned(), blob_dir: dir.join("blobs"), bucket: None, retention: None };
    Coordinator::open(writer, &stores, Settings::default()).await.unwrap()
}

#[tokio::test]
async fn a_retry_and_a_read_wait_for_the_first_try_and_a_heartbeat_does_not() {
    let dir = tempfile::tempdir().unwrap();
    let (coordinator, committer) = open(dir.path()).await;
    let caller =
        NodeCaller { key: KeyId([1; 32]), named: None, skew: 0.0, signed_at: coordinator.now() };
    let new = caller.introduce("127.0.0.1".into(), Duration::from_secs(30));
    let register = || coordinator.register_node(&new);

    // Nothing commits yet.
    assert_eq!(register().now_or_never(), None);
    let mut retry = Box::pin(register());
    assert_eq!(retry.as_mut().now_or_never(), None);
    assert_eq!(coordinator.read(|_, _| ()).now_or_never(), None);
    assert_eq!(coordinator.heartbeat(caller).now_or_never(), Some(Ok(())));

    let stop = CancellationToken::new();
    let committing = tokio::spawn(committer.run(stop.clone()));
    let id = retry.await.unwrap();
    assert!(coordinator.history().node(id).await.unwrap().is_some());

    stop.cancel();
    committing.await.unwrap().unwrap();
    assert_eq!(register().await.unwrap_err().kind, FaultKind::Unavailable);
}

/// Runs itself again, as the process that is to abort.
#[tokio::test]
async fn a_panic_in_a_transition_ends_the_process_before_anything_is_committed() {
    const VARIABLE: &str = "UMBEL_TEST_PANIC_IN";
    let Some(dir) = env::var_os(VARIABLE).map(PathBuf::from) else {
        let dir = tempfile::tempdir().unwrap();
        let mut child = Command::new("sh");
        child.args(["-c", r#"ulimit -c 0; exec "$0" a_panic_in_a_transition"#]);
        let ended = child.arg(env::current_exe().unwrap()).env(VARIABLE, dir.path()).output();
        assert_eq!(ended.unwrap().status.signal(), Some(SIGABRT));
        let history = History::open(&Database::Sqlite(dir.path().join("umbel.db"))).await.unwrap();
        return assert_eq!(history.events(Default::default()).await.unwrap(), []);
    };
    let (coordinator, committer) = open(&dir).await;
    tokio::spawn(committer.run(CancellationToken::new()));
    let caller = coordinator.clone();
    let call = tokio::spawn(async move {
        let half = caller.transact::<()>(|state, now| {
            state.record(Incident::Started, Actor::Server, "half of a transition", now);
            panic!("the other half");
        });
        half.await
    });
    call.await.unwrap_err();
    coordinator.read(|_, _| ()).await.unwrap();
}
