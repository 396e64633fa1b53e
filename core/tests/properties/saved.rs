//! Saved positions have the layout in the manual, and damaged or impossible ones are refused.

use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::{btree_set, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::Index;
use seqfeed::{DecodeError, MAX_PARTITIONS, Position, Positions};

#[derive(Clone, Debug)]
struct PositionFields {
    partition: u16,
    uuid: u64,
    /// The seqno, the snapshot's start and end, and the first view's high seqno.
    seqnos: [u64; 4],
    key_prefix: Vec<u8>,
    collections: Option<BTreeSet<u32>>,
}

impl PositionFields {
    fn encode(&self) -> Vec<u8> {
        let sized = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
        let filter = match &self.collections {
            None if self.key_prefix.is_empty() => vec![0],
            None => [vec![1], sized(&self.key_prefix)].concat(),
            Some(ids) => {
                let ids = Vec::from_iter(ids.iter().flat_map(|id| id.to_be_bytes()));
                [vec![2], sized(&self.key_prefix), sized(&ids)].concat()
            }
        };
        let seqnos = self.seqnos.map(u64::to_be_bytes).concat();
        [
            &self.partition.to_be_bytes()[..],
            &self.uuid.to_be_bytes(),
            &seqnos,
            &filter,
        ]
        .concat()
    }

    fn is_possible(&self) -> bool {
        let [seqno, start, end, first_view] = self.seqnos;
        let is_consistent = (start, end, first_view) == (seqno, seqno, 0);
        let is_inside = start < seqno && seqno < end && first_view <= end;
        let is_named = self.uuid != 0 || seqno == 0;
        self.partition < MAX_PARTITIONS && is_named && (is_consistent || is_inside)
    }
}

fn envelope(kind: u8, fields: &[u8]) -> Vec<u8> {
    let body = [&[kind, 2], fields].concat();
    [&body[..], &crc32fast::hash(&body).to_be_bytes()].concat()
}

/// Generates fields of which about half are a possible position, and the rest are nearly one.
fn fields() -> impl Strategy<Value = PositionFields> {
    let number = || prop_oneof![0..4_u64, any::<u64>(), Just(u64::MAX)];
    let seqnos = prop_oneof![
        number().prop_map(|seqno| [seqno, seqno, seqno, 0]),
        [number(), number(), number(), number()].prop_map(|mut sorted| {
            sorted.sort_unstable();
            [sorted[1], sorted[0], sorted[3], sorted[2]]
        }),
        [0..3_u64, 0..3, 0..3, 0..4],
    ];
    let partition = prop_oneof![4 => 0..4_u16, 1 => MAX_PARTITIONS - 1..=MAX_PARTITIONS];
    let filter = (
        vec(any::<u8>(), 0..4),
        option::of(btree_set(any::<u32>(), 1..4)),
    );
    (partition, number(), seqnos, filter).prop_map(
        |(partition, uuid, seqnos, (key_prefix, collections))| PositionFields {
            partition,
            uuid,
            seqnos,
            key_prefix,
            collections,
        },
    )
}

fn possible() -> impl Strategy<Value = PositionFields> {
    fields().prop_filter("a possible position", PositionFields::is_possible)
}

proptest! {
    #![proptest_config(crate::config(2000))]

    #[test]
    fn a_position_is_read_exactly_if_a_stream_could_have_it(fields in fields()) {
        let bytes = envelope(b'P', &fields.encode());
        let read = Position::from_bytes(&bytes);
        prop_assert_eq!(read.is_ok(), fields.is_possible());
        if let Ok(position) = read {
            let [seqno, start, ..] = fields.seqnos;
            prop_assert_eq!(
                (position.partition(), position.uuid(), position.seqno().0, position.is_consistent()),
                (fields.partition, fields.uuid, seqno, seqno == start)
            );
            prop_assert_eq!(position.to_bytes(), bytes);
        }
    }

    #[test]
    fn positions_keep_the_last_for_each_partition(all in vec(possible(), 0..6)) {
        let read = |fields: &PositionFields| Position::from_bytes(&envelope(b'P', &fields.encode())).unwrap();
        let positions = Positions::from_iter(all.iter().map(read));
        let last = BTreeMap::from_iter(all.iter().map(|fields| (fields.partition, fields)));
        let bytes = envelope(b'S', &Vec::from_iter(last.values().flat_map(|fields| fields.encode())));
        prop_assert_eq!(&positions.to_bytes(), &bytes);
        prop_assert_eq!(Positions::from_bytes(&bytes), Ok(positions));

        let with_repeats = envelope(b'S', &Vec::from_iter(all.iter().flat_map(PositionFields::encode)));
        prop_assert_eq!(Positions::from_bytes(&with_repeats).is_ok(), last.len() == all.len());
    }

    #[test]
    fn a_changed_byte_or_a_cut_is_damage(fields in possible(), at: Index, flips in 1_u8..) {
        let mut bytes = envelope(b'P', &fields.encode());
        let at = at.index(bytes.len());
        bytes[at] ^= flips;
        for damaged in [&bytes[..], &bytes[..at]] {
            prop_assert!(matches!(Position::from_bytes(damaged), Err(DecodeError::Damaged(_))));
        }
    }

    #[test]
    fn a_position_has_only_one_form(fields in possible(), at: Index, byte in 0..4_u8) {
        let mut changed = fields.encode();
        *at.get_mut(&mut changed) = byte;
        let bytes = envelope(b'P', &changed);
        if let Ok(position) = Position::from_bytes(&bytes) {
            prop_assert_eq!(position.to_bytes(), bytes);
        }
    }
}
