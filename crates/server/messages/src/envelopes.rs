//! Envelopes and object trees.

use std::{sync::Arc, time::Duration};
use umbel_wire::{flower::CLIENT_APP_CRASHED, umbel::runner::TRACEBACK};

use bytes::Bytes;
use prost::Message as _;
use umbel_run_state::{Envelope, Instruction, NodeId, ObjectId, Reply, RunId, Tree};
use umbel_wire::{
    Fault, FaultKind,
    flower::{Error, Message, Metadata, ObjectTree, SERVER_NODE_ID},
};

/// For a message's type and its group id, which are kept in its row and shown to people.
const MAX_LABEL_BYTES: usize = 256;
/// How much of a ClientApp's error, and of its traceback, is kept in the message's row. The
/// ServerApp gets all of it.
const KEPT_ERROR_BYTES: usize = 1000;
/// Flower's own trees are five deep.
const MAX_TREE_DEPTH: usize = 16;
const MAX_TREE_OBJECTS: usize = 250_000;

pub fn object_id(text: &str) -> Result<ObjectId, Fault> {
    text.parse()
        .map_err(|_| Fault::malformed(format!("{text:.80?} is not an object id: 64 hex digits")))
}

fn require(condition: bool, complaint: &str) -> Result<(), Fault> {
    if condition { Ok(()) } else { Err(Fault::malformed(complaint)) }
}

fn tree(root: &ObjectTree) -> Result<Tree, Fault> {
    let (mut preorder, mut stack) = (Vec::new(), vec![(root, 1)]);
    while let Some((node, depth)) = stack.pop() {
        if depth > MAX_TREE_DEPTH || preorder.len() >= MAX_TREE_OBJECTS {
            let text = format!(
                "an object tree's limit is a depth of {MAX_TREE_DEPTH} and {MAX_TREE_OBJECTS} objects"
            );
            return Err(Fault::new(FaultKind::TooLarge, text));
        }
        preorder.push((object_id(&node.object_id)?, node.children.len() as u32));
        stack.extend(node.children.iter().rev().map(|child| (child, depth + 1)));
    }
    Ok(Tree::new(preorder).expect("a walk of a tree is a tree"))
}

/// Recurses no deeper than [`MAX_TREE_DEPTH`].
fn subtree(preorder: &mut impl Iterator<Item = (ObjectId, u32)>) -> Option<ObjectTree> {
    let (id, children) = preorder.next()?;
    let children = (0..children).filter_map(|_| subtree(preorder)).collect();
    Some(ObjectTree { object_id: id.to_string(), children })
}

/// Envelopes and trees, paired by position.
pub fn outgoing(
    envelopes: impl IntoIterator<Item = Arc<Envelope>>,
) -> (Vec<Bytes>, Vec<ObjectTree>) {
    let pairs = envelopes.into_iter().filter_map(|envelope| {
        Some((envelope.encoded.clone(), subtree(&mut envelope.tree.preorder().iter().copied())?))
    });
    pairs.unzip()
}

fn open(
    envelope: &Bytes,
    objects: &ObjectTree,
) -> Result<(Metadata, Option<Error>, Envelope), Fault> {
    let message = Message::decode(envelope.clone())
        .map_err(|error| Fault::malformed(format!("an envelope is not a Message: {error}")))?;
    let metadata =
        message.metadata.ok_or_else(|| Fault::malformed("an envelope has no metadata"))?;
    require(
        message.content.is_some() != message.error.is_some(),
        "a message must have either content or an error",
    )?;
    require(
        metadata.message_id == objects.object_id,
        "a message's id must be that of its tree's root",
    )?;
    require(
        (1..=MAX_LABEL_BYTES).contains(&metadata.message_type.len())
            && metadata.group_id.len() <= MAX_LABEL_BYTES,
        "a message needs a type, and its type and group id may be at most 256 bytes each",
    )?;
    // A copy, since a slice would keep the whole request in memory.
    let envelope = Envelope { encoded: Bytes::copy_from_slice(envelope), tree: tree(objects)? };
    Ok((metadata, message.error, envelope))
}

/// A ServerApp's batch, and the run that all of it names.
pub fn instructions(
    envelopes: &[Bytes],
    trees: &[ObjectTree],
) -> Result<(Option<RunId>, Vec<Instruction>), Fault> {
    require(envelopes.len() == trees.len(), "each message needs exactly one object tree")?;
    let mut run = None;
    let batch = envelopes.iter().zip(trees).map(|(envelope, tree)| {
        let (metadata, _, envelope) = open(envelope, tree)?;
        let named = RunId(metadata.run_id);
        require(*run.get_or_insert(named) == named, "the messages of one call must be of one run")?;
        require(
            metadata.src_node_id == SERVER_NODE_ID,
            "a ServerApp's message must come from node 1",
        )?;
        require(
            metadata.dst_node_id != SERVER_NODE_ID,
            "a ServerApp's message cannot go to node 1",
        )?;
        require(
            metadata.reply_to_message_id.is_empty(),
            "a ServerApp's message cannot be a reply",
        )?;
        require(metadata.ttl > 0.0, "a message's TTL must be above zero")?;
        Ok(Instruction {
            node: NodeId(metadata.dst_node_id),
            kind: metadata.message_type,
            group: metadata.group_id,
            ttl: Duration::try_from_secs_f64(metadata.ttl).unwrap_or(Duration::MAX),
            envelope,
        })
    });
    let batch = batch.collect::<Result<_, Fault>>()?;
    Ok((run, batch))
}

/// The one reply of a node's push.
pub fn reply(node: NodeId, envelopes: &[Bytes], trees: &[ObjectTree]) -> Result<Reply, Fault> {
    let ([envelope], [tree]) = (envelopes, trees) else {
        return Err(Fault::malformed("a node pushes exactly one reply, with one object tree"));
    };
    let (metadata, error, envelope) = open(envelope, tree)?;
    let crashed = error.as_ref().is_some_and(|error| error.code == CLIENT_APP_CRASHED);
    let app_error = error.map(|error| kept_error(&error.reason));
    require(metadata.dst_node_id == SERVER_NODE_ID, "a reply must go to node 1")?;
    require(!metadata.reply_to_message_id.is_empty(), "a node's message must be a reply")?;
    let answers = object_id(&metadata.reply_to_message_id)?;
    let (sender, run) = (NodeId(metadata.src_node_id), RunId(metadata.run_id));
    if sender != node {
        let text = format!("node {node} cannot reply in the name of node {sender}");
        return Err(Fault::new(FaultKind::Forbidden, text));
    }
    Ok(Reply { run, answers, app_error, crashed, envelope })
}

/// The start of a ClientApp's error, and that of its traceback.
pub fn kept_error(reason: &str) -> String {
    let (error, traceback) = reason.split_at(reason.find(TRACEBACK).unwrap_or(reason.len()));
    [error, traceback].map(|text| &text[..text.floor_char_boundary(KEPT_ERROR_BYTES)]).concat()
}
