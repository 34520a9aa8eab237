//! A state directory's own certificate authority, and the server certificate that it signs.
//!
//! The files are the only record of how far a rotation of the CA has come. After any one of them has
//! been written, the server can start, and the interrupted step can be run again.

mod folder;
#[cfg(test)]
mod tests;
mod x509;

use std::{collections::HashSet, fs, io, path::Path};

use anyhow::{Context, bail, ensure};
use rcgen::KeyPair;
use rustls::pki_types::CertificateDer;
use umbel_host::{hostname, usage_error};
use umbel_net::{Expiry, read_certificates};

use self::{
    folder::{Folder, TlsFile},
    x509::Authority,
};
use super::{secrets::Secrets, storage};

/// How far the replacement of the CA has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rotation {
    NotBegun,
    /// `ca.pem` holds both CAs, and the server's certificate is from the old one.
    Announced,
    /// The server's certificate is from the new CA.
    Switched,
}

pub struct Certificates(Folder);

/// A server certificate for `hosts`, this host and loopback, from the directory's CA. The CA is made
/// only if there is none: nodes that trust it go on doing so.
pub fn issue_certificate(dir: &Path, mut hosts: Vec<String>) -> anyhow::Result<()> {
    storage::create_dir(dir)?;
    fs::create_dir_all(Secrets(dir).tls(""))?;
    hosts.extend([hostname(), "localhost".into(), "127.0.0.1".into(), "::1".into()]);
    Certificates::open(dir)?.initialise(hosts)
}

impl Certificates {
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        let shown = dir.display();
        match Folder::open(dir) {
            Ok(folder) => Ok(Self(folder)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(usage_error(format!(
                "{shown} has no certificate; give the server's --dir, or run `umbel init`"
            ))),
            Err(error) => Err(error).context(format!("cannot open the certificates in {shown}")),
        }
    }

    /// Those that the server's certificate is for.
    pub fn names(&self) -> anyhow::Result<Vec<String>> {
        let names = self.chain().and_then(|chain| x509::names_in(&chain[0]));
        names.context("cannot read the names in the server's certificate; give them to `umbel init` with --host")
    }

    pub fn expiries(&self) -> anyhow::Result<Vec<Expiry>> {
        Ok(Expiry::of_chain(&self.chain()?, &self.trusted()?))
    }

    pub fn rotation(&self) -> anyhow::Result<Rotation> {
        let Some(next) = self.authority(TlsFile::NextCaKey)? else { return Ok(Rotation::NotBegun) };
        Ok(match self.chain().is_ok_and(|chain| next.has_issued(&chain[0])) {
            true => Rotation::Switched,
            false => Rotation::Announced,
        })
    }

    /// A new key and certificate for the same names and `more`, from the same CA.
    pub fn renew(&self, more: Vec<String>) -> anyhow::Result<()> {
        self.issue(self.key_in_use()?, [self.names()?, more].concat())
    }

    /// Adds a second CA to `ca.pem`, unless that is done.
    pub fn add_ca(&self) -> anyhow::Result<()> {
        if self.rotation()? != Rotation::NotBegun {
            return Ok(());
        }
        let old = self.0.read(TlsFile::Cas)?.context("there is no CA yet; run `umbel init`")?;
        // The key of an earlier try is kept, in case its certificate has been handed out.
        let next =
            Authority::with_key(self.key(TlsFile::NextCaKey)?.map_or_else(KeyPair::generate, Ok)?)?;
        self.0.write(TlsFile::NextCaKey, &next.key.serialize_pem())?;
        self.0.write(TlsFile::Cas, &format!("{}\n{}", old.trim_end(), next.pem()))
    }

    pub fn switch_to_new_ca(&self) -> anyhow::Result<()> {
        self.require_rotation()?;
        self.issue(TlsFile::NextCaKey, self.names()?)
    }

    pub fn switch_to_old_ca(&self) -> anyhow::Result<()> {
        self.require_rotation()?;
        self.issue(TlsFile::CaKey, self.names()?)
    }

    /// Leaves only the new CA in `ca.pem`, and puts its key in the place of the old one's.
    pub fn retire_old_ca(&self) -> anyhow::Result<()> {
        if self.require_rotation()? == Rotation::Announced {
            return Err(usage_error(
                "the server's certificate is still from the old CA; run `umbel certificate switch-ca` first",
            ));
        }
        self.0.write(TlsFile::Cas, &self.signer(TlsFile::NextCaKey)?.pem())?;
        self.0.rename(TlsFile::NextCaKey, TlsFile::CaKey)
    }

    fn require_rotation(&self) -> anyhow::Result<Rotation> {
        match self.rotation()? {
            Rotation::NotBegun => Err(usage_error(
                "there is only one CA; `umbel certificate new-ca` begins to replace it",
            )),
            begun => Ok(begun),
        }
    }

    fn initialise(&self, names: Vec<String>) -> anyhow::Result<()> {
        let exists = |file| self.0.path(file).exists();
        if !exists(TlsFile::Cas) {
            ensure!(
                !(exists(TlsFile::CaKey) && exists(TlsFile::Server)),
                "{} is missing: copy it back from a node, or remove its folder to start with a new CA",
                self.0.path(TlsFile::Cas).display()
            );
            let first = Authority::with_key(KeyPair::generate()?)?;
            self.0.write(TlsFile::CaKey, &first.key.serialize_pem())?;
            self.0.write(TlsFile::Cas, &first.pem())?;
        }
        self.issue(self.key_in_use()?, names)
    }

    fn key_in_use(&self) -> anyhow::Result<TlsFile> {
        Ok(match self.rotation()? {
            Rotation::NotBegun | Rotation::Announced => TlsFile::CaKey,
            Rotation::Switched => TlsFile::NextCaKey,
        })
    }

    fn issue(&self, ca_key: TlsFile, mut names: Vec<String>) -> anyhow::Result<()> {
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(name.clone()));
        let key = KeyPair::generate()?;
        let (certificate, key) = (self.signer(ca_key)?.issue(names, &key)?, key.serialize_pem());
        // Two files cannot change at once, so the key's file holds both keys in between.
        let old_key = self.0.read(TlsFile::ServerKey)?.unwrap_or_default();
        self.0.write(TlsFile::ServerKey, &format!("{old_key}\n{key}"))?;
        self.0.write(TlsFile::Server, &certificate)?;
        self.0.write(TlsFile::ServerKey, &key)
    }

    fn signer(&self, key: TlsFile) -> anyhow::Result<Authority> {
        let Some(authority) = self.authority(key)? else {
            bail!(
                "the CA's key {} is missing, or goes with no certificate in {}; if it is lost, replace the CA with `umbel certificate new-ca`",
                self.0.path(key).display(),
                self.0.path(TlsFile::Cas).display()
            );
        };
        Ok(authority)
    }

    fn authority(&self, key: TlsFile) -> anyhow::Result<Option<Authority>> {
        let Some(key) = self.key(key)? else { return Ok(None) };
        Ok(Authority::among(self.trusted()?, key))
    }

    fn key(&self, file: TlsFile) -> anyhow::Result<Option<KeyPair>> {
        let key = self.0.read(file)?.map(|text| KeyPair::from_pem(&text)).transpose();
        key.with_context(|| format!("cannot read the CA's key in {}", self.0.path(file).display()))
    }

    /// Never empty.
    fn chain(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        Ok(read_certificates(&self.0.path(TlsFile::Server))?)
    }

    fn trusted(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        Ok(read_certificates(&self.0.path(TlsFile::Cas))?)
    }
}
