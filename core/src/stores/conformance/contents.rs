//! A partition's contents, either read from a view or computed by the suite as the expected result.
//!
//! The cases compare the two with the `must_be` methods, which describe the first difference.

use std::collections::BTreeMap;
use std::fmt;

use foldhash::HashMap;

use super::changes::{Excerpt, OwnedChange};
use super::failure::Finding;
use super::harness::HostRow;
use crate::change::{Op, Seqno};
use crate::log::record;
use crate::store_api::{Chunk, Scanned, View};

/// This is large enough that only the cases about chunks and limits fill a chunk.
const LARGE_CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Contents {
    pub(super) high: Seqno,
    pub(super) purged: Seqno,
    /// Each key's newest change, in seqno order.
    pub(super) changes: Vec<OwnedChange>,
    pub(super) records: BTreeMap<u64, Vec<u8>>,
}

impl Contents {
    pub(super) fn read(view: &mut dyn View) -> Result<Self, Finding> {
        let records = view.records()?;
        if !records.is_sorted_by(|a, b| a.0 < b.0) {
            let keys = Vec::from_iter(records.iter().map(|(key, _)| key));
            return mismatch(format!("the records came in the order {keys:?}"));
        }
        Ok(Self {
            high: view.high_seqno(),
            purged: view.purge_seqno(),
            changes: scan(view, Seqno::ZERO, LARGE_CHUNK_BYTES)?,
            records: records.into_iter().collect(),
        })
    }

    pub(super) fn apply(&mut self, changes: &[OwnedChange]) {
        fn name(change: &OwnedChange) -> (u32, &[u8]) {
            (change.metadata.collection, &change.key)
        }
        let newest = HashMap::from_iter(changes.iter().map(|new| (name(new), new.seqno)));
        self.changes.retain(|old| !newest.contains_key(&name(old)));
        let kept = changes.iter().filter(|new| newest[&name(new)] == new.seqno);
        self.changes.extend(kept.cloned());
        self.high = changes.last().map_or(self.high, |last| last.seqno);
    }

    /// The rows that a host with these contents has.
    pub(super) fn rows(&self) -> impl Iterator<Item = HostRow> {
        let puts = self.changes.iter().filter(|change| change.op == Op::Put);
        puts.map(|put| (put.metadata.collection, put.key.clone(), put.value.clone()))
    }

    pub(super) fn above(&self, after: Seqno) -> &[OwnedChange] {
        &self.changes[self.changes.partition_point(|old| old.seqno <= after)..]
    }

    /// Fails with the first difference. `what` names these contents in the message.
    pub(super) fn must_be(&self, expected: &Self, what: impl fmt::Display) -> Result<(), Finding> {
        same_changes(&self.changes, &expected.changes, &what)?;
        let seqnos = [
            ("high", self.high, expected.high),
            ("purge", self.purged, expected.purged),
        ];
        for (name, seen, wanted) in seqnos {
            if seen != wanted {
                return mismatch(format!("{what} has the {name} seqno {seen}, not {wanted}"));
            }
        }
        let show = |record: Option<&Vec<u8>>| match record {
            Some(record) => Excerpt(record).to_string(),
            None => "nothing".to_owned(),
        };
        for key in self.records.keys().chain(expected.records.keys()) {
            let (seen, wanted) = (self.records.get(key), expected.records.get(key));
            if seen != wanted {
                let (seen, wanted) = (show(seen), show(wanted));
                return mismatch(format!("{what} has {seen} as record {key}, not {wanted}"));
            }
        }
        Ok(())
    }

    /// Fails unless these contents are `before`, less some tombstones at or below `through`, with a
    /// purge seqno that covers every one removed.
    pub(super) fn must_be_purged_from(
        &self,
        before: &Self,
        through: Seqno,
        what: &str,
    ) -> Result<(), Finding> {
        let (purged, limit) = (self.purged, before.purged.max(through));
        if !(before.purged..=limit).contains(&purged) {
            let before = before.purged;
            return mismatch(format!(
                "{what} has the purge seqno {purged}, from {before}"
            ));
        }
        let mut expected = Self {
            purged,
            ..before.clone()
        };
        let is_gone = |old: &mut OwnedChange| {
            old.op != Op::Put && old.seqno <= limit && !self.changes.contains(old)
        };
        match expected.changes.extract_if(.., is_gone).last() {
            Some(gone) if gone.seqno > purged => mismatch(format!(
                "{what} lacks {gone}, but has the purge seqno {purged}"
            )),
            _ => self.must_be(&expected, what),
        }
    }

