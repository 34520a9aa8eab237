//! Where a server keeps what is not in its database.

use std::{path::PathBuf, time::Duration};

use crate::{BlobNames, Blobs, Bucket, Checkpoints, Error, Outputs};

#[derive(Clone)]
pub struct Stores {
    /// The state directory, which holds the outputs.
    pub dir: PathBuf,
    pub blob_dir: PathBuf,
    /// Holds the blobs, and the outputs of runs that have ended.
    pub bucket: Option<Bucket>,
    /// How long history is kept. `None` keeps it for good.
    pub retention: Option<Duration>,
}

impl Stores {
    pub fn blobs(&self, names: BlobNames) -> Result<Blobs, Error> {
        Blobs::create_dir(&self.blob_dir)?;
        Ok(Blobs::new(&self.blob_dir, names, self.bucket.clone()))
    }

    pub fn checkpoints(&self) -> Checkpoints {
        Checkpoints::new(&self.dir, self.bucket.clone())
    }

    pub fn outputs(&self) -> Outputs {
        Outputs::new(&self.dir, self.bucket.clone())
    }
}
