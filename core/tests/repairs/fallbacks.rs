//! Where a repair is not possible, the replica is emptied and copied again.

use redb::TableDefinition;
use seqfeed::Seqno;

use crate::link::Link;
use crate::node::*;

/// Brings `old` in step by a new copy, after this many repair requests.
fn copy_again(old: &Node, new: &Node, requests: usize, set_up: impl FnOnce(&mut Link<'_>)) {
    let mut link = Link::new(&new.feed, &old.feed);
    set_up(&mut link);
    link.run_until(Link::has_started_over);
    assert_eq!(old.read(), (Rows::new(), false));
    link.converge();
    assert_eq!(link.repair_requests, requests);
    old.assert_equals(new);
}

/// Returns a former active node that has done `diverge` alone, and its successor.
fn diverged(diverge: impl FnOnce(&Node)) -> [Node; 2] {
    let [old, new] = pair(100);
    diverge(&old);
    fail_over(&old.feed, &new.feed);
    [old, new]
}

fn one_key(old: &Node) {
    put(&old.feed, [1], "lost");
}

#[test]
fn a_repair_takes_4_096_keys_and_no_more() {
    let [old, new] = diverged(|old| _ = put(&old.feed, 0..4096, "lost"));
    let mut link = Link::new(&new.feed, &old.feed);
    link.converge();
    assert!(!link.has_started_over());
    old.assert_equals(&new);

    let [old, new] = diverged(|old| _ = put(&old.feed, 0..4097, "lost"));
    copy_again(&old, &new, 0, |_| {});
}

#[test]
fn too_many_bytes_of_keys() {
    let [old, new] = diverged(|old| {
        let txn = old.feed.begin_write().unwrap();
        let mut table = txn.open_table(USERS).unwrap();
        (0..=128).for_each(|byte| _ = table.insert(&[byte; 8192], b"lost").unwrap());
        drop(table);
        txn.commit().unwrap();
    });
    copy_again(&old, &new, 0, |_| {});
}

#[test]
fn too_many_bytes_of_values() {
    let [old, new] = pair(100);
    write(&old.feed, 0..17, Some(&vec![1; 1 << 20]));
    Link::new(&old.feed, &new.feed).converge();
    put(&old.feed, 0..17, "lost");
    fail_over(&old.feed, &new.feed);
    copy_again(&old, &new, 1, |_| {});
}

#[test]
fn a_collection_event_above_the_bound() {
    let notes = TableDefinition::new("notes");
    let [old, new] = diverged(|old| _ = old.feed.create_table(notes).unwrap());
    copy_again(&old, &new, 0, |_| {});
}

#[test]
fn the_replica_has_purged_above_the_bound() {
    let [old, new] = diverged(|old| {
        let high = remove(&old.feed, [1]);
        assert_eq!(old.feed.engine().purge(0, high).unwrap(), high);
    });
    copy_again(&old, &new, 0, |_| {});
}

#[test]
fn the_source_has_purged_above_the_bound() {
    let [old, new] = diverged(|old| _ = put(&old.feed, 10..20, "lost"));
    let high = remove(&new.feed, [1]);
    assert_eq!(new.feed.engine().purge(0, high).unwrap(), high);
    copy_again(&old, &new, 1, |_| {});
}

#[test]
fn the_source_starts_a_branch_before_it_is_asked() {
    let [old, new] = diverged(one_key);
    copy_again(&old, &new, 1, |link| {
        link.run_until(|link| link.repair_requests == 1);
        let engine = new.feed.engine();
        engine.set_role(0, seqfeed::Role::Replica).unwrap();
        engine.set_role(0, seqfeed::Role::Active).unwrap();
    });
}

#[test]
fn a_stock_source_is_not_asked() {
    let [old, new] = diverged(one_key);
    copy_again(&old, &new, 0, |link| link.is_stock = true);
}

#[test]
fn a_source_that_does_not_know_the_request() {
    let [old, new] = diverged(one_key);
    copy_again(&old, &new, 1, |link| link.refuses_repairs = true);
}

#[test]
fn a_reply_that_does_not_fit_the_request() {
    const RECORDS: usize = 40;
    let tampers: [fn(&mut Vec<u8>); 6] = [
        // The view ends below the bound, or is purged above it.
        |reply| reply[..8].fill(0),
        |reply| reply[8..16].fill(0x7f),
        // The entry is above the bound, cut short, there twice, or of another key.
        |reply| reply[RECORDS] = 101,
        |reply| _ = reply.pop(),
        |reply| reply.extend_from_within(RECORDS..),
        |reply| {
            let end_of_key = reply.len() - "shared".len() - 1;
            reply[end_of_key] = b'2';
        },
    ];
    for tamper in tampers {
        let [old, new] = diverged(one_key);
        copy_again(&old, &new, 1, |link| link.tamper = tamper);
    }
}

#[test]
fn the_store_declines() {
    let [old, new] = diverged(one_key);
    // The entry takes the seqno of another key's, which only the store can tell.
    copy_again(&old, &new, 1, |link| link.tamper = |reply| reply[40] = 50);
    assert_eq!(info(&old.feed).high_seqno, Seqno(100));
}
