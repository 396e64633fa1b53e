//! Parses the JSON value of a stream request, which has its filter and its stream id, for
//! `request_checks`.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::change::Seqno;
use crate::dcp::error::require;
use crate::dcp::wire::Status;

/// This is far more than a filter of every collection needs.
const MAX_JSON_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct StreamRequestJson {
    pub(super) collections: Option<BTreeSet<u32>>,
    pub(super) scope: Option<u32>,
    pub(super) purge_seqno: Seqno,
    pub(super) stream_id: Option<u16>,
}

impl StreamRequestJson {
    pub(super) fn parse(json: &[u8]) -> Result<Self, Status> {
        if json.is_empty() {
            return Ok(Self::default());
        }
        require(json.len() <= MAX_JSON_BYTES, Status::E2BIG)?;
        let object: Map<String, Value> =
            serde_json::from_slice(json).map_err(|_| Status::EINVAL)?;
        let has = |key| object.contains_key(key);
        require(!has("cts"), Status::NOT_SUPPORTED)?;
        let known = ["uid", "sid", "collections", "scope", "purge_seqno"];
        require(known.into_iter().any(has), Status::EINVAL)?;
        require(!(has("collections") && has("scope")), Status::EINVAL)?;

        let number = |value: &Value, radix| {
            let text = value.as_str().ok_or(Status::EINVAL)?;
            u64::from_str_radix(text, radix).map_err(|_| Status::EINVAL)
        };
        let id = |value| u32::try_from(number(value, 16)?).map_err(|_| Status::EINVAL);
        let ids = |list| match Value::as_array(list) {
            Some(ids) if !ids.is_empty() => ids.iter().map(id).collect(),
            _ => Err(Status::EINVAL),
        };
        let stream_id = |value: &Value| {
            let id = value.as_u64().and_then(|id| u16::try_from(id).ok());
            id.ok_or(Status::EINVAL)
        };
        // The manifest uid must be well formed, but is not used.
        object.get("uid").map(|uid| number(uid, 16)).transpose()?;
        let purge_seqno = object.get("purge_seqno");
        Ok(Self {
            collections: object.get("collections").map(ids).transpose()?,
            scope: object.get("scope").map(id).transpose()?,
            purge_seqno: Seqno(purge_seqno.map_or(Ok(0), |seqno| number(seqno, 10))?),
            stream_id: object.get("sid").map(stream_id).transpose()?,
        })
    }
}
