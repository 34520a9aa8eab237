//! Puts a server together from a [`Config`], and takes it down in order.

mod apis;
pub mod app_access;
pub mod config;
mod failover;
mod health;
mod instance;
pub mod launcher;
mod listeners;
mod ownership;
pub mod probe;
mod replica;
mod security;
mod start;
pub mod state_dir;

pub use config::Config;
pub use start::{Server, routes, serve};
