//! Where blobs and outputs are kept.

use std::{
    env, fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use umbel_host::usage_error;
use umbel_store::{Blobs, Bucket, BucketAddress, BucketCredentials, Stores};

use super::{
    secrets::{read_token, token_in},
    storage::relink,
};
use crate::config::StoreConfig;

/// Not a flag, since every user of a host can read those.
pub const SECRET_VARIABLE: &str = "UMBEL_S3_SECRET_ACCESS_KEY";
pub const SESSION_TOKEN_VARIABLE: &str = "UMBEL_S3_SESSION_TOKEN";
/// A symbolic link whose text is the --blob-store of the directory's last server.
const TRAIL: &str = "blob-store";

impl StoreConfig {
    /// `dir` is absolute, and `blob_dir` is where blobs go by default.
    pub async fn open(&self, dir: &Path, blob_dir: &Path) -> anyhow::Result<Stores> {
        let stores = self.locate(self.blob_store.as_deref(), dir, blob_dir)?;
        if let Some(bucket) = &stores.bucket {
            bucket.check().await.context("cannot write to the bucket")?;
        } else if self.blob_store.is_some() {
            // Anybody can make a folder of that name on shared scratch.
            Blobs::create_dir(&stores.blob_dir)?;
            let owner = stores.blob_dir.symlink_metadata()?.uid();
            let place = stores.blob_dir.display();
            ensure!(owner == umbel_host::user_id(), "{place} is another user's");
        }
        Ok(stores)
    }

    /// Lets commands that read find these stores through the directory.
    pub fn leave_trail(&self, dir: &Path) -> std::io::Result<()> {
        let place = match &self.blob_store {
            Some(folder) if !folder.contains("://") => Some(path::absolute(folder)?),
            other => other.as_ref().map(PathBuf::from),
        };
        relink(&dir.join(TRAIL), place.as_deref())
    }

    /// The stores of the directory's last server, unless the config names others.
    pub fn visit(&self, dir: &Path, blob_dir: &Path) -> anyhow::Result<Stores> {
        let trail = fs::read_link(dir.join(TRAIL)).ok();
        let place = self.blob_store.as_deref().or_else(|| trail.as_ref()?.to_str());
        self.locate(place, &path::absolute(dir)?, blob_dir)
    }

    fn locate(&self, place: Option<&str>, dir: &Path, blob_dir: &Path) -> anyhow::Result<Stores> {
        let (blob_dir, bucket) = match place {
            None | Some("") => (blob_dir.to_owned(), None),
            Some(url) if url.contains("://") => {
                let bucket = self.bucket(url).map_err(|e| usage_error(format!("{e:#}")));
                (dir.join("s3.blobs"), Some(bucket?))
            }
            // A server sweeps its folder, so servers that share scratch must not share that.
            Some(scratch) => {
                let state = fs::canonicalize(dir).with_context(|| dir.display().to_string())?;
                let hash = umbel_wire::flower::object::digest(state.as_os_str().as_bytes());
                let hash = u64::from_be_bytes(*hash.first_chunk().expect("a hash has 32 bytes"));
                (path::absolute(scratch)?.join(format!("umbel-{hash:016x}.blobs")), None)
            }
        };
        Ok(Stores { dir: dir.to_owned(), blob_dir, bucket, retention: None })
    }

    fn bucket(&self, url: &str) -> anyhow::Result<Bucket> {
        ensure!(url.starts_with("s3://"), "--blob-store takes s3://BUCKET/PREFIX or a folder");
        let endpoint =
            self.s3_endpoint.as_ref().with_context(|| format!("{url} needs --s3-endpoint"))?;
        let secret = secret_in(self.s3_secret_key_file.as_deref(), SECRET_VARIABLE)?;
        let session_token =
            secret_in(self.s3_session_token_file.as_deref(), SESSION_TOKEN_VARIABLE)?;
        let credentials = match (self.s3_access_key_id.clone(), secret) {
            _ if self.s3_instance_credentials => BucketCredentials::Instance,
            (Some(id), Some(secret)) => BucketCredentials::Keys { id, secret, session_token },
            _ => bail!(
                "{url} needs --s3-access-key-id, and its secret in --s3-secret-key-file or {SECRET_VARIABLE}"
            ),
        };
        let default_region = ["AWS_REGION", "AWS_DEFAULT_REGION"]
            .into_iter()
            .find_map(|name| env::var(name).ok().filter(|region| !region.is_empty()));
        let address = BucketAddress {
            endpoint,
            is_virtual_hosted: self.s3_virtual_hosted,
            region: self.s3_region.as_deref(),
            default_region: default_region.as_deref(),
        };
        Bucket::new(url, &address, credentials).map_err(anyhow::Error::msg)
    }
}

fn secret_in(file: Option<&Path>, variable: &str) -> anyhow::Result<Option<String>> {
    match (file, env::var(variable)) {
        (Some(file), _) => read_token(file).map(Some),
        (None, Ok(text)) if !text.is_empty() => token_in(&text, variable).map(Some),
        (None, _) => Ok(None),
    }
}
