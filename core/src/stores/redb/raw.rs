//! Reading and writing a typed table as bytes, for `map`.
//!
//! redb opens a table only with its types, so they are captured when the table is declared. No key
//! reaches a comparison, and no row a table, unless it has passed the table's codec.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::rc::Rc;

use redb::{
    AccessGuard, Key, ReadOnlyTable, ReadTransaction, ReadableTable, TableDefinition, TypeName,
    Value,
};

use super::codec::{Bytes, RowCodec};
use super::shadowed::{ReadOnlyShadowedRows, SHADOWED, take_next};
use crate::partition::KeyOrder;
use crate::store_api::BoxError;
use crate::stores::map::{InvalidRow, RESERVED_PREFIX, RowVisitor, TypedTables};
use crate::sync::{Arc, ArcSwap};

/// To redb this is the type `T`, with its name, width and order. To us it is the encoded bytes.
#[derive(Debug)]
struct Raw<T>(PhantomData<T>);

impl<T: Value + 'static> Value for Raw<T> {
    type SelfType<'a> = &'a [u8];
    type AsBytes<'a> = &'a [u8];

    fn fixed_width() -> Option<usize> {
        T::fixed_width()
    }

    fn from_bytes<'a>(data: &'a [u8]) -> &'a [u8]
    where
        Self: 'a,
    {
        data
    }

    fn as_bytes<'a, 'b: 'a>(value: &'a &'b [u8]) -> &'a [u8]
    where
        Self: 'b,
    {
        value
    }

    fn type_name() -> TypeName {
        T::type_name()
    }
}

impl<T: Key + 'static> Key for Raw<T> {
    fn compare(left: &[u8], right: &[u8]) -> Ordering {
        T::compare(left, right)
    }

    fn separator<'a>(left: &'a [u8], right: &'a [u8]) -> Cow<'a, [u8]> {
        T::separator(left, right)
    }
}

pub(super) type Writes<'a> = dyn Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + 'a;

/// What can be done with any table of one key type and one value type.
pub(super) trait RowTypes: Send + Sync {
    /// `None` for a byte table.
    fn name(&self) -> Option<String>;

    fn key_order(&self) -> Option<KeyOrder>;

    fn check_row(&self, table: &str, key: &[u8], value: Option<&[u8]>) -> Result<(), InvalidRow>;

    fn open(
        self: Arc<Self>,
        txn: &ReadTransaction,
        table: &str,
    ) -> Result<Rc<dyn RawTable>, redb::TableError>;

    /// Creates the table if need be. A value of `None` deletes its key.
    fn write(
        &self,
        txn: &redb::WriteTransaction,
        table: &str,
        writes: &mut Writes<'_>,
    ) -> Result<(), BoxError>;
}

/// A table in a read transaction. Its order is that of its key type. An empty `start` is no bound.
pub(super) trait RawTable {
    fn get(&self, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError>;

    /// Visits the rows of a range from its start, or else from its end.
    fn scan(
        &self,
        range: (&[u8], Option<&[u8]>),
        is_reversed: bool,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError>;
}

type RawRow<'t, K, V> = (AccessGuard<'t, Raw<K>>, AccessGuard<'t, Raw<V>>);

/// The row whose key equals `key`. With a type of the host's, its bytes may differ.
fn equal_row<'t, K: Key + 'static, V: Value + 'static>(
    rows: &'t impl ReadableTable<Raw<K>, Raw<V>>,
    key: &[u8],
) -> redb::Result<Option<RawRow<'t, K, V>>> {
    rows.range(key..=key)?.next().transpose()
}

impl<K: Key + 'static, V: Value + 'static> RowTypes for RowCodec<K, V> {
    fn name(&self) -> Option<String> {
        Self::types()
    }

    fn key_order(&self) -> Option<KeyOrder> {
        (!self.keys.is_built_in()).then_some(K::compare)
    }

    fn check_row(&self, table: &str, key: &[u8], value: Option<&[u8]>) -> Result<(), InvalidRow> {
        let is_valid =
            self.keys.is_exact(key) && value.is_none_or(|value| self.values.is_readable(value));
        is_valid
            .then_some(())
            .ok_or_else(|| Self::invalid(table, key))
    }

    fn open(
        self: Arc<Self>,
        txn: &ReadTransaction,
        table: &str,
    ) -> Result<Rc<dyn RawTable>, redb::TableError> {
        let rows = txn.open_table(TableDefinition::new(table))?;
        let shadowed = match (!self.keys.is_built_in()).then(|| txn.open_table(SHADOWED)) {
            Some(Err(redb::TableError::TableDoesNotExist(_))) => None,
            shadowed => shadowed.transpose()?,
        };
        Ok(Rc::new(OpenTable {
            rows,
            shadowed,
            codec: self,
        }))
    }

