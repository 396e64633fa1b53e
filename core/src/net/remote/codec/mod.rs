//! The wire format of a subscription, for `RemoteSubscription` and the server. This file encodes
//! the positions that both requests and events carry.
//!
//! DCP drops superseded versions, sends what is not yet durable, and has no key filter. To deliver
//! exactly the events of a local subscription, the server therefore runs one and sends its events.

mod event;
mod request;

pub(crate) use event::{ServerMessage, are_between, encode_event};
pub(crate) use request::{decode_request, encode_request, split_interval};

use crate::encoding::{DecodeError, Fields};
use crate::history::{Position, Positions};

const MALFORMED: DecodeError = DecodeError::Damaged("the message is malformed");

/// Both ends know the subscription's filter, so no position carries it.
fn encode_position<'a>(position: &Position, bytes: &'a mut Vec<u8>) -> &'a [u8] {
    position.clone().with_filter(None).encode(bytes);
    bytes
}

pub(crate) fn encode_positions<'a>(positions: impl IntoIterator<Item = &'a Position>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for position in positions {
        encode_position(position, &mut bytes);
    }
    bytes
}

pub(crate) fn decode_position(bytes: &[u8]) -> Result<Position, DecodeError> {
    Position::decode(&mut Fields::new(bytes))
}

pub(crate) fn decode_positions(mut fields: Fields<'_>) -> Result<Positions, DecodeError> {
    std::iter::from_fn(|| (!fields.is_empty()).then(|| Position::decode(&mut fields))).collect()
}
