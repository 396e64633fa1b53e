//! Encodes a copy's state for the store, and its report for other nodes.
//!
//! `docs/formats.md` lists both layouts. States in format 1, which had no terms, must still
//! decode.

use super::report::{Report, SourceStream};
use super::role::Role;
use super::state::{
    AcceptedLoss, BranchOrigin, MAX_ADDRESS_BYTES, MAX_PEERS, Membership, PartitionState, Peer,
    Promotion,
};
use crate::change::Seqno;
use crate::durability::{MAX_NODE_NAME_BYTES, NamesState, Topology};
use crate::encoding::envelope::{self, EnvelopeKind};
use crate::encoding::{DecodeError, Fields, put_bytes};
use crate::history::FailoverLog;

/// Stores are promised states of under 20 KiB. The rest is for the envelope and a report's fields.
const MAX_STATE_BYTES: usize = (20 << 10) - 64;
pub(super) const MAX_WITNESSES: usize = 3;

const ABSENT: u8 = 0;
const DELETING: u8 = 1;
const ROLES: [(u8, Role); 4] = [
    (2, Role::Active),
    (3, Role::Replica),
    (4, Role::Pending),
    (5, Role::Dead),
];
const ORIGINS: [(u8, BranchOrigin); 4] = [
    (0, BranchOrigin::Created),
    (1, BranchOrigin::Own),
    (2, BranchOrigin::Adopted),
    (3, BranchOrigin::AdoptedFromReplicas),
];

/// What the store has for one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "nearly every state is present")]
pub(crate) enum SavedState {
    Absent,
    /// The partition is absent, but its data may still be in the store.
    Deleting,
    Present(PartitionState, Membership),
}

impl SavedState {
    pub(crate) fn new(role: Role) -> Self {
        Self::Present(PartitionState::new(role), Membership::default())
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        envelope::wrap(EnvelopeKind::PartitionState, |bytes| match self {
            Self::Absent => bytes.push(ABSENT),
            Self::Deleting => bytes.push(DELETING),
            Self::Present(state, membership) => {
                encode(state, membership, bytes);
                // Only with many long names and addresses does the failover log lose its oldest branches.
                let room = MAX_STATE_BYTES.saturating_sub(bytes.len());
                state.failover.encode(room, bytes);
            }
        })
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        envelope::unwrap_versioned(EnvelopeKind::PartitionState, bytes, |format, fields| {
            match fields.u8()? {
                ABSENT => Ok(Self::Absent),
                DELETING => Ok(Self::Deleting),
                code => {
                    let (mut state, membership) = decode(code, format == 1, fields)?;
                    state.failover = FailoverLog::decode(fields)?;
                    Ok(Self::Present(state, membership))
                }
            }
        })
    }
}

impl Report {
    /// Encodes the report for another node.
    pub fn to_bytes(&self) -> Vec<u8> {
        let stream = self.stream;
        let flags = [
            self.is_open,
            self.state.unconfirmed,
            self.is_partial,
            self.is_witness,
            stream.is_some(),
            stream.is_some_and(|stream| stream.is_active),
        ];
        let ids = [self.instance, stream.map_or(0, |stream| stream.instance)];
        let seqnos = [
            self.high,
            self.sendable,
            self.committed,
            self.inherited,
            self.reopened,
        ];
        envelope::wrap(EnvelopeKind::Report, |bytes| {
            bytes.push((0..).zip(flags).map(|(bit, on)| u8::from(on) << bit).sum());
            put_numbers(bytes, ids.into_iter().chain(seqnos.map(|seqno| seqno.0)));
            encode(&self.state, &self.membership, bytes);
            self.state.failover.encode(usize::MAX, bytes);
        })
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        envelope::unwrap(EnvelopeKind::Report, bytes, |fields| {
            let flags = fields.u8()?;
            let has = |bit: u8| flags & 1 << bit != 0;
            let (instance, source) = (fields.u64()?, fields.u64()?);
            let mut seqno = || fields.u64().map(Seqno);
            let (high, sendable) = (seqno()?, seqno()?);
            let [committed, inherited, reopened] = [seqno()?, seqno()?, seqno()?];
            let (mut state, membership) = decode(fields.u8()?, false, fields)?;
            state.unconfirmed = has(1);
            // An absent partition has no failover log.
            if has(0) || !fields.is_empty() {
                state.failover = FailoverLog::decode(fields)?;
            }
            Ok(Self {
                instance,
                is_open: has(0),
                state,
                membership,
                high,
                sendable,
                is_partial: has(2),
                committed,
                inherited,
                reopened,
                is_witness: has(3),
                stream: has(4).then_some(SourceStream {
                    instance: source,
                    is_active: has(5),
                }),
                replicas: Vec::new(),
            })
        })
    }
}

