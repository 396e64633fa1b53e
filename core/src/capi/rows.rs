//! The collector that `map` passes to the callbacks that read, for C to push rows to. It shows each
//! row to the feed's visitor without copying it. It remembers an error and a stop, so that a
//! callback that ignores a status cannot hide the one or overrun the other.

use super::args::{required, seqfeed_bytes};
use super::status::{CallError, Result, catch_panic, ffi_guard, seqfeed_status, seqfeed_status::*};
use crate::stores::map::RowVisitor;

/// Takes the rows during one call of `get`, `scan` or `last`.
pub struct seqfeed_rows<'a> {
    start: &'a [u8],
    end: Option<&'a [u8]>,
    visit: &'a mut RowVisitor<'a>,
    is_done: bool,
    first_error: Option<CallError>,
}

impl<'a> seqfeed_rows<'a> {
    pub(super) fn new(
        (start, end): (&'a [u8], Option<&'a [u8]>),
        visit: &'a mut RowVisitor<'a>,
    ) -> Self {
        Self {
            start,
            end,
            visit,
            is_done: false,
            first_error: None,
        }
    }

    fn push(&mut self, key: &[u8], value: &[u8]) -> Result<seqfeed_status> {
        if key < self.start {
            return Err(CallError::invalid(
                "the map pushed a key below the one that was asked for",
            ));
        }
        self.is_done = self.is_done
            || self.end.is_some_and(|end| key >= end)
            || (self.visit)(key, value).is_break();
        Ok(match self.is_done {
            true => SEQFEED_DONE,
            false => SEQFEED_OK,
        })
    }

    pub(super) fn finish(self) -> Result<()> {
        self.first_error.map_or(Ok(()), Err)
    }
}

/// Shows the feed one row, which need only be valid during the call. Returns `SEQFEED_DONE` if the
/// row is past the end of the range, or the feed wants no more. The callback should return any
/// status but `SEQFEED_OK` at once. An error also fails the read.
///
/// Only inside `get`, `scan` or `last`. It may call the map again on this thread, so hold no lock
/// that a callback needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_rows_push(
    rows: Option<&mut seqfeed_rows<'_>>,
    key: seqfeed_bytes,
    value: seqfeed_bytes,
) -> seqfeed_status {
    ffi_guard(|| {
        let rows = required(rows, "rows")?;
        if let Some(error) = &rows.first_error {
            return Err(error.clone());
        }
        // The visitor's panic is caught here, since it cannot unwind through the callback.
        let pushed = catch_panic(|| {
            // SAFETY: rule 1.
            let key = unsafe { key.as_slice("key", usize::MAX) }?;
            // SAFETY: rule 1.
            rows.push(key, unsafe { value.as_slice("value", usize::MAX) }?)
        });
        pushed.map_err(|error| rows.first_error.insert(error).clone())
    })
}
