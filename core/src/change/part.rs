//! Where a step of a synchronous write stands in its transaction.
//!
//! A synchronous transaction is a run of ordinary prepares, one for each key, which are written in
//! one commit and later committed or aborted in one commit. So every consistent point of every copy
//! has all of them open or none. The parts let any copy that becomes active find the run again.

/// A prepare's place in its transaction. Its commit or abort has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// The write has one key, as each does in stock DCP.
    Only = 0,
    First = 1,
    Middle = 2,
    Last = 3,
}

impl Part {
    /// Returns the part of the prepare at `index` among `count`.
    pub(crate) fn of(index: usize, count: usize) -> Self {
        match (index == 0, index + 1 == count) {
            (true, true) => Self::Only,
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
        }
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        [Self::Only, Self::First, Self::Middle, Self::Last]
            .into_iter()
            .find(|&part| part as u32 == code)
    }

    pub(crate) fn is_first(self) -> bool {
        matches!(self, Self::Only | Self::First)
    }

    pub(crate) fn is_last(self) -> bool {
        matches!(self, Self::Only | Self::Last)
    }
}