    /// Fails unless these contents equal the member of `allowed` that has the same high seqno.
    pub(super) fn must_be_among(&self, allowed: &[Self], what: &str) -> Result<(), Finding> {
        let expected = self.with_same_high(allowed, what)?;
        self.must_be(expected, format_args!("{what}, at {},", self.high))
    }

    /// Returns the member of `allowed` that has the same high seqno.
    pub(super) fn with_same_high<'a>(
        &self,
        allowed: &'a [Self],
        what: &str,
    ) -> Result<&'a Self, Finding> {
        let high = self.high;
        if let Some(expected) = allowed.iter().find(|allowed| allowed.high == high) {
            return Ok(expected);
        }
        let highs = Vec::from_iter(allowed.iter().map(|allowed| allowed.high.0));
        mismatch(format!("{what} ends at {high}, which is none of {highs:?}"))
    }
}

pub(super) fn mismatch<T>(seen: impl Into<String>) -> Result<T, Finding> {
    Err(Finding::Mismatch(seen.into()))
}

/// Calls [`View::scan`] once, and checks the chunk as an engine does.
pub(super) fn scan_once(
    view: &mut dyn View,
    after: Seqno,
    chunk_bytes: usize,
) -> Result<(Vec<OwnedChange>, Scanned), Finding> {
    let mut chunk = Chunk::new(after, view.high_seqno(), chunk_bytes, &[]);
    let scanned = view.scan(after, &mut chunk)?;
    let (bytes, _) = chunk.finish(scanned)?;
    let changes = record::RecordReader(&bytes).map(|entry| OwnedChange::of(entry.change));
    Ok((changes.collect(), scanned))
}

/// Returns every change that `view` has above `after`.
pub(super) fn scan(
    view: &mut dyn View,
    after: Seqno,
    chunk_bytes: usize,
) -> Result<Vec<OwnedChange>, Finding> {
    let mut changes = Vec::<OwnedChange>::new();
    loop {
        let after = changes.last().map_or(after, |last| last.seqno);
        let (more, scanned) = scan_once(view, after, chunk_bytes)?;
        changes.extend(more);
        if scanned == Scanned::All {
            return Ok(changes);
        }
    }
}

pub(super) fn same_changes(
    seen: &[OwnedChange],
    expected: &[OwnedChange],
    what: impl fmt::Display,
) -> Result<(), Finding> {
    let pairs = seen.iter().zip(expected);
    let alike = pairs.take_while(|(a, b)| a == b).count();
    mismatch(match (seen.get(alike), expected.get(alike)) {
        (None, None) => return Ok(()),
        (Some(seen), Some(wanted)) if seen.seqno == wanted.seqno => {
            format!("{what} has {seen}, in place of {wanted}")
        }
        (Some(seen), Some(wanted)) if seen.seqno > wanted.seqno => format!("{what} lacks {wanted}"),
        (None, Some(wanted)) => format!("{what} lacks {wanted}"),
        (Some(seen), _) => format!("{what} has {seen}, and should not"),
    })
}

/// Compares rows in any order. Each has its table or collection, which `place` describes.
pub(super) fn same_rows<T: Ord>(
    mut seen: Vec<(T, Vec<u8>, Vec<u8>)>,
    mut expected: Vec<(T, Vec<u8>, Vec<u8>)>,
    place: impl Fn(&T) -> String,
) -> Result<(), Finding> {
    seen.sort();
    expected.sort();
    let pairs = seen.iter().zip(&expected);
    let alike = pairs.take_while(|(a, b)| a == b).count();
    let has = |(table, key, value): &(T, Vec<u8>, Vec<u8>), verb| {
        format!(
            "{} {verb} {} = {}",
            place(table),
            Excerpt(key),
            Excerpt(value)
        )
    };
    mismatch(match (seen.get(alike), expected.get(alike)) {
        (None, None) => return Ok(()),
        (Some(seen), Some(wanted)) if (&seen.0, &seen.1) == (&wanted.0, &wanted.1) => {
            format!("{}, in place of {}", has(seen, "has"), Excerpt(&wanted.2))
        }
        (Some(seen), Some(wanted)) if seen > wanted => has(wanted, "lacks"),
        (None, Some(wanted)) => has(wanted, "lacks"),
        (Some(seen), _) => format!("{}, and should not", has(seen, "has")),
    })
}
