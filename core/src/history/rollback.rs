//! The rule that decides whether a reader can resume, or must first roll back.
//!
//! Each stream is checked as it starts, for subscribers and replicas alike. A reader may keep only
//! what its branch shares with the partition's history, and must have missed no tombstone.

use super::FailoverLog;
use crate::change::Seqno;

/// What a reader holds, by its own account: a seqno on the branch `uuid`, and its last snapshot.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReaderState {
    pub(crate) uuid: u64,
    pub(crate) seqno: Seqno,
    pub(crate) snapshot_start: Seqno,
    pub(crate) snapshot_end: Seqno,
    /// Whether a non-zero uuid is checked even at seqno zero.
    pub(crate) strict: bool,
    /// The reader needs no tombstone at or below this seqno, even above its own.
    pub(crate) purge_waived_through: Seqno,
}

impl ReaderState {
    /// Whether a purge through `purged` may have removed a tombstone that the reader needs.
    pub(crate) fn misses_tombstones(&self, purged: Seqno) -> bool {
        self.seqno != Seqno::ZERO && purged > self.seqno.max(self.purge_waived_through)
    }
}

/// What the partition holds: its failover log, its high seqno and its purge seqno.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HistoryBounds<'a> {
    pub(crate) failover: &'a FailoverLog,
    pub(crate) high: Seqno,
    pub(crate) purged: Seqno,
}

/// Returns the highest seqno that the reader may keep, or `None` if it need not roll back.
pub(crate) fn rollback_bound(reader: &ReaderState, source: HistoryBounds<'_>) -> Option<Seqno> {
    if reader.seqno == Seqno::ZERO && !(reader.strict && reader.uuid != 0) {
        return None;
    }
    if reader.misses_tombstones(source.purged) {
        return Some(Seqno::ZERO);
    }
    let Some(shared) = source.failover.shared_through(reader.uuid, source.high) else {
        return Some(Seqno::ZERO);
    };
    // A reader at either end of a snapshot holds none of it or all of it.
    let (start, end) = if [reader.snapshot_start, reader.snapshot_end].contains(&reader.seqno) {
        (reader.seqno, reader.seqno)
    } else {
        (reader.snapshot_start, reader.snapshot_end)
    };
    (end > shared).then_some(start.min(shared))
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: u64 = 0xa;
    const B: u64 = 0xb;
    const C: u64 = 0xc;
    const X: u64 = 0xf;
    const OK: Option<Seqno> = None;

    const fn back_to(seqno: u64) -> Option<Seqno> {
        Some(Seqno(seqno))
    }

    /// Each row is checked against the log C@200, B@100, A@0, with a high seqno of 300.
    macro_rules! rows {
        ($($name:ident: $uuid:expr, $seqno:expr, [$start:expr, $end:expr], purged $purged:expr
            $(, $field:ident = $value:expr)* => $answer:expr;)*) => {$(
            #[test]
            fn $name() {
                let failover = FailoverLog::default()
                    .branch(Seqno(0), || A)
                    .branch(Seqno(100), || B)
                    .branch(Seqno(200), || C);
                let reader = ReaderState {
                    uuid: $uuid,
                    seqno: Seqno($seqno),
                    snapshot_start: Seqno($start),
                    snapshot_end: Seqno($end),
                    $($field: $value,)*
                    ..ReaderState::default()
                };
                let source = HistoryBounds { failover: &failover, high: Seqno(300), purged: Seqno($purged) };
                assert_eq!(rollback_bound(&reader, source), $answer);
            }
        )*};
    }

    rows! {
        zero_ignores_a_purge: 0, 0, [0, 0], purged 50 => OK;
        zero_ignores_the_uuid: X, 0, [0, 0], purged 0 => OK;
        strict_zero_with_an_unknown_uuid: X, 0, [0, 0], purged 0, strict = true => back_to(0);
        strict_zero_with_a_known_uuid: A, 0, [0, 0], purged 0, strict = true => OK;
        strict_zero_with_no_uuid: 0, 0, [0, 0], purged 0, strict = true => OK;
        unknown_uuid: X, 50, [50, 50], purged 0 => back_to(0);
        no_uuid: 0, 50, [50, 50], purged 0 => back_to(0);
        at_the_high_seqno: C, 300, [300, 300], purged 0 => OK;
        above_the_high_seqno: C, 350, [350, 350], purged 0 => back_to(300);
        inside_a_snapshot_that_passes_the_high_seqno: C, 290, [280, 320], purged 0 => back_to(280);
        at_the_start_of_that_snapshot: C, 280, [280, 320], purged 0 => OK;
        at_the_end_of_an_old_branch: A, 100, [90, 100], purged 0 => OK;
        inside_a_snapshot_that_passes_a_branch: A, 95, [90, 110], purged 0 => back_to(90);
        at_the_end_of_that_snapshot: A, 110, [90, 110], purged 0 => back_to(100);
        wholly_past_a_branch: B, 250, [240, 260], purged 0 => back_to(200);
        below_the_purge: C, 40, [40, 40], purged 50 => back_to(0);
        at_the_purge: C, 50, [40, 60], purged 50 => OK;
        below_a_purge_that_it_knew: C, 40, [40, 40], purged 50, purge_waived_through = Seqno(50) => OK;
        below_a_later_purge: C, 40, [40, 40], purged 51, purge_waived_through = Seqno(50) => back_to(0);
    }
}
