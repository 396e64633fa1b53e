//! Entries: everything that takes a seqno. These are changes to keys, the steps of synchronous
//! writes, and collection events. The log, backfill and replication carry entries of every kind,
//! but a store's keys and a subscriber's changes come only from those that change a key.

use super::{Change, Edit, Metadata, Op, Part, Seqno};

/// The lowest id of a named collection. Zero is the default one, and DCP reserves 1 to 7.
pub(crate) const FIRST_COLLECTION: u32 = 8;

/// What a synchronous write waits for, from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DurabilityLevel {
    /// A majority of the copies has the write in memory.
    Majority = 1,
    /// A majority has the write in memory, and the active copy has persisted it.
    MajorityAndPersistOnActive = 2,
    /// A majority of the copies has persisted the write.
    PersistOnMajority = 3,
}

impl DurabilityLevel {
    pub(crate) fn from_code(code: u64) -> Option<Self> {
        match code {
            1 => Some(Self::Majority),
            2 => Some(Self::MajorityAndPersistOnActive),
            3 => Some(Self::PersistOnMajority),
            _ => None,
        }
    }
}

/// A collection was created or dropped. An id is never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CollectionChange<'a> {
    /// Keys of this collection may follow.
    #[non_exhaustive]
    Created {
        /// The id that the collection's changes have as [`Metadata::collection`].
        id: u32,
        /// The collection's name.
        name: &'a str,
    },
    /// All the collection's keys are gone, and none of them gets a tombstone.
    Dropped {
        /// The collection.
        id: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EntryKind {
    /// An ordinary change to a key.
    Plain,
    /// A change that completes the prepare at this seqno.
    Commit(Seqno, Part),
    /// A proposed synchronous write, which stays invisible until it is committed.
    Prepare(DurabilityLevel, Part),
    /// Withdraws the prepare at this seqno.
    Abort(Seqno, Part),
    /// A collection was created. The key is its name, and the number is the manifest's new uid.
    Created(u64),
    /// A collection was dropped. The number is the manifest's new uid.
    Dropped(u64),
    /// Only takes up its seqno, so that a replica's snapshot can end there.
    Advance,
    /// What the change that follows at the same seqno replaced. Only a backfill makes these.
    OldValue,
}

impl EntryKind {
    /// Whether the entry changes a key, so that stores keep it and subscribers see it.
    #[inline]
    pub(crate) fn is_change(self) -> bool {
        matches!(self, Self::Plain | Self::Commit(..))
    }

    pub(crate) fn is_synchronous(self) -> bool {
        matches!(self, Self::Commit(..) | Self::Prepare(..) | Self::Abort(..))
    }

    /// Whatever is no step of a synchronous write stands alone.
    pub(crate) fn part(self) -> Part {
        match self {
            Self::Commit(_, part) | Self::Prepare(_, part) | Self::Abort(_, part) => part,
            _ => Part::Only,
        }
    }

    /// Returns the tag and the number that stand for this kind in the log and in engine records.
    /// The high four bits of the tag are the part.
    pub(crate) fn to_code(self) -> (u8, u64) {
        let (tag, number) = match self {
            Self::Plain => (0, 0),
            Self::Commit(prepared, _) => (1, prepared.0),
            Self::Prepare(level, _) => (2, level as u64),
            Self::Abort(prepared, _) => (3, prepared.0),
            Self::Created(uid) => (4, uid),
            Self::Dropped(uid) => (5, uid),
            Self::Advance => (6, 0),
            Self::OldValue => (7, 0),
        };
        (tag | (self.part() as u8) << 4, number)
    }

    pub(crate) fn from_code(tag: u8, number: u64) -> Option<Self> {
        let part = Part::from_code((tag >> 4).into())?;
        let kind = match tag & 0xf {
            0 => Self::Plain,
            1 => Self::Commit(Seqno(number), part),
            2 => Self::Prepare(DurabilityLevel::from_code(number)?, part),
            3 => Self::Abort(Seqno(number), part),
            4 => Self::Created(number),
            5 => Self::Dropped(number),
            6 => Self::Advance,
            7 => Self::OldValue,
            _ => return None,
        };
        (kind.part() == part).then_some(kind)
    }
}

/// One seqno's worth of a partition's history. `kind` says how to interpret `change`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry<'a> {
    pub(crate) change: Change<'a>,
    pub(crate) kind: EntryKind,
    /// Whether the partition is consistent after this entry. A snapshot from the store never says.
    pub(crate) ends_transaction: bool,
}

