//! A partition's saved state: the longest there can be, and those of format 1.

use seqfeed::cluster::{Peer, RoleStep};
use seqfeed::dcp::ConsumerConfig;
use seqfeed::dcp::wire::StreamFlags;
use seqfeed::{Branch, Edit, Role, RoleError, Seqno, Store, Topology, Update};

use crate::harness::*;

#[test]
fn the_longest_state_is_under_20_kib_and_reads_back() {
    let name = |number: usize| format!("{number:n>250}");
    let address = |number: usize| format!("{number:a>262}");
    let node = Node::replica();
    let mut source = Source::new(&node, ConsumerConfig::new("b"));
    source.add(StreamFlags::empty());
    source.accept(&Vec::from_iter((1..=1024).map(|uuid| (uuid, 0))));
    drop(source);
    assert_eq!(node.crashed().info().failover_log.len(), 1024);

    let names = Vec::from_iter((0..8).map(name));
    let chain = |from: usize| names[from..][..4].iter().map(String::as_str);
    let topology = Topology::new(chain(0))
        .unwrap()
        .with_second_chain(chain(4))
        .unwrap();
    node.take_step(RoleStep::Seal(1));
    node.take_step(RoleStep::Activate {
        topology: Some(topology.clone()),
        witnesses: (10..13).map(name).collect(),
        accepts_loss: false,
        keeps_names: true,
    });
    for number in 20..28 {
        let (name, address) = (name(number), address(number));
        node.take_step(RoleStep::AddPeer(Peer { name, address }));
    }
    node.take_step(RoleStep::Follow {
        source: Some(address(30)),
        high: Seqno::ZERO,
        consent: None,
    });
    let saved = node.store.load_state().unwrap().swap_remove(0).1;
    assert!(
        (19 << 10..20 << 10).contains(&saved.len()),
        "{}",
        saved.len()
    );

    let reopened = node.crashed();
    let (info, report) = (reopened.info(), reopened.engine.report(0));
    assert_eq!((info.term, info.topology), (1, Some(topology)));
    assert_eq!(report.source(), Some(&*address(30)));
    let report = format!("{report:?}");
    let mut texts = (10..13)
        .chain(20..28)
        .map(name)
        .chain((20..28).map(address));
    assert!(texts.all(|text| report.contains(&text)));
    // Only the oldest branches have made room.
    assert!(info.failover_log.len() > 800);
    assert!(node.info().failover_log.starts_with(&info.failover_log));
}

fn in_format_1(kind: u8, fields: &[&[u8]]) -> Vec<u8> {
    let body = [&[kind, 1], &fields.concat()[..]].concat();
    [&body[..], &crc32fast::hash(&body).to_be_bytes()].concat()
}

fn numbers<const N: usize>(numbers: [u64; N]) -> Vec<u8> {
    numbers.map(u64::to_be_bytes).concat()
}

/// Returns a node at seqno 3 on the branch 0xa, which has resolved a prepare at 2.
fn of_format_1(role_code: u8) -> Node {
    let store = SpyStore::default();
    let changes = [Edit::put(b"k", b"v").at(Seqno(3))];
    let mut update = Update::new(0, &changes);
    let progress = in_format_1(b'G', &[&numbers([0, 0, 2, 2, 0])]);
    update.records.push((0, Some(progress)));
    store.writer().unwrap().commit(&[update]).unwrap();
    let no_move_or_chain = [0; 5];
    let fields = [
        &[role_code][..],
        &numbers([0]),
        &no_move_or_chain,
        &numbers([0xa, 0]),
    ];
    store
        .save_state(&[(0, in_format_1(b'E', &fields))])
        .unwrap();
    store.sync().unwrap();
    Node::on(store, config().add_partitions(true))
}

#[test]
fn a_state_of_format_1_is_of_term_0() {
    let (uuid, start) = (0xa, Seqno::ZERO);
    for (code, role) in (2..).zip([Role::Active, Role::Replica, Role::Pending, Role::Dead]) {
        let info = of_format_1(code).info();
        assert_eq!(
            (info.role, info.term, info.high_prepared_seqno),
            (Some(role), 0, Seqno(2))
        );
        assert!(info.is_whole() && info.failover_log.ends_with(&[Branch { uuid, start }]));
    }
    let (active, replica) = (of_format_1(2), of_format_1(3));
    active.put("after the upgrade", "v");
    replica.copy_from(&active, "b");
    replica.engine.set_role(0, Role::Active).unwrap();
    assert_eq!(
        (replica.state(), replica.crashed().info().term),
        (active.state(), 1)
    );
}

#[test]
fn every_prepare_that_format_1_has_resolved_counts_as_committed() {
    let replica = of_format_1(3);
    let mut source = Source::new(&replica, ConsumerConfig::new("b"));
    source.add(StreamFlags::empty());
    source.roll_back(1);
    assert_eq!(only_refusal(&source.events()), RoleError::DurableWrites);
    assert_eq!(replica.high(), 3);
}
