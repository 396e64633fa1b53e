//! Where a repair is not possible, the replica is emptied and copied again.

use seqfeed::Seqno;

use crate::link::Link;
use crate::node::*;

/// Where the records of a repair reply start.
const RECORDS: usize = 40;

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
    let [old, new] = diverged(|old| _ = old.feed.create_table(NOTES).unwrap());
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
    let tampers: [fn(&mut Vec<u8>); 5] = [
        // The view ends below the bound, or is purged above it.
        |reply| reply[..8].fill(0),
        |reply| reply[8..16].fill(0x7f),
        // The entry is above the bound, cut short, or of another key.
        |reply| reply[RECORDS] = 101,
        |reply| _ = reply.pop(),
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
fn a_reply_that_has_a_key_twice() {
    let [old, new] = diverged(|old| _ = put(&old.feed, [1, 2], "lost"));
    // The second entry keeps its seqno, which is higher and is free, and takes the first one's key.
    copy_again(&old, &new, 1, |link| {
        link.tamper = |reply| {
            let end_of_key = reply.len() - "shared".len() - 1;
            reply[end_of_key] = b'1';
        }
    });
}

/// Appends a log record for key 1 that has a datatype and a kind: 0 is plain, and 2 a prepare.
fn push_record(reply: &mut Vec<u8>, seqno: u64, datatype: u8, kind: u8) {
    let (key, value) = (key(1), b"shared");
    reply.extend(seqno.to_le_bytes());
    reply.extend([value.len() as u8, 0, 0, 0, key.len() as u8, 0, 0, 3]);
    reply.extend([0; 28]);
    reply.extend([datatype, kind]);
    reply.extend(u64::from(kind != 0).to_le_bytes());
    reply.extend(key.iter().chain(value));
}

fn claim_datatype<const DATATYPE: u8>(reply: &mut Vec<u8>) {
    reply.truncate(RECORDS);
    push_record(reply, 2, DATATYPE, 0);
}

/// Whether a replica that has lost key 1 takes a reply that has been through `tamper`.
fn takes(tamper: fn(&mut Vec<u8>)) -> bool {
    let [old, new] = diverged(one_key);
    let mut link = Link::new(&new.feed, &old.feed);
    link.tamper = tamper;
    link.run_until(|link| link.starts.len() == 2);
    !link.has_started_over()
}

#[test]
fn a_value_that_is_not_the_snappy_or_the_xattrs_that_it_claims() {
    assert!(takes(claim_datatype::<0>));
    assert!(!takes(claim_datatype::<2>));
    assert!(!takes(claim_datatype::<4>));
}

#[test]
fn a_prepare_at_the_seqno_of_an_untouched_change() {
    assert!(!takes(|reply| push_record(reply, 50, 0, 2)));
    // Seqno 2 is free once key 1 has been forgotten.
    assert!(takes(|reply| {
        reply.truncate(RECORDS);
        push_record(reply, 2, 0, 2);
    }));
}

#[test]
fn the_store_declines() {
    let [old, new] = diverged(one_key);
    // The entry takes the seqno of another key's, which only the store can tell.
    copy_again(&old, &new, 1, |link| {
        link.tamper = |reply| reply[RECORDS] = 50
    });
    assert_eq!(info(&old.feed).high_seqno, Seqno(100));
}