fn put_numbers(bytes: &mut Vec<u8>, numbers: impl IntoIterator<Item = u64>) {
    bytes.extend(numbers.into_iter().flat_map(u64::to_be_bytes));
}

fn put_text(bytes: &mut Vec<u8>, text: Option<&String>) {
    put_bytes(bytes, text.map_or(&[], |text| text.as_bytes()));
}

fn code_of<T: PartialEq>(table: &[(u8, T)], value: &T) -> u8 {
    let entry = table.iter().find(|(_, known)| known == value);
    entry.expect("the table has every value").0
}

fn value_of<T: Copy>(table: &[(u8, T)], code: u8) -> Result<T, DecodeError> {
    let entry = table.iter().find(|(known, _)| *known == code);
    let entry = entry.ok_or(DecodeError::Damaged("the partition has no such state"))?;
    Ok(entry.1)
}

/// Writes all but the failover log, which comes last.
fn encode(state: &PartitionState, membership: &Membership, bytes: &mut Vec<u8>) {
    bytes.push(code_of(&ROLES, &state.role));
    put_numbers(bytes, [state.whole_at.0]);
    put_text(bytes, state.moving_to.as_ref());
    Topology::encode(membership.topology.as_ref(), bytes);

    bytes.push(code_of(&ORIGINS, &state.origin));
    put_numbers(bytes, [state.term, state.history_term]);
    // No branch has the uuid zero, so that stands for none.
    let loss = (state.accepted_loss).map(|loss| [loss.branch, loss.keeps.0]);
    put_numbers(bytes, loss.unwrap_or_default());
    let promotion = state.promotion.as_ref();
    put_numbers(bytes, [promotion.map_or(0, |promotion| promotion.branch)]);
    let witnesses = promotion.map_or(&[][..], |promotion| &promotion.witnesses);
    bytes.push(witnesses.len() as u8);
    (witnesses.iter()).for_each(|name| put_text(bytes, Some(name)));

    put_text(bytes, membership.source.as_ref());
    bytes.push(membership.peers.len() as u8);
    for Peer { name, address } in &membership.peers {
        put_text(bytes, Some(name));
        put_text(bytes, Some(address));
    }
    membership.names.encode(bytes);
}

fn text(fields: &mut Fields<'_>, max_bytes: usize) -> Result<Option<String>, DecodeError> {
    match fields.name()? {
        Some(text) if text.len() > max_bytes => Err(DecodeError::Damaged("a name is too long")),
        text => Ok(text.map(String::from)),
    }
}

fn list<T>(
    fields: &mut Fields<'_>,
    max_items: usize,
    item: impl Fn(&mut Fields<'_>) -> Result<Option<T>, DecodeError>,
) -> Result<Vec<T>, DecodeError> {
    const IMPOSSIBLE: DecodeError = DecodeError::Damaged("a list of nodes is impossible");
    match usize::from(fields.u8()?) {
        count if count > max_items => Err(IMPOSSIBLE),
        count => (0..count)
            .map(|_| item(fields)?.ok_or(IMPOSSIBLE))
            .collect(),
    }
}

fn decode(
    role: u8,
    is_format_1: bool,
    fields: &mut Fields<'_>,
) -> Result<(PartitionState, Membership), DecodeError> {
    let name = |fields: &mut Fields<'_>| text(fields, MAX_NODE_NAME_BYTES);
    let mut state = PartitionState::new(value_of(&ROLES, role)?);
    (state.whole_at, state.moving_to) = (Seqno(fields.u64()?), name(fields)?);
    let mut membership = Membership {
        topology: Topology::decode(fields)?,
        ..Membership::default()
    };
    if is_format_1 {
        // Format 1 has no origin, but a dead copy has nearly always been active.
        if state.role == Role::Dead {
            state.origin = BranchOrigin::Own;
        }
        return Ok((state, membership));
    }

    state.origin = value_of(&ORIGINS, fields.u8()?)?;
    (state.term, state.history_term) = (fields.u64()?, fields.u64()?);
    if state.term < state.history_term {
        return Err(DecodeError::Damaged("the history is of a later term"));
    }
    let (branch, keeps) = (fields.u64()?, Seqno(fields.u64()?));
    state.accepted_loss = (branch != 0).then_some(AcceptedLoss { branch, keeps });
    let (branch, witnesses) = (fields.u64()?, list(fields, MAX_WITNESSES, name)?);
    state.promotion = (branch != 0).then_some(Promotion { branch, witnesses });

    membership.source = text(fields, MAX_ADDRESS_BYTES)?;
    membership.peers = list(fields, MAX_PEERS, |fields| {
        let both = name(fields)?.zip(text(fields, MAX_ADDRESS_BYTES)?);
        Ok(both.map(|(name, address)| Peer { name, address }))
    })?;
    membership.names = NamesState::decode(fields)?;
    Ok((state, membership))
}