impl<'a> Entry<'a> {
    #[inline]
    pub(crate) fn new(change: Change<'a>, kind: EntryKind) -> Self {
        Self {
            change,
            kind,
            ends_transaction: false,
        }
    }

    pub(crate) fn without_value(
        kind: EntryKind,
        seqno: Seqno,
        collection: u32,
        key: &'a [u8],
    ) -> Self {
        let metadata = Metadata {
            collection,
            ..Metadata::default()
        };
        Self::new(Edit::put(key, &[]).with_metadata(metadata).at(seqno), kind)
    }

    #[inline]
    pub(crate) fn seqno(&self) -> Seqno {
        self.change.seqno
    }

    #[inline]
    pub(crate) fn collection(&self) -> u32 {
        self.change.edit.metadata.collection
    }

    #[inline]
    pub(crate) fn key(&self) -> &'a [u8] {
        self.change.edit.key
    }

    pub(crate) fn collection_change(&self) -> Option<CollectionChange<'a>> {
        let id = self.collection();
        match self.kind {
            EntryKind::Created(_) => {
                let name = str::from_utf8(self.key()).unwrap_or_default();
                Some(CollectionChange::Created { id, name })
            }
            EntryKind::Dropped(_) => Some(CollectionChange::Dropped { id }),
            _ => None,
        }
    }
}

/// An [`Entry`] that owns its key and value.
pub(crate) struct OwnedEntry {
    seqno: Seqno,
    kind: EntryKind,
    op: Op,
    metadata: Metadata,
    key: Box<[u8]>,
    value: Box<[u8]>,
}

impl OwnedEntry {
    pub(crate) fn new(entry: &Entry<'_>) -> Self {
        let edit = entry.change.edit;
        Self {
            seqno: entry.seqno(),
            kind: entry.kind,
            op: edit.op,
            metadata: edit.metadata,
            key: edit.key.into(),
            value: edit.value.into(),
        }
    }

    pub(crate) fn seqno(&self) -> Seqno {
        self.seqno
    }

    pub(crate) fn kind(&self) -> EntryKind {
        self.kind
    }

    pub(crate) fn bytes(&self) -> usize {
        self.key.len() + self.value.len()
    }

    pub(crate) fn entry(&self) -> Entry<'_> {
        let edit = Edit::new(self.op, &self.key, &self.value).with_metadata(self.metadata);
        Entry::new(edit.at(self.seqno), self.kind)
    }

    /// Whether this prepare belongs to the same transaction as `earlier`, the open one before it.
    pub(crate) fn continues(&self, earlier: &Self) -> bool {
        !earlier.kind.part().is_last() && !self.kind.part().is_first()
    }

    /// Returns the commit of this prepare.
    pub(crate) fn commit_at(&self, seqno: Seqno) -> Entry<'_> {
        Entry::new(
            self.entry().change.edit.at(seqno),
            EntryKind::Commit(self.seqno, self.kind.part()),
        )
    }

    /// Returns the abort of this prepare.
    pub(crate) fn abort_at(&self, seqno: Seqno) -> Entry<'_> {
        let kind = EntryKind::Abort(self.seqno, self.kind.part());
        Entry::without_value(kind, seqno, self.metadata.collection, &self.key)
    }
}

impl std::fmt::Debug for OwnedEntry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.entry().fmt(f)
    }
}
