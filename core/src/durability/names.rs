//! What a copy saves about its named subscribers, so that a promotion can tell whether they may resume.
//!
//! The active copy raises a version for each change that no promotion may forget. A named reader gets
//! nothing until a majority has that version. So some copy that answers an election knows of it.

use crate::change::Seqno;
use crate::encoding::{DecodeError, Fields};

/// Orders the states of a partition's names. Acknowledgements do not raise it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NamesVersion {
    term: u64,
    count: u64,
}

impl NamesVersion {
    /// Returns the next version, for an active copy in `term`.
    pub(crate) fn next(self, term: u64) -> Self {
        Self {
            term: term.max(self.term),
            count: self.count.saturating_add(1),
        }
    }
}

/// The part of a copy's saved state that is about its named subscribers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NamesState {
    /// The copy's saved places are at least as new as this.
    pub(crate) held: NamesVersion,
    /// The copy knows that this version exists, whether or not it has its places.
    pub(crate) needed: NamesVersion,
    /// Readers may have been given changes through this seqno before the topology was set.
    pub(crate) given_through: Seqno,
    /// The branch of the last promotion that may have lost a name or a reader's changes, or zero.
    /// A name that has not started since must roll back, and so must one that this copy lacks.
    pub(crate) reset_at: u64,
}

impl NamesState {
    pub(crate) fn newest(&self) -> NamesVersion {
        self.held.max(self.needed)
    }

    /// Starts a version for a new topology or term of an active copy, whose high seqno is `high`.
    pub(crate) fn start_topology(&mut self, term: u64, high: Seqno) {
        self.held = self.newest().next(term);
        (self.needed, self.given_through) = (self.held, high);
    }

    /// Takes what a source's topology and history require of its replica.
    pub(crate) fn follow(&mut self, source: &Self) {
        self.needed = self.needed.max(source.needed);
        (self.given_through, self.reset_at) = (source.given_through, source.reset_at);
    }

    /// Records that the places are now of version `held`, and remembers any later one.
    pub(crate) fn hold(&mut self, held: NamesVersion) {
        if held < self.held {
            self.needed = self.newest();
        }
        self.held = held;
    }

    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        let versions = [self.held, self.needed].map(|version| [version.term, version.count]);
        let numbers = versions.into_iter().flatten();
        let numbers = numbers.chain([self.given_through.0, self.reset_at]);
        bytes.extend(numbers.flat_map(u64::to_be_bytes));
    }

    pub(crate) fn decode(fields: &mut Fields<'_>) -> Result<Self, DecodeError> {
        let mut version = || {
            let (term, count) = (fields.u64()?, fields.u64()?);
            Ok::<_, DecodeError>(NamesVersion { term, count })
        };
        Ok(Self {
            held: version()?,
            needed: version()?,
            given_through: Seqno(fields.u64()?),
            reset_at: fields.u64()?,
        })
    }
}
