//! The name and key by which the server knows a node across restarts.

use std::{
    fs::{File, TryLockError},
    io::{Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    str::FromStr,
};

use anyhow::{Context, bail};
use umbel_wire::flower::signature::Signer;

/// Safe as a file name, and never mistaken for an id.
#[derive(Clone, Debug, derive_more::Display)]
pub struct Name(String);

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        umbel_wire::check_name("node", text)?;
        Ok(Self(text.to_owned()))
    }
}

pub struct Identity {
    pub(crate) name: Name,
    pub(crate) signer: Signer,
    _locked: File,
}

impl Identity {
    /// Locks the key file, and makes the key if the file is new.
    pub fn open(name: Name, key_file: &Path) -> anyhow::Result<Self> {
        let path = key_file.display();
        let mut file = create(key_file).with_context(|| format!("cannot open the key {path}"))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!(
                "another `umbel node` is using the key {path}; give this node a --name of its own"
            ),
            // Some cluster file systems are mounted without locks.
            Err(TryLockError::Error(error)) => {
                tracing::warn!("cannot lock {path} ({error}); give each node a name of its own");
            }
        }
        let signer =
            read_or_make(&mut file).with_context(|| format!("cannot use the key {path}"))?;
        Ok(Self { name, signer, _locked: file })
    }
}

fn create(path: &Path) -> std::io::Result<File> {
    if let Some(directory) = path.parent() {
        umbel_host::make_private_dir(directory)?;
    }
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

fn read_or_make(file: &mut File) -> anyhow::Result<Signer> {
    let mut pem = String::new();
    file.read_to_string(&mut pem)?;
    if !pem.is_empty() {
        return Ok(Signer::from_pem(&pem)?);
    }
    let signer = Signer::generate();
    file.write_all(signer.private_pem().as_bytes())?;
    file.sync_all()?;
    Ok(signer)
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;

    fn open(path: &Path) -> Result<Identity, String> {
        Identity::open("a".parse().unwrap(), path).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_key_is_private_lasting_and_held_by_one_supervisor() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("nodes/a.key");
        let first = open(&path).unwrap();
        let public = first.signer.public_pem().to_owned();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(open(&path).err().unwrap().contains("another `umbel node`"));

        drop(first);
        assert_eq!(open(&path).unwrap().signer.public_pem(), public);
    }

    #[test]
    fn a_damaged_key_is_reported_and_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a.key");
        fs::write(&path, "not a key").unwrap();
        assert!(open(&path).err().unwrap().contains("PKCS #8"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "not a key");
    }

    #[test]
    fn a_name_is_neither_a_path_nor_an_id() {
        assert!("gpu-03.example_1".parse::<Name>().is_ok());
        for bad in ["", "42", "../a", "a b", &"a".repeat(65)] {
            assert!(bad.parse::<Name>().is_err(), "{bad}");
        }
    }
}