    fn write(
        &self,
        txn: &redb::WriteTransaction,
        table: &str,
        writes: &mut Writes<'_>,
    ) -> Result<(), BoxError> {
        let mut rows = txn.open_table(TableDefinition::<Raw<K>, Raw<V>>::new(table))?;
        let shadowed = (!self.keys.is_built_in()).then(|| txn.open_table(SHADOWED));
        let mut shadowed = shadowed.transpose()?;
        for (key, value) in writes {
            self.check_row(table, key, value)?;
            if let Some(shadowed) = &mut shadowed
                && let Some((held, _)) = equal_row(&rows, key)?
                && held.value() != key
            {
                match value {
                    Some(value) => shadowed.insert((table, held.value(), key), value)?,
                    None => shadowed.remove((table, held.value(), key))?,
                };
                continue;
            }
            if let Some(value) = value {
                rows.insert(key, value)?;
            } else if rows.remove(key)?.is_some()
                && let Some(shadowed) = &mut shadowed
                && let Some((key, value)) = take_next(shadowed, table, key)?
            {
                rows.insert(&key[..], &value[..])?;
            }
        }
        Ok(())
    }
}

struct OpenTable<K: Key + 'static, V: Value + 'static> {
    rows: ReadOnlyTable<Raw<K>, Raw<V>>,
    shadowed: Option<ReadOnlyShadowedRows>,
    codec: Arc<RowCodec<K, V>>,
}

impl<K: Key + 'static, V: Value + 'static> RawTable for OpenTable<K, V> {
    fn get(&self, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        if !self.codec.keys.is_exact(key) {
            return Ok(());
        }
        if self.codec.keys.is_built_in() {
            self.rows.get(key)?.inspect(|value| visit(value.value()));
            return Ok(());
        }
        match (equal_row(&self.rows, key)?, &self.shadowed) {
            (Some((held, value)), _) if held.value() == key => visit(value.value()),
            (Some((held, _)), Some(shadowed)) => {
                let table = redb::TableHandle::name(&self.rows);
                (shadowed.get((table, held.value(), key))?).inspect(|value| visit(value.value()));
            }
            _ => {}
        }
        Ok(())
    }

    fn scan(
        &self,
        (start, end): (&[u8], Option<&[u8]>),
        is_reversed: bool,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let start = Some(start).filter(|start| !start.is_empty());
        let mut bounds = start.into_iter().chain(end);
        if let Some(key) = bounds.find(|key| !self.codec.keys.is_exact(key)) {
            let table = redb::TableHandle::name(&self.rows);
            return Err(RowCodec::<K, V>::invalid(table, key).into());
        }
        let range: (Bound<&[u8]>, Bound<&[u8]>) = (
            start.map_or(Unbounded, Included),
            end.map_or(Unbounded, Excluded),
        );
        let mut rows = self.rows.range(range)?;
        while let Some(row) = match is_reversed {
            true => rows.next_back(),
            false => rows.next(),
        } {
            let (key, value) = row?;
            if visit(key.value(), value.value()).is_break() {
                break;
            }
        }
        Ok(())
    }
}

/// A table's name and types.
#[derive(Clone)]
pub(super) struct Declaration {
    pub(super) table: String,
    pub(super) types: Arc<dyn RowTypes>,
}

impl Declaration {
    pub(super) fn of<K: Key + 'static, V: Value + 'static>(
        table: TableDefinition<'_, K, V>,
    ) -> Self {
        Self {
            table: redb::TableHandle::name(&table).to_owned(),
            types: Arc::new(RowCodec::<K, V>::new()),
        }
    }
}

impl fmt::Debug for Declaration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (&self.table, self.types.name()).fmt(f)
    }
}

/// The typed tables that have been declared since the attach. Any other table holds bytes.
pub(super) struct Declarations {
    typed: ArcSwap<BTreeMap<String, Arc<dyn RowTypes>>>,
    bytes: Arc<dyn RowTypes>,
}

impl Default for Declarations {
    fn default() -> Self {
        Self {
            typed: ArcSwap::new(Arc::default()),
            bytes: Arc::new(RowCodec::<Bytes, Bytes>::new()),
        }
    }
}

impl Declarations {
    /// The table must not be fed, and no other thread may be declaring one. Returns the
    /// declaration that this replaces.
    pub(super) fn declare(&self, Declaration { table, types }: Declaration) -> Declaration {
        let mut typed = BTreeMap::clone(&self.typed.load());
        let before = self.of(&table);
        // A reserved name is about to be refused. Meanwhile the history must keep its types.
        match types.name().is_some() && !table.starts_with(RESERVED_PREFIX) {
            true => typed.insert(table.clone(), types),
            false => typed.remove(&table),
        };
        self.typed.store(Arc::new(typed));
        Declaration {
            table,
            types: before,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.typed.load().is_empty()
    }

    pub(super) fn typed(&self, table: &str) -> Option<Arc<dyn RowTypes>> {
        self.typed.load().get(table).cloned()
    }

    pub(super) fn of(&self, table: &str) -> Arc<dyn RowTypes> {
        self.typed(table).unwrap_or_else(|| Arc::clone(&self.bytes))
    }
}

impl TypedTables for Declarations {
    fn all(&self) -> BTreeMap<String, String> {
        let typed = self.typed.load();
        (typed.iter())
            .filter_map(|(table, types)| Some((table.clone(), types.name()?)))
            .collect()
    }

    fn types_of(&self, table: &str) -> Option<String> {
        self.typed(table)?.name()
    }

    fn key_order(&self, table: &str) -> Option<KeyOrder> {
        self.typed(table)?.key_order()
    }

    fn check_row(&self, table: &str, key: &[u8], value: Option<&[u8]>) -> Result<(), InvalidRow> {
        (self.typed.load().get(table)).map_or(Ok(()), |types| types.check_row(table, key, value))
    }
}
