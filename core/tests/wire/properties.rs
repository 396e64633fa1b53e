//! Property tests: any message survives a round trip, and a damaged one is refused or still does.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use seqfeed::dcp::wire::*;
use seqfeed::{Branch, Seqno};

use crate::decoder::decode;
use crate::messages::{RequestData, bytes, number};
use crate::samples;
use crate::util::{encoded, split_xattrs, with_frame};

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[derive(Clone, Copy, Debug)]
enum Damage {
    Remove,
    Insert(u8),
    Set(u8),
    Flip(u8),
}

/// Generates `intact` with up to three bytes removed, added or changed. It must have more than
/// three.
fn damaged(intact: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let damage = prop_oneof![
        1 => Just(Damage::Remove),
        1 => any::<u8>().prop_map(Damage::Insert),
        1 => Just(Damage::Set(0)),
        1 => any::<u8>().prop_map(Damage::Set),
        4 => (0..8_u8).prop_map(Damage::Flip),
    ];
    (intact, vec((any::<Index>(), damage), 1..4)).prop_map(|(mut bytes, damages)| {
        for (at, damage) in damages {
            let at = at.index(bytes.len());
            match damage {
                Damage::Remove => _ = bytes.remove(at),
                Damage::Insert(byte) => bytes.insert(at, byte),
                Damage::Set(byte) => bytes[at] = byte,
                Damage::Flip(bit) => bytes[at] ^= 1 << bit,
            }
        }
        bytes
    })
}

/// Returns a value with these attributes, laid out without the codec.
fn with_xattrs(xattrs: &[(Vec<u8>, Vec<u8>)], body: &[u8]) -> Vec<u8> {
    let sized = |bytes: Vec<u8>| [&(bytes.len() as u32).to_be_bytes(), &bytes[..]].concat();
    let attribute =
        |(name, text): &(Vec<u8>, Vec<u8>)| sized([name, &[0][..], text, &[0]].concat());
    [&sized(xattrs.iter().flat_map(attribute).collect()), body].concat()
}

fn xattrs() -> impl Strategy<Value = Vec<(Vec<u8>, Vec<u8>)>> {
    vec((vec(1_u8.., 1..8), vec(1_u8.., 0..8)), 0..4)
}

fn compressed(value: &[u8]) -> Vec<u8> {
    let mut scratch = Vec::new();
    Compressor::new().compress(value, &mut scratch).unwrap();
    scratch
}

fn assert_refused_or_survives_a_round_trip(frame: &Frame<'_>, collections: bool) {
    if let Ok(request) = DcpRequest::parse(frame, collections) {
        with_frame(&encoded(&request, collections), |again| {
            assert_eq!(DcpRequest::parse(again, collections), Ok(request));
        });
    } else if let Ok(response) = DcpResponse::parse(frame) {
        assert_survives_a_round_trip(response);
    }
}

