//! Seeded garbage and damage. Nothing may panic, and what is accepted must survive a round trip.

use std::iter;

use fastrand::Rng;
use seqfeed::dcp::wire::*;

use crate::decoder::decode;
use crate::samples;
use crate::util::{encoded, hex, with_frame};
use crate::values::WITH_XATTRS;

const SEEDS: u64 = 20_000;

fn garbage(rng: &mut Rng, max_bytes: usize) -> Vec<u8> {
    let len = rng.usize(..=max_bytes);
    iter::repeat_with(|| rng.u8(..)).take(len).collect()
}

fn damage(rng: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len());
        match rng.u8(..8) {
            0 => drop(bytes.remove(at)),
            1 => bytes.insert(at, rng.u8(..)),
            2 => bytes[at] = 0,
            3 => bytes[at] = rng.u8(..),
            _ => bytes[at] ^= 1 << rng.u8(..8),
        }
    }
}

/// Whether the frame is a valid message.
fn check_round_trip(frame: &Frame<'_>, collections: bool, seed: u64) -> bool {
    if let Ok(request) = Request::parse(frame, collections) {
        with_frame(&encoded(&request, collections), |again| {
            assert_eq!(
                Request::parse(again, collections),
                Ok(request),
                "seed {seed}"
            );
        });
        true
    } else if let Ok(response) = Response::parse(frame) {
        let mut bytes = Vec::new();
        response.encode(&mut bytes).unwrap();
        with_frame(&bytes, |again| {
            assert_eq!(Response::parse(again), Ok(response), "seed {seed}")
        });
        true
    } else {
        false
    }
}

#[test]
fn a_damaged_stream_decodes_alike_however_it_is_split() {
    let samples = samples::all_bytes();
    let (mut valid, mut invalid, mut untrusted) = (0, 0, 0);
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let mut stream: Vec<_> = (0..2)
            .flat_map(|_| rng.choice(&samples).unwrap())
            .copied()
            .collect();
        damage(&mut rng, &mut stream);
        stream.extend(garbage(&mut rng, 30));

        let whole = decode([&stream[..]]);
        assert_eq!(
            decode(stream.chunks(rng.usize(1..64))),
            whole,
            "seed {seed}"
        );
        untrusted += usize::from(whole.1.is_some());
        for bytes in whole.0 {
            match with_frame(&bytes, |frame| check_round_trip(frame, rng.bool(), seed)) {
                true => valid += 1,
                false => invalid += 1,
            }
        }
    }
    assert!(
        valid.min(invalid).min(untrusted) > 1000,
        "{valid} {invalid} {untrusted}"
    );
}

#[test]
fn a_section_of_garbage_is_refused_or_survives_a_round_trip() {
    let samples = samples::requests();
    let mut valid = 0;
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let mut raw = rng.choice(&samples).unwrap().0.clone();
        match rng.u8(..4) {
            0 => raw.framing = garbage(&mut rng, 4),
            1 => rng.fill(&mut raw.extras),
            2 => raw.key = garbage(&mut rng, 8),
            _ => raw.value = garbage(&mut rng, 60),
        }
        valid += u64::from(with_frame(&raw.bytes(), |frame| {
            check_round_trip(frame, true, seed)
        }));
    }
    assert!((SEEDS / 10..SEEDS * 9 / 10).contains(&valid), "{valid}");
}

#[test]
fn a_damaged_value_is_refused_or_stays_within_the_limit() {
    const LIMIT_BYTES: usize = 100;
    let plain = hex(&WITH_XATTRS.repeat(4));
    let compressed = Compressor::new()
        .compress(&plain, &mut Vec::new())
        .unwrap()
        .to_vec();
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let (datatype, mut value) = match rng.bool() {
            true => (Datatype::XATTR, plain.clone()),
            false => (Datatype::XATTR | Datatype::SNAPPY, compressed.clone()),
        };
        damage(&mut rng, &mut value);
        let mut scratch = Vec::new();
        if let Ok((datatype, body)) = strip_xattrs(datatype, &value, LIMIT_BYTES, &mut scratch) {
            assert!(
                datatype.is_empty() && body.len() <= LIMIT_BYTES,
                "seed {seed}"
            );
        }
        assert!(scratch.capacity() <= LIMIT_BYTES, "seed {seed}");
    }
}
