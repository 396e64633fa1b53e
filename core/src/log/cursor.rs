//! Finds a seqno in the log, and takes whole transactions from there. Each stream has a [`Cursor`].
//! A read never skips a change. If the next one was evicted, or was published without its record
//! (a hole), the read returns `Missing` and the stream reads the store instead.

use super::prefetch;
use super::record::RecordReader;
use super::segment::{Extent, SegmentPin};
use super::span::{LogOffset, PinAccount, PinnedList, Records};
use crate::change::{PartitionId, Seqno};
use crate::sync::Arc;

/// Remembers where the last read ended. It pins nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    next: Option<LogOffset>,
    /// The address of `next`, which is only ever prefetched.
    next_address: usize,
    reached_the_tail: bool,
}

pub(crate) struct ReadLimits<F> {
    /// The last seqno that the reader has. It must be where the cursor's last read ended.
    pub(crate) after: Seqno,
    /// Returns the last seqno that the reader may see, which can rise during the read.
    pub(crate) visible: F,
    /// The read stops with the transaction that reaches this seqno.
    pub(crate) stop: Seqno,
    /// The read goes on to further segments until it has about this many bytes.
    pub(crate) wanted_bytes: usize,
}

pub(crate) enum LogRead {
    /// One or more whole transactions, the seqno that ends them, and the cursor after them.
    Records(Records, Seqno, Cursor),
    /// No whole transaction is visible yet.
    Nothing,
    /// The next change is not in memory.
    Missing,
}

impl Cursor {
    /// Returns whether the last read took everything that was visible when it began.
    pub(crate) fn reached_the_tail(self) -> bool {
        self.reached_the_tail
    }

    /// Reads the transactions that follow `limits.after`. It is lock-free.
    pub(crate) fn read(
        self,
        account: &Arc<PinAccount>,
        partition: PartitionId,
        limits: &ReadLimits<impl Fn() -> Seqno>,
    ) -> LogRead {
        // This is read first, so every record up to it is in the list of segments by now, or never will be.
        let visible_at_first = (limits.visible)();
        if visible_at_first <= limits.after {
            return LogRead::Nothing;
        }
        // The writer has these cache lines. They now travel together with those of the pin.
        prefetch::record_at(self.next_address);
        let remembered = |at: LogOffset| Some((PinnedList::pin(account, at.segment)?, at.offset));
        let found = self.next.and_then(remembered);
        let Some((mut pins, mut start)) = found.or_else(|| seek(account, partition, limits.after))
        else {
            return LogRead::Missing;
        };

        // `from` is the first unread offset in the last pinned segment, `bytes` counts the earlier
        // segments, and `best` is the last end of a transaction that the reader may take.
        let (mut visible, mut from, mut bytes, mut best) = (visible_at_first, start, 0, None);
        let exhausted = loop {
            let extent = pins.with_last(|pin| pin.extent());
            if let Some((end, last)) = extent.boundary.filter(|&(end, _)| end > from) {
                if last > visible {
                    visible = (limits.visible)();
                }
                let stop_at = match last <= visible.min(limits.stop) {
                    true => Some((end, last)),
                    false => {
                        pins.with_last(|pin| find_end(pin, &extent, from, visible, limits.stop))
                    }
                };
                if let Some((offset, seqno)) = stop_at {
                    let segment = pins.last_id();
                    best = Some((LogOffset { segment, offset }, seqno));
                }
                let enough = bytes + end - from >= limits.wanted_bytes;
                if enough || last >= visible.min(limits.stop) {
                    break false;
                }
            }
            bytes += extent.len.saturating_sub(from);
            // Only a link that `extent` saw is followed, or records added since then would be skipped.
            if extent.next.is_none() || !pins.grow() {
                break true;
            }
            // The segments so far had nothing unread, so the batch need not pin them.
            if bytes == 0 {
                pins.keep_last();
                start = 0;
            }
            from = 0;
        };

        match best {
            Some((end, seqno)) => {
                // SAFETY: `end` is at or below a boundary that `extent` returned for its segment.
                let records = unsafe { pins.into_records(start, end) };
                let last = records.pieces().last();
                let cursor = Self {
                    next: Some(end),
                    next_address: last.map_or(0, |piece| piece.as_ptr_range().end.addr()),
                    reached_the_tail: seqno >= visible_at_first,
                };
                LogRead::Records(records, seqno, cursor)
            }
            None if exhausted => LogRead::Missing,
            None => LogRead::Nothing,
        }
    }
}

/// Finds the first record above `after`, going back from the partition's newest segment.
fn seek(
    account: &Arc<PinAccount>,
    partition: PartitionId,
    after: Seqno,
) -> Option<(PinnedList, usize)> {
    let mut pins = PinnedList::pin(account, account.log.head(partition).tail()?)?;
    while pins.with_last(|pin| pin.base()) > after {
        pins = PinnedList::pin(account, pins.with_last(|pin| pin.previous())?)?;
    }
    let offset = pins.with_last(|pin| {
        let extent = pin.extent();
        let seen = records(pin, &extent, 0).take_while(|record| record.seqno <= after);
        seen.last().map_or(0, |record| record.end)
    });
    Some((pins, offset))
}

/// Returns the end of the first transaction that reaches `stop`, or else of the last visible one.
fn find_end(
    pin: &SegmentPin<'_>,
    extent: &Extent,
    from: usize,
    visible: Seqno,
    stop: Seqno,
) -> Option<(usize, Seqno)> {
    let mut end = None;
    let visible = records(pin, extent, from).take_while(|record| record.seqno <= visible);
    for record in visible.filter(|record| record.ends_transaction) {
        end = Some((record.end, record.seqno));
        if record.seqno >= stop {
            break;
        }
    }
    end
}

struct RecordEnd {
    seqno: Seqno,
    end: usize,
    ends_transaction: bool,
}

/// Iterates over the published records from offset `from`. `extent` must be that of `pin`.
fn records<'a>(
    pin: &'a SegmentPin<'_>,
    extent: &Extent,
    from: usize,
) -> impl Iterator<Item = RecordEnd> + 'a {
    let len = extent.len;
    // SAFETY: rule 3 in `segment`: an extent is published, and the iterator borrows the pin.
    let mut reader = RecordReader(unsafe { pin.bytes(from..len) });
    std::iter::from_fn(move || {
        let record = reader.next()?;
        Some(RecordEnd {
            seqno: record.seqno(),
            end: len - reader.0.len(),
            ends_transaction: record.ends_transaction,
        })
    })
}
