//! `umbel nodes`.

use std::{fs, path::PathBuf};

use anyhow::Context;
use umbel_client::{Status, Target, answer, usage};
use umbel_run_state::abridge_to;
use umbel_wire::umbel::{AddNodeRequest, LabelNodeRequest, ListNodesRequest, Node, NodeRequest};

use crate::{
    labels::label,
    output::{Output, elapsed, table},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    change: Option<Change>,
    /// Include nodes that have unregistered
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Subcommand)]
enum Change {
    /// Register a node's key, for a server with node authentication
    Add {
        /// An OpenSSH public key, as `ssh-keygen -t ecdsa -b 384` writes it
        public_key: PathBuf,
        /// The node's name
        #[arg(long)]
        name: Option<String>,
        /// A label for the node; may be repeated
        #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
        labels: Vec<(String, String)>,
    },
    /// Set a node's labels; KEY= removes one
    Label {
        /// The node's id or name
        node: String,
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = label)]
        labels: Vec<(String, String)>,
    },
    /// Unregister a node for good, which frees its name
    Remove {
        /// The node's id or name
        node: String,
    },
    /// Give a node no more messages; it finishes the one that it holds
    Drain {
        /// The node's id or name
        node: String,
        /// Shown beside the node, and in the logs of the runs that lose it
        #[arg(long)]
        reason: Option<String>,
    },
    /// Put a drained node back in service
    Resume {
        /// The node's id or name
        node: String,
    },
}

pub async fn run(Args { change, all, output, target }: Args) -> anyhow::Result<Status> {
    let Some(change) = change else {
        let list = target.read(async |api| api.list_nodes(ListNodesRequest { all }).await).await?;
        return output.print(&list.nodes, |nodes| render(nodes)).map(|()| Status::Completed);
    };
    let is_resume = matches!(change, Change::Resume { .. });
    let mut api = target.connect().await?.api;
    let node = answer(match change {
        Change::Add { public_key: file, name, labels } => {
            let public_key = fs::read_to_string(&file)
                .with_context(|| format!("cannot read {}", file.display()))?;
            // Before it leaves this host: it may be the private key, named by mistake.
            umbel_auth::parse_key_list(&public_key)
                .map_err(|error| usage(format!("{}: {error}", file.display())))?;
            api.add_node(AddNodeRequest { public_key, name, labels: labels.into_iter().collect() })
                .await
        }
        Change::Label { node, labels } => {
            api.label_node(LabelNodeRequest { node, labels: labels.into_iter().collect() }).await
        }
        Change::Remove { node } => {
            api.remove_node(NodeRequest { node, reason: String::new() }).await
        }
        Change::Drain { node, reason } => {
            api.drain_node(NodeRequest { node, reason: reason.unwrap_or_default() }).await
        }
        Change::Resume { node } => {
            api.resume_node(NodeRequest { node, reason: String::new() }).await
        }
    })?;
    output.print(&node, |node| render(std::slice::from_ref(node)))?;
    if is_resume && node.pause.is_some() {
        anyhow::bail!(
            "the node is not drained, but its site has paused it. Only the site can end that, with `umbel site resume`"
        );
    }
    Ok(Status::Completed)
}

/// As in "100 virtual nodes, 2 busy".
fn members(group: &Node) -> Option<String> {
    let all: u32 = group.virtual_nodes.values().sum();
    let own = group.state().to_string();
    let others = group.virtual_nodes.iter().filter(|(state, _)| **state != own);
    let others = others.map(|(state, count)| format!(", {count} {state}"));
    (all > 0).then(|| others.fold(format!("{all} virtual nodes"), |text, more| text + &more))
}

/// What a node's site has yet to decide on, after the reason for its state.
fn undecided(node: &Node) -> Option<String> {
    let each = node.undecided.iter().map(|it| format!("run {} (hash {})", it.run, it.fab_hash));
    let all = abridge_to(2, each);
    (!all.is_empty()).then(|| format!("; its site has yet to decide on {all}"))
}

fn render(nodes: &[Node]) -> String {
    let ago = |time: &Option<String>| {
        time.as_deref().map_or("-".to_owned(), |t| elapsed(Some(t), None) + " ago")
    };
    let rows = nodes.iter().map(|node| {
        let holding =
            node.holding.as_ref().map(|held| format!("{} of run {}", held.r#type, held.run));
        let skew = node.clock_skew_seconds.map(|skew| format!(" (clock {skew:+} s)"));
        [
            node.id.clone(),
            node.name.clone().unwrap_or("-".to_owned()),
            node.state().to_string(),
            elapsed(Some(&node.since), None),
            node.address.clone(),
            node.release.clone().unwrap_or("-".to_owned()),
            node.umbel_version.clone().unwrap_or("-".to_owned()),
            node.python_version.clone().unwrap_or("-".to_owned()),
            ago(&node.last_heartbeat),
            ago(&node.last_pull),
            holding.or_else(|| members(node)).unwrap_or("-".to_owned()),
            node.reason.clone() + &skew.unwrap_or_default() + &undecided(node).unwrap_or_default(),
        ]
    });
    table(
        [
            "NODE",
            "NAME",
            "STATE",
            "FOR",
            "ADDRESS",
            "RELEASE",
            "UMBEL",
            "PYTHON",
            "HEARTBEAT",
            "PULL",
            "HOLDS",
            "REASON",
        ],
        rows,
    )
}
