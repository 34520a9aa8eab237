//! Flower's object format: `<Type> <child ids, comma-separated> <body length>`, a NUL, the body.
//! An object's id is the SHA-256 of all of it.

use std::io::{self, BufRead, BufReader, Read};

use aws_lc_rs::digest::{Context, SHA256};
use bytes::{BufMut, Bytes};
use prost::Message as _;

use crate::flower::ConfigRecord;

pub type Digest = [u8; 32];

/// Room for 250,000 children, at 65 bytes each.
pub const MAX_HEAD_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Message,
    RecordDict,
    MetricRecord,
    ConfigRecord,
    /// Any type whose body Umbel has no reason to read.
    Opaque,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Head {
    pub kind: Kind,
    pub children: Vec<Digest>,
    /// Where the body starts.
    pub len: usize,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeadError {
    #[error("the object has no header that ends in a NUL byte")]
    Unterminated,
    #[error("the object's header is not `<type> <children> <length>`")]
    Shape,
    #[error("a child id in the object's header is not 64 hex digits")]
    Child,
    #[error("the object's header announces a body of {announced} bytes, but it has {actual}")]
    Length { announced: u64, actual: u64 },
}

impl Head {
    /// Reads the header from the first bytes of an object that is `size` bytes long in all.
    pub fn parse(start: &[u8], size: u64) -> Result<Self, HeadError> {
        let end = start.iter().position(|&b| b == 0).ok_or(HeadError::Unterminated)?;
        let text = str::from_utf8(&start[..end]).map_err(|_| HeadError::Shape)?;
        let mut parts = text.split(' ');
        let (Some(kind), Some(children), Some(length), None) =
            (parts.next(), parts.next(), parts.next(), parts.next())
        else {
            return Err(HeadError::Shape);
        };
        let announced = length.parse().map_err(|_| HeadError::Shape)?;
        let actual = size.saturating_sub(end as u64 + 1);
        if announced != actual {
            return Err(HeadError::Length { announced, actual });
        }
        let kind = match kind {
            "" => return Err(HeadError::Shape),
            "Message" => Kind::Message,
            "RecordDict" => Kind::RecordDict,
            "MetricRecord" => Kind::MetricRecord,
            "ConfigRecord" => Kind::ConfigRecord,
            _ => Kind::Opaque,
        };
        let children = children
            .split_terminator(',')
            .map(|id| hex::FromHex::from_hex(id).map_err(|_| HeadError::Child))
            .collect::<Result<_, _>>()?;
        Ok(Self { kind, children, len: end + 1 })
    }
}

pub fn encode(kind: &str, children: &[Digest], body: &[u8]) -> Bytes {
    let children: Vec<_> = children.iter().map(hex::encode).collect();
    let mut object = format!("{kind} {} {}\0", children.join(","), body.len()).into_bytes();
    object.put_slice(body);
    object.into()
}

pub fn digest(bytes: &[u8]) -> Digest {
    let mut hasher = Hasher::default();
    hasher.update(bytes);
    hasher.finish()
}

/// SHA-256 by aws-lc, which has vector code for the many CPUs that lack SHA instructions.
#[derive(Clone)]
pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        self.0.finish().as_ref().try_into().expect("a SHA-256 hash has 32 bytes")
    }
}

/// Reads to the end.
pub fn digest_of(source: impl Read) -> io::Result<Digest> {
    let (mut reader, mut hasher) = (BufReader::with_capacity(1 << 20, source), Hasher::default());
    while let piece @ [_, ..] = reader.fill_buf()? {
        hasher.update(piece);
        let len = piece.len();
        reader.consume(len);
    }
    Ok(hasher.finish())
}

/// The round that Flower's strategies write into a config record's body.
pub fn server_round(body: &[u8]) -> Option<u32> {
    let record = ConfigRecord::decode(body).ok()?;
    let value = record.items.into_iter().find(|item| item.key == "server-round")?.value?;
    let number = value.uint64.or_else(|| value.sint64?.try_into().ok())?;
    number.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(object: &[u8]) -> Result<Head, HeadError> {
        Head::parse(object, object.len() as u64)
    }

    #[test]
    fn reads_what_it_writes() {
        let children = vec![[1; 32], [2; 32]];
        let object = encode("Message", &children, b"a\0b");
        let head = parse(&object).unwrap();
        assert_eq!((head.kind, &head.children), (Kind::Message, &children));
        assert_eq!(&object[head.len..], b"a\0b");
        assert_eq!(encode("ArrayChunk", &[], b"xy"), &b"ArrayChunk  2\0xy"[..]);
    }

    #[test]
    fn names_what_is_wrong() {
        assert_eq!(parse(b"ArrayChunk  2"), Err(HeadError::Unterminated));
        assert_eq!(parse(b"ArrayChunk 2\0xy"), Err(HeadError::Shape));
        assert_eq!(parse(b"ArrayChunk  -2\0xy"), Err(HeadError::Shape));
        assert_eq!(parse(b"Array abc 2\0xy"), Err(HeadError::Child));
        assert_eq!(parse(b"ArrayChunk  3\0xy"), Err(HeadError::Length { announced: 3, actual: 2 }));
    }
}
