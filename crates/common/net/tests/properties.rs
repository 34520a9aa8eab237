//! A request's framing, however the network splits it.

use bytes::Bytes;
use futures_util::stream;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use umbel_net::{Body, Connection, Incoming, Protocol};
use umbel_wire::FaultKind;

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..<_>::default()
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

fn read(protocol: Protocol, body: Body, limit: usize) -> Result<Bytes, FaultKind> {
    block_on(async {
        Incoming::open(protocol, Connection::new(([127, 0, 0, 1], 0).into()), body)
            .await?
            .rest(limit)
            .await
    })
    .map_err(|fault| fault.kind)
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_message_within_the_limit_reads_back(
        protocol in protocols(),
        message in vec(any::<u8>(), 0..40),
        cuts in vec(any::<Index>(), 0..8),
        limit in 0..60usize,
    ) {
        let body = in_pieces(&framed(protocol, &message), &cuts);
        let fits = message.len() <= limit;
        let expected = if fits { Ok(message.into()) } else { Err(FaultKind::TooLarge) };
        prop_assert_eq!(read(protocol, body, limit), expected);
    }

    #[test]
    fn reading_in_steps_loses_and_repeats_nothing(
        protocol in protocols(),
        message in vec(any::<u8>(), 0..200),
        cuts in vec(any::<Index>(), 0..8),
        steps in vec((any::<bool>(), 1..50usize), 0..8),
    ) {
        let body = in_pieces(&framed(protocol, &message), &cuts);
        block_on(async {
            let mut incoming = Incoming::open(protocol, Connection::new(([127, 0, 0, 1], 0).into()), body).await.unwrap();
            let mut left = &message[..];
            for (gathered, most) in steps {
                let bytes = if gathered {
                    let bytes = incoming.up_to(most).await.unwrap();
                    assert_eq!(bytes.len(), most.min(left.len()));
                    bytes
                } else {
                    incoming.piece(most).await.unwrap().unwrap_or_default()
                };
                assert!(bytes.len() <= most && bytes.is_empty() == left.is_empty());
                left = left.strip_prefix(&bytes[..]).expect("the next bytes of the message");
            }
            assert_eq!(incoming.rest(message.len()).await.unwrap(), left);
        });
    }

    #[test]
    fn only_one_whole_uncompressed_frame_is_a_message(
        flag in prop_oneof![4 => Just(0), 1 => any::<u8>()],
        announced in prop_oneof![4 => 0..6u32, 1 => any::<u32>()],
        message in vec(any::<u8>(), 0..6),
        cuts in vec(any::<Index>(), 0..8),
    ) {
        let bytes = [&[flag][..], &announced.to_be_bytes(), &message].concat();
        let expected = match (flag, announced as usize) {
            (1.., _) => Err(FaultKind::Unsupported),
            (0, 101..) => Err(FaultKind::TooLarge),
            (0, len) if len == message.len() => Ok(message.into()),
            (0, _) => Err(FaultKind::Malformed),
        };
        prop_assert_eq!(read(Protocol::Grpc, in_pieces(&bytes, &cuts), 100), expected);
    }

    #[test]
    fn a_frame_that_ends_early_is_malformed(
        message in vec(any::<u8>(), 0..10),
        end: Index,
        cuts in vec(any::<Index>(), 0..8),
    ) {
        let bytes = framed(Protocol::Grpc, &message);
        let body = in_pieces(&bytes[..end.index(bytes.len())], &cuts);
        prop_assert_eq!(read(Protocol::Grpc, body, 100), Err(FaultKind::Malformed));
    }
}
