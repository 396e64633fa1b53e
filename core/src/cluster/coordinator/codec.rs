//! Encodes the cluster map for its registry. It is small, since each change stores all of it.
//!
//! ```text
//! map:        id:u64 version:u64 partitions:u16 rule:u32 copies:u8 count:u8 member* assignment*
//! member:     id:u8 state:u8 instance:u64 http_port:u16 name address
//! assignment: flags:u8 term:var loss_term:var chain next destination target
//! ```
//!
//! A name and an address each follow their length, a `u32`. The last four are lists of members' ids,
//! each after its length, a `u8`. Flag 1 is vacant, and 2 is new.

use std::collections::{BTreeMap, BTreeSet};

use super::map::{Assignment, ClusterMap, Layout, MAX_COPIES, Member, MemberState, NodeId};
use crate::cluster::MAX_ADDRESS_BYTES;
use crate::durability::MAX_NODE_NAME_BYTES;
use crate::encoding::envelope::{self, EnvelopeKind};
use crate::encoding::{DecodeError, Fields, put_bytes, put_varint};

const STATES: [MemberState; 3] = [
    MemberState::Serving,
    MemberState::Draining,
    MemberState::Retired,
];
const IS_VACANT: u8 = 1;
const IS_NEW: u8 = 2;
const IMPOSSIBLE: DecodeError = DecodeError::Damaged("no cluster has such a map");

impl ClusterMap {
    /// Encodes the map.
    pub fn to_bytes(&self) -> Vec<u8> {
        envelope::wrap(EnvelopeKind::ClusterMap, |bytes| {
            bytes.extend([self.id, self.version].map(u64::to_be_bytes).as_flattened());
            bytes.extend(self.layout.partitions.to_be_bytes());
            bytes.extend(self.layout.rule.to_be_bytes());
            bytes.extend([self.layout.copies, self.members.len() as u8]);
            for (&id, member) in &self.members {
                bytes.extend([id, member.state as u8]);
                bytes.extend(member.instance.to_be_bytes());
                bytes.extend(member.http_port.to_be_bytes());
                put_bytes(bytes, member.name.as_bytes());
                put_bytes(bytes, member.address.as_bytes());
            }
            for it in &self.assignments {
                bytes.push(u8::from(it.is_vacant) * IS_VACANT + u8::from(it.is_new) * IS_NEW);
                put_varint(bytes, it.term);
                put_varint(bytes, it.loss_term);
                for nodes in [&it.chain, &it.next, it.destination.as_slice(), &it.target] {
                    bytes.push(nodes.len() as u8);
                    bytes.extend(nodes);
                }
            }
        })
    }

    /// Decodes a map, and checks all that the rest of the coordinator assumes of one.
    ///
    /// # Errors
    ///
    /// If the bytes are damaged, or a later release wrote them.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        envelope::unwrap(EnvelopeKind::ClusterMap, bytes, |fields| {
            let (id, version) = (fields.u64()?, fields.u64()?);
            let layout = Layout {
                partitions: fields.u16()?,
                rule: fields.u32()?,
                copies: fields.u8()?,
            };
            let members = (0..fields.u8()?).map(|_| decode_member(fields));
            let members = members.collect::<Result<BTreeMap<_, _>, _>>()?;
            let names = BTreeSet::from_iter(members.values().map(|member| &member.name));
            if names.len() != members.len() || !layout.is_valid() {
                return Err(IMPOSSIBLE);
            }
            let assignments = (0..layout.partitions).map(|_| decode_assignment(fields, &members));
            Ok(Self {
                id,
                version,
                layout,
                assignments: assignments.collect::<Result<_, _>>()?,
                members,
            })
        })
    }
}

fn decode_member(fields: &mut Fields<'_>) -> Result<(NodeId, Member), DecodeError> {
    let (id, state) = (fields.u8()?, STATES.get(usize::from(fields.u8()?)));
    let (instance, http_port) = (fields.u64()?, fields.u16()?);
    let mut text = |max_bytes| {
        let text = fields.name()?.filter(|text| text.len() <= max_bytes);
        text.map(String::from).ok_or(IMPOSSIBLE)
    };
    let member = Member {
        name: text(MAX_NODE_NAME_BYTES)?,
        address: text(MAX_ADDRESS_BYTES)?,
        http_port,
        instance,
        state: *state.ok_or(IMPOSSIBLE)?,
    };
    Ok((id, member))
}

fn decode_assignment(
    fields: &mut Fields<'_>,
    members: &BTreeMap<NodeId, Member>,
) -> Result<Assignment, DecodeError> {
    let flags = fields.u8()?;
    let (term, loss_term) = (fields.varint().zip(fields.varint())).ok_or(IMPOSSIBLE)?;
    let mut nodes = || {
        let count = usize::from(fields.u8()?);
        let nodes = fields.take(count)?;
        let is_valid = |(place, node)| members.contains_key(node) && !nodes[..place].contains(node);
        let are_valid = count <= MAX_COPIES && nodes.iter().enumerate().all(is_valid);
        are_valid.then(|| nodes.to_vec()).ok_or(IMPOSSIBLE)
    };
    let (chain, next, destination, target) = (nodes()?, nodes()?, nodes()?, nodes()?);
    let is_valid = chain.split_first().is_some_and(|(active, replicas)| {
        next.first().is_none_or(|first| first == active)
            && destination.len() <= 1
            && destination.iter().all(|node| replicas.contains(node))
    });
    if !is_valid || flags & !(IS_VACANT | IS_NEW) != 0 {
        return Err(IMPOSSIBLE);
    }
    Ok(Assignment {
        term,
        is_vacant: flags & IS_VACANT != 0,
        is_new: flags & IS_NEW != 0,
        chain,
        next,
        destination: destination.first().copied(),
        target,
        loss_term,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::coordinator::membership::sample_map;

    fn busy_map() -> ClusterMap {
        let mut map = sample_map(2, 3, 2);
        map.members.get_mut(&2).unwrap().state = MemberState::Draining;
        map.assignments[1] = Assignment {
            term: 300,
            is_vacant: false,
            is_new: false,
            chain: vec![2, 0],
            next: vec![2, 1],
            destination: Some(0),
            target: vec![0, 1],
            loss_term: 1,
        };
        map
    }

    #[test]
    fn a_map_has_these_bytes() {
        let bytes = busy_map().to_bytes();
        let text = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
        // The lines are the envelope, the map, three members, two assignments and the checksum.
        let expected = [
            "4d02",
            "000000000000000700000000000000000002000000000203",
            "000000000000000000010000000000026e3000000003683a30",
            "010000000000000000020000000000026e3100000003683a31",
            "020100000000000000030000000000026e3200000003683a32",
            "03010001000000020002",
            "00ac02010202000202010100020001",
            "93676d1f",
        ];
        assert_eq!(text, expected.concat());
        assert_eq!(ClusterMap::from_bytes(&bytes), Ok(busy_map()));
    }

    #[test]
    fn whatever_decodes_has_valid_topologies() {
        let bytes = busy_map().to_bytes();
        let (mut refused, body) = (0, &bytes[..bytes.len() - 4]);
        for (place, byte) in
            (0..body.len()).flat_map(|at| [0, 1, 2, 5, 0x31, 255].map(|it| (at, it)))
        {
            let mut changed = body.to_vec();
            changed[place] = byte;
            changed.extend(crc32fast::hash(&changed).to_be_bytes());
            match ClusterMap::from_bytes(&changed) {
                Ok(map) => (map.assignments.iter()).for_each(|it| drop(map.topology(it))),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > body.len());
    }
}
