//! All that a view shows of a partition, read from a store or worked out by the suite.

use std::collections::BTreeMap;
use std::fmt;

use super::failure::Finding;
use crate::change::{Change, Edit, Metadata, Op, Seqno};
use crate::log::record;
use crate::store_api::{BoxError, Chunk, Scanned, View};

/// Large enough that only the cases about chunks and limits fill one.
const ROOMY_CHUNK_BYTES: usize = 1 << 20;
/// How much of a key or a value a finding shows.
const SHOWN_BYTES: usize = 24;

/// A change that owns its bytes.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Version {
    pub(super) seqno: Seqno,
    pub(super) op: Op,
    pub(super) key: Vec<u8>,
    pub(super) value: Vec<u8>,
    pub(super) metadata: Metadata,
}

impl Version {
    pub(super) fn of(change: Change<'_>) -> Self {
        Self {
            seqno: change.seqno(),
            op: change.op(),
            key: change.key().to_vec(),
            value: change.value().to_vec(),
            metadata: change.metadata(),
        }
    }

    pub(super) fn change(&self) -> Change<'_> {
        let edit = Edit::new(self.op, &self.key, &self.value);
        edit.with_metadata(self.metadata).at(self.seqno)
    }

    pub(super) fn in_collection(mut self, collection: u32) -> Self {
        self.metadata.collection = collection;
        self
    }

    pub(super) fn with_value(self, value: impl Into<Vec<u8>>) -> Self {
        let value = value.into();
        Self { value, ..self }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, value) = (Shown(&self.key), Shown(&self.value));
        write!(f, "{:?} {key} = {value} at seqno {}", self.op, self.seqno)?;
        match self.metadata == Metadata::default() {
            true => Ok(()),
            false => write!(f, " with {:?}", self.metadata),
        }
    }
}

pub(super) struct Shown<'a>(pub(super) &'a [u8]);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_at_checked(SHOWN_BYTES) {
            Some((start, [_, ..])) => {
                write!(
                    f,
                    "\"{}...\" ({} bytes)",
                    start.escape_ascii(),
                    self.0.len()
                )
            }
            _ => write!(f, "\"{}\"", self.0.escape_ascii()),
        }
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Picture {
    pub(super) high: Seqno,
    pub(super) purged: Seqno,
    /// In seqno order.
    pub(super) versions: Vec<Version>,
    pub(super) records: BTreeMap<u64, Vec<u8>>,
}

impl Picture {
    pub(super) fn read(view: &mut dyn View) -> Result<Self, Finding> {
        let records = view.records()?;
        if !records.is_sorted_by(|a, b| a.0 < b.0) {
            let keys = Vec::from_iter(records.iter().map(|(key, _)| key));
            return mismatch(format!("the records came in the order {keys:?}"));
        }
        Ok(Self {
            high: view.high_seqno(),
            purged: view.purge_seqno(),
            versions: scan(view, Seqno::ZERO, ROOMY_CHUNK_BYTES)?,
            records: records.into_iter().collect(),
        })
    }

    pub(super) fn apply(&mut self, versions: &[Version]) {
        for new in versions {
            let collection = new.metadata.collection;
            (self.versions)
                .retain(|old| old.metadata.collection != collection || old.key != new.key);
            self.versions.push(new.clone());
            self.high = new.seqno;
        }
    }

    pub(super) fn above(&self, after: Seqno) -> &[Version] {
        &self.versions[self.versions.partition_point(|old| old.seqno <= after)..]
    }

    /// Fails with the first difference. `what` is what this picture is of.
    pub(super) fn must_be(&self, expected: &Self, what: impl fmt::Display) -> Result<(), Finding> {
        same_versions(&self.versions, &expected.versions, &what)?;
        let seqnos = [
            ("high", self.high, expected.high),
            ("purge", self.purged, expected.purged),
        ];
        if let Some((name, seen, due)) = seqnos.into_iter().find(|(_, seen, due)| seen != due) {
            return mismatch(format!("{what} has the {name} seqno {seen}, not {due}"));
        }
        let mut keys = self.records.keys().chain(expected.records.keys());
        match keys.find(|key| self.records.get(key) != expected.records.get(key)) {
            Some(key) => {
                let [seen, due] = [self, expected].map(|picture| match picture.records.get(key) {
                    Some(record) => Shown(record).to_string(),
                    None => "nothing".to_owned(),
                });
                mismatch(format!("{what} has {seen} as record {key}, not {due}"))
            }
            None => Ok(()),
        }
    }

