//! The decoder finds the same frames however a stream is split, and holds a bounded amount of
//! memory.

use seqfeed::dcp::wire::{Decoder, FrameError, HEADER_BYTES, MAX_FRAME_BYTES};

use crate::samples;
use crate::util::{hex, raw};

/// Returns the frames in `inputs`, each encoded again, and the error that ended them.
pub fn decode<'a>(
    inputs: impl IntoIterator<Item = &'a [u8]>,
) -> (Vec<Vec<u8>>, Option<FrameError>) {
    let mut decoder = Decoder::new();
    let mut frames = Vec::new();
    for mut input in inputs {
        loop {
            match decoder.next(&mut input) {
                Ok(Some(frame)) => {
                    let mut bytes = Vec::new();
                    frame.encode(&mut bytes).unwrap();
                    frames.push(bytes);
                }
                Ok(None) => break assert!(input.is_empty()),
                Err(error) => return (frames, Some(error)),
            }
        }
    }
    (frames, None)
}

/// Returns a header with `start` as its first eight bytes.
fn header(start: &str, body_bytes: usize) -> Vec<u8> {
    hex(&format!("{start} {body_bytes:08x} {:024}", 0))
}

#[test]
fn every_split_gives_the_same_frames() {
    let expected = (samples::all_bytes(), None);
    let stream = expected.0.concat();
    for at in 0..=stream.len() {
        let (front, back) = stream.split_at(at);
        assert_eq!(decode([front, &[], back]), expected, "split at {at}");
    }
    for size in 1..200 {
        assert_eq!(decode(stream.chunks(size)), expected, "chunks of {size}");
    }
}

#[test]
fn only_a_straddling_frame_is_copied() {
    let frame = raw(0x01, "").value("value").bytes();
    let stream = frame.repeat(3);
    let (mut front, mut back) = stream.split_at(frame.len() + 1);
    let borrowed = |value: &[u8]| stream.as_ptr_range().contains(&value.as_ptr());
    let mut decoder = Decoder::new();

    assert!(borrowed(decoder.next(&mut front).unwrap().unwrap().value));
    assert_eq!(
        (decoder.reserved_bytes(), decoder.is_mid_frame()),
        (0, false)
    );
    assert_eq!(decoder.next(&mut front), Ok(None));
    assert!(decoder.is_mid_frame());
    assert!(!borrowed(decoder.next(&mut back).unwrap().unwrap().value));
    assert!(!decoder.is_mid_frame());
    assert!(borrowed(decoder.next(&mut back).unwrap().unwrap().value));
}

#[test]
fn a_bad_header_is_final_and_reserves_nothing_for_its_body() {
    let over = MAX_FRAME_BYTES - HEADER_BYTES + 1;
    let cases = [
        (header("00 57 0000 00 00 0000", 0), FrameError::Magic(0x00)),
        (header("82 57 0000 00 00 0000", 0), FrameError::Magic(0x82)),
        (header("80 57 0100 01 00 0000", 256), FrameError::Lengths),
        (header("08 57 03 02 01 00 0000", 5), FrameError::Lengths),
        (
            header("80 57 0000 00 00 0000", over),
            FrameError::TooLarge(MAX_FRAME_BYTES as u64 + 1),
        ),
        (
            header("81 57 0000 00 00 0000", 0xffff_ffff),
            FrameError::TooLarge(0xffff_ffff + 24),
        ),
    ];
    let good = raw(0x5c, "").bytes();
    for (header, error) in cases {
        let stream = [&header[..], &[0; 1000]].concat();
        for at in 0..HEADER_BYTES {
            let (mut front, mut back) = stream.split_at(at);
            let mut decoder = Decoder::new();
            assert_eq!(decoder.next(&mut front), Ok(None));
            assert_eq!(decoder.next(&mut back), Err(error));
            assert_eq!(decoder.next(&mut &good[..]), Err(error));
            assert!(decoder.reserved_bytes() <= HEADER_BYTES);
        }
    }
}

#[test]
fn memory_follows_the_bytes_that_arrive_and_is_given_back() {
    let mut decoder = Decoder::new();
    let header = header("80 57 0000 00 00 0000", MAX_FRAME_BYTES - HEADER_BYTES);
    assert_eq!(decoder.next(&mut &header[..]), Ok(None));
    assert!(decoder.reserved_bytes() <= HEADER_BYTES);

    let chunk = vec![0; 64 << 10];
    let mut arrived = HEADER_BYTES;
    while arrived + chunk.len() < MAX_FRAME_BYTES {
        assert_eq!(decoder.next(&mut &chunk[..]), Ok(None));
        arrived += chunk.len();
        assert!(decoder.reserved_bytes() <= MAX_FRAME_BYTES.min(2 * arrived));
    }
    let mut last = &chunk[..MAX_FRAME_BYTES - arrived];
    assert_eq!(
        decoder.next(&mut last).unwrap().unwrap().wire_len(),
        MAX_FRAME_BYTES
    );
    assert_eq!(decoder.next(&mut last), Ok(None));
    assert_eq!(decoder.reserved_bytes(), 0);
}
