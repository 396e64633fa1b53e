//! The rows of a range as a transaction has left them so far: the map's, under the batch's writes.
//!
//! The transaction holds the write lock, so the map's rows stay as they are, and can be read ahead in
//! short snapshots. The batch is asked anew for each row, so the host may write as it iterates.

use std::collections::VecDeque;
use std::fmt;
use std::iter::FusedIterator;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::{ControlFlow, RangeBounds};

use super::error::WriteError;
use super::interface::MapSnapshot;
use crate::store_api::{BoxError, Limits};

/// The rows that are read ahead double at each read, up to this many, or this many bytes.
const MAX_AHEAD_ROWS: usize = 1024;
const MAX_AHEAD_BYTES: usize = 1 << 20;
/// Few keys sort at or above this, so it serves as the end of a range that has none.
const HIGH_KEY: &[u8] = &[u8::MAX; 32];

type Row = (Vec<u8>, Vec<u8>);
/// A key that has been written to, and its value unless it has been deleted.
pub(super) type Written = (Vec<u8>, Option<Vec<u8>>);
pub(super) type Bounds<'a> = (Bound<&'a [u8]>, Bound<&'a [u8]>);

/// What a range needs of its transaction.
pub(super) trait RangeSource {
    /// The keys that a fed table can have. The map is asked for no other.
    fn limits(&self) -> Limits;

    /// The first write within `bounds`, or else the last. The bounds are in order.
    fn written(
        &self,
        table: &str,
        bounds: Bounds<'_>,
        wants_last: bool,
    ) -> Result<Option<Written>, WriteError>;

    /// Runs `read` on a snapshot of the map. A failure poisons the transaction.
    fn read_map(
        &self,
        read: &mut dyn FnMut(&dyn MapSnapshot) -> Result<(), BoxError>,
    ) -> Result<(), WriteError>;
}

/// The keys of a range that have not been passed.
#[derive(Debug)]
pub(super) struct KeyRange {
    start: Bound<Vec<u8>>,
    end: Bound<Vec<u8>>,
}

impl KeyRange {
    pub(super) fn new<K: AsRef<[u8]>>(range: impl RangeBounds<K>) -> Self {
        let owned = |bound: Bound<&K>| bound.map(|key| key.as_ref().to_vec());
        Self {
            start: owned(range.start_bound()),
            end: owned(range.end_bound()),
        }
    }

    pub(super) fn with_prefix(prefix: &[u8]) -> Self {
        let last = prefix.iter().rposition(|&byte| byte != u8::MAX);
        let end = last.map(|last| [&prefix[..last], &[prefix[last] + 1]].concat());
        Self {
            start: Included(prefix.to_vec()),
            end: end.map_or(Unbounded, Excluded),
        }
    }

    /// Cuts the bounds to `max_bytes`. Of the keys that are no longer than that, the range still
    /// has the same ones.
    pub(super) fn shortened(self, max_bytes: usize) -> Self {
        let cut = |bound: Bound<Vec<u8>>, when_cut: fn(_) -> _| match bound {
            Included(key) | Excluded(key) if key.len() > max_bytes => {
                when_cut(key[..max_bytes].to_vec())
            }
            bound => bound,
        };
        Self {
            start: cut(self.start, Excluded),
            end: cut(self.end, Included),
        }
    }

    /// The keys of its bounds, except an empty one.
    pub(super) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        let keys = [&self.start, &self.end].into_iter().filter_map(key_of);
        keys.filter(|key| !key.is_empty())
    }

    fn bounds(&self) -> Bounds<'_> {
        let [start, end] = [&self.start, &self.end].map(|bound| bound.as_ref().map(Vec::as_slice));
        (start, end)
    }

    fn first_key(&self) -> &[u8] {
        key_of(&self.start).unwrap_or_default()
    }

    fn contains(&self, key: &[u8]) -> bool {
        RangeBounds::<[u8]>::contains(&self.bounds(), key)
    }

    fn is_past(&self, key: &[u8]) -> bool {
        !RangeBounds::<[u8]>::contains(&(Unbounded, self.bounds().1), key)
    }

    /// The map's last row in the range. Few keys or none are at or above `high_key`.
    fn last_in(
        &self,
        map: &dyn MapSnapshot,
        table: &str,
        high_key: &[u8],
    ) -> Result<Option<Row>, BoxError> {
        // `MapSnapshot::last` needs an end and leaves it out, so a scan covers the keys from there on.
        let (start, end) = (self.first_key(), key_of(&self.end).unwrap_or(high_key));
        let mut last = None;
        let mut keep = |key: &[u8], value: &[u8]| {
            if self.contains(key) {
                last = Some((key.to_vec(), value.to_vec()));
            }
        };
        if start < end {
            map.last(table, start, end, &mut keep)?;
        }
        if !matches!(self.end, Excluded(_)) {
            map.scan(table, start.max(end), None, &mut |key, value| {
                keep(key, value);
                go_on_if(!self.is_past(key))
            })?;
        }
        Ok(last)
    }
}

