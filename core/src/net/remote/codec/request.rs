//! The value of a subscribe request: the heartbeat interval, a byte of flags, the partitions, their
//! end seqnos, the partitions in which a named reader goes on without acknowledging, the filter and
//! the saved positions. A change to these bytes needs a new version.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{MALFORMED, decode_positions, encode_positions};
use crate::change::Seqno;
use crate::encoding::{DecodeError, Fields};
use crate::history::Filter;
use crate::net::protocol::HEARTBEAT_INTERVALS;
use crate::partition::Visibility;
use crate::stream::BatchMode;
use crate::subscription::{Holding, Request};

// The flags of a request.
const FROM_NOW: u8 = 1;
const UNTIL_NOW: u8 = 2;
const LATEST_ONLY: u8 = 4;
const INCLUDE_BUFFERED: u8 = 8;
const HAS_PARTITIONS: u8 = 16;
const EVERY_VERSION: u8 = 32;
const OLD_VALUES: u8 = 64;
const HAS_CONTINUED: u8 = 128;

/// Splits off the heartbeat interval. Returns `None` if it is missing or out of range.
pub(crate) fn split_interval(request: &[u8]) -> Option<(Duration, &[u8])> {
    let (millis, rest) = request.split_first_chunk()?;
    let interval = Duration::from_millis(u32::from_be_bytes(*millis).into());
    HEARTBEAT_INTERVALS
        .contains(&interval)
        .then_some((interval, rest))
}

/// Encodes a whole request, whose filter must have been checked.
pub(crate) fn encode_request(heartbeat_interval: Duration, request: &Request) -> Vec<u8> {
    let old_values = request.versions.map(|versions| versions.old_values);
    let flags = u8::from(request.from_now) * FROM_NOW
        + u8::from(request.until_now) * UNTIL_NOW
        + u8::from(request.batch_mode == BatchMode::FilteredLatestOnly) * LATEST_ONLY
        + u8::from(request.visibility == Visibility::Published) * INCLUDE_BUFFERED
        + u8::from(request.partitions.is_some()) * HAS_PARTITIONS
        + u8::from(old_values == Some(false)) * EVERY_VERSION
        + u8::from(old_values == Some(true)) * OLD_VALUES
        + u8::from(!request.continued.is_empty()) * HAS_CONTINUED;
    let mut bytes = Vec::from((heartbeat_interval.as_millis() as u32).to_be_bytes());
    bytes.push(flags);
    if let Some(partitions) = &request.partitions {
        bytes.extend((partitions.len() as u32).to_be_bytes());
        bytes.extend(partitions.iter().flat_map(|id| id.to_be_bytes()));
    }
    bytes.extend((request.ends.len() as u32).to_be_bytes());
    for (partition, end) in &request.ends {
        bytes.extend(partition.to_be_bytes());
        bytes.extend(end.0.to_be_bytes());
    }
    if !request.continued.is_empty() {
        bytes.extend((request.continued.len() as u32).to_be_bytes());
        for (partition, &holding) in &request.continued {
            bytes.extend(partition.to_be_bytes());
            bytes.push(u8::from(holding == Holding::Exact));
        }
    }
    Filter::encode(request.filter.clone().shared().as_deref(), &mut bytes);
    bytes.extend(encode_positions(request.saved.iter()));
    bytes
}

/// Decodes what follows the heartbeat interval.
pub(crate) fn decode_request(bytes: &[u8]) -> Result<Request, DecodeError> {
    let mut fields = Fields::new(bytes);
    let flags = fields.u8()?;
    let mut request = Request::from_start();
    (request.from_now, request.until_now) = (flags & FROM_NOW != 0, flags & UNTIL_NOW != 0);
    if flags & LATEST_ONLY != 0 {
        request = request.latest_only();
    }
    if flags & INCLUDE_BUFFERED != 0 {
        request = request.include_buffered();
    }
    if flags & EVERY_VERSION != 0 {
        request = request.every_version();
    }
    if flags & OLD_VALUES != 0 {
        request = request.old_values();
    }
    if flags & HAS_PARTITIONS != 0 {
        let partitions = (0..fields.u32()?).map(|_| fields.u16());
        request.partitions = Some(partitions.collect::<Result<_, _>>()?);
    }
    let ends = (0..fields.u32()?).map(|_| Ok((fields.u16()?, Seqno(fields.u64()?))));
    request.ends = ends.collect::<Result<BTreeMap<_, _>, _>>()?;
    if flags & HAS_CONTINUED != 0 {
        let continued = (0..fields.u32()?).map(|_| match (fields.u16()?, fields.u8()?) {
            (partition, 0) => Ok((partition, Holding::Unknown)),
            (partition, 1) => Ok((partition, Holding::Exact)),
            _ => Err(MALFORMED),
        });
        request.continued = continued.collect::<Result<_, _>>()?;
    }
    let filter = Filter::decode(&mut fields)?;
    request.filter = filter.as_deref().cloned().unwrap_or_default();
    request.saved = decode_positions(fields)?;
    Ok(request)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_has_these_bytes() {
        let interval = Duration::from_millis(0x0102);
        let request = Request::from_now()
            .latest_only()
            .partitions([2])
            .until(2, Seqno(9))
            .key_prefix("k");
        let expected = [
            &[0, 0, 1, 2, 21, 0, 0, 0, 1, 0, 2, 0, 0, 0, 1, 0, 2][..],
            &9_u64.to_be_bytes(),
            &[1, 0, 0, 0, 1, b'k'],
        ];
        assert_eq!(encode_request(interval, &request), expected.concat());
        let mut again = Request::from_start();
        again.continued = [(1, Holding::Unknown), (2, Holding::Exact)].into();
        let mut bytes = [128, 0, 0, 0, 0, 0, 0, 0, 2, 0, 1, 0, 0, 2, 1, 0];
        assert_eq!(encode_request(interval, &again)[4..], bytes);
        assert_eq!(decode_request(&bytes).unwrap().continued, again.continued);
        bytes[14] = 2;
        assert!(decode_request(&bytes).is_err());
        for (request, flag) in [
            (Request::from_now(), 1),
            (Request::from_start().until_now(), 2),
            (Request::from_start().latest_only(), 4),
            (Request::from_start().include_buffered(), 8),
            (Request::from_start().every_version(), 32),
            (Request::from_start().old_values(), 64),
        ] {
            assert_eq!(
                encode_request(interval, &request),
                [0, 0, 1, 2, flag, 0, 0, 0, 0, 0]
            );
        }
    }
}
