//! Fetches a run's outputs or its code into a folder.

mod code;
mod folder;
mod outputs;

pub use code::pull_code;
pub use folder::{Pulled, PulledFile, has_files, mark, marked_run};
pub use outputs::OutputSource;
