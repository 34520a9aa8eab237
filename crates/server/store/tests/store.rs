//! Each test runs on SQLite, and with `--ignored` on the Postgres that `UMBEL_TEST_POSTGRES` names.

use std::{collections::HashMap, env, fs, time::Duration};

use bytes::Bytes;
use sqlx::{AssertSqlSafe, Connection, PgConnection, SqliteConnection};
use tempfile::TempDir;
use umbel_run_state::*;
use umbel_store::{Batch, Database, Error, EventFilter, History, Owner, Writer};

/// Past `i64::MAX`, where a careless cast would show.
const RUN: RunId = RunId(u64::MAX - 1);
const NOW: Time = Time(1_800_000_000_000_000);
/// More than one statement takes.
const NODES: u8 = 45;

struct Scratch {
    database: Database,
    _dir: TempDir,
}

fn sqlite() -> Scratch {
    let dir = TempDir::new().unwrap();
    Scratch { database: Database::Sqlite(dir.path().join("umbel.db")), _dir: dir }
}

async fn postgres() -> Scratch {
    let server = env::var("UMBEL_TEST_POSTGRES").expect("run through `scripts/test --postgres`");
    let name = format!("store_{}", uuid::Uuid::new_v4().simple());
    execute(&Database::Postgres(server.clone()), &format!("CREATE DATABASE {name}")).await;
    let separator = if server.contains('?') { '&' } else { '?' };
    let database = Database::Postgres(format!("{server}{separator}dbname={name}"));
    Scratch { database, _dir: TempDir::new().unwrap() }
}

async fn execute(database: &Database, sql: &str) {
    let script = sqlx::raw_sql(AssertSqlSafe(sql));
    match database {
        Database::Sqlite(path) => {
            let url = format!("sqlite://{}?mode=rwc", path.display());
            let mut connection = SqliteConnection::connect(&url).await.unwrap();
            script.execute(&mut connection).await.unwrap();
            connection.close().await.unwrap();
        }
        Database::Postgres(url) => {
            script.execute(&mut PgConnection::connect(url).await.unwrap()).await.unwrap();
        }
    }
}

macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn sqlite() {
                super::$test(&super::sqlite().database).await;
            }

            #[tokio::test]
            #[ignore = "needs Postgres: scripts/test --postgres"]
            async fn postgres() {
                super::$test(&super::postgres().await.database).await;
            }
        }
    )+};
}

on_both!(
    every_record_reads_back_as_it_was_written,
    campaigns_and_federations_read_back_as_they_were_written,
    a_failed_commit_leaves_nothing_and_the_next_succeeds,
    a_nul_in_one_callers_text_does_not_fail_the_batch,
    a_second_writer_is_refused_until_the_first_has_gone,
    a_foreign_database_is_refused,
    a_newer_format_is_refused,
);

fn submitted() -> State {
    let mut state = State::restore(Snapshot::default(), Settings::default(), NOW);
    let config = [
        ("optimizer.lr", ConfigValue::Float(1.0)),
        ("limit", ConfigValue::Float(f64::INFINITY)),
        ("rounds", ConfigValue::Integer(i64::MIN)),
        ("it's \"quoted\"", ConfigValue::Text("a\n\0b".into())),
        ("flag", ConfigValue::Bool(true)),
    ];
    let app = App {
        name: "lab/digits".into(),
        version: "1".into(),
        fab: FabHash([9; 32]),
        signature: Some("a\nsignature\n".into()),
    };
    let config = config.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
    state.submit(NewRun { id: RUN, app, config, options: Default::default() }, NOW).unwrap();
    state
}

fn envelope(root: u8) -> Envelope {
    let tree = Tree::new(vec![(ObjectId([root; 32]), 1), (ObjectId([0xf0; 32]), 0)]).unwrap();
    Envelope { encoded: Bytes::from(vec![0, root]), tree }
}

