//! The process of a launched ServerApp: the shim that it runs under, the files through which the
//! shim and the server talk, and its confinement.

pub mod attempt;
pub mod confine;
pub mod files;
pub mod mirror;
pub mod own_copy;
pub mod program;
pub mod reports;
pub mod shim;
pub mod shim_handle;
mod stock_flags;
pub mod verdict;
