use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;
use umbel_net::{CertificateRole, ServerTls};

use super::*;

type Step = fn(&Certificates) -> anyhow::Result<()>;

const RENEW: Step = |it| it.renew(Vec::new());
const STEPS: [(Step, Rotation); 9] = [
    (RENEW, Rotation::NotBegun),
    (Certificates::add_ca, Rotation::Announced),
    (RENEW, Rotation::Announced),
    (Certificates::switch_to_new_ca, Rotation::Switched),
    (Certificates::switch_to_old_ca, Rotation::Announced),
    (Certificates::switch_to_new_ca, Rotation::Switched),
    (RENEW, Rotation::Switched),
    (Certificates::retire_old_ca, Rotation::NotBegun),
    (RENEW, Rotation::NotBegun),
];

fn initialised() -> (TempDir, Certificates) {
    let dir = TempDir::new().unwrap();
    issue_certificate(dir.path(), vec!["*.lab.test".into(), "fd00::7".into()]).unwrap();
    let certificates = Certificates::open(dir.path()).unwrap();
    (dir, certificates)
}

fn assert_sound(certificates: &Certificates) {
    let path = |file| certificates.0.path(file);
    ServerTls::watch(path(TlsFile::Server), path(TlsFile::ServerKey), None).unwrap();
    let signer = certificates.signer(certificates.key_in_use().unwrap()).unwrap();
    assert!(signer.has_issued(&certificates.chain().unwrap()[0]));
    assert_eq!(certificates.expiries().unwrap()[1].role, CertificateRole::Ca);
}

#[test]
fn every_step_may_be_interrupted_after_any_write() {
    let (_dir, certificates) = initialised();
    let (names, first_ca) = (certificates.names().unwrap(), certificates.trusted().unwrap());
    assert_eq!(names[..2], ["*.lab.test", "fd00::7"]);
    for (step, reached) in STEPS {
        let is_done_with = |changes: &usize| {
            certificates.0.changes_left.set(*changes);
            let outcome = step(&certificates);
            assert_sound(&certificates);
            outcome.is_ok()
        };
        assert!((0..4).find(is_done_with).is_some_and(|changes| changes > 1));
        assert_eq!(certificates.rotation().unwrap(), reached);
        assert_eq!(certificates.names().unwrap(), names);
    }
    let last_ca = certificates.trusted().unwrap();
    assert!(last_ca.len() == 1 && last_ca != first_ca);
}

#[test]
fn a_ca_whose_key_is_lost_can_be_replaced() {
    let (_dir, certificates) = initialised();
    fs::remove_file(certificates.0.path(TlsFile::CaKey)).unwrap();
    assert!(RENEW(&certificates).unwrap_err().to_string().contains("new-ca"));
    for step in [Certificates::add_ca, Certificates::switch_to_new_ca, Certificates::retire_old_ca]
    {
        step(&certificates).unwrap();
    }
    assert_sound(&certificates);
}

#[test]
fn a_missing_ca_certificate_does_not_cost_its_key() {
    let (_dir, certificates) = initialised();
    let key = certificates.0.read(TlsFile::CaKey).unwrap();
    fs::remove_file(certificates.0.path(TlsFile::Cas)).unwrap();
    assert!(certificates.initialise(vec!["a".into()]).is_err());
    assert_eq!(certificates.0.read(TlsFile::CaKey).unwrap(), key);
}

#[test]
fn a_renewed_key_keeps_its_mode() {
    let (_dir, certificates) = initialised();
    let key = certificates.0.path(TlsFile::ServerKey);
    fs::set_permissions(&key, fs::Permissions::from_mode(0o640)).unwrap();
    RENEW(&certificates).unwrap();
    assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o640);
}
