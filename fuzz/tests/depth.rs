//! Tests that random inputs, with no coverage guidance, take each fuzz target past the first checks
//! and into the code that it is meant to test.

use std::collections::BTreeMap;

use fastrand::Rng;
use seqfeed_fuzz::{
    Milestones, consumer, frames, history, log, login, migration, producer, saved_bytes,
};

const INPUTS: u64 = 500;
const INPUT_BYTES: usize = 1000;

fn assert_reaches(run: fn(&[u8]) -> Milestones, milestones: &str) {
    assert_some_reach(INPUTS, run, milestones);
}

fn assert_some_reach(inputs: u64, run: fn(&[u8]) -> Milestones, milestones: &str) {
    let mut counts = BTreeMap::<&str, u64>::new();
    for seed in 0..inputs {
        let mut input = [0; INPUT_BYTES];
        Rng::with_seed(seed).fill(&mut input);
        for milestone in run(&input) {
            *counts.entry(milestone).or_default() += 1;
        }
    }
    println!("of {inputs} inputs: {counts:?}");
    for milestone in milestones.split(", ") {
        assert!(counts.contains_key(milestone), "none reached {milestone}");
    }
}

#[test]
fn frames_are_understood_and_refused() {
    assert_reaches(frames::run, "request, response, bad header");
}

#[test]
fn logins_succeed_and_fail_and_requests_follow() {
    assert_reaches(
        login::run,
        "challenge, wrong proof, closed, login, answer, subscription",
    );
}

#[test]
fn a_producer_streams_and_hands_over() {
    assert_reaches(
        producer::run,
        "memory snapshot, disk snapshot, caught up, tombstone, collection event, prepare, commit, \
         rollback, full window, stream end, handover, report, later term, bad report, \
         second stream, close by id, history from memory, history from disk, missing versions",
    );
}

#[test]
fn a_consumer_applies_and_takes_over() {
    assert_reaches(
        consumer::run,
        "whole snapshot, partial snapshot, collection, open prepare, seqno ack, refusal, rewind, \
         stream end, takeover, guard, chain, takeover with a chain, bad report",
    );
}

#[test]
fn saved_bytes_are_used_and_refused() {
    assert_reaches(
        saved_bytes::run,
        "position, position in a snapshot, positions, topology, term, open prepare, collection, \
         partial snapshot, write, state refused, records refused",
    );
}

#[test]
fn the_log_rolls_over_evicts_and_is_pinned() {
    assert_some_reach(
        200,
        log::run,
        "batch from memory, batch of several segments, record larger than a segment, \
         batch from the store, eviction, hole, abort, abort across segments, recovery, deletion, \
         pin that outlives the engine",
    );
}

#[test]
fn a_damaged_history_is_used_and_refused() {
    assert_some_reach(
        200,
        history::run,
        "sound history, attach, read, lookup, write, compaction, purge, drop, deletion, \
         damage at attach, damage in a read, damage in compaction",
    );
}

#[test]
fn damaged_files_of_format_1_are_migrated_and_refused() {
    assert_some_reach(
        100,
        migration::run,
        "damaged redb rows migrated, damaged fjall rows migrated, bad catalog, bad entry, \
         bad journal, attach, read, write, compaction",
    );
}
