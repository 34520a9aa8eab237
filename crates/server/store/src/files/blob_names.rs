//! A blob's name records whose it is, so that databases can share a folder or a bucket's prefix.
//!
//! | Bytes | Tell apart |
//! |---|---|
//! | 0 to 3 | Databases |
//! | 4 to 6 | Copies of one database |
//! | 7 to 10 | The servers that use it in turn |
//! | 11 to 15 | The blobs of one server |

use std::sync::atomic::{AtomicU64, Ordering};

use aws_lc_rs::digest::{SHA256, digest};
use umbel_run_state::BlobName;

const DATABASE: usize = 4;
const COPY: usize = 7;
const SERVER: usize = 11;

pub struct BlobNames {
    /// Every name starts as this one does.
    pattern: [u8; 16],
    given: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Author {
    ThisServer,
    EarlierServer,
    /// The database that this one was copied from, or a copy of this one.
    OtherCopy,
    /// Another database, or this one before it was restored or had format 5.
    Unknown,
}

impl BlobNames {
    pub(crate) fn new(database: &str, place: u64) -> Self {
        let mut pattern = uuid::Uuid::new_v4().into_bytes();
        let hash = |bytes: &[u8], len: usize| digest(&SHA256, bytes).as_ref()[..len].to_vec();
        pattern[..DATABASE].copy_from_slice(&hash(database.as_bytes(), DATABASE));
        pattern[DATABASE..COPY].copy_from_slice(&hash(&place.to_be_bytes(), COPY - DATABASE));
        Self { pattern, given: AtomicU64::new(0) }
    }

    /// For a process that names no blobs of a database, such as a backup.
    pub(crate) fn anonymous() -> Self {
        Self::new(&uuid::Uuid::new_v4().to_string(), 0)
    }

    pub(crate) fn next(&self) -> BlobName {
        let count = self.given.fetch_add(1, Ordering::Relaxed).to_be_bytes();
        let mut name = self.pattern;
        name[SERVER..].copy_from_slice(&count[count.len() - (16 - SERVER)..]);
        BlobName(name)
    }

    pub(crate) fn author(&self, name: BlobName) -> Author {
        match name.0.iter().zip(self.pattern).take_while(|&(&a, b)| a == b).count() {
            SERVER.. => Author::ThisServer,
            COPY.. => Author::EarlierServer,
            DATABASE.. => Author::OtherCopy,
            _ => Author::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_its_author() {
        let own = BlobNames::new("a", 1);
        assert_ne!(own.next(), own.next());
        assert_eq!(own.author(own.next()), Author::ThisServer);
        assert_eq!(own.author(BlobNames::new("a", 1).next()), Author::EarlierServer);
        assert_eq!(own.author(BlobNames::new("a", 2).next()), Author::OtherCopy);
        assert_eq!(own.author(BlobNames::new("b", 1).next()), Author::Unknown);
    }
}
