//! A list in a response, such as a failover log. It borrows a slice when it is sent, and the
//! frame's bytes when it is received, so neither direction allocates.

use std::fmt;

use super::error::{Invalid, require};
use crate::encoding::Fields;

type ReadEntry<T> = fn(&mut Fields<'_, Invalid>) -> Result<T, Invalid>;

/// A borrowed list. To send one, make it [from](From) a slice.
#[derive(Clone, Copy)]
pub struct ResponseList<'a, T>(ListData<'a, T>);

#[derive(Clone, Copy)]
enum ListData<'a, T> {
    Slice(&'a [T]),
    Wire {
        bytes: &'a [u8],
        entry_bytes: usize,
        read: ReadEntry<T>,
    },
}

impl<'a, T: Copy> ResponseList<'a, T> {
    /// Wraps a received list. `read` must accept any `entry_bytes` bytes.
    pub(super) fn parse(
        bytes: &'a [u8],
        entry_bytes: usize,
        read: ReadEntry<T>,
    ) -> Result<Self, Invalid> {
        require(
            bytes.len().is_multiple_of(entry_bytes),
            "a list ends inside an entry",
        )?;
        Ok(Self(ListData::Wire {
            bytes,
            entry_bytes,
            read,
        }))
    }

    pub fn len(&self) -> usize {
        match self.0 {
            ListData::Slice(entries) => entries.len(),
            ListData::Wire {
                bytes, entry_bytes, ..
            } => bytes.len() / entry_bytes,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The entries, in their order on the wire.
    pub fn iter(&self) -> impl Iterator<Item = T> + use<'a, T> {
        let source = self.0;
        (0..).map_while(move |index| match source {
            ListData::Slice(entries) => entries.get(index).copied(),
            ListData::Wire {
                bytes,
                entry_bytes,
                read,
            } => Fields::read_all(bytes.chunks_exact(entry_bytes).nth(index)?, read).ok(),
        })
    }
}

impl<'a, T> From<&'a [T]> for ResponseList<'a, T> {
    fn from(entries: &'a [T]) -> Self {
        Self(ListData::Slice(entries))
    }
}

impl<T: Copy + PartialEq> PartialEq for ResponseList<'_, T> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<T: Copy + Eq> Eq for ResponseList<'_, T> {}

impl<T: Copy + fmt::Debug> fmt::Debug for ResponseList<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
