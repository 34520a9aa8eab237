//! The Rust side of Umbel's runner. Python calls the app, and Rust makes every call to the server.
//!
//! Python hands over messages in the form of [`frames`]. [`pack`] turns them into Flower's objects,
//! [`transfer`] moves those over a [`link`], and [`unpack`] is the way back. A node spares itself
//! transfers with its [`cache`] and its [`spool`]. A ServerApp's messages go to its [`exchange`], and
//! [`workers`] answer them. [`attend`] is the life of a ServerApp.

pub mod attend;
pub mod cache;
mod checkpoints;
mod checksums;
pub mod exchange;
pub mod executor;
pub mod frames;
pub mod link;
pub mod pack;
pub mod payload;
pub mod pieces;
mod receive;
pub mod relay;
pub mod spool;
pub mod summary;
pub mod transfer;
pub mod unpack;
mod values;
pub mod workers;
