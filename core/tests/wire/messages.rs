//! Generates valid requests of every kind, with arbitrary fields, for the tests in `properties`.

use proptest::collection::vec;
use proptest::prelude::*;
use seqfeed::dcp::wire::*;
use seqfeed::{DurabilityLevel, Seqno};

/// Generates numbers of any bit width, and often the largest of their width.
pub fn number() -> impl Strategy<Value = u64> {
    (prop_oneof![any::<u64>(), Just(u64::MAX)], 0..=64_u32)
        .prop_map(|(bits, shift)| bits.checked_shr(shift).unwrap_or(0))
}

pub fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..=most)
}

/// The owned data that requests borrow from. A strategy cannot return a borrowing value itself.
#[derive(Clone, Debug)]
pub struct RequestData {
    pub collections: bool,
    numbers: [u64; 10],
    key: Vec<u8>,
    value: Vec<u8>,
}

impl RequestData {
    pub fn any() -> impl Strategy<Value = Self> {
        let numbers = proptest::array::uniform10(number());
        // With a stream id, a key and its collection have 255 bytes at most.
        (any::<bool>(), numbers, bytes(250), bytes(40)).prop_map(
            |(collections, numbers, key, value)| Self {
                collections,
                numbers,
                key,
                value,
            },
        )
    }

