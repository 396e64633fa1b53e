//! The values of a repair request and its reply, which the consumer and the producer exchange.
//!
//! ```text
//! request  version:u8  branch:u64  bound:u64  (collection:u32  key_len:u32  key)*
//! reply    high:u64  purged:u64  prepared:u64  completed:u64  committed:u64  log records
//! ```

use super::error::require;
use super::wire::Status;
use crate::encoding::{DecodeError, Fields, put_bytes};
use crate::engine_records::PartitionProgress;
use crate::partition::repair::{
    MAX_REPAIRED_KEY_BYTES, RepairKeys, RepairReply, RepairRequest, key_bytes,
};
use crate::store_api::MAX_REPAIRED_KEYS;

/// The version of the request, which also governs its reply.
const VERSION: u8 = 1;
const KEY_HEADER_BYTES: usize = 8;

impl RepairRequest {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION];
        bytes.extend(self.branch.to_be_bytes());
        bytes.extend(self.bound.0.to_be_bytes());
        for (collection, key) in &self.keys {
            bytes.extend(collection.to_be_bytes());
            put_bytes(&mut bytes, key);
        }
        bytes
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, Status> {
        let (&version, rest) = bytes.split_first().ok_or(Status::EINVAL)?;
        require(version == VERSION, Status::NOT_SUPPORTED)?;
        let longest = 16 + MAX_REPAIRED_KEYS * KEY_HEADER_BYTES + MAX_REPAIRED_KEY_BYTES;
        require(rest.len() <= longest, Status::E2BIG)?;
        let request = Self::decode(&mut Fields::new(rest)).map_err(|_| Status::EINVAL)?;
        require(request.keys.len() <= MAX_REPAIRED_KEYS, Status::E2BIG)?;
        Ok(request)
    }

    fn decode(fields: &mut Fields<'_>) -> Result<Self, DecodeError> {
        let (branch, bound, mut keys) = (fields.u64()?, fields.seqno()?, RepairKeys::new());
        while !fields.is_empty() && keys.len() <= MAX_REPAIRED_KEYS {
            keys.insert((fields.u32()?, fields.bytes()?.to_vec()));
        }
        Ok(Self {
            branch,
            bound,
            keys,
        })
    }

    /// Returns about how much memory the request takes.
    pub(super) fn held_bytes(&self) -> usize {
        key_bytes(&self.keys) + self.keys.len() * 64
    }
}

impl RepairReply {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let progress = self.progress;
        let seqnos = [
            self.high,
            progress.purged,
            progress.high_prepared,
            progress.high_completed,
            progress.high_committed,
        ];
        let mut bytes = Vec::from_iter(seqnos.iter().flat_map(|seqno| seqno.0.to_be_bytes()));
        bytes.extend_from_slice(&self.records);
        bytes
    }

    /// The records are checked later, against the request and the replica.
    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut fields = Fields::new(bytes);
        Ok(Self {
            high: fields.seqno()?,
            progress: PartitionProgress {
                partial: None,
                purged: fields.seqno()?,
                high_prepared: fields.seqno()?,
                high_completed: fields.seqno()?,
                high_committed: fields.seqno()?,
            },
            records: fields.rest.to_vec(),
        })
    }
}
