//! What a run saves for the next: the checkpoint of `tail`, and how the stream must look to match it.

use std::collections::{BTreeMap, BTreeSet};

use seqfeed::{DecodeError, PartitionId};
use serde::{Deserialize, Serialize};

use super::message::MessageId;
use super::stream::Mark;
use crate::tail::Checkpoint;

const KIND: u8 = Checkpoint::FORWARD_KIND;
const FORMAT: u8 = 2;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub settings: Settings,
    /// The last message that the broker is known to have accepted. No delivered line comes after it.
    pub acknowledged: Mark,
    /// The runs whose messages may come after that, oldest first.
    pub runs: Vec<Run>,
    /// Each partition's count of rollbacks, if it has had any. It is saved before a rollback is sent.
    pub rollbacks: BTreeMap<PartitionId, u64>,
    /// The partitions that are not read, but are owed a rollback by `--start-over`. Those rollbacks are
    /// a run's first messages.
    pub unread_rollbacks: BTreeSet<PartitionId>,
    /// The uuids of some of the node's oldest branches, by which it is recognised.
    pub oldest_branches: BTreeSet<u64>,
}

/// The options that decide what the stream holds. A run with others cannot resume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub subject: String,
    pub subscriber: Option<String>,
    pub collections: BTreeSet<u32>,
    pub key_prefix: Vec<u8>,
}

impl Settings {
    /// Describes the first of these options that differs from `other`'s.
    pub fn difference_from(&self, other: &Self) -> Option<String> {
        Some(match self {
            _ if self.subject != other.subject => format!("--subject, {}", self.subject),
            _ if self.subscriber != other.subscriber => {
                format!(
                    "--subscriber, {:?}",
                    self.subscriber.as_deref().unwrap_or("")
                )
            }
            _ if self.collections != other.collections => match self.collections.is_empty() {
                true => "--collection, namely none".to_owned(),
                false => format!("--collection, of the ids {:?}", self.collections),
            },
            _ if self.key_prefix != other.key_prefix => {
                format!("--prefix, \"{}\"", self.key_prefix.escape_ascii())
            }
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub id: u64,
    /// How many messages it may have published. The checkpoint counts them as possibly printed.
    pub messages: u64,
}

impl Run {
    pub fn may_have_sent(&self, id: &str) -> bool {
        MessageId::parse(id).is_some_and(|id| id.run == self.id && id.number < self.messages)
    }
}

impl Record {
    pub fn rollbacks_of(&self, partition: PartitionId) -> u64 {
        self.rollbacks.get(&partition).copied().unwrap_or(0)
    }

    /// Encodes the kind, the format, the record as JSON after its length, the checkpoint, and a CRC-32.
    pub fn to_bytes(&self, checkpoint: &Checkpoint) -> serde_json::Result<Vec<u8>> {
        let (mut bytes, json) = (vec![KIND, FORMAT], serde_json::to_vec(self)?);
        bytes.extend((json.len() as u32).to_be_bytes());
        bytes.extend(json);
        bytes.extend(checkpoint.to_bytes());
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        Ok(bytes)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<(Self, Checkpoint), DecodeError> {
        const MALFORMED: DecodeError =
            DecodeError::Damaged("`forward` has not saved it, though `tail` may have");
        let Some((body @ [KIND, format, fields @ ..], checksum)) = bytes.split_last_chunk() else {
            return Err(MALFORMED);
        };
        if crc32fast::hash(body) != u32::from_be_bytes(*checksum) {
            return Err(DecodeError::Damaged("the checksum does not match"));
        }
        if *format > FORMAT {
            return Err(DecodeError::NewerFormat(*format));
        }
        let (length, fields) = fields.split_first_chunk().ok_or(MALFORMED)?;
        let parts = fields.split_at_checked(u32::from_be_bytes(*length) as usize);
        let (json, checkpoint) = parts.ok_or(MALFORMED)?;
        let record = serde_json::from_slice(json).map_err(|_| MALFORMED)?;
        Ok((record, Checkpoint::from_bytes(checkpoint)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must read these bytes.
    #[test]
    fn a_record_of_format_2_has_these_bytes() {
        let json = concat!(
            r#"{"settings":{"subject":"shop","subscriber":"s","collections":[8],"key_prefix":[111]},"#,
            r#""acknowledged":{"sequence":7,"id":"last"},"runs":[{"id":5,"messages":2}],"#,
            r#""rollbacks":{"3":1},"unread_rollbacks":[4],"oldest_branches":[9]}"#,
        );
        let position = include_bytes!("../../../../tests/cli/fixtures/format-2/undelivered");
        let length = (json.len() as u32).to_be_bytes();
        let mut bytes = [b"F\x02", &length[..], json.as_bytes(), position].concat();
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());

        let (record, checkpoint) = Record::from_bytes(&bytes).unwrap();
        assert_eq!(
            (record.acknowledged.sequence, record.rollbacks_of(3)),
            (7, 1)
        );
        assert_eq!(checkpoint.owed_rollbacks, [0].into());
        assert_eq!(record.to_bytes(&checkpoint).unwrap(), bytes);
    }

    #[test]
    fn a_record_reads_back_and_every_flipped_bit_and_every_cut_is_damage() {
        let (mut record, mut checkpoint) = (Record::default(), Checkpoint::default());
        record.runs.push(Run {
            id: u64::MAX,
            messages: 2,
        });
        checkpoint.owed_rollbacks.insert(3);
        let bytes = record.to_bytes(&checkpoint).unwrap();
        assert_eq!(Record::from_bytes(&bytes), Ok((record, checkpoint)));
        let is_damage =
            |bytes: &[u8]| matches!(Record::from_bytes(bytes), Err(DecodeError::Damaged(_)));
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(is_damage(&flipped) && is_damage(&bytes[..bit / 8]), "{bit}");
        }
    }
}
