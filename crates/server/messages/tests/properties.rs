//! Object trees, and the start of a `PushObject` request, on generated and on damaged input.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use prost::Message as _;
use umbel_messages::{ObjectPush, outgoing, reply};
use umbel_net::{Body, Connection, Incoming, Protocol};
use umbel_run_state::{NodeId, ObjectId, Tree};
use umbel_wire::{
    FaultKind,
    flower::{Message, Metadata, Node, ObjectTree, PushObjectRequest, SERVER_NODE_ID},
};

const NODE: NodeId = NodeId(7);

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..<_>::default()
    }
}

/// Few enough that trees repeat them.
fn ids() -> impl Strategy<Value = String> {
    (0..16u8).prop_map(|byte| ObjectId([byte; 32]).to_string())
}

fn trees() -> impl Strategy<Value = ObjectTree> {
    let leaf = ids().prop_map(|object_id| ObjectTree { object_id, children: Vec::new() });
    leaf.prop_recursive(6, 60, 5, |tree| {
        (ids(), vec(tree, 0..5))
            .prop_map(|(object_id, children)| ObjectTree { object_id, children })
    })
}

/// The tree that a ServerApp would be handed, had a node sent this one with its reply.
fn passed_on(tree: &ObjectTree) -> Result<ObjectTree, FaultKind> {
    let metadata = Metadata {
        message_id: tree.object_id.clone(),
        message_type: "train".into(),
        src_node_id: NODE.0,
        dst_node_id: SERVER_NODE_ID,
        reply_to_message_id: ObjectId([0; 32]).to_string(),
        ..Metadata::default()
    };
    let message = Message { metadata: Some(metadata), content: Some(<_>::default()), error: None };
    let reply = reply(NODE, &[message.encode_to_vec().into()], std::slice::from_ref(tree));
    let (_, mut trees) = outgoing([Arc::new(reply.map_err(|fault| fault.kind)?.envelope)]);
    Ok(trees.remove(0))
}

/// Whether the child counts begin with a whole tree, which is then taken off them.
fn take_tree(counts: &mut impl Iterator<Item = u32>) -> bool {
    counts.next().is_some_and(|children| (0..children).all(|_| take_tree(counts)))
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_tree_is_passed_on_unchanged(tree in trees()) {
        prop_assert_eq!(passed_on(&tree), Ok(tree));
    }

    #[test]
    fn a_bad_id_anywhere_in_a_tree_is_malformed(
        mut tree in trees(),
        path in vec(any::<Index>(), 0..6),
        bad_id in r"[0-9a-f]{63}[^0-9a-fA-F]|[0-9a-f]{65,130}|\PC{0,63}",
    ) {
        let mut node = &mut tree;
        for step in path {
            if !node.children.is_empty() {
                node = step.get_mut(&mut node.children);
            }
        }
        node.object_id = bad_id;
        prop_assert_eq!(passed_on(&tree), Err(FaultKind::Malformed));
    }

    #[test]
    fn stored_child_counts_are_accepted_if_they_make_one_tree(
        counts in vec(prop_oneof![12 => Just(0), 12 => 1..3u32, 1 => Just(u32::MAX)], 0..6),
    ) {
        let mut rest = counts.iter().copied();
        let is_one_tree = take_tree(&mut rest) && rest.next().is_none();
        let preorder = counts.iter().map(|&children| (ObjectId([0; 32]), children)).collect();
        prop_assert_eq!(Tree::new(preorder).is_some(), is_one_tree);
    }
}

/// `bytes` as a body that arrives in pieces, some of them empty.
fn in_pieces(bytes: &[u8], cuts: &[Index]) -> Body {
    let mut ends: Vec<_> = cuts.iter().map(|cut| cut.index(bytes.len() + 1)).collect();
    ends.extend([0, bytes.len()]);
    ends.sort_unstable();
    let piece = |ends: &[usize]| Ok(Frame::data(Bytes::copy_from_slice(&bytes[ends[0]..ends[1]])));
    let frames: Vec<_> = ends.windows(2).map(piece).collect();
    StreamBody::new(stream::iter(frames)).boxed_unsync()
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

fn framed(protocol: Protocol, message: &[u8]) -> Vec<u8> {
    match protocol {
        Protocol::Grpc => [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat(),
        Protocol::Http => message.to_vec(),
    }
}

fn protocols() -> impl Strategy<Value = Protocol> {
    prop_oneof![Just(Protocol::Grpc), Just(Protocol::Http)]
}

fn begin(
    protocol: Protocol,
    message: &[u8],
    cuts: &[Index],
) -> Result<PushObjectRequest, FaultKind> {
    let body = in_pieces(&framed(protocol, message), cuts);
    let request = async {
        ObjectPush::begin(
            Incoming::open(protocol, Connection::new(([127, 0, 0, 1], 0).into()), body).await?,
        )
        .await
        .map(|push| push.request)
    };
    block_on(request).map_err(|fault| fault.kind)
}

/// With contents on both sides of what is read ahead.
fn pushes() -> impl Strategy<Value = PushObjectRequest> {
    (any::<Option<u64>>(), any::<u64>(), ids(), prop_oneof![1..20usize, 800..3000usize]).prop_map(
        |(node, run_id, object_id, size)| PushObjectRequest {
            node: node.map(|node_id| Node { node_id }),
            run_id,
            object_id,
            object_content: vec![b'x'; size].into(),
        },
    )
}

fn without_content(request: PushObjectRequest) -> PushObjectRequest {
    PushObjectRequest { object_content: Bytes::new(), ..request }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn the_fields_before_the_content_read_back(
        protocol in protocols(),
        request in pushes(),
        cuts in vec(any::<Index>(), 0..8),
    ) {
        let read = begin(protocol, &request.encode_to_vec(), &cuts);
        prop_assert_eq!(read, Ok(without_content(request)));
    }

    #[test]
    fn a_push_that_ends_before_its_content_is_malformed(
        protocol in protocols(),
        request in pushes(),
        end: Index,
    ) {
        let bytes = request.encode_to_vec();
        let end = end.index(bytes.len() - request.object_content.len());
        prop_assert_eq!(begin(protocol, &bytes[..end], &[]), Err(FaultKind::Malformed));
    }

    #[test]
    fn a_damaged_push_is_refused_or_read_as_protobuf_reads_it(
        protocol in protocols(),
        request in pushes(),
        edits in vec(any::<(Index, u8)>(), 1..4),
        cuts in vec(any::<Index>(), 0..8),
    ) {
        let mut bytes = request.encode_to_vec();
        let fields = bytes.len() - request.object_content.len();
        for (at, byte) in edits {
            bytes[at.index(fields)] = byte;
        }
        match (begin(protocol, &bytes, &cuts), PushObjectRequest::decode(&bytes[..])) {
            (Err(kind), _) => {
                prop_assert!(matches!(kind, FaultKind::Malformed | FaultKind::TooLarge));
            }
            (Ok(read), Ok(whole)) if whole.object_content == request.object_content => {
                prop_assert_eq!(read, without_content(whole));
            }
            // The damage is to the content, which its hash will show.
            (Ok(_), _) => {}
        }
    }
}