/// Commits what has changed, and checks that the database then holds just the live state.
async fn commit(writer: &mut Writer, state: &mut State) {
    let changes = state.take_changes();
    let contents = changes.objects.iter().filter(|object| object.place == ObjectLocation::Row);
    let contents = contents.map(|o| ((o.run, o.id), Bytes::copy_from_slice(&o.id.0))).collect();
    let fabs = HashMap::from([(FabHash([9; 32]), Bytes::from_static(b"zip"))]);
    writer.commit(&Batch { changes, contents, fabs, ..Batch::default() }).await.unwrap();
    let mut stored = writer.history().snapshot().await.unwrap();
    stored.sort();
    assert_eq!(stored, state.snapshot());
}

async fn every_record_reads_back_as_it_was_written(database: &Database) {
    let mut writer = Writer::open(database).await.unwrap();
    let mut state = submitted();
    let node = |n: u8| NodeId(u64::MAX - u64::from(n));
    for n in 0..NODES {
        let (address, heartbeat_interval) = ("::1".into(), Duration::from_secs(30));
        let new = NewNode {
            key: KeyId([n; 32]),
            fresh_id: node(n),
            address,
            heartbeat_interval,
            release: Some("1.42.0".into()),
        };
        let labels = [("site".to_owned(), "Zürich".to_owned())].into();
        state
            .attach(
                &new,
                Attachment {
                    name: format!("n{n}"),
                    labels,
                    supervision: if n == 9 { Supervision::Recycling } else { Supervision::Native },
                    partitions: (n == 8).then_some(3..5),
                    site: Site { umbel_version: Some("0.1.0".into()), ..Site::default() },
                    signed_at: NOW,
                },
                NOW,
            )
            .unwrap();
    }
    state.claim(None, Claimant::Executor, TokenHash([7; 32]), NOW).unwrap();
    state.start(RUN, Showing::RunOnly, NOW).unwrap();
    let batch = (0..NODES).map(|n| Instruction {
        node: node(n),
        kind: "train".into(),
        group: "3".into(),
        ttl: Duration::MAX,
        envelope: envelope(n),
    });
    let missing = state.send(RUN, batch.collect(), NOW).unwrap();
    commit(&mut writer, &mut state).await;

    for id in missing {
        let (place, addressing) = match id.0[0] {
            0xf0 => (ObjectLocation::Blob(BlobName([5; 16])), None),
            n => (
                ObjectLocation::Row,
                Some(Addressing {
                    run: RUN,
                    from: Party::App,
                    to: Party::Node(node(n)),
                    answers: None,
                }),
            ),
        };
        let record = ObjectRecord { run: RUN, id, size: 32, place, round: Some(3), summary: None };
        state
            .store_object(Party::App, Upload { record, children: vec![], addressing }, NOW)
            .unwrap();
    }
    for n in 0..3 {
        let pull = state.begin_pull(node(n), NOW);
        assert!(matches!(state.poll_pull(node(n), pull, NOW), Pulled::Message(_)));
    }
    state.confirm_delivery(node(1), RUN, ObjectId([1; 32]), NOW).unwrap();
    let reply = Reply {
        run: RUN,
        answers: ObjectId([2; 32]),
        app_error: Some("oops".into()),
        crashed: false,
        envelope: envelope(0xa0),
    };
    state.reply(node(2), reply, NOW).unwrap();
    state.drain(node(3), "maintenance", NOW);
    let join =
        Grant::Join { labels: [("a".to_owned(), "b".to_owned())].into(), uses_left: Some(2) };
    for (n, grant) in [(1, join), (2, Grant::Account(AccountRole::Admin))] {
        let record = CredentialRecord {
            hash: TokenHash([n; 32]),
            name: "lab".into(),
            grant,
            created_at: NOW,
            expires_at: None,
            parent: (n == 2).then_some(TokenHash([1; 32])),
        };
        state.add_credential(record, NOW).unwrap();
    }
    state.unregister(node(4), "gone", Actor::Node, NOW);
    let answers = Some(ObjectId([3; 32]));
    state.keep_error_reply(ErrorReplyRecord {
        run: RUN,
        id: ObjectId([0xb0; 32]),
        answers,
        object: "x".into(),
    });
    commit(&mut writer, &mut state).await;
    let history = writer.history();
    assert_eq!(history.object(RUN, ObjectId([0; 32])).await.unwrap().unwrap(), vec![0; 32]);
    assert_eq!(history.fab(FabHash([9; 32])).await.unwrap().unwrap(), "zip");

    state.stop(RUN, NOW).unwrap();
    state.revoke_credential("010101010101", NOW).unwrap();
    commit(&mut writer, &mut state).await;
    assert_eq!(state.snapshot().objects, []);
    writer.close().await;

    let history = History::open(database).await.unwrap();
    assert_eq!(history.runs(None, 0).await.unwrap(), [state.runs().get(RUN).unwrap().clone()]);
    assert_eq!(history.messages(RUN).await.unwrap().len(), usize::from(NODES));
    assert_eq!(history.unregistered_nodes().await.unwrap()[0].id, node(4));
    let filter = EventFilter { run: Some(RUN), subject: Some(Subject::Run), ..Default::default() };
    let mut kinds: Vec<_> =
        history.events(filter).await.unwrap().into_iter().map(|e| e.kind.to_string()).collect();
    kinds.dedup();
    assert_eq!(kinds, ["pending", "starting", "running", "short", "stopped"]);
    history.close().await;
}

