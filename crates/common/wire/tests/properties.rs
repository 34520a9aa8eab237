//! Object headers, FABs and signature headers, on generated and on damaged input.

use std::{
    io::{Cursor, Write},
    sync::LazyLock,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{DateTime, Utc};
use http::{HeaderMap, HeaderValue};
use proptest::{
    collection::{btree_set, vec},
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use umbel_wire::flower::{
    fab::Manifest,
    object::{self, Digest, Head, HeadError, Kind},
    signature::{
        GRPC_HEADERS, HTTP_HEADERS, PublicKey, SignatureError, Signed, Signer, TIMESTAMP_HEADER,
    },
};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..<_>::default()
    }
}

/// Random bytes rarely get past a parser's first check; a good input with a few edits does.
#[derive(Clone, Debug)]
enum Edit {
    Replace(Index, u8),
    Insert(Index, u8),
    Remove(Index),
    Cut(Index),
}

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let byte = prop_oneof![any::<u8>(), select(&b"\0 ,.-+=09af\n\"[]\xff"[..])];
    let edit = prop_oneof![
        6 => (any::<Index>(), byte.clone()).prop_map(|(at, byte)| Edit::Replace(at, byte)),
        2 => (any::<Index>(), byte).prop_map(|(at, byte)| Edit::Insert(at, byte)),
        2 => any::<Index>().prop_map(Edit::Remove),
        1 => any::<Index>().prop_map(Edit::Cut),
    ];
    vec(edit, 1..4)
}

fn damaged(original: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for edit in edits {
        let len = bytes.len();
        match *edit {
            _ if len == 0 => break,
            Edit::Replace(at, byte) => bytes[at.index(len)] = byte,
            Edit::Insert(at, byte) => bytes.insert(at.index(len), byte),
            Edit::Remove(at) => _ = bytes.remove(at.index(len)),
            Edit::Cut(at) => bytes.truncate(at.index(len)),
        }
    }
    bytes
}

fn kinds() -> impl Strategy<Value = (&'static str, Kind)> {
    select(
        &[
            ("Message", Kind::Message),
            ("ConfigRecord", Kind::ConfigRecord),
            ("Array", Kind::Opaque),
        ][..],
    )
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_header_reads_back_from_any_start_that_holds_it(
        (name, kind) in kinds(),
        children in vec(any::<Digest>(), 0..4),
        body in vec(any::<u8>(), 0..200),
        seen: Index,
    ) {
        let object = object::encode(name, &children, &body);
        let (len, seen) = (object.len() - body.len(), seen.index(object.len() + 1));
        let head = Head { kind, children, len };
        let expected = if seen >= len { Ok(head) } else { Err(HeadError::Unterminated) };
        prop_assert_eq!(Head::parse(&object[..seen], object.len() as u64), expected);
    }

    #[test]
    fn a_header_fits_one_size_only(body in vec(any::<u8>(), 1..50), size in 0..100u64) {
        let object = object::encode("Array", &[], &body);
        prop_assert_eq!(Head::parse(&object, size).is_ok(), size == object.len() as u64);
    }

    #[test]
    fn a_damaged_header_is_refused_or_still_describes_its_object(
        (name, _) in kinds(),
        children in vec(any::<Digest>(), 0..3),
        body in vec(any::<u8>(), 0..20),
        edits in edits(),
    ) {
        let object = damaged(&object::encode(name, &children, &body), &edits);
        if let Ok(head) = Head::parse(&object, object.len() as u64) {
            let text = str::from_utf8(&object[..head.len]).unwrap().to_lowercase();
            let ending = format!("{}\0", object.len() - head.len);
            prop_assert!(text.ends_with(&ending));
            prop_assert!(head.children.iter().all(|child| text.contains(&hex::encode(child))));
        }
    }
}

fn pyproject(name: &str, keys: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let config: String = keys.into_iter().map(|key| format!("{} = 1\n", key.as_ref())).collect();
    format!(
        "[project]\nname = '{name}'\nversion = '1.0'\n\
         [tool.flwr.app]\npublisher = 'lab'\ncomponents.serverapp = 'a:app'\n\
         [tool.flwr.app.config]\n{config}"
    )
}