    /// Fails unless this is `before`, less some tombstones through `through` that it owns up to.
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
        let is_gone = |old: &mut Version| {
            old.op != Op::Put && old.seqno <= limit && !self.versions.contains(old)
        };
        match expected.versions.extract_if(.., is_gone).last() {
            Some(gone) if gone.seqno > purged => mismatch(format!(
                "{what} lacks {gone}, but has the purge seqno {purged}"
            )),
            _ => self.must_be(&expected, what),
        }
    }

    /// Fails unless this is the one of `allowed` that has its high seqno.
    pub(super) fn must_be_among(&self, allowed: &[Self], what: &str) -> Result<(), Finding> {
        let expected = self.counterpart(allowed, what)?;
        self.must_be(expected, format_args!("{what}, at {},", self.high))
    }

    /// The one of `allowed` that has this one's high seqno.
    pub(super) fn counterpart<'a>(
        &self,
        allowed: &'a [Self],
        what: &str,
    ) -> Result<&'a Self, Finding> {
        match allowed.iter().find(|allowed| allowed.high == self.high) {
            Some(expected) => Ok(expected),
            None => {
                let highs = Vec::from_iter(allowed.iter().map(|allowed| allowed.high.0));
                let high = self.high;
                mismatch(format!("{what} ends at {high}, which is none of {highs:?}"))
            }
        }
    }
}

impl View for Picture {
    fn high_seqno(&self) -> Seqno {
        self.high
    }

    fn purge_seqno(&self) -> Seqno {
        self.purged
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        for version in self.above(after) {
            if chunk.is_full() {
                return Ok(Scanned::Part);
            }
            chunk.push(version.change());
        }
        Ok(Scanned::All)
    }
}

pub(super) fn mismatch<T>(seen: impl Into<String>) -> Result<T, Finding> {
    Err(Finding::Mismatch(seen.into()))
}

/// One call of [`View::scan`], checked as an engine checks it.
pub(super) fn scan_once(
    view: &mut dyn View,
    after: Seqno,
    chunk_bytes: usize,
) -> Result<(Vec<Version>, Scanned), Finding> {
    let mut chunk = Chunk::new(after, view.high_seqno(), chunk_bytes, &[]);
    let scanned = view.scan(after, &mut chunk)?;
    let (bytes, _) = chunk.finish(scanned)?;
    let versions = record::RecordReader(&bytes).map(|entry| Version::of(entry.change));
    Ok((versions.collect(), scanned))
}

/// All that `view` has above `after`.
pub(super) fn scan(
    view: &mut dyn View,
    after: Seqno,
    chunk_bytes: usize,
) -> Result<Vec<Version>, Finding> {
    let mut versions = Vec::<Version>::new();
    loop {
        let after = versions.last().map_or(after, |last| last.seqno);
        let (more, scanned) = scan_once(view, after, chunk_bytes)?;
        versions.extend(more);
        if scanned == Scanned::All {
            return Ok(versions);
        }
    }
}

pub(super) fn same_versions(
    seen: &[Version],
    expected: &[Version],
    what: impl fmt::Display,
) -> Result<(), Finding> {
    let alike = seen
        .iter()
        .zip(expected)
        .take_while(|(a, b)| a == b)
        .count();
    mismatch(match (seen.get(alike), expected.get(alike)) {
        (None, None) => return Ok(()),
        (Some(seen), Some(due)) if seen.seqno == due.seqno => {
            format!("{what} has {seen}, in place of {due}")
        }
        (Some(seen), Some(due)) if seen.seqno > due.seqno => format!("{what} lacks {due}"),
        (None, Some(due)) => format!("{what} lacks {due}"),
        (Some(seen), _) => format!("{what} has {seen}, and should not"),
    })
}
