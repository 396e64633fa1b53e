//! A declared rule keeps related keys in one partition, on every copy.

use seqfeed::Durability::Synced;
use seqfeed::dcp::SchemaMismatch;
use seqfeed::{DurabilityLevel, Edit, Role, partition_of};

use super::bad_input::refusal;
use super::link::Link;
use super::replicas::assert_same_rows;
use crate::support::adapter::PartitionRule::{Delimiter, Prefix, WholeKey};
use crate::support::adapter::{AttachError, Conflict};
use crate::support::*;

const PARTITIONS: u16 = 8;

/// Each order has a row of its own, and one for each item.
fn orders(numbers: std::ops::Range<u32>, value: &[u8]) -> Rows {
    let keys = numbers.flat_map(|n| ["", "/a", "/b/c", "/"].map(|item| format!("o{n:03}{item}")));
    keys.map(|key| (key.into_bytes(), value.to_vec())).collect()
}

#[test]
fn adopted_written_and_bypassed_rows_all_follow_the_rule() {
    for rule in [Prefix(4), Delimiter(b'/')] {
        let (place, options) = (Place::default(), || options(PARTITIONS).partition_by(rule));
        plain_put(&place.open(), USERS, &orders(0..10, b"adopted"));
        let feed = Attached::attach(place.open(), options()).unwrap();
        put(&feed, &orders(10..20, b"written"), Synced);
        put(&feed, &[(b"o1".to_vec(), Vec::new())].into(), Synced);
        feed.close().unwrap();
        plain_put(&place.open(), USERS, &orders(20..30, b"bypassed"));

        let feed = Attached::attach(place.open(), options().verify(true)).unwrap();
        let (seen, point) = (read_all(&feed), read_point(&feed));
        assert_eq!(seen.len(), 121);
        for change in seen {
            let order = change.key.get(..4).unwrap_or(&change.key);
            assert_eq!(change.partition, partition_of(order, PARTITIONS));
            assert_eq!(change.partition, feed.engine().partition_of(&change.key));
            let found = feed.metadata(&point, 0, &change.key).unwrap();
            assert_eq!(found.unwrap().0, change.seqno);
        }
    }
}

#[test]
fn an_attach_with_another_rule_is_refused() {
    for (first, second) in [
        (WholeKey, Prefix(0)),
        (Prefix(47), Delimiter(47)),
        (Prefix(4), Prefix(5)),
        (Delimiter(0), WholeKey),
    ] {
        let place = Place::default();
        let db = share(place.open());
        drop(Attached::attach(db.clone(), options(2).partition_by(first)).unwrap());
        let error = refusal(&db, options(2).partition_by(second));
        assert!(
            matches!(error, AttachError::PartitionRule { stored, configured, .. } if (stored, configured) == (first, second)),
            "{error}"
        );
    }
}

#[test]
fn a_replica_follows_only_a_source_with_its_rule_and_keeps_it_when_promoted() {
    let rule = Delimiter(b'/');
    for (source, replica) in [(rule, WholeKey), (WholeKey, rule), (rule, Prefix(4))] {
        let active = fresh(options(PARTITIONS).partition_by(source));
        put(&active, &orders(0..10, b"first"), Synced);
        let refused = fresh(replica_options(PARTITIONS).partition_by(replica));
        let mismatch = Link::new(&active, &refused).mismatch();
        assert!(
            matches!(mismatch, SchemaMismatch::PartitionRule { ours, theirs, .. } if (ours, theirs) == (replica, source)),
            "{mismatch}"
        );
        assert_eq!(plain_rows(refused.database(), USERS), Rows::new());
    }

    let active = fresh(options(PARTITIONS).partition_by(rule));
    let replica = fresh(replica_options(PARTITIONS).partition_by(rule));
    put(&active, &orders(0..10, b"first"), Synced);
    Link::new(&active, &replica).converge();
    assert_same_rows(&active, &replica, &[USERS]);
    put_in_role(&replica, Role::Active);
    put(&replica, &orders(0..10, b"second"), Synced);
    replica.compact().unwrap();
    assert_eq!(applied(&read_all(&replica), 0), orders(0..10, b"second"));
}

#[test]
fn a_key_in_another_partition_than_the_rule_gives_is_refused() {
    let rule = Delimiter(b'/');
    let feed = fresh(options(2).partition_by(rule));
    let (edit, level) = (Edit::put(b"o1/a", b""), DurabilityLevel::Majority);
    let right = feed.engine().partition_of(edit.key());
    set_all_nodes(&feed, &["a"]);
    let mut prepares = feed.engine().begin_prepares().unwrap();
    let error = prepares.add(1 - right, edit, level).unwrap_err();
    assert!(with_causes(&error).contains("belongs in"), "{error}");
    let write = prepares.add(right, edit, level).unwrap();
    prepares.commit().unwrap();
    committed(write);

    // A store of the host's own has no rule to compare.
    #[cfg(feature = "memory")]
    {
        let store = seqfeed::stores::memory::MemoryStore::new();
        let config = seqfeed::Config::new().partitions(2);
        let source = seqfeed::Engine::open(store.clone(), config).unwrap();
        let wrong = source.partition(1 - right).unwrap();
        store.write(&wrong, [edit], Synced).unwrap();
        let replica = fresh(replica_options(2).partition_by(rule));
        let reason: Conflict = Link::new(&source, &replica).refusal();
        assert!(matches!(reason, Conflict::OtherPartition { expected, .. } if expected == right));
        assert_eq!(plain_rows(replica.database(), USERS), Rows::new());
    }
}

#[cfg(feature = "memory")]
#[test]
fn a_replica_on_a_store_of_its_own_is_refused_by_a_source_with_a_rule() {
    let source = fresh(options(2).partition_by(Prefix(4)));
    let config = seqfeed::Config::new().partitions(2).role(Role::Replica);
    let replica =
        seqfeed::Engine::open(seqfeed::stores::memory::MemoryStore::new(), config).unwrap();
    let mismatch = Link::new(&source, &replica).mismatch();
    assert!(
        matches!(
            mismatch,
            SchemaMismatch::PartitionRule {
                ours: WholeKey,
                theirs: Prefix(4),
                ..
            }
        ),
        "{mismatch}"
    );
}