fn pack(pyproject: &[u8], method: CompressionMethod) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(method);
    for (name, content) in [("a.py", &b"app = None"[..]), ("pyproject.toml", pyproject)] {
        zip.start_file(name, options).unwrap();
        zip.write_all(content).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn methods() -> impl Strategy<Value = CompressionMethod> {
    select(&[CompressionMethod::Stored, CompressionMethod::Deflated][..])
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_manifest_reads_back(
        name in "[a-z][a-z0-9-]{0,20}",
        // Tables and values have names of their own, so no key is both.
        config_keys in btree_set(r"(t[a-c]\.){0,3}k[a-z_-]{0,5}", 0..8),
        newline in select(&["\n", "\r\n"][..]),
        method in methods(),
    ) {
        let fab = pack(pyproject(&name, &config_keys).replace('\n', newline).as_bytes(), method);
        let read = Manifest::read(&fab).unwrap();
        prop_assert_eq!((read.app, &*read.version), (format!("lab/{name}"), "1.0"));
        prop_assert!(read.config.keys().eq(&config_keys));
    }

    #[test]
    fn a_damaged_archive_is_refused_or_reads_the_same(method in methods(), edits in edits()) {
        let fab = pack(pyproject("digits", ["rounds"]).as_bytes(), method);
        if let Ok(manifest) = Manifest::read(&damaged(&fab, &edits)) {
            prop_assert_eq!(manifest, Manifest::read(&fab).unwrap());
        }
    }

    #[test]
    fn a_damaged_pyproject_is_read_or_blamed(edits in edits()) {
        let text = damaged(pyproject("digits", ["rounds", "sgd.lr"]).as_bytes(), &edits);
        if let Err(error) = Manifest::read(&pack(&text, CompressionMethod::Stored)) {
            prop_assert!(error.to_string().contains("pyproject.toml"), "{}", error);
        }
    }
}

static SIGNER: LazyLock<Signer> = LazyLock::new(Signer::generate);

#[test]
fn a_key_file_of_another_library_gives_the_same_public_key() {
    use p384::pkcs8::{EncodePrivateKey, EncodePublicKey, LineEnding};
    let key = p384::ecdsa::SigningKey::from_slice(&[7; 48]).unwrap();
    let signer = Signer::from_pem(&key.to_pkcs8_pem(LineEnding::LF).unwrap()).unwrap();
    assert_eq!(signer.public_pem(), key.verifying_key().to_public_key_pem(LineEnding::LF).unwrap());
}

fn check(headers: &HeaderMap) -> Result<(Digest, DateTime<Utc>), SignatureError> {
    let signed = Signed::from_headers(headers)?;
    let (key, time) = (signed.public_key()?, signed.time()?);
    signed.verify(&key).map(|()| (key.fingerprint(), time))
}

fn fingerprint() -> Digest {
    PublicKey::from_pem(SIGNER.public_pem().as_bytes()).unwrap().fingerprint()
}

fn times() -> impl Strategy<Value = DateTime<Utc>> {
    (0..4_000_000_000i64, prop_oneof![Just(0), 0..1_000_000u32])
        .prop_map(|(seconds, micros)| DateTime::from_timestamp(seconds, micros * 1000).unwrap())
}

fn header_names() -> impl Strategy<Value = [&'static str; 2]> {
    select(&[HTTP_HEADERS, GRPC_HEADERS][..])
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_signed_call_gives_back_its_key_and_time(names in header_names(), time in times()) {
        prop_assert_eq!(check(&SIGNER.headers(names, time)), Ok((fingerprint(), time)));
    }

    #[test]
    fn damaged_headers_never_prove_another_key_or_time(
        names in header_names(),
        time in times(),
        which in 0..3usize,
        inside_base64: bool,
        edits in edits(),
    ) {
        let mut headers = SIGNER.headers(names, time);
        let name = [names[0], names[1], TIMESTAMP_HEADER][which];
        let value = match BASE64_STANDARD.decode(&headers[name]) {
            Ok(inner) if inside_base64 => BASE64_STANDARD.encode(damaged(&inner, &edits)).into(),
            _ => damaged(headers[name].as_bytes(), &edits),
        };
        match HeaderValue::from_bytes(&value) {
            Ok(value) => headers.insert(name, value),
            Err(_) => headers.remove(name),
        };
        if let Ok(proven) = check(&headers) {
            prop_assert_eq!(proven, (fingerprint(), time));
        }
    }
}
