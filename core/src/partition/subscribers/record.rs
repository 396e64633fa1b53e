//! A subscriber's place in a partition, and the bytes in which places are stored and replicated.
//!
//! ```text
//! record:  name place*          in an envelope, in the order of the partitions
//! message: (name place)*        for one partition, in the order of the names
//! place:   flags:u8 purged_at_start:var reset_at:var position
//! ```
//!
//! A place that has the filter of the one before it has flag 1, and leaves the filter out of its
//! position. A place that owes a rollback has flag 2, one that is elsewhere has flag 4, and one whose
//! reader gets every version has flag 8.

use std::collections::BTreeMap;

use super::{MAX_SUBSCRIBER_NAME_BYTES, MAX_SUBSCRIBERS, Places, SubscriberError};
use crate::change::{PartitionId, Seqno};
use crate::encoding::envelope::{self, EnvelopeKind};
use crate::encoding::{DecodeError, Fields, put_bytes, put_varint};
use crate::history::{Filter, Position};
use crate::partition::epoch::Epoch;

pub(super) const MAX_FILTER_BYTES: usize = 1024;
const SAME_FILTER: u8 = 1;
const OWES_ROLLBACK: u8 = 2;
const IS_ELSEWHERE: u8 = 4;
const READS_VERSIONS: u8 = 8;
const IMPOSSIBLE: DecodeError = DecodeError::Damaged("no subscriber has such a name or place");

/// The message that leaves the places as they are, and only asks for an answer. No name is empty.
pub(crate) const SAME_PLACES: &[u8] = &[0];

/// Every name's place in one partition.
pub(crate) type NamedPlaces = BTreeMap<String, Place>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) position: Position,
    /// For a position at zero, the purge seqno when its reader began. That reader may hold keys that
    /// it has not acknowledged, so unlike a new one it needs every later tombstone.
    pub(crate) purged_at_start: Seqno,
    /// Its reader may have been told to discard changes, and has acknowledged nothing since. Nobody
    /// knows what that reader holds, so it must start over.
    pub(crate) owes_rollback: bool,
    /// This copy was deleted while it was not active, or had replicas, so the partition lives on.
    pub(crate) is_elsewhere: bool,
    /// Its reader may have been given every version of the keys past this place.
    pub(crate) reads_versions: bool,
    /// The partition's [`reset_at`](crate::durability::NamesState::reset_at) when its reader last started.
    pub(crate) reset_at: u64,
}

impl Place {
    pub(crate) fn at(position: Position) -> Self {
        Self {
            position,
            purged_at_start: Seqno::ZERO,
            owes_rollback: false,
            is_elsewhere: false,
            reads_versions: false,
            reset_at: 0,
        }
    }

    /// Whether a promotion since its reader last started may have lost what that reader holds.
    pub(crate) fn predates(&self, reset_at: u64) -> bool {
        reset_at != 0 && reset_at != self.reset_at
    }

    /// Whether the partition has been deleted and created again, and did not live on after all. A
    /// position at zero would not show that.
    pub(crate) fn predates_creation(&self, epoch: &Epoch) -> bool {
        let history = &epoch.state.failover;
        self.is_elsewhere && (history.shared_through(self.position.uuid(), Seqno::MAX)).is_none()
    }

    /// Whether a copy that has only `earlier` would do no worse than repeat changes.
    pub(super) fn only_advances(&self, earlier: &Self) -> bool {
        let position = self.position.clone();
        position.seqno() >= earlier.position.seqno()
            && *self
                == Self {
                    position,
                    ..*earlier
                }
    }

    /// A first copy does without the tombstones of the keys that it leaves out. If an earlier run may
    /// have delivered such keys, returns the seqno above which the reader needs every tombstone.
    pub(crate) fn needs_tombstones_after(&self) -> Option<Seqno> {
        let is_at_zero = self.position.seqno() == Seqno::ZERO;
        // Retained versions outlive a purge, so they can bring a key whose tombstone is gone.
        if self.reads_versions && (is_at_zero || self.position.is_in_first_copy()) {
            return Some(Seqno::ZERO);
        }
        is_at_zero.then_some(self.purged_at_start)
    }

    /// The subscriber needs no tombstone at or below this seqno.
    pub(super) fn may_purge_through(&self) -> Seqno {
        let reader = self.position.reader_state();
        (reader.seqno.max(reader.purge_waived_through)).max(self.purged_at_start)
    }

    /// As [`may_purge_through`](Self::may_purge_through), for a later run of its reader, which may
    /// need more tombstones than the run under way.
    pub(super) fn resumes_if_purged_through(&self) -> Seqno {
        match self.needs_tombstones_after() {
            Some(after) => after.max(self.position.seqno()),
            None => self.may_purge_through(),
        }
    }

