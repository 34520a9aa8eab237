//! The server under test.

use std::net::SocketAddr;

use clap::ValueEnum;

use crate::meter::Meter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Dialect {
    /// As flwr 1.22 speaks
    Grpc,
    /// As flwr 1.42 speaks
    Http,
}

impl Dialect {
    /// The size at which that release splits an array.
    pub fn chunk_bytes(self) -> usize {
        match self {
            Self::Grpc => 20 << 20,
            Self::Http => 5 << 20,
        }
    }
}

#[derive(Clone, Copy, clap::Args)]
pub struct Target {
    #[arg(long)]
    pub dialect: Dialect,
    /// The address of the Fleet API
    #[arg(long)]
    pub fleet: SocketAddr,
    /// The address of the Control API
    #[arg(long)]
    pub control: SocketAddr,
    /// The address of the API for ServerApps
    #[arg(long)]
    pub runtime: SocketAddr,
    /// The server's process, whose CPU time and memory are measured
    #[arg(long)]
    pid: u32,
    /// The first process of its database server, whose CPU time is added
    #[arg(long)]
    database_pid: Option<u32>,
}

impl Target {
    pub fn meter(&self) -> Meter {
        Meter::process(self.pid).with_database(self.database_pid)
    }
}
