//! The Rust side of Umbel's runner. Python calls the app, and Rust makes every call to the server.
//!
//! Python hands over messages in the form of [`frames`]. [`pack`] turns them into Flower's objects,
//! [`transfer`] moves those over a [`link`], and [`unpack`] is the way back. [`server_app`] does that
//! for a ServerApp, and the `umbel-node` crate for ClientApps.

pub mod attend;
mod checkpoints;
pub mod executor;
pub mod frames;
pub mod link;
pub mod pack;
pub mod payload;
mod pieces;
mod receive;
pub mod server_app;
pub mod simulation;
pub mod transfer;
pub mod unpack;
mod values;
