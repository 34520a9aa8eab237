//! Writes the descriptors of `proto/flower/` to stdout, for comparison with a `flwr` release.

use std::io::{self, Write};

fn main() -> io::Result<()> {
    io::stdout().write_all(umbel_wire::flower::DESCRIPTORS)
}
