//! The `frames` target, for the DCP codec. A byte stream must decode to the same frames however it
//! is split, memory must stay in proportion to the bytes received, and whatever parses must survive
//! a round trip.

use seqfeed::dcp::wire::{
    Datatype, DcpRequest, DcpResponse, Decoder, Frame, FrameError, decompress, value_parts,
};

use crate::endpoint::{any_frame, for_each_frame};
use crate::{Choices, Milestones};

const VALUE_LIMIT_BYTES: usize = 256;

pub fn run(input: &[u8]) -> Milestones {
    let mut reached = Milestones::new();
    let Some((piece_sizes, rest)) = input.split_first_chunk::<4>() else {
        return reached;
    };
    // Few mutations keep a header's lengths right, so the input is also used to fill valid frames.
    let (mut choices, mut framed) = (Choices::new(rest), Vec::new());
    while !choices.is_exhausted() {
        framed.extend(any_frame(&mut choices, 0));
    }
    for stream in [rest, &framed] {
        let sizes = piece_sizes.iter().map(|&size| usize::from(size));
        let whole = decode(stream, [stream.len()].into_iter(), |frame| {
            check_message(frame, &mut reached);
            check_value(frame);
        });
        assert_eq!(decode(stream, sizes.chain([1]).cycle(), |_| ()), whole);
        reached.extend(whole.1.is_err().then_some("bad header"));
    }
    reached
}

/// Returns the frames, encoded again, and whether the stream ended inside a frame.
fn decode(
    stream: &[u8],
    mut sizes: impl Iterator<Item = usize>,
    mut visit: impl FnMut(&Frame<'_>),
) -> (Vec<u8>, Result<bool, FrameError>) {
    let (mut decoder, mut rest, mut encoded) = (Decoder::new(), stream, Vec::new());
    while !rest.is_empty() {
        let size = sizes.next().unwrap().min(rest.len());
        let mut piece = rest.split_off(..size).unwrap();
        loop {
            match decoder.next(&mut piece) {
                Ok(Some(frame)) => {
                    let start = encoded.len();
                    assert_eq!(frame.encode(&mut encoded), Ok(frame.wire_len()));
                    for_each_frame(&encoded[start..], |again| assert_eq!(again, &frame));
                    visit(&frame);
                }
                Ok(None) => break assert!(piece.is_empty()),
                Err(error) => {
                    assert_eq!(decoder.next(&mut rest), Err(error), "an error is final");
                    return (encoded, Err(error));
                }
            }
        }
        assert!(decoder.reserved_bytes() <= 2 * (stream.len() - rest.len()));
    }
    assert_eq!(decoder.is_mid_frame(), encoded.len() < stream.len());
    (encoded, Ok(decoder.is_mid_frame()))
}

fn check_message(frame: &Frame<'_>, reached: &mut Milestones) {
    for collections in [false, true] {
        if let Ok(request) = DcpRequest::parse(frame, collections) {
            let mut bytes = Vec::new();
            assert_eq!(request.encode(collections, &mut bytes), Ok(bytes.len()));
            for_each_frame(&bytes, |again| {
                assert_eq!(DcpRequest::parse(again, collections), Ok(request));
            });
            reached.insert("request");
        }
    }
    if let Ok(response) = DcpResponse::parse(frame) {
        let mut bytes = Vec::new();
        assert_eq!(response.encode(&mut bytes), Ok(bytes.len()));
        for_each_frame(&bytes, |again| {
            assert_eq!(DcpResponse::parse(again), Ok(response));
        });
        reached.insert("response");
    }
}

fn check_value(frame: &Frame<'_>) {
    let (value, mut scratch) = (frame.value, Vec::new());
    if let Ok((_, body)) = value_parts(Datatype::XATTR, value, 0, &mut scratch) {
        let section_bytes = u32::from_be_bytes(*value.first_chunk().unwrap()) as usize;
        assert_eq!(4 + section_bytes + body.len(), value.len());
    }
    if let Ok(whole) = decompress(value, VALUE_LIMIT_BYTES, &mut scratch) {
        assert!(whole.len() <= VALUE_LIMIT_BYTES);
    }
    if let Ok((whole, body)) = value_parts(frame.datatype, value, VALUE_LIMIT_BYTES, &mut scratch) {
        assert!(whole.ends_with(body));
        assert_eq!(
            body.len() < whole.len(),
            frame.datatype.contains(Datatype::XATTR)
        );
    }
    assert!(scratch.len() <= VALUE_LIMIT_BYTES);
}
