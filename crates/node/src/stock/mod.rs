//! Keeps one stock SuperNode working.
//!
//! The SuperNode calls a relay on loopback, which signs for it with a key that outlasts it. The
//! calls show what the SuperNode is waiting for and `/proc` shows whether that can still come, so
//! a broken node is told from a slow one without a deadline on its work.
//!
//! The supervisor adopts and reaps every orphan below it, so it needs a process to itself.

mod activity;
mod admission;
mod body;
mod command;
mod forward;
mod health;
mod lease;
mod own_tree;
mod relay;
mod supervise;
mod tree;
mod upload;

pub use command::SuperNodeCommand;
pub use own_tree::write_stand_in;
pub use supervise::supervise;
