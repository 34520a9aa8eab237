//! Error replies that Umbel makes up. Each is a real object, because ServerApps build a reply from
//! its objects and not from its envelope.

use std::time::Duration;

use prost::Message as _;
use umbel_run_state::{
    Envelope, ErrorCode, ErrorReply, ErrorReplyRecord, MessageId, ObjectId, RunId, Time, Tree,
};
use umbel_wire::{
    flower,
    flower::{SERVER_NODE_ID, object},
};

pub(crate) fn unknown_message(now: Time) -> ErrorReply {
    ErrorReply {
        code: ErrorCode::MessageUnavailable,
        reason: ErrorCode::UNKNOWN.to_owned(),
        kind: "system".to_owned(),
        group: String::new(),
        at: now,
        ttl: Duration::ZERO,
    }
}

pub(crate) fn encode(
    run: RunId,
    asked: &str,
    answers: Option<MessageId>,
    error: ErrorReply,
) -> (Envelope, ErrorReplyRecord) {
    let code = error.code.number();
    let mut metadata = flower::Metadata {
        run_id: run.0,
        message_id: String::new(),
        src_node_id: SERVER_NODE_ID,
        dst_node_id: SERVER_NODE_ID,
        reply_to_message_id: asked.to_owned(),
        group_id: error.group,
        ttl: error.ttl.as_secs_f64(),
        message_type: error.kind,
        created_at: error.at.seconds(),
    };
    let message = |metadata| {
        let error = Some(flower::Error { code, reason: error.reason.clone() });
        flower::Message { metadata: Some(metadata), content: None, error }.encode_to_vec()
    };
    let object = object::encode("Message", &[], &message(metadata.clone()));
    let id = ObjectId(object::digest(&object));
    metadata.message_id = id.to_string();
    let tree = Tree::new(vec![(id, 0)]).expect("one leaf is a tree");
    (
        Envelope { encoded: message(metadata).into(), tree },
        ErrorReplyRecord { run, id, answers, object },
    )
}
