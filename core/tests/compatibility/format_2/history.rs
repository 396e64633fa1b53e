//! A feed on a `Map`: its partition rule, its retained versions and its named subscribers.

use std::collections::BTreeSet;

use seqfeed::stores::map::{AttachError, Feed, PartitionRule};
use seqfeed::{Edit, Event, OldValue, Request, Seqno, Subscription};

use crate::feeds::next;
use crate::files::NamedBytes;
use crate::format_1::contents::stamped;
use crate::hosts::{MemoryMap, ORDERS};
use crate::workload::history::{bare_options, commit, options};

/// Partition 0 from the start. Each line ends with the old value, and with `.` if it ends a transaction.
const VERSIONS: [&str; 8] = [
    "0:2 Put ada/1 = first, was absent",
    "0:3 Put ada/2 = first, was absent",
    "0:4 Put ada/3 = first, was absent",
    "0:5 Put ada/lamp = a value that is not inline, was absent.",
    "0:6 Put ada/1 = second, was first.",
    "0:7 Put ada/2 = a value that is not inline, was first",
    "0:8 Expire ada/3 = , was first",
    "0:9 Put ada/4 = , was absent.",
];

const NEWEST: [&str; 7] = [
    "0:5 Put ada/lamp = a value that is not inline",
    "0:6 Put ada/1 = second",
    "0:7 Put ada/2 = a value that is not inline",
    "0:8 Expire ada/3 = ",
    "0:9 Put ada/4 = ",
    "1:3 Put barbara/2 = first",
    "1:6 Delete barbara/3 = ",
];

/// Reads a bounded subscription to its end. Returns a line for each change, by partition.
fn lines(mut subscription: Subscription) -> Vec<String> {
    let mut lines = Vec::new();
    while let Some(event) = next(&mut subscription) {
        let batch = match event {
            Event::Batch(batch) => batch,
            Event::End(_) => continue,
            other => panic!("unexpected {other:?}"),
        };
        for version in batch.versions() {
            let (change, end) = (
                version.change(),
                [".", ""][usize::from(!version.ends_transaction())],
            );
            let old = match version.old_value() {
                OldValue::Value(old) => format!(", was {}{end}", old.escape_ascii()),
                OldValue::Absent => format!(", was absent{end}"),
                OldValue::Unknown => String::new(),
            };
            let (id, seqno, op) = (batch.partition(), change.seqno(), change.op());
            let (key, value) = (change.key().escape_ascii(), change.value().escape_ascii());
            lines.push((id, format!("{id}:{seqno} {op:?} {key} = {value}{old}")));
        }
    }
    lines.sort_by_key(|(id, _)| *id);
    lines.into_iter().map(|(_, line)| line).collect()
}

fn read(feed: &Feed, request: Request) -> Vec<String> {
    lines(feed.engine().subscribe(request.until_now()).unwrap())
}

pub fn check(rows: &NamedBytes) {
    let kinds = BTreeSet::from_iter(rows.keys().filter_map(|name| MemoryMap::kind_of(name)));
    assert_eq!(String::from_iter(kinds), "acdehikmprsuvz");
    let map = MemoryMap::with_rows(rows);
    check_header(&map);

    let attach = || Feed::attach(map.clone(), options().verify(true)).unwrap();
    let feed = attach();
    assert_eq!(feed.collection("orders"), Some(1_697_775_086));
    assert_eq!(read(&feed, Request::from_start()), NEWEST);
    let every_version = || Request::from_start().partitions([0]).old_values();
    assert_eq!(read(&feed, every_version()), VERSIONS);
    let purged = feed.engine().partition(1).unwrap().info().purge_seqno;
    assert_eq!(purged, Seqno(5));
    let mut lamp = stamped(ORDERS);
    lamp.collection = 1_697_775_086;
    let found = feed.metadata(&*feed.snapshot().unwrap(), lamp.collection, b"ada/lamp");
    assert_eq!(found.unwrap(), Some((Seqno(5), lamp)));
    check_names(&feed);

    // The flush finds the entry that this supersedes through the saved index.
    commit(&feed, &[Edit::put(b"ada/1", b"third")], &[]);
    feed.compact().unwrap();
    feed.close().unwrap();
    let (feed, mut newest) = (attach(), NEWEST.to_vec());
    newest.remove(1);
    newest.insert(4, "0:10 Put ada/1 = third");
    assert_eq!(read(&feed, Request::from_start()), newest);
    let versions = [&VERSIONS[..], &["0:10 Put ada/1 = third, was second."]].concat();
    assert_eq!(read(&feed, every_version()), versions);
}

fn check_header(map: &MemoryMap) {
    let refusal = |options| Feed::attach(map.clone(), options).unwrap_err();
    let with_rule = bare_options().partition_by(PartitionRule::Delimiter(b'/'));
    assert!(matches!(refusal(with_rule), AttachError::KeepsHistory));
    let refused = refusal(options().keep_old_values(false));
    assert!(matches!(refused, AttachError::KeepsOldValues));
    let refused = refusal(options().partition_by(PartitionRule::Delimiter(b':')));
    assert!(matches!(refused, AttachError::PartitionRule { .. }));
}

fn check_names(feed: &Feed) {
    let engine = feed.engine();
    let names = engine.subscribers().into_iter();
    let names = Vec::from_iter(names.map(|it| format!("{} {:?}", it.name, it.acknowledged)));
    let expected = [
        "audit {0: Seqno(5)}",
        "filtered {0: Seqno(6), 1: Seqno(6)}",
        "new {1: Seqno(0)}",
        "owing {0: Seqno(6)}",
    ];
    assert_eq!(names, expected);

    let resume = |name, request: Request| engine.subscribe_as(name, request.until_now());
    let from = |id| Request::from_start().partitions([id]);
    let audit = resume("audit", from(0).old_values()).unwrap();
    assert_eq!(lines(audit), VERSIONS[4..]);
    for id in [0, 1] {
        let wider = resume("filtered", from(id)).unwrap_err();
        assert!(format!("{wider:?}").contains("WiderFilter"), "{wider:?}");
    }
    let filtered = resume("filtered", Request::from_start().collections([0])).unwrap();
    assert_eq!(lines(filtered), NEWEST[2..5]);
    assert_eq!(lines(resume("new", from(1)).unwrap()), NEWEST[5..]);
    let first = next(&mut resume("owing", from(0)).unwrap());
    assert!(matches!(first, Some(Event::Rollback(it)) if it.bound() == Seqno::ZERO));
}
