//! The map that a cluster keeps in etcd.

use seqfeed::cluster::coordinator::{Assignment, ClusterMap, Layout, Member, MemberState};

use crate::files::NamedBytes;

pub fn expected() -> ClusterMap {
    let member = |id: u8, name: &str, state| {
        let member = Member {
            name: name.into(),
            address: format!("{name}.example:11210"),
            http_port: 8090 + u16::from(id),
            instance: 0x2122_2324_2526_2700 + u64::from(id),
            state,
        };
        (id, member)
    };
    let new = Assignment {
        term: 1,
        is_vacant: false,
        is_new: true,
        chain: vec![0],
        next: vec![],
        destination: None,
        target: vec![0, 1],
        loss_term: 0,
    };
    let vacant = Assignment {
        is_vacant: true,
        is_new: false,
        chain: vec![5, 1],
        ..new.clone()
    };
    let moving = Assignment {
        term: 300,
        is_new: false,
        chain: vec![2, 0],
        next: vec![2, 1],
        destination: Some(0),
        loss_term: 200,
        ..new.clone()
    };
    ClusterMap {
        id: 0x0102_0304_0506_0708,
        version: 0x1112_1314_1516_1718,
        layout: Layout {
            partitions: 3,
            // This is `PartitionRule::Delimiter(b'/')`.
            rule: 0x2_002f,
            copies: 2,
        },
        members: [
            member(0, "a", MemberState::Serving),
            member(1, "b", MemberState::Serving),
            member(2, "c", MemberState::Draining),
            member(5, "d", MemberState::Retired),
        ]
        .into(),
        assignments: vec![new, vacant, moving],
    }
}

pub fn check(saved: &NamedBytes) {
    assert_eq!(ClusterMap::from_bytes(&saved["map"]), Ok(expected()));
}
