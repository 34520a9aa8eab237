//! Feeds damaged and swollen input to the parsers of FABs, objects and campaign files. None may
//! panic or overflow its stack. `scripts/fuzz` does this at length.

use std::{
    env,
    io::{Cursor, Write},
    path::Path,
    thread,
};

use bytes::Bytes;
use prost::Message as _;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use umbel_campaign::CampaignFile;
use umbel_wire::flower::{
    ConfigRecord, Message, MetricRecord, ObjectTree,
    fab::{
        Manifest, {self},
    },
    object::{
        Head, {self},
    },
    repack,
};

/// Half of what the server's threads have.
const STACK_BYTES: usize = 1 << 20;
const MOST_BYTES: usize = 200_000;

const PYPROJECT: &str = r#"project = { name = "a", version = "1", dependencies = ["flwr>=1.22"] }
[tool.umbel.placement]
labels.site = "a"
[tool.flwr.app]
publisher = "lab"
components.serverapp = "a:app"
[tool.flwr.app.config]
lr = 0.1
opt = { seed = 1, name.first = "é" }
"#;
const CAMPAIGN: &str = r#"name = "mia"
app = "."
placement = { nodes = ["a"], wait = "5m", labels.site = "a" }
policy = { retries = 1, run-timeout = 1.5, shared = ["../data"] }
simulation.num-supernodes = 3
config = { opt = { name.first = "é" } }
sweep = { lr = [0.1, 1e-3] }
[[runs]]
opt.seed = 1
"#;
/// Each may be put around a part of the input, many times over.
const WRAPPERS: &[(&str, &str)] = &[
    ("[", "]"),
    ("{a=", "}"),
    ("{a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a=", "}"),
    ("[{a.b=", "}]"),
    ("a.", ""),
    ("\"", "\""),
];
const WORDS: &[&str] = &[
    "inf",
    "nan",
    "-1",
    "1e308",
    "18446744073709551616",
    "9223372036854775807",
    "\u{feff}",
    "\r",
    "\0",
    "''",
    "0",
];

fn mutate(random: &mut StdRng, input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for _ in 0..random.random_range(1..4) {
        // Half of the time a single digit, which is a whole value.
        let digits: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at].is_ascii_digit()).collect();
        let part = match digits.choose(random).filter(|_| random.random()) {
            Some(&at) => at..at + 1,
            None => {
                let start = random.random_range(0..=bytes.len());
                start..bytes.len().min(start + random.random_range(0..20))
            }
        };
        let (old, times) = (bytes[part.clone()].to_vec(), 1 << random.random_range(0..12));
        let new = match random.random_range(0..5) {
            0 => Vec::new(),
            1 => old
                .iter()
                .map(|_| *[0, 0x7f, 0xff, random.random()].choose(random).unwrap())
                .collect(),
            2 => old.repeat(times),
            3 => WORDS.choose(random).unwrap().as_bytes().to_vec(),
            _ => {
                let (open, close) = WRAPPERS.choose(random).unwrap();
                [open.repeat(times).as_bytes(), &old, close.repeat(times).as_bytes()].concat()
            }
        };
        bytes.splice(part, new);
        bytes.truncate(MOST_BYTES);
    }
    bytes
}

fn pack(pyproject: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let server = br#"{"instance": "a", "addresses": {"fleet": "b"}}"#;
    let files: [(_, &[u8]); _] = [
        ("pyproject.toml", pyproject),
        ("s/server.json", server),
        (".info/CONTENT", b"s/server.json,0,8\n"),
    ];
    for (name, content) in files {
        let options =
            zip::write::SimpleFileOptions::default().last_modified_time(Default::default());
        zip.start_file(name, options).unwrap();
        zip.write_all(content).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// Whether it was accepted.
fn read_fab(bytes: Vec<u8>) -> bool {
    let _ = fab::changed_files(&bytes, &bytes, |_| false);
    let cleaned =
        fab::check_size(&bytes).and_then(|()| repack::without(Bytes::from(bytes), |_| false));
    let manifest = cleaned.and_then(|fab| Manifest::read(&fab));
    manifest.is_ok_and(|manifest| umbel_coordinator::place(Default::default(), &manifest).is_ok())
}

fn read_campaign(bytes: &[u8], extra: &[u8]) -> bool {
    let Ok(mut file) = CampaignFile::parse(Path::new("mia.toml"), bytes) else { return false };
    let _ = file.sweep.apply(&String::from_utf8_lossy(extra));
    toml::to_string(&file.policy).unwrap();
    toml::to_string(&file.placement).unwrap();
    file.sweep.configs().is_ok()
}

fn read_object(bytes: &[u8]) -> bool {
    let head = Head::parse(bytes, bytes.len() as u64);
    let body = &bytes[bytes.iter().position(|&byte| byte == 0).map_or(0, |at| at + 1)..];
    let _ = (object::server_round(body), Message::decode(body), ObjectTree::decode(body));
    let _ = (MetricRecord::decode(body), ConfigRecord::decode(body));
    head.is_ok()
}

/// Which of the four inputs of this seed were accepted.
fn try_seed(seed: u64) -> [bool; 4] {
    let random = &mut StdRng::seed_from_u64(seed);
    let record = b"\n\x12\n\x0cserver-round\x12\x02\x10\x06";
    let mut object = object::encode("ConfigRecord", &[[7; 32]], record).to_vec();
    if seed.is_multiple_of(16) {
        // A message in its own second field, as in a tree of objects.
        let wrap = |inner: Vec<u8>, _| {
            let mut outer = Vec::new();
            prost::encoding::bytes::encode(2, &inner, &mut outer);
            outer
        };
        object = object::encode(
            "Message",
            &[],
            &(0..random.random_range(0..5000)).fold(Vec::new(), wrap),
        )
        .to_vec();
    }
    [
        read_fab(pack(&mutate(random, PYPROJECT.as_bytes()))),
        read_fab(mutate(random, &pack(PYPROJECT.as_bytes()))),
        read_campaign(&mutate(random, CAMPAIGN.as_bytes()), &mutate(random, b"lr=1,2")),
        read_object(&object) & read_object(&mutate(random, &object)),
    ]
}

#[test]
fn no_input_ends_the_process() {
    let number = |name, usual| env::var(name).map_or(usual, |text| text.parse().expect(name));
    let (first, count) = (number("UMBEL_FUZZ_FIRST", 0), number("UMBEL_FUZZ_SEEDS", 500));
    let mut accepted = [0; 4];
    for seed in first..first + count {
        // A panic and an overflow both print the thread's name.
        let thread = thread::Builder::new().name(format!("seed {seed}")).stack_size(STACK_BYTES);
        let outcome = thread.spawn(move || try_seed(seed)).unwrap().join().unwrap();
        accepted.iter_mut().zip(outcome).for_each(|(sum, ok)| *sum += u64::from(ok));
    }
    println!("of {count} each, accepted: {accepted:?} (pyproject, zip, campaign, object)");
    // Inputs that were all refused at the first check would prove nothing.
    assert!(count < 500 || accepted.iter().all(|sum| (1..count).contains(sum)));
}
