//! The reading side: finding a seqno in the log, and taking whole transactions from there.

use super::record::RecordReader;
use super::segment::{Extent, Pin};
use super::span::{Chain, PinAccount, Place, Records};
use crate::change::{PartitionId, Seqno};
use crate::sync::Arc;

/// Remembers where the last read ended. It pins nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    place: Option<Place>,
    reached_the_tail: bool,
}

pub(crate) struct ReadLimits<F> {
    /// The last seqno that the reader has. It must be where the cursor's last read ended.
    pub(crate) after: Seqno,
    /// Gives the last seqno that the reader may see.
    pub(crate) visible: F,
    /// Stop with the transaction that reaches this seqno.
    pub(crate) stop: Seqno,
    /// Go on to further segments until about this much is in hand.
    pub(crate) wanted_bytes: usize,
}

pub(crate) enum Read {
    /// One or more whole transactions, the seqno that ends them, and the cursor after them.
    Records(Records, Seqno, Cursor),
    /// No whole transaction is visible yet.
    Nothing,
    /// The next change is not in memory.
    Missing,
}

impl Cursor {
    /// Whether the last read took all that was visible when it began.
    pub(crate) fn reached_the_tail(self) -> bool {
        self.reached_the_tail
    }

    /// Lock-free.
    pub(crate) fn read(
        self,
        account: &Arc<PinAccount>,
        partition: PartitionId,
        limits: &ReadLimits<impl Fn() -> Seqno>,
    ) -> Read {
        // Read first: all at or below it is in the chain by now, unless it never will be.
        let visible_at_first = (limits.visible)();
        if visible_at_first <= limits.after {
            return Read::Nothing;
        }
        let remembered = |at: Place| Some((Chain::pin(account, at.segment)?, at.offset));
        let found = self.place.and_then(remembered);
        let Some((mut chain, mut start)) = found.or_else(|| seek(account, partition, limits.after))
        else {
            return Read::Missing;
        };

        let (mut visible, mut from, mut bytes, mut best) = (visible_at_first, start, 0, None);
        let exhausted = loop {
            let extent = chain.with_last(|pin| pin.extent());
            if let Some((end, last)) = extent.boundary.filter(|&(end, _)| end > from) {
                if last > visible {
                    visible = (limits.visible)();
                }
                let cut = match last <= visible.min(limits.stop) {
                    true => Some((end, last)),
                    false => chain.with_last(|pin| cut(pin, &extent, from, visible, limits.stop)),
                };
                if let Some((offset, seqno)) = cut {
                    let segment = chain.last_id();
                    best = Some((Place { segment, offset }, seqno));
                }
                let enough = bytes + end - from >= limits.wanted_bytes;
                if enough || last >= visible.min(limits.stop) {
                    break false;
                }
            }
            bytes += extent.len.saturating_sub(from);
            // A link that came after `extent` may have records before it that we have not seen.
            if extent.next.is_none() || !chain.grow() {
                break true;
            }
            if bytes == 0 {
                chain.keep_last();
                start = 0;
            }
            from = 0;
        };

        match best {
            Some((end, seqno)) => {
                // SAFETY: `end` is at or below a boundary that `extent` gave for its segment.
                let records = unsafe { chain.into_records(start, end) };
                let cursor = Self {
                    place: Some(end),
                    reached_the_tail: seqno >= visible_at_first,
                };
                Read::Records(records, seqno, cursor)
            }
            None if exhausted => Read::Missing,
            None => Read::Nothing,
        }
    }
}

/// Finds the first record above `after`, going back from the partition's newest segment.
fn seek(account: &Arc<PinAccount>, partition: PartitionId, after: Seqno) -> Option<(Chain, usize)> {
    let mut chain = Chain::pin(account, account.log.head(partition).tail()?)?;
    while chain.with_last(|pin| pin.base()) > after {
        chain = Chain::pin(account, chain.with_last(|pin| pin.previous())?)?;
    }
    let offset = chain.with_last(|pin| {
        let extent = pin.extent();
        let seen = records(pin, &extent, 0).take_while(|record| record.seqno <= after);
        seen.last().map_or(0, |record| record.end)
    });
    Some((chain, offset))
}

/// The end of the first transaction that reaches `stop`, or else of the last that is visible.
fn cut(
    pin: &Pin<'_>,
    extent: &Extent,
    from: usize,
    visible: Seqno,
    stop: Seqno,
) -> Option<(usize, Seqno)> {
    let mut cut = None;
    let visible = records(pin, extent, from).take_while(|record| record.seqno <= visible);
    for record in visible.filter(|record| record.ends_transaction) {
        cut = Some((record.end, record.seqno));
        if record.seqno >= stop {
            break;
        }
    }
    cut
}

struct Located {
    seqno: Seqno,
    end: usize,
    ends_transaction: bool,
}

/// `extent` must be that of `pin`.
fn records<'a>(
    pin: &'a Pin<'_>,
    extent: &Extent,
    from: usize,
) -> impl Iterator<Item = Located> + 'a {
    let len = extent.len;
    // SAFETY: rule 3: an extent is published, and the iterator borrows the pin.
    let mut reader = RecordReader(unsafe { pin.bytes(from..len) });
    std::iter::from_fn(move || {
        let record = reader.next()?;
        Some(Located {
            seqno: record.seqno(),
            end: len - reader.0.len(),
            ends_transaction: record.ends_transaction,
        })
    })
}
