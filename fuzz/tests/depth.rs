//! Tests that random inputs, with no coverage guidance, take each fuzz target past the first checks
//! and into the code that it is meant to test.

use std::collections::BTreeMap;

use fastrand::Rng;
use seqfeed_fuzz::{Milestones, consumer, frames, login, producer, saved_bytes};

const INPUTS: u64 = 500;
const INPUT_BYTES: usize = 1000;

fn assert_reaches(run: fn(&[u8]) -> Milestones, milestones: &str) {
    let mut counts = BTreeMap::<&str, u64>::new();
    for seed in 0..INPUTS {
        let mut input = [0; INPUT_BYTES];
        Rng::with_seed(seed).fill(&mut input);
        for milestone in run(&input) {
            *counts.entry(milestone).or_default() += 1;
        }
    }
    println!("of {INPUTS} inputs: {counts:?}");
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
         rollback, full window, stream end, handover, report, later term, bad report",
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
