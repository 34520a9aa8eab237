//! Each verdict, against the real probe service behind mocks on loopback.

mod admission;
mod certificates;
mod flwr;
mod mocks;
mod network;
mod proxies;