fn key_of(bound: &Bound<Vec<u8>>) -> Option<&[u8]> {
    match bound {
        Included(key) | Excluded(key) => Some(key),
        Unbounded => None,
    }
}

fn go_on_if(condition: bool) -> ControlFlow<()> {
    match condition {
        true => ControlFlow::Continue(()),
        false => ControlFlow::Break(()),
    }
}

/// The keys and values of a range in a [`WriteTransaction`](super::WriteTransaction), in key order,
/// with the transaction's own writes. It also sees those that are made ahead of it as it goes.
///
/// It blocks on the map. If the map fails, that poisons the transaction, and ends the iterator.
#[must_use]
pub struct Range<'t> {
    source: &'t dyn RangeSource,
    table: &'t str,
    /// `None` at the end.
    keys: Option<KeyRange>,
    /// The map's first rows, and whether they are all that it has in the range.
    ahead: VecDeque<Row>,
    has_all_ahead: bool,
    ahead_rows: usize,
    /// The map's last row, once that has been read.
    behind: Option<Option<Row>>,
}

impl<'t> Range<'t> {
    pub(super) fn new(source: &'t dyn RangeSource, table: &'t str, keys: KeyRange) -> Self {
        Self {
            source,
            table,
            keys: Some(keys),
            ahead: VecDeque::new(),
            has_all_ahead: false,
            ahead_rows: 2,
            behind: None,
        }
    }

    fn first_stored(&mut self, keys: &KeyRange) -> Result<Option<&Row>, WriteError> {
        while (self.ahead.front()).is_some_and(|(key, _)| !keys.contains(key)) {
            self.ahead.pop_front();
        }
        if self.ahead.is_empty() && !self.has_all_ahead {
            self.ahead_rows = (2 * self.ahead_rows).min(MAX_AHEAD_ROWS);
            let (mut bytes, mut is_full) = (0, false);
            self.source.read_map(&mut |map| {
                map.scan(self.table, keys.first_key(), None, &mut |key, value| {
                    if keys.contains(key) {
                        bytes += key.len() + value.len();
                        self.ahead.push_back((key.to_vec(), value.to_vec()));
                        is_full = self.ahead.len() >= self.ahead_rows || bytes >= MAX_AHEAD_BYTES;
                    }
                    go_on_if(!is_full && !keys.is_past(key))
                })
            })?;
            self.has_all_ahead = !is_full;
        }
        Ok(self.ahead.front())
    }

    fn last_stored(&mut self, keys: &KeyRange) -> Result<Option<&Row>, WriteError> {
        let is_current = |last: &Option<Row>| last.as_ref().is_none_or(|row| keys.contains(&row.0));
        if !self.behind.as_ref().is_some_and(is_current) {
            let high_key = &HIGH_KEY[..HIGH_KEY.len().min(self.source.limits().key_bytes)];
            self.source.read_map(&mut |map| {
                self.behind = Some(keys.last_in(map, self.table, high_key)?);
                Ok(())
            })?;
        }
        Ok(self.behind.as_ref().and_then(Option::as_ref))
    }

    fn step(&mut self, is_from_back: bool) -> Result<Option<Row>, WriteError> {
        while let Some(mut keys) = self.keys.take() {
            if keys.is_past(keys.first_key()) {
                break;
            }
            let written = (self.source).written(self.table, keys.bounds(), is_from_back)?;
            let stored = match is_from_back {
                true => self.last_stored(&keys)?,
                false => self.first_stored(&keys)?,
            };
            let is_nearer = |(key, _): &&Row| {
                (written.as_ref())
                    .is_none_or(|(other, _)| key != other && (key > other) == is_from_back)
            };
            let stored = stored.filter(is_nearer).cloned();
            let Some((key, value)) = stored.map(|(key, value)| (key, Some(value))).or(written)
            else {
                break;
            };
            match is_from_back {
                true => keys.end = Excluded(key.clone()),
                false => keys.start = Excluded(key.clone()),
            }
            self.keys = Some(keys);
            if let Some(value) = value {
                return Ok(Some((key, value)));
            }
        }
        Ok(None)
    }
}

impl Iterator for Range<'_> {
    type Item = Result<(Vec<u8>, Vec<u8>), WriteError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step(false).transpose()
    }
}

impl DoubleEndedIterator for Range<'_> {
    fn next_back(&mut self) -> Option<Self::Item> {
        self.step(true).transpose()
    }
}

impl FusedIterator for Range<'_> {}

impl fmt::Debug for Range<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Range")
            .field("table", &self.table)
            .finish_non_exhaustive()
    }
}
