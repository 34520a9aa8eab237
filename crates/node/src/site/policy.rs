//! The file of `umbel node --policy`.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use serde::Deserialize;
use umbel_host::confine::Network;
use umbel_wire::{app_signature::SignerKey, nesting};

/// Far more than any list of paths and keys.
const MOST_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Policy {
    /// The policy's own file, and then those of its signers' keys.
    pub(crate) files: Vec<PathBuf>,
    pub(crate) read: Vec<PathBuf>,
    pub(crate) write: Vec<PathBuf>,
    pub(crate) network: Network,
    pub(crate) approval: Approval,
    pub(crate) signers: Vec<SignerKey>,
    /// `None` lets every account submit.
    pub(crate) submitters: Option<Vec<String>>,
    pub max_reply: Option<ByteSize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Approval {
    #[default]
    None,
    /// An app waits for a person, unless it is signed.
    Manual,
    /// An app is refused, unless it is signed or a person has approved it.
    Signed,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct Written {
    read: Vec<String>,
    write: Vec<String>,
    network: bool,
    approval: Approval,
    signers: Vec<String>,
    submitters: Option<Vec<String>>,
    max_reply: Option<Size>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a size, such as \"200MB\"")]
enum Size {
    Bytes(u64),
    Text(String),
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    ensure!(fs::metadata(path)?.len() <= MOST_BYTES, "it is larger than {}", ByteSize(MOST_BYTES));
    let bytes = fs::read(path)?;
    let (text, _, is_garbled) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_garbled, "it is not UTF-8; save it as UTF-8");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn resolve(written: &str, folder: &Path) -> anyhow::Result<PathBuf> {
    // It would mean the whole of the policy's folder.
    ensure!(!written.trim().is_empty(), "a path is empty");
    Ok(match Path::new(written).strip_prefix("~") {
        Ok(rest) => env::home_dir().context("HOME is not set")?.join(rest),
        Err(_) => folder.join(written),
    })
}

impl Policy {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || Self::parse(&read_text(path)?, &std::path::absolute(path)?);
        read().with_context(|| format!("cannot use the policy {}", path.display()))
    }

    fn parse(text: &str, path: &Path) -> anyhow::Result<Self> {
        nesting::check(text)?;
        let written: Written = toml::from_str(text)?;
        let Written { approval, submitters, .. } = written;
        match (approval, written.signers.is_empty()) {
            (Approval::Signed, true) => bail!("approval = \"signed\" needs `signers`"),
            (Approval::None, false) => bail!("`signers` needs approval = \"signed\" or \"manual\""),
            _ => {}
        }
        let folder = path.parent().unwrap_or(path);
        let paths = |key: &str, list: &[String]| {
            let paths = list.iter().map(|path| resolve(path, folder));
            paths.collect::<anyhow::Result<Vec<_>>>().with_context(|| format!("in `{key}`"))
        };
        let mut files = vec![path.to_owned()];
        let signers = written.signers.iter().map(|signer| {
            signer
                .trim()
                .parse()
                .or_else(|_| {
                    files.push(resolve(signer, folder)?);
                    anyhow::Ok(read_text(&files[files.len() - 1])?.trim().parse()?)
                })
                .with_context(|| {
                    format!(
                        "the signer {signer:.60?} is neither a public SSH key nor a file with one"
                    )
                })
        });
        let signers = signers.collect::<anyhow::Result<_>>()?;
        let max_reply = written.max_reply.map(|size| match size {
            Size::Bytes(bytes) => Ok(ByteSize(bytes)),
            Size::Text(text) => (text.trim().parse().ok())
                .with_context(|| format!("max-reply = {text:?} is not a size, such as \"200MB\"")),
        });
        Ok(Self {
            files,
            read: paths("read", &written.read)?,
            write: paths("write", &written.write)?,
            network: if written.network { Network::Open } else { Network::Closed },
            approval,
            signers,
            submitters,
            max_reply: max_reply.transpose()?,
        })
    }

    pub(crate) fn reviews_runs(&self) -> bool {
        self.approval != Approval::None || self.submitters.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "# Zürich\nread = [\"données\", \"/srv/x\"]\nnetwork = true\n\
                        approval = \"manual\"\nsubmitters = [\"lab-a\"]\nmax-reply = \"200 MB\"";

    fn read(bytes: impl AsRef<[u8]>) -> Result<Policy, String> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("site.toml"), bytes).unwrap();
        Policy::read(&folder.path().join("site.toml")).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn it_reads_alike_however_an_editor_saved_it() {
        let windows = format!("\u{feff}{}\r\n", TEXT.replace('\n', "  \r\n\r\n"));
        let wide = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
        let narrow = [TEXT, &windows, &TEXT.replace('\n', "\r")].map(Vec::from);
        for saved in narrow.into_iter().chain([wide(u16::to_le_bytes), wide(u16::to_be_bytes)]) {
            let policy = read(saved).unwrap();
            assert_eq!(policy.read, [policy.files[0].with_file_name("données"), "/srv/x".into()]);
            assert!(policy.network == Network::Open && policy.approval == Approval::Manual);
            assert_eq!(policy.submitters.unwrap(), ["lab-a"]);
            assert_eq!(policy.max_reply, Some(ByteSize(200_000_000)));
        }
    }

    #[test]
    fn an_empty_one_allows_no_path_and_no_network() {
        let policy = read("").unwrap();
        assert!(policy.read.is_empty() && policy.write.is_empty());
        assert!(policy.network == Network::Closed && !policy.reviews_runs());
    }

    #[test]
    fn a_mistake_is_refused_by_name() {
        for (text, said) in [
            ("netwrok = false", "unknown field `netwrok`"),
            ("max_reply = 5", "unknown field `max_reply`"),
            ("[site]\nread = []", "unknown field `site`"),
            ("network = \"false\"", "line 1"),
            ("read = \"data\"", "line 1"),
            ("write = [\"\"]", "in `write`: a path is empty"),
            ("approval = \"yes\"", "unknown variant `yes`"),
            ("approval = \"signed\"", "needs `signers`"),
            ("signers = [\"a.pub\"]", "needs approval"),
            ("approval = \"signed\"\nsigners = [\"a.pub\"]", "\"a.pub\" is neither"),
            ("max-reply = \"big\"", "is not a size"),
            ("max-reply = -1", "expected a size"),
        ] {
            let error = read(text).err().unwrap();
            assert!(error.contains(said) && error.contains("site.toml"), "{text}: {error}");
        }
        assert!(read(b"read = [\"donn\xe9es\"]").err().unwrap().contains("not UTF-8"));
    }
}
