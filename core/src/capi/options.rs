//! The C form of a feed's [`Options`]. `seqfeed_feed_attach` calls this module to check and convert
//! it.

use std::ffi::c_char;
use std::time::Duration;

use super::args::{SizePrefixed, array, read_struct, text};
use super::status::{CallError, Result};
use crate::Config;
use crate::stores::map::{Options, PartitionRule, Retention};

/// An attach flag: wait for the comparison of the tables with the history, which otherwise runs in
/// the background. It finds whatever was written around the feed.
pub const SEQFEED_VERIFY: u64 = 1;
/// An attach flag: the history that is kept also has the value that each change replaced.
pub const SEQFEED_KEEP_OLD_VALUES: u64 = 2;
/// An attach flag: the options may leave out the history, which deletes it, or its old values,
/// though the last attach kept them. Without this, such an attach fails with `SEQFEED_ERR_INVALID`.
pub const SEQFEED_DROP_HISTORY: u64 = 4;

/// What to feed, and how much history to keep. A field that is zero takes its default.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_options {
    pub size: usize,
    /// The tables to feed, which are created if need be. The first table ever attached is
    /// collection 0. A table stays fed until it is dropped, even if an attach leaves it out.
    pub tables: *const *const c_char,
    pub table_count: usize,
    pub flags: u64,
    /// Keeps every version of every key, for at least this many bytes of the latest changes. By
    /// default only each key's newest version is kept.
    pub keep_history_bytes: u64,
    /// The same for a length of time. Set at most one of the two.
    pub keep_history_ms: u64,
    /// How many tombstones to keep at least. The default is a million.
    pub keep_tombstones: u64,
    /// The longest value that the history keeps a copy of, which makes backfills faster and commits
    /// slower. The default is 16.
    pub inline_value_bytes: usize,
    /// The longest that a synced commit waits to share a sync with other writers. The default is
    /// 1,000.
    pub group_window_us: u32,
    /// Keys that share this many bytes at their start are in one partition. By default all of a key
    /// decides. The rule must be the same at every attach, and on every replica.
    pub partition_prefix_bytes: usize,
    /// The same for keys that share what comes before the byte that this points to. Set at most one
    /// of the two.
    pub partition_delimiter: *const c_char,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_options {}

impl seqfeed_options {
    /// # Safety
    ///
    /// Rule 1 must hold.
    pub(super) unsafe fn from_c(options: *const Self, config: Config) -> Result<Options> {
        // SAFETY: the caller upholds rule 1.
        let given = unsafe { read_struct(options, "options") }?;
        let mut options = given.with_history(Options::new(config))?;
        let count = given.table_count;
        // SAFETY: the caller upholds rule 1.
        for &table in unsafe { array(given.tables, count, "options.tables", usize::MAX) }? {
            // SAFETY: the caller upholds rule 1.
            options = options.table(unsafe { text(table, "table") }?);
        }
        // SAFETY: the caller upholds rule 1.
        let delimiter = unsafe { given.partition_delimiter.cast::<u8>().as_ref() };
        options = options.partition_by(partition_rule(given.partition_prefix_bytes, delimiter)?);
        if let us @ 1.. = given.group_window_us {
            options = options.group_window(Duration::from_micros(us.into()));
        }
        match given.flags & !(SEQFEED_VERIFY | SEQFEED_KEEP_OLD_VALUES | SEQFEED_DROP_HISTORY) {
            0 => Ok(options.verify(given.flags & SEQFEED_VERIFY != 0)),
            unknown => Err(CallError::invalid(format_args!(
                "this release has no attach flags {unknown:#x}"
            ))),
        }
    }

    fn with_history(&self, mut options: Options) -> Result<Options> {
        options = match (self.keep_history_bytes, self.keep_history_ms) {
            (0, 0) => options,
            (bytes, 0) => options.keep_history(Retention::Bytes(bytes)),
            (0, ms) => options.keep_history(Retention::Time(Duration::from_millis(ms))),
            _ => {
                return Err(CallError::invalid(
                    "set `keep_history_bytes` or `keep_history_ms`, and not both",
                ));
            }
        };
        if let count @ 1.. = self.keep_tombstones {
            options = options.keep_tombstones(count);
        }
        if let bytes @ 1.. = self.inline_value_bytes {
            options = options.inline_value_bytes(bytes);
        }
        options = options.drop_history(self.flags & SEQFEED_DROP_HISTORY != 0);
        Ok(options.keep_old_values(self.flags & SEQFEED_KEEP_OLD_VALUES != 0))
    }
}

fn partition_rule(prefix_bytes: usize, delimiter: Option<&u8>) -> Result<PartitionRule> {
    match (u16::try_from(prefix_bytes), delimiter) {
        (Ok(0), None) => Ok(PartitionRule::WholeKey),
        (Ok(0), Some(&byte)) => Ok(PartitionRule::Delimiter(byte)),
        (Ok(bytes), None) => Ok(PartitionRule::Prefix(bytes)),
        _ => Err(CallError::invalid(
            "set `partition_prefix_bytes` to at most 65,535, or `partition_delimiter`, and not both",
        )),
    }
}