async fn campaigns_and_federations_read_back_as_they_were_written(database: &Database) {
    let mut writer = Writer::open(database).await.unwrap();
    let mut state = submitted();
    let (id, run) = (CampaignId(u64::MAX), state.runs().get(RUN).unwrap().clone());
    state
        .create_federation(
            FederationId(u64::MAX),
            "north",
            "Zürich".into(),
            Some(Simulation::usual()),
            NOW,
        )
        .unwrap();
    let placement = "nodes = ['a']\nfederation = 'north'\nwait = 0.5\nlabels.site = 'a'";
    let plan = Plan {
        search: Some(Search {
            objective: "min:loss".parse().unwrap(),
            keys: vec!["lr".into()],
            halving: None,
        }),
        name: "mia".into(),
        fingerprint: Fingerprint {
            is_warm: Some(true),
            inputs: [("a.csv".into(), "00".into())].into(),
            ..Fingerprint::of_app(run.app.fab)
        },
        changed_files: Vec::new(),
        source: PlanSource {
            app_folder: Some("/lab".into()),
            job: Some("7".into()),
            checkout: Some(Checkout { commit: "abc".into(), is_dirty: true }),
            inputs: InputSource {
                folder: Some("/lab".into()),
                stamps: [("a.csv".into(), "11".into())].into(),
                command_files: vec!["/lab/c.toml".into()],
            },
        },
        app: run.app,
        defaults: [("seed".into(), ConfigValue::Integer(0))].into(),
        configs: vec![run.config, RunConfig::new()],
        placement: toml::from_str(placement).unwrap(),
        execution: toml::from_str("app-env = 'gpu'\nsimulation.num-supernodes = 7").unwrap(),
        policy: toml::from_str("run-timeout = 'off'\nchdir = true\nshared = ['../a']").unwrap(),
        confined: true,
    };
    state.plan_campaign(id, plan, ChangedApp::Refuse, NOW).unwrap();
    commit(&mut writer, &mut state).await;
    state.steer_campaign(id, CampaignCommand::Cancel, NOW).unwrap();
    commit(&mut writer, &mut state).await;
    assert_eq!(state.snapshot().points.len(), 2);
    state.steer_campaign(id, CampaignCommand::Forget, NOW).unwrap();
    commit(&mut writer, &mut state).await;
    writer.close().await;
}

