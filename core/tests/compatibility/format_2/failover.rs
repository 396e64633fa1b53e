//! Terms, membership, names across a promotion, and fallback commits.

use seqfeed::{
    Engine, Event, Op, Request, Role, Seqno, SubscribeError, SubscriberError, Unavailable,
};

use crate::feeds::{drain, next, read};
use crate::files::NamedBytes;
use crate::format_1::contents::put;
use crate::hosts::restore;
use crate::workload::failover::config;

/// Parts of each partition's report. Most of these fields have no accessor.
const REPORTS: [&[&str]; 3] = [
    &[
        "role: Active, unconfirmed: true",
        "origin: Own, term: 7, history_term: 7",
        r#"witnesses: ["c"]"#,
        r#"{ name: "a", address: "a.example:11210" }, Peer { name: "c", address: "c.example:11210" }]"#,
        "held: NamesVersion { term: 7, count: 2 }",
        "given_through: Seqno(1)",
    ],
    &[
        "role: Replica",
        "origin: Adopted, term: 4, history_term: 0",
        "AcceptedLoss { branch: 77, keeps: Seqno(1) }",
        r#"source: Some("c.example:11210")"#,
    ],
    &["term: 9, history_term: 0", "is_partial: true"],
];

pub fn check(saved: &NamedBytes) {
    let changes = [
        put((0, 1), "ada", "replicated"),
        put((1, 1), "ada", "replicated"),
        put((2, 3), "hedy", &"h".repeat(40_000)),
    ];
    let store = restore(saved, &changes, &[(0, 1), (1, 1), (2, 3), (3, 0)]);
    let engine = Engine::open(store, config()).unwrap();
    for (id, parts) in (0..).zip(REPORTS) {
        let report = format!("{:?}", engine.report(id));
        for part in parts {
            assert!(report.contains(part), "{report} lacks {part}");
        }
    }
    check_names(&engine);

    // The tags are those of the first and the last commit of a transaction.
    let tags = ["2 record 1", "2 record 2"].map(|name| saved[name][2]);
    assert_eq!(tags, [0x11, 0x31]);
    engine.promote_accepting_loss(2).unwrap();
    let (seen, _) = read(&engine, Request::from_start().partitions([2]));
    let seen = Vec::from_iter(seen.iter().map(|it| (it.op, &*it.key, it.value.len())));
    let expected: [(_, &[u8], _); 3] = [
        (Op::Put, b"hedy", 40_000),
        (Op::Put, b"edgar", 4),
        (Op::Delete, b"ken", 0),
    ];
    assert_eq!(seen, expected);
}

fn check_names(engine: &Engine) {
    engine.set_role(0, Role::Active).unwrap();
    let from = |id| Request::from_start().partitions([id]);
    let mut after = engine.subscribe_as("after", from(0).until_now()).unwrap();
    assert_eq!((after.has_new_name(), drain(&mut after)), (false, vec![]));

    let elsewhere = engine.subscribe_as("before", from(3)).unwrap_err();
    let is_absent = |cause: &_| {
        matches!(
            cause,
            SubscriberError::Unavailable(Unavailable::Absent { .. })
        )
    };
    assert!(matches!(elsewhere, SubscribeError::Name(cause) if is_absent(&cause)));
    let mut before = engine.subscribe_as("before", from(0)).unwrap();
    assert!(!before.has_new_name());
    let first = next(&mut before);
    assert!(matches!(first, Some(Event::Rollback(it)) if it.bound() == Seqno::ZERO));
}
