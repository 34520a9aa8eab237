//! A message as it is handed on: its envelope and the ids of its objects.

use std::sync::Arc;

use bytes::Bytes;

use crate::{ObjectId, RunId, ids::worded};

/// An object tree in preorder: each id with its number of children.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    preorder: Vec<(ObjectId, u32)>,
    /// Sorted. A tree repeats a subtree where a model repeats an array.
    distinct: Vec<ObjectId>,
}

impl Tree {
    /// `None` unless the child counts describe exactly one tree.
    pub fn new(preorder: Vec<(ObjectId, u32)>) -> Option<Self> {
        let open = preorder.iter().try_fold(1u64, |open, &(_, children)| {
            Some(open.checked_sub(1)? + u64::from(children))
        });
        let mut distinct: Vec<_> = preorder.iter().map(|&(id, _)| id).collect();
        distinct.sort_unstable();
        distinct.dedup();
        (open == Some(0)).then_some(Self { preorder, distinct })
    }

    pub fn root(&self) -> ObjectId {
        self.preorder[0].0
    }

    pub fn preorder(&self) -> &[(ObjectId, u32)] {
        &self.preorder
    }

    pub fn objects(&self) -> &[ObjectId] {
        &self.distinct
    }

    pub fn contains(&self, id: &ObjectId) -> bool {
        self.distinct.binary_search(id).is_ok()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parcel {
    /// As the sender encoded it.
    pub envelope: Bytes,
    pub tree: Tree,
}

worded! {
    Role {
        Instruction = "instruction",
        Reply = "reply",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParcelRecord {
    pub run: RunId,
    /// The `seq` of its message.
    pub seq: u64,
    pub role: Role,
    pub parcel: Arc<Parcel>,
}