    fn encode(&self, earlier: Option<&Self>, bytes: &mut Vec<u8>) {
        let is_same = earlier.is_some_and(|it| it.position.filter() == self.position.filter());
        bytes.push(
            u8::from(is_same) * SAME_FILTER
                + u8::from(self.owes_rollback) * OWES_ROLLBACK
                + u8::from(self.is_elsewhere) * IS_ELSEWHERE
                + u8::from(self.reads_versions) * READS_VERSIONS,
        );
        put_varint(bytes, self.purged_at_start.0);
        put_varint(bytes, self.reset_at);
        match is_same {
            true => self.position.clone().with_filter(None).encode(bytes),
            false => self.position.encode(bytes),
        }
    }

    fn decode(earlier: Option<&Self>, fields: &mut Fields<'_>) -> Result<Self, DecodeError> {
        let (flags, purged_at_start) = (fields.u8()?, Seqno(fields.varint().ok_or(IMPOSSIBLE)?));
        let reset_at = fields.varint().ok_or(IMPOSSIBLE)?;
        let position = match (
            flags & !(OWES_ROLLBACK | IS_ELSEWHERE | READS_VERSIONS),
            earlier,
            Position::decode(fields)?,
        ) {
            (0, _, position) => position,
            (SAME_FILTER, Some(earlier), position) => {
                position.with_filter(earlier.position.filter())
            }
            _ => return Err(IMPOSSIBLE),
        };
        if let Some(filter) = position.filter() {
            check_filter(filter).map_err(|_| IMPOSSIBLE)?;
        }
        Ok(Self {
            position,
            purged_at_start,
            owes_rollback: flags & OWES_ROLLBACK != 0,
            is_elsewhere: flags & IS_ELSEWHERE != 0,
            reads_versions: flags & READS_VERSIONS != 0,
            reset_at,
        })
    }
}

pub(crate) fn check_name(name: &str) -> Result<(), SubscriberError> {
    let has_length = (1..=MAX_SUBSCRIBER_NAME_BYTES).contains(&name.len());
    match has_length && !name.contains(char::is_control) {
        true => Ok(()),
        false => Err(SubscriberError::InvalidName),
    }
}

pub(crate) fn check_filter(filter: &Filter) -> Result<(), SubscriberError> {
    let collections = filter.collections.as_ref().map_or(0, |ids| ids.len());
    match filter.key_prefix.len() + size_of::<u32>() * collections {
        ..=MAX_FILTER_BYTES => Ok(()),
        _ => Err(SubscriberError::FilterTooLong),
    }
}

fn decode_name(fields: &mut Fields<'_>) -> Result<String, DecodeError> {
    let name = fields.name()?.filter(|name| check_name(name).is_ok());
    name.map(String::from).ok_or(IMPOSSIBLE)
}

pub(super) fn encode_record(name: &str, places: &Places) -> Vec<u8> {
    envelope::wrap(EnvelopeKind::Subscriber, |bytes| {
        put_bytes(bytes, name.as_bytes());
        let mut earlier = None;
        for place in places.values() {
            place.encode(earlier.replace(place), bytes);
        }
    })
}

/// `count` is the engine's number of partitions.
pub(super) fn decode_record(bytes: &[u8], count: u16) -> Result<(String, Places), DecodeError> {
    envelope::unwrap(EnvelopeKind::Subscriber, bytes, |fields| {
        let (name, mut places) = (decode_name(fields)?, Places::new());
        while !fields.is_empty() {
            let place = Place::decode(places.values().next_back(), fields)?;
            let partition = place.position.partition();
            if partition >= count || places.range(partition..).next().is_some() {
                return Err(IMPOSSIBLE);
            }
            places.insert(partition, place);
        }
        Ok((name, places))
    })
}

pub(crate) fn encode_places(places: &NamedPlaces) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (name, place) in places {
        put_bytes(&mut bytes, name.as_bytes());
        place.encode(None, &mut bytes);
    }
    bytes
}

pub(crate) fn decode_places(
    bytes: &[u8],
    partition: PartitionId,
) -> Result<NamedPlaces, DecodeError> {
    let (mut fields, mut places) = (Fields::new(bytes), NamedPlaces::new());
    while !fields.is_empty() {
        let (name, place) = (decode_name(&mut fields)?, Place::decode(None, &mut fields)?);
        if place.position.partition() != partition
            || places.len() == MAX_SUBSCRIBERS
            || places.insert(name, place).is_some()
        {
            return Err(IMPOSSIBLE);
        }
    }
    Ok(places)
}
