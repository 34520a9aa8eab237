//! Puts a server together.

pub mod launcher;
pub mod probe;
pub mod replica;
