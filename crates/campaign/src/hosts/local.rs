//! Nodes on the server's own host.

use tokio::process::Command;

pub fn name(partition: usize) -> String {
    format!("local-{partition}")
}

/// `umbel node`, which ends when this process does.
pub fn node_command() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("umbel").args(["node", "--parent", &std::process::id().to_string()]);
    command
}
