//! Filters on collection and key prefix. A subscription or a DCP stream applies one, and a saved
//! position records it, because the reader lacks whatever the filter left out.

use std::collections::BTreeSet;

use crate::change::{Entry, EntryKind};
use crate::encoding::{DecodeError, Fields, put_bytes};
use crate::sync::Arc;

/// The entries that a reader wants. The default filter passes everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Filter {
    pub(crate) collections: Option<BTreeSet<u32>>,
    pub(crate) key_prefix: Vec<u8>,
}

/// The first byte of an encoded filter, which says what fields follow.
const ALL: u8 = 0;
const PREFIX: u8 = 1;
const PREFIX_AND_COLLECTIONS: u8 = 2;

impl Filter {
    /// Returns `None` for the default filter, so that an unfiltered position needs no allocation.
    pub(crate) fn shared(self) -> Option<Arc<Self>> {
        (self != Self::default()).then(|| Arc::new(self))
    }

    pub(crate) fn passes(&self, entry: &Entry<'_>) -> bool {
        let in_collections = |ids: &BTreeSet<u32>| ids.contains(&entry.collection());
        let about_a_collection =
            matches!(entry.kind, EntryKind::Created(_) | EntryKind::Dropped(_));
        self.collections.as_ref().is_none_or(in_collections)
            && (about_a_collection || entry.key().starts_with(&self.key_prefix))
    }

    /// Whether everything that passes this filter passes `other` too.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        let collections = match (&self.collections, &other.collections) {
            (_, None) => true,
            (None, Some(_)) => false,
            (Some(ours), Some(theirs)) => ours.is_subset(theirs),
        };
        collections && self.key_prefix.starts_with(&other.key_prefix)
    }

    pub(crate) fn encode(filter: Option<&Self>, bytes: &mut Vec<u8>) {
        let Some(filter) = filter else {
            return bytes.push(ALL);
        };
        bytes.push(match filter.collections {
            Some(_) => PREFIX_AND_COLLECTIONS,
            None => PREFIX,
        });
        put_bytes(bytes, &filter.key_prefix);
        if let Some(ids) = &filter.collections {
            let ids = Vec::from_iter(ids.iter().flat_map(|id| id.to_be_bytes()));
            put_bytes(bytes, &ids);
        }
    }

    pub(crate) fn decode(fields: &mut Fields<'_>) -> Result<Option<Arc<Self>>, DecodeError> {
        const IMPOSSIBLE: DecodeError = DecodeError::Damaged("the filter is impossible");
        let form = fields.u8()?;
        if form == ALL {
            return Ok(None);
        }
        let key_prefix = fields.bytes()?.to_vec();
        let collections = match form {
            PREFIX => None,
            PREFIX_AND_COLLECTIONS => match fields.bytes()?.as_chunks() {
                (ids, []) if ids.is_sorted_by(|a, b| a < b) => {
                    Some(ids.iter().map(|&id| u32::from_be_bytes(id)).collect())
                }
                _ => return Err(IMPOSSIBLE),
            },
            _ => return Err(IMPOSSIBLE),
        };
        let filter = Self {
            collections,
            key_prefix,
        };
        filter.shared().map(Some).ok_or(IMPOSSIBLE)
    }
}
