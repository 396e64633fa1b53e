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
///
/// # Examples
///
/// ```
/// # use seqfeed::Config;
/// use seqfeed::Request;
///
/// # use redb::{Database, TableDefinition};
/// # use seqfeed::stores::redb::{Options, RedbFeed};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("app.redb");
/// const USERS: TableDefinition<&str, u32> = TableDefinition::new("users");
/// # let options = Options::new(Config::new()).table(USERS);
/// # let feed = RedbFeed::attach(Database::create(path)?, options)?;
/// let mut changes = feed.engine().subscribe(Request::from_now())?;
/// let txn = feed.begin_write()?;
/// txn.open_table(USERS)?.insert("ada", 1815)?;
/// txn.open_table(USERS)?.remove("ada")?;
/// txn.commit()?;
///
/// let batch = changes.batches().next().unwrap()?;
/// let rows: Vec<_> = feed.decoder(USERS)?.changes(&batch).collect::<Result<_, _>>()?;
/// assert_eq!(rows, [("ada", Some(1815)), ("ada", None)]);
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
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
