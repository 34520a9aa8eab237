//! What Umbel's own node, ServerApp runner and executor exchange with the server.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

tonic::include_proto!("umbel.v1.runner");

/// The most bytes of objects that travel with the envelopes of one call. A call that breaks off
/// starts again from its beginning, which must be cheap on a slow line.
pub const INLINE_BYTES: u64 = 1 << 20;

/// The size into which files are cut between an executor and the server.
pub const PIECE_BYTES: u64 = 4 << 20;

/// Rises when the calls of a group change, so that older groups and servers cannot make or serve them.
pub const GROUP_REVISION: u32 = 1;

/// The most text in one piece of what a ClientApp has printed.
pub const PRINTED_BYTES: usize = 64 << 10;

/// The most lineages that a node asks about in one call.
pub const MOST_LINEAGES: usize = 100;

/// In an error reply of Umbel's own node, this stands between the error and where it was raised.
pub const TRACEBACK: &str = "\nTraceback (most recent call last):\n";

/// Files' names travel as bytes, since they need not be UTF-8.
pub fn path(name: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(name))
}

/// Chooses the objects that travel with their envelopes, from those offered with their sizes.
pub fn inline<T>(objects: impl IntoIterator<Item = (T, u64)>) -> Vec<T> {
    let mut objects: Vec<_> = objects.into_iter().collect();
    // Each object that is left out costs a call, whatever its size.
    objects.sort_by_key(|&(_, size)| size);
    let mut total = 0;
    let fitting = objects.into_iter().take_while(|(_, size)| {
        total += size;
        total <= INLINE_BYTES
    });
    fitting.map(|(object, _)| object).collect()
}
