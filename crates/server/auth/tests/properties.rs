//! Lists of OpenSSH keys, in the layouts that people and spreadsheets save, and damaged.

use std::sync::LazyLock;

use base64::{Engine, prelude::BASE64_STANDARD};
use p384::{ecdsa::SigningKey, pkcs8::EncodePublicKey};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use umbel_auth::{KeyListError, parse_key_list};
use umbel_wire::flower::object::{Digest, digest};

/// Each as a `.pub` file has it, and its fingerprint.
static KEYS: LazyLock<Vec<(String, Digest)>> = LazyLock::new(|| (1..5).map(key).collect());

fn key(seed: u8) -> (String, Digest) {
    let public = *SigningKey::from_slice(&[seed; 48]).unwrap().verifying_key();
    let der = public.to_public_key_der().unwrap().into_vec();
    // The DER form ends with the uncompressed point.
    let fields = [b"ecdsa-sha2-nistp384", &b"nistp384"[..], &der[der.len() - 97..]];
    let blob = fields.map(|field| [&(field.len() as u32).to_be_bytes(), field].concat()).concat();
    (format!("ecdsa-sha2-nistp384 {}", BASE64_STANDARD.encode(blob)), digest(&der))
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..<_>::default()
    }
}

/// A file's text, and the fingerprints of its keys.
fn lists() -> impl Strategy<Value = (String, Vec<Digest>)> {
    let separator = select(&[",", ", ", ";", "\t", "\n", "\r\n", "\r", ",\n\n", "\n # a, b\n"][..]);
    let entry = (select(&KEYS[..]), "\"?", "( [a-zé@.]{1,8}){0,2}", separator).prop_map(
        |((key, fingerprint), quote, comment, separator)| {
            (format!("{quote}{key}{comment}{quote}{separator}"), fingerprint)
        },
    );
    ("\u{feff}?", vec(entry, 0..5)).prop_map(|(mark, entries)| {
        let (text, fingerprints): (String, _) = entries.into_iter().unzip();
        (mark + &text, fingerprints)
    })
}

fn read(text: &str) -> Result<Vec<Digest>, KeyListError> {
    Ok(parse_key_list(text)?.iter().map(|key| key.fingerprint()).collect())
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_list_gives_all_its_keys_in_order((text, fingerprints) in lists()) {
        prop_assert_eq!(read(&text), Ok(fingerprints));
    }

    #[test]
    fn a_line_that_is_no_key_is_named(
        before in 0..4usize,
        newline in select(&["\n", "\r\n", "\r"][..]),
        stray in r"[a-zé]\PC{0,60}",
    ) {
        let good = format!("{}{newline}", KEYS[0].0);
        let text = format!("{}{stray}{newline}{good}", good.repeat(before));
        prop_assert_eq!(read(&text).map_err(|error| error.line), Err(before + 1));
    }

    #[test]
    fn damage_never_admits_another_key(
        (text, fingerprints) in lists(),
        edits in vec(any::<(Index, Option<char>)>(), 1..4),
    ) {
        let mut letters: Vec<_> = text.chars().map(Some).chain([None]).collect();
        for (at, letter) in edits {
            *at.get_mut(&mut letters) = letter;
        }
        if let Ok(keys) = read(&letters.into_iter().flatten().collect::<String>()) {
            prop_assert!(keys.iter().all(|key| fingerprints.contains(key)));
        }
    }
}