    pub fn requests(&self) -> impl Iterator<Item = DcpRequest<'_>> {
        let [vbucket, opaque, stream_id, ..] = self.numbers;
        let request = move |stream_id, body| DcpRequest {
            vbucket: vbucket as u16,
            opaque: opaque as u32,
            stream_id,
            body,
        };
        let stream_id = stream_id
            .is_multiple_of(2)
            .then_some((stream_id / 2) as u16);
        let of_a_stream = [self.changes(), self.markers(), self.events()].concat();
        let others = [self.synchronous(), self.setup()].concat();
        let with_id = of_a_stream
            .into_iter()
            .map(move |body| request(stream_id, body));
        with_id.chain(others.into_iter().map(move |body| request(None, body)))
    }

    /// Returns the number at `index` as a seqno, which is never zero.
    fn seqno(&self, index: usize) -> Seqno {
        Seqno(self.numbers[index].max(1))
    }

    fn tombstone(&self) -> DcpDocument<'_> {
        let [.., revision, cas, expiry, datatype, collection] = self.numbers;
        DcpDocument {
            seqno: self.seqno(3),
            revision,
            cas,
            expiry: expiry as u32,
            datatype: Datatype::from_bits_truncate(datatype as u8),
            collection: match collection as u32 {
                id @ 8.. if self.collections => id,
                _ => 0,
            },
            key: &self.key,
            value: &self.value,
            ..DcpDocument::default()
        }
    }

    fn document(&self) -> DcpDocument<'_> {
        let [flags, lock_time, _, _, nru, ..] = self.numbers;
        DcpDocument {
            flags: flags as u32,
            lock_time: lock_time as u32,
            nru: nru as u8,
            ..self.tombstone()
        }
    }

    fn changes(&self) -> Vec<Body<'_>> {
        let timeless = DcpDocument {
            expiry: 0,
            ..self.tombstone()
        };
        let deletion = |document, version| Body::Deletion { document, version };
        vec![
            Body::Mutation(self.document()),
            deletion(timeless, DeletionVersion::V1),
            deletion(self.tombstone(), DeletionVersion::V2),
            Body::Expiration(self.tombstone()),
            Body::SeqnoAdvanced(self.seqno(3)),
            Body::StreamEnd(StreamEndReason(self.numbers[3] as u32)),
            Body::CloseStream,
            Body::OsoStart,
            Body::OsoEnd,
        ]
    }

    fn markers(&self) -> Vec<Body<'_>> {
        let [
            ..,
            flags,
            one,
            other,
            max_visible,
            high_completed,
            purge,
            high_prepared,
        ] = self.numbers.map(Seqno);
        let v1 = Marker {
            start: one.min(other),
            end: one.max(other),
            flags: MarkerFlags::from_bits_truncate(flags.0 as u32),
            ..Marker::default()
        };
        let v2_0 = Marker {
            version: MarkerVersion::V2_0,
            max_visible,
            high_completed,
            ..v1
        };
        let v2_2 = Marker {
            version: MarkerVersion::V2_2,
            purge,
            high_prepared,
            ..v2_0
        };
        let seqfeed = Marker {
            version: MarkerVersion::Seqfeed,
            high_committed: one,
            ..v2_2
        };
        [v1, v2_0, v2_2, seqfeed].map(Body::Marker).into()
    }

    fn events(&self) -> Vec<Body<'_>> {
        let (manifest_uid, name, seqno) = (self.numbers[4], &self.key[..], self.seqno(3));
        let [.., scope, collection, max_ttl] = self.numbers.map(|number| number as u32);
        let changes = [
            ManifestChange::BeginCollection {
                manifest_uid,
                scope,
                collection,
                name,
                max_ttl: max_ttl.checked_sub(1),
            },
            ManifestChange::EndCollection {
                manifest_uid,
                scope,
                collection,
            },
            ManifestChange::CreateScope {
                manifest_uid,
                scope,
                name,
            },
            ManifestChange::DropScope {
                manifest_uid,
                scope,
            },
            ManifestChange::Raw(RawEvent {
                id: collection,
                version: (scope as u8).max(2),
                datatype: self.tombstone().datatype,
                key: name,
                value: &self.value,
            }),
        ];
        (changes.map(|change| Body::SystemEvent(SystemEvent { seqno, change }))).into()
    }

    fn synchronous(&self) -> Vec<Body<'_>> {
        use DurabilityLevel::{Majority, MajorityAndPersistOnActive, PersistOnMajority};
        let (mut document, choice) = (self.document(), self.numbers[2] as usize);
        document.cas = document.cas.max(1);
        let resolution = Resolution {
            prepared: self.seqno(4),
            seqno: document.seqno,
            collection: document.collection,
            key: document.key,
        };
        vec![
            Body::Prepare {
                document,
                deleted: choice.is_multiple_of(2),
                level: [Majority, MajorityAndPersistOnActive, PersistOnMajority][choice % 3],
            },
            Body::Commit(resolution),
            Body::Abort(resolution),
            Body::SeqnoAck(self.seqno(4)),
        ]
    }

    fn setup(&self) -> Vec<Body<'_>> {
        use VbucketState::{Active, Dead, Pending, Replica};
        let [.., small, start, end, uuid, snapshot_start, snapshot_end] = self.numbers;
        let (flags, name) = (StreamFlags::from_bits_truncate(small as u32), &self.key[..]);
        let state = [Active, Replica, Pending, Dead][small as usize % 4];
        let open = |flags, json| Body::Open(OpenRequest { flags, name, json });
        let allowed = OpenFlags::from_bits_truncate(small as u32) - OpenFlags::NO_VALUE;
        vec![
            open(
                allowed | OpenFlags::PRODUCER | OpenFlags::INCLUDE_XATTRS,
                &[][..],
            ),
            open(OpenFlags::empty(), &self.value),
            Body::Control(Control {
                name,
                setting: &self.value,
            }),
            Body::Repair(&self.value),
            Body::Subscribers(&self.value),
            Body::Report {
                address: name,
                report: &self.value,
            },
            Body::StreamRequest(StreamRequest {
                flags,
                start: Seqno(start),
                end: Seqno(end),
                uuid,
                snapshot_start: Seqno(snapshot_start),
                snapshot_end: Seqno(snapshot_end),
                json: if self.collections { &self.value } else { &[] },
            }),
            Body::GetAllSeqnos {
                state: start.is_multiple_of(2).then_some(state),
                collection: (end as u32).checked_sub(1),
            },
            Body::AddStream(flags),
            Body::SetVbucketState(state),
            Body::BufferAck {
                bytes: small as u32,
            },
            Body::FailoverLog,
            Body::Noop,
        ]
    }
}
