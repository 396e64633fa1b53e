//! Removing the rows of a `Table` that a predicate picks.
//!
//! redb's own `retain` cannot be stopped when the engine refuses a key. So each row is found with a
//! read, and then removed as any other is.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Bound::{self, Excluded, Included};

use redb::{Key, KeyRange, ReadableTable, Value};

use super::codec::to_vec;
use super::table::Table;
use crate::stores::map::WriteError;

impl<'t, K: Key + 'static, V: Value + 'static> Table<'t, K, V> {
    /// Removes each row for which `predicate` is false.
    ///
    /// # Errors
    ///
    /// As [`insert`](Self::insert), at the first row that cannot be removed. The removals before it
    /// stay in the transaction.
    pub fn retain(
        &mut self,
        predicate: impl for<'f> FnMut(K::SelfType<'f>, V::SelfType<'f>) -> bool,
    ) -> Result<(), WriteError> {
        self.retain_in(.., predicate)
    }

    /// As [`retain`](Self::retain), for the rows in `range`.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn retain_in(
        &mut self,
        range: impl KeyRange<K>,
        mut predicate: impl for<'f> FnMut(K::SelfType<'f>, V::SelfType<'f>) -> bool,
    ) -> Result<(), WriteError> {
        let mut rest = Rest::of(self, range)?;
        while let Some(key) = rest.find(self, false, (&mut predicate, false))? {
            self.remove_encoded(&key)?;
        }
        Ok(())
    }

    /// The rows in `range` for which `predicate` is true. Each is removed as the iterator yields it.
    ///
    /// # Errors
    ///
    /// If redb fails. The iterator fails as [`insert`](Self::insert) does, and then ends.
    pub fn extract_if<F: for<'f> FnMut(K::SelfType<'f>, V::SelfType<'f>) -> bool>(
        &mut self,
        range: impl KeyRange<K>,
        predicate: F,
    ) -> Result<ExtractIf<'_, 't, K, V, F>, WriteError> {
        Ok(ExtractIf {
            rest: Rest::of(self, range)?,
            table: self,
            predicate,
        })
    }
}

/// The encoded bounds of the rows that have not been looked at. `None` if there are no such rows.
struct Rest(Option<[Bound<Vec<u8>>; 2]>);

impl Rest {
    fn of<K: Key + 'static, V: Value + 'static>(
        table: &Table<'_, K, V>,
        range: impl KeyRange<K>,
    ) -> Result<Self, WriteError> {
        let read = || {
            let mut keys = (table.range(range)?).map(|row| row.map(|(key, _)| to_vec(&key)));
            let Some(first) = keys.next().transpose()? else {
                return Ok(None);
            };
            let last = (keys.next_back()).unwrap_or_else(|| Ok(first.clone()))?;
            Ok(Some([first, last].map(Included)))
        };
        table.checked(read()).map(Self)
    }

    /// Moves one end past the next row for which `predicate` gives `wanted`, and returns its key.
    fn find<K: Key + 'static, V: Value + 'static>(
        &mut self,
        table: &Table<'_, K, V>,
        is_from_back: bool,
        (predicate, wanted): (
            &mut impl for<'f> FnMut(K::SelfType<'f>, V::SelfType<'f>) -> bool,
            bool,
        ),
    ) -> Result<Option<Vec<u8>>, WriteError> {
        let Some(mut bounds) = self.0.take() else {
            return Ok(None);
        };
        let mut read = || {
            let [start, end] =
                (bounds.each_ref()).map(|end| end.as_ref().map(|key| K::from_bytes(key)));
            let mut rows = table.range((start, end))?;
            while let Some(row) = match is_from_back {
                true => rows.next_back(),
                false => rows.next(),
            } {
                let (key, value) = row?;
                if predicate(key.value(), value.value()) == wanted {
                    return Ok(Some(to_vec(&key)));
                }
            }
            Ok(None)
        };
        let found = table.checked(read())?;
        if let Some(key) = &found {
            bounds[usize::from(is_from_back)] = Excluded(key.clone());
            self.0 = Some(bounds);
        }
        Ok(found)
    }
}

/// The iterator of [`Table::extract_if`]. It blocks on redb's file.
#[must_use = "no row is removed until the iterator yields it"]
pub struct ExtractIf<'a, 't, K: Key + 'static, V: Value + 'static, F> {
    table: &'a mut Table<'t, K, V>,
    rest: Rest,
    predicate: F,
}

type Row<K, V> = (Extracted<K>, Extracted<V>);

impl<K: Key + 'static, V: Value + 'static, F> ExtractIf<'_, '_, K, V, F>
where
    F: for<'f> FnMut(K::SelfType<'f>, V::SelfType<'f>) -> bool,
{
    fn extract(&mut self, is_from_back: bool) -> Result<Option<Row<K, V>>, WriteError> {
        let wanted = (&mut self.predicate, true);
        let Some(key) = self.rest.find(self.table, is_from_back, wanted)? else {
            return Ok(None);
        };
        let removed = (self.table.remove_encoded(&key)).inspect_err(|_| self.rest.0 = None)?;
        Ok(removed.map(|value| {
            (
                Extracted(key, PhantomData),
                Extracted(to_vec(&value), PhantomData),
            )
        }))
    }
}

impl<K: Key + 'static, V: Value + 'static, F> Iterator for ExtractIf<'_, '_, K, V, F>
where
    F: for<'f> FnMut(K::SelfType<'f>, V::SelfType<'f>) -> bool,
{
    type Item = Result<Row<K, V>, WriteError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.extract(false).transpose()
    }
}

impl<K: Key + 'static, V: Value + 'static, F> DoubleEndedIterator for ExtractIf<'_, '_, K, V, F>
where
    F: for<'f> FnMut(K::SelfType<'f>, V::SelfType<'f>) -> bool,
{
    fn next_back(&mut self) -> Option<Self::Item> {
        self.extract(true).transpose()
    }
}

impl<K: Key + 'static, V: Value + 'static, F> fmt::Debug for ExtractIf<'_, '_, K, V, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExtractIf").field(&self.table).finish()
    }
}

/// A key or a value that [`Table::extract_if`] has removed.
pub struct Extracted<T>(Vec<u8>, PhantomData<fn() -> T>);

impl<T: Value + 'static> Extracted<T> {
    /// Decodes it, as `AccessGuard::value` does. Never blocks.
    pub fn value(&self) -> T::SelfType<'_> {
        T::from_bytes(&self.0)
    }
}

impl<T: Value + 'static> fmt::Debug for Extracted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value().fmt(f)
    }
}
