//! One life of a ServerApp, whether the server's launcher or `umbel executor` attends to it.
//!
//! [`start`] makes its folders, confines it, and starts it under a [`shim`]. [`life`] follows it from
//! there, and hands its log, reports, outputs and [`verdict`] to a [`life::Recipient`].

pub mod attempt;
pub mod confine;
pub mod files;
pub mod forked;
pub mod life;
pub mod mirror;
pub mod own_copy;
pub mod program;
mod reports;
pub mod shim;
pub mod shim_handle;
pub mod start;
mod stock_flags;
pub mod verdict;