async fn a_failed_commit_leaves_nothing_and_the_next_succeeds(database: &Database) {
    let mut writer = Writer::open(database).await.unwrap();
    let mut changes = submitted().take_changes();
    changes.logs = vec![LogEntry { run: RUN, at: NOW, text: "one key, twice".into() }; 2];
    writer.commit(&Batch { changes, ..Batch::default() }).await.unwrap_err();

    assert_eq!(writer.recover().await.unwrap(), Snapshot::default());
    commit(&mut writer, &mut submitted()).await;
    writer.close().await;
}

async fn a_nul_in_one_callers_text_does_not_fail_the_batch(database: &Database) {
    let mut writer = Writer::open(database).await.unwrap();
    let mut state = submitted();
    state.append_log(RUN, "a\0b".into(), NOW);
    state.append_log(RUN, "c".into(), NOW);
    commit(&mut writer, &mut state).await;

    let log = writer.history().log(RUN, Time(0), 10, 100).await.unwrap();
    assert_eq!([&log[0].text, &log[1].text], ["a\u{fffd}b", "c"]);
    assert_eq!(writer.history().log(RUN, log[0].at, 10, 100).await.unwrap(), log[1..]);
    // The first entry has five bytes.
    assert_eq!(writer.history().log(RUN, Time(0), 10, 5).await.unwrap(), log[..1]);
    assert_eq!(writer.history().log(RUN, Time(0), 10, 6).await.unwrap(), log);
    assert_eq!(writer.history().log_tail(RUN, Time(0), 10, 1).await.unwrap(), log[1..]);
    writer.close().await;
}

async fn a_second_writer_is_refused_until_the_first_has_gone(database: &Database) {
    let mut first = Writer::open(database).await.unwrap();
    assert!(matches!(Writer::open(database).await, Err(Error::InUse { .. })));
    commit(&mut first, &mut submitted()).await;
    first.close().await;
    Writer::open(database).await.unwrap().close().await;
}

async fn a_foreign_database_is_refused(database: &Database) {
    execute(database, "CREATE TABLE node (node_id BIGINT)").await;
    assert!(matches!(Writer::open(database).await, Err(Error::Foreign(_))));
    assert!(matches!(History::open(database).await, Err(Error::Foreign(_))));
    // This would fail if the attempt had created our tables.
    execute(database, "CREATE TABLE runs (id BIGINT)").await;
}

async fn a_newer_format_is_refused(database: &Database) {
    Writer::open(database).await.unwrap().close().await;
    match database {
        Database::Sqlite(_) => execute(database, "PRAGMA user_version = 999").await,
        Database::Postgres(_) => execute(database, "UPDATE umbel SET format = 999").await,
    }
    assert!(matches!(Writer::open(database).await, Err(Error::Newer { found: 999, .. })));
}

#[tokio::test]
#[ignore = "needs Postgres: scripts/test --postgres"]
async fn a_writer_that_lost_its_database_to_another_cannot_return() {
    let database = &postgres().await.database;
    let mut first = Writer::open(database).await.unwrap();
    let cut_off = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
        WHERE datname = current_database() AND application_name LIKE 'umbel %'";
    execute(database, cut_off).await;
    Writer::open(database).await.unwrap().close().await;

    first
        .commit(&Batch { changes: submitted().take_changes(), ..Batch::default() })
        .await
        .unwrap_err();
    assert!(matches!(first.recover().await, Err(Error::Deposed)));
}

#[tokio::test]
async fn an_owner_on_a_host_that_shares_no_locks_is_seen_by_its_record() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("owner");
    let beat =
        |n: u64| fs::write(&path, format!(r#"{{"host": "elsewhere", "pid": 7, "beat": {n}}}"#));
    beat(0).unwrap();
    assert!(Owner::check_absent(&path, dir.path()).is_err());

    let keep_beating = async {
        for n in 1.. {
            tokio::time::sleep(Duration::from_millis(50)).await;
            beat(n).unwrap();
        }
    };
    let refusal = tokio::select! {
        claimed = Owner::claim(&path, dir.path()) => claimed.err().unwrap(),
        () = keep_beating => unreachable!(),
    };
    assert!(refusal.to_string().contains("pid 7 on elsewhere"), "{refusal}");
}
