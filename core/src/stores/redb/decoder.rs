//! Reading changes as the keys and values of a typed table, for subscribers.

use std::fmt;

use redb::{Key, TableDefinition, TableHandle, Value};

use super::codec::RowCodec;
use crate::batch::Batch;
use crate::change::Change;
use crate::stores::map::InvalidRow;

/// A key, and its new value. There is none if the key was deleted or has expired.
type Row<'a, K, V> = (
    <K as Value>::SelfType<'a>,
    Option<<V as Value>::SelfType<'a>>,
);

/// Decodes the changes of one table. [`RedbFeed::decoder`](super::RedbFeed::decoder) makes one.
///
/// No method blocks.
pub struct Decoder<K, V> {
    table: String,
    collection: u32,
    codec: RowCodec<K, V>,
}

impl<K: Key + 'static, V: Value + 'static> Decoder<K, V> {
    /// A decoder for a subscriber in another process, which gets `collection` from the server by
    /// the table's name. Nothing compares the definition with the server's.
    pub fn new(table: TableDefinition<'_, K, V>, collection: u32) -> Self {
        Self {
            table: table.name().to_owned(),
            collection,
            codec: RowCodec::new(),
        }
    }

    /// The change's key, and its value unless the key was removed. `None` if the change is in
    /// another table.
    ///
    /// # Errors
    ///
    /// If the key or the value is not of the table's types.
    pub fn decode<'c>(&self, change: &Change<'c>) -> Result<Option<Row<'c, K, V>>, InvalidRow> {
        if change.metadata().collection != self.collection {
            return Ok(None);
        }
        let invalid = || RowCodec::<K, V>::invalid(&self.table, change.key());
        let key = self.codec.keys.decode(change.key()).ok_or_else(invalid)?;
        let value = (!change.op().is_tombstone())
            .then(|| self.codec.values.decode(change.value()).ok_or_else(invalid));
        Ok(Some((key, value.transpose()?)))
    }

    /// [Decodes](Self::decode) those of the batch's changes that are in the table.
    pub fn changes<'b>(
        &self,
        batch: &'b Batch,
    ) -> impl Iterator<Item = Result<Row<'b, K, V>, InvalidRow>> {
        (batch.changes()).filter_map(|change| self.decode(&change).transpose())
    }
}

impl<K, V> fmt::Debug for Decoder<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder")
            .field("table", &self.table)
            .field("collection", &self.collection)
            .finish_non_exhaustive()
    }
}
