//! Ids, envelopes and uploads made from small numbers.

use std::time::Duration;

use bytes::Bytes;
use umbel_run_state::*;

pub const EPOCH: Time = Time(1_800_000_000_000_000);
pub const TTL: Duration = Duration::from_hours(12);

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn bytes<const N: usize>(number: u64) -> [u8; N] {
    let mut bytes = [0; N];
    bytes[..8].copy_from_slice(&number.to_be_bytes());
    bytes
}

pub fn object(number: u64) -> ObjectId {
    ObjectId(bytes(number))
}

pub fn new_node(number: u64, address: &str) -> NewNode {
    NewNode {
        key: KeyId(bytes(number)),
        fresh_id: NodeId(number),
        address: address.to_owned(),
        heartbeat_interval: secs(30),
        release: None,
    }
}

pub fn new_run(id: RunId) -> NewRun {
    let app = App { name: "test/app".into(), version: "1.0.0".into(), ..App::default() };
    NewRun { id, app, config: RunConfig::new(), options: Default::default() }
}

pub fn envelope(root: ObjectId, content: &[ObjectId]) -> Envelope {
    let mut preorder = vec![(root, content.len() as u32)];
    preorder.extend(content.iter().map(|&id| (id, 0)));
    Envelope { encoded: Bytes::from(root.to_string()), tree: Tree::new(preorder).unwrap() }
}

pub fn instruction(node: NodeId, envelope: Envelope) -> Instruction {
    Instruction { node, kind: "train".into(), group: String::new(), ttl: TTL, envelope }
}

pub fn to_node(run: RunId, node: NodeId) -> Addressing {
    Addressing { run, from: Party::App, to: Party::Node(node), answers: None }
}

pub fn to_app(run: RunId, node: NodeId, answers: MessageId) -> Addressing {
    Addressing { run, from: Party::Node(node), to: Party::App, answers: Some(answers) }
}

/// The upload of one object of a envelope.
pub fn upload(envelope: &Envelope, id: ObjectId, addressing: Addressing) -> Upload {
    let is_root = id == envelope.tree.root();
    let children = envelope.tree.objects().iter().filter(|&&child| is_root && child != id);
    Upload {
        record: ObjectRecord {
            run: addressing.run,
            id,
            size: 1,
            place: ObjectLocation::Row,
            round: None,
            summary: None,
        },
        children: children.copied().collect(),
        addressing: is_root.then_some(addressing),
    }
}

pub fn config(pairs: &[(&str, i64)]) -> RunConfig {
    pairs.iter().map(|&(key, value)| (key.to_owned(), ConfigValue::Integer(value))).collect()
}

pub fn plan(seeds: &[i64], policy: Policy) -> Plan {
    Plan {
        confined: false,
        fingerprint: Fingerprint::of_app(new_run(RunId(2)).app.fab),
        changed_files: Vec::new(),
        source: Default::default(),
        name: "mia".into(),
        app: new_run(RunId(2)).app,
        defaults: config(&[("seed", 0), ("epochs", 1)]),
        configs: seeds.iter().map(|&seed| config(&[("seed", seed)])).collect(),
        placement: Placement::default(),
        policy,
        search: None,
        execution: Execution::default(),
    }
}