fn assert_survives_a_round_trip(response: DcpResponse<'_>) {
    let mut bytes = Vec::new();
    assert_eq!(response.encode(&mut bytes), Ok(bytes.len()));
    with_frame(&bytes, |again| {
        assert_eq!(DcpResponse::parse(again), Ok(response))
    });
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn every_request_is_read_as_it_was_written(parts in RequestData::any()) {
        for request in parts.requests() {
            with_frame(&encoded(&request, parts.collections), |frame| {
                assert_eq!(DcpRequest::parse(frame, parts.collections), Ok(request));
            });
        }
    }

    #[test]
    fn every_response_is_read_as_it_was_written(
        opaque: u32,
        refusal in (1_u16.., any::<u8>()),
        entries in vec((number(), number()), 1..20),
    ) {
        let branch = |&(uuid, start): &(u64, u64)| Branch { uuid, start: Seqno(start) };
        let high = |&(id, seqno): &(u64, u64)| VbucketSeqno { vbucket: id as u16, seqno: Seqno(seqno) };
        let log = Vec::from_iter(entries.iter().map(branch));
        let highs = Vec::from_iter(entries[1..].iter().map(high));
        let (status, opcode) = (Status(refusal.0), Opcode(refusal.1));
        prop_assume!((opcode, status) != (Opcode::STREAM_REQUEST, Status::ROLLBACK));
        for (opcode, status, body) in [
            (opcode, status, ResponseBody::Empty),
            (Opcode::ADD_STREAM, Status::SUCCESS, ResponseBody::StreamOpaque(!opaque)),
            (Opcode::STREAM_REQUEST, Status::ROLLBACK, ResponseBody::Rollback(log[0].start)),
            (Opcode::STREAM_REQUEST, Status::SUCCESS, ResponseBody::FailoverLog(log[..].into())),
            (Opcode::GET_ALL_SEQNOS, Status::SUCCESS, ResponseBody::AllSeqnos(highs[..].into())),
        ] {
            assert_survives_a_round_trip(DcpResponse { opcode, status, opaque, body });
        }
    }

    #[test]
    fn a_damaged_stream_decodes_alike_however_it_is_split(
        stream in damaged(vec(select(samples::all_bytes()), 1..4).prop_map(|all| all.concat())),
        cuts in vec(any::<Index>(), 0..12),
        collections: bool,
    ) {
        let mut rest = &stream[..];
        let mut pieces = Vec::from_iter(cuts.iter().map(|cut| {
            rest.split_off(..cut.index(rest.len().min(64) + 1)).unwrap()
        }));
        pieces.push(rest);
        let whole = decode([&stream[..]]);
        prop_assert_eq!(&decode(pieces), &whole);
        for bytes in whole.0 {
            with_frame(&bytes, |frame| assert_refused_or_survives_a_round_trip(frame, collections));
        }
    }

    #[test]
    fn a_section_of_garbage_is_refused_or_survives_a_round_trip(
        (mut raw, _) in select(samples::requests()),
        section in 0..4,
        mut garbage in bytes(60),
    ) {
        let (section, len) = match section {
            0 => (&mut raw.framing, garbage.len() % 5),
            1 => {
                let len = raw.extras.len();
                (&mut raw.extras, len)
            }
            2 => (&mut raw.key, garbage.len() % 9),
            _ => (&mut raw.value, garbage.len()),
        };
        garbage.resize(len, 0);
        *section = garbage;
        with_frame(&raw.bytes(), |frame| assert_refused_or_survives_a_round_trip(frame, true));
    }

    #[test]
    fn a_value_gives_back_its_attributes_and_its_body(xattrs in xattrs(), body in bytes(100)) {
        let (value, mut scratch) = (with_xattrs(&xattrs, &body), Vec::new());
        let (found, rest) = split_xattrs(&value).unwrap();
        prop_assert!(found.into_iter().eq(xattrs.iter().map(|(name, text)| (&name[..], &text[..]))));
        prop_assert_eq!(rest, &body);

        let (packed, datatype) = (compressed(&value), Datatype::all());
        let parts = value_parts(datatype, &packed, value.len(), &mut scratch);
        prop_assert_eq!(parts, Ok((&value[..], &body[..])));
        let over = value_parts(datatype, &packed, value.len() - 1, &mut scratch);
        prop_assert_eq!(over, Err(ValueError::TooLarge(value.len())));
    }

    #[test]
    fn a_damaged_value_is_refused_or_stays_within_the_limit(
        value in damaged(xattrs().prop_map(|xattrs| compressed(&with_xattrs(&xattrs, &[7; 40])))),
    ) {
        const LIMIT_BYTES: usize = 100;
        let (datatype, mut scratch) = (Datatype::XATTR | Datatype::SNAPPY, Vec::new());
        if let Ok((whole, body)) = value_parts(datatype, &value, LIMIT_BYTES, &mut scratch) {
            prop_assert!(whole.ends_with(body) && whole.len() <= LIMIT_BYTES);
        }
        prop_assert!(scratch.capacity() <= LIMIT_BYTES);
    }

    #[test]
    fn damaged_attributes_are_refused_or_account_for_every_byte(
        value in damaged(xattrs().prop_map(|xattrs| with_xattrs(&xattrs, b"body"))),
    ) {
        if let Ok((found, body)) = split_xattrs(&value) {
            let owned = Vec::from_iter(found.into_iter().map(|(name, text)| (name.into(), text.into())));
            prop_assert_eq!(&with_xattrs(&owned, body), &value);
        }
    }
}
