//! The files in `signatures/` are OpenSSH's: `printf 'an app' | ssh-keygen -Y sign -n umbel-app -f KEY`.

use std::{fs, path::Path};

use umbel_wire::app_signature::{self, SignerKey};

const APP: &[u8] = b"an app";
const KINDS: [&str; 5] = ["ed25519", "ecdsa-256", "ecdsa-384", "ecdsa-521", "rsa"];

fn file(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/signatures");
    fs::read_to_string(folder.join(name)).unwrap()
}

fn key(kind: &str) -> SignerKey {
    file(&format!("{kind}.pub")).parse().unwrap()
}

#[test]
fn a_signature_counts_only_for_its_key_and_its_app() {
    for signer in KINDS {
        let signature = file(&format!("{signer}.sig"));
        let found = app_signature::signer(APP, &signature).unwrap();
        assert_eq!(format!("{found} lab a"), key(signer).to_string());
        assert!(!key(signer).has_signed(b"another app", &signature), "{signer}");
        for kind in KINDS {
            assert_eq!(key(kind).has_signed(APP, &signature), kind == signer, "{kind}, {signer}");
        }
    }
}

#[test]
fn a_signature_for_another_purpose_or_a_damaged_one_does_not_count() {
    let whole = file("ed25519.sig");
    for signature in [&file("other-namespace.sig"), &whole[..whole.len() / 2], ""] {
        assert!(!key("ed25519").has_signed(APP, signature));
        assert_eq!(app_signature::signer(APP, signature), None);
    }
}

#[test]
fn a_key_is_one_line_and_is_shown_as_ssh_keygen_shows_it() {
    let shown = "SHA256:tjHux/08sIzf6/J5+PgOjAwK81f9BsubItfnjrENFiw lab a";
    assert_eq!(key("ed25519").to_string(), shown);
    for text in [file("ed25519.pub") + &file("rsa.pub"), file("rsa.sig"), String::new()] {
        assert!(text.parse::<SignerKey>().is_err(), "{text}");
    }
}
