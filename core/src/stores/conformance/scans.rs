//! The conformance cases for views and scans: order, tombstones, metadata, chunks and isolation.

use super::changes::{OwnedChange, belonging_in, churn, delete, filled, key, put};
use super::contents::{Contents, same_changes, scan, scan_once};
use super::fixture::{CaseResult, Fixture};
use super::harness::{Harness, PARTITIONS};
use crate::change::{Metadata, Op, Seqno};
use crate::store_api::Store;

pub(super) fn a_new_partition_is_empty<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    fixture.check("in a new store")
}

pub(super) fn changes_come_in_seqno_order<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    // These seqnos sort differently as text, and as little-endian bytes.
    let transactions: [&[u64]; 4] = [&[1], &[2, 3, 9], &[10, 255, 256, 257], &[65_536]];
    let mut numbers = 0..;
    for seqnos in transactions {
        let puts = (seqnos.iter().zip(&mut numbers)).map(|(&seqno, n)| put(&key(0, n), seqno));
        fixture.commit(0, &Vec::from_iter(puts))?;
        fixture.check("after a commit")?;
    }
    Ok(())
}

pub(super) fn a_key_comes_at_its_newest_seqno<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let [a, b, c] = [0, 1, 2].map(|number| key(0, number));
    let longer = belonging_in(0, &a);
    fixture.commit(0, &[put(&a, 1), put(&longer, 2), put(&b, 3)])?;
    fixture.commit(0, &[put(&a, 4)])?;
    fixture.check("after a key's second write")?;
    fixture.commit(0, &[put(&c, 5), put(&b, 6), put(&c, 7), put(&c, 8)])?;
    fixture.check("after three writes in one commit")
}

pub(super) fn deletions_and_expiries_come_as_tombstones<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let [a, b, c, d, e] = [0, 1, 2, 3, 4].map(|number| key(0, number));
    let expire = |key, seqno| OwnedChange {
        op: Op::Expire,
        ..delete(key, seqno)
    };
    let transactions = [
        vec![put(&a, 1), put(&b, 2), put(&c, 3)],
        vec![delete(&a, 4), expire(&b, 5)],
        // These delete a key that never had a value, and a key whose value no view could see.
        vec![delete(&d, 6), put(&e, 7), delete(&e, 8)],
        vec![put(&a, 9), delete(&b, 10)],
    ];
    for changes in transactions {
        fixture.commit(0, &changes)?;
        fixture.check("after a commit")?;
    }
    Ok(())
}

pub(super) fn metadata_comes_back<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    let [a, b, c] = [0, 1, 2].map(|number| key(0, number));
    let with_metadata = |change: OwnedChange| OwnedChange {
        metadata: Metadata {
            collection: 0,
            cas: u64::MAX - change.seqno.0,
            revision: (1 << 63) + change.seqno.0,
            flags: 0xf1f2_f3f4,
            expiry: 0xe1e2_e3e4,
            datatype: 0x85,
        },
        ..change
    };
    let tombstone = delete(&b, 2).with_value("a tombstone's attributes");
    fixture.commit(0, &[put(&a, 1), tombstone, put(&c, 3)].map(with_metadata))?;
    // The older version's metadata must not linger.
    fixture.commit(0, &[put(&c, 4)])?;
    fixture.check("after a commit")
}

pub(super) fn equal_keys_in_two_collections_are_unrelated<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let same = key(0, 0);
    let puts = [(1, 0), (2, 8), (3, 0x0100_0008)];
    let puts = puts.map(|(seqno, collection)| put(&same, seqno).in_collection(collection));
    fixture.commit(0, &puts)?;
    fixture.commit(0, &[delete(&same, 4).in_collection(8)])?;
    fixture.check("after a commit")
}

pub(super) fn a_scan_starts_anywhere_and_stops_when_full<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    for start in [1, 31, 61] {
        fixture.commit(0, &churn(0, 37, (start..start + 30).step_by(2)))?;
    }
    let (expected, mut view) = (&fixture.model[0], fixture.store.view(0)?);
    for chunk_bytes in [1, 200] {
        let seen = scan(&mut *view, Seqno::ZERO, chunk_bytes)?;
        let what = format_args!("a scan in chunks of {chunk_bytes} bytes");
        same_changes(&seen, &expected.changes, what)?;
    }
    // Scan one view out of order: from gaps, superseded seqnos, changes and the very end.
    let places = expected.high.0 + 1;
    for after in (0..places).map(|step| Seqno(step * 37 % places)) {
        let what = format!("a scan above {after}");
        let (first, _) = scan_once(&mut *view, after, 1)?;
        let wanted = expected.above(after);
        same_changes(&first, &wanted[..wanted.len().min(1)], &what)?;
        same_changes(&scan(&mut *view, after, 300)?, wanted, &what)?;
    }
    Ok(())
}

pub(super) fn a_long_scan_reaches_the_end<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    // This is more than a store is likely to read in one page, and few enough for one chunk.
    const KEYS: u32 = 5003;
    let puts = (1..=KEYS).map(|number| put(&key(0, number), number.into()));
    for changes in Vec::from_iter(puts).chunks(500) {
        fixture.commit(0, changes)?;
    }
    fixture.check("with thousands of keys")?;
    fixture
        .reopen()?
        .check("with thousands of keys, after a reopen")
}

pub(super) fn keys_may_be_as_short_and_as_long_as_declared<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let limits = fixture.store.limits();
    let longest = belonging_in(0, &filled(limits.key_bytes.saturating_sub(2)));
    let keys = [vec![], belonging_in(0, &[0xff, 0]), longest];
    for key in keys.iter().filter(|key| limits.allows_key(key)) {
        let high = fixture.model[0].high.0;
        for change in [
            put(key, high + 1),
            put(key, high + 2),
            delete(key, high + 3),
        ] {
            fixture.commit(0, &[change])?;
            fixture.check(&format!("with a key of {} bytes", key.len()))?;
        }
    }
    Ok(())
}

pub(super) fn values_may_be_empty_and_as_long_as_declared<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    let longest = fixture.store.limits().value_bytes;
    for (seqno, bytes) in (1..).zip([0, longest.min(1 << 16), longest]) {
        fixture.commit(0, &[put(&key(0, 0), seqno).with_value(filled(bytes))])?;
        fixture.check(&format!("with a value of {bytes} bytes"))?;
    }
    Ok(())
}

pub(super) fn seqnos_take_all_64_bits<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    for (number, seqno) in (0..).zip([1, 1 << 32, 1 << 63, u64::MAX - 1]) {
        fixture.commit(0, &[put(&key(0, number), seqno)])?;
    }
    fixture.check("after a commit")
}

pub(super) fn partitions_are_apart<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    // The partitions use the same seqnos, but each ends at a different one.
    for partition in [1, 0, PARTITIONS - 1, 2] {
        let seqnos = 1..=u64::from(partition) + 7;
        fixture.commit(partition, &churn(partition, 6, seqnos))?;
        fixture.check(&format!("after a commit to partition {partition}"))?;
    }
    Ok(())
}

pub(super) fn a_view_ignores_later_commits<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    let store = fixture.store.clone();
    let empty = (store.view(0)?, Contents::default(), "an empty view");
    fixture.commit(0, &churn(0, 11, 1..=20))?;
    let unread = (store.view(0)?, fixture.model[0].clone(), "an unread view");
    let mut begun = (store.view(0)?, fixture.model[0].clone(), "a half-read view");
    scan_once(&mut *begun.0, Seqno::ZERO, 100)?;

    fixture.commit(0, &churn(0, 13, 21..=60))?;
    store.sync()?;
    for (mut view, expected, what) in [empty, unread, begun] {
        let seen = Contents::read(&mut *view)?;
        seen.must_be(&expected, format_args!("after a later commit, {what}"))?;
    }
    Ok(())
}

/// A store may keep large values apart from its changes, and must read them from the same moment.
pub(super) fn a_view_keeps_its_large_values<H: Harness>(mut fixture: Fixture<'_, H>) -> CaseResult {
    let [a, b] = [0, 1].map(|number| key(0, number));
    let bytes = fixture.store.limits().value_bytes.min(64 << 10);
    let large = |key, seqno| put(key, seqno).with_value(vec![seqno as u8; bytes]);
    let (store, mut views) = (fixture.store.clone(), Vec::new());
    let transactions = [
        [large(&a, 1), large(&b, 2)],
        [large(&a, 3), delete(&b, 4)],
        [delete(&a, 5), large(&b, 6)],
    ];
    for changes in transactions {
        fixture.commit(0, &changes)?;
        views.push((store.view(0)?, fixture.model[0].clone()));
    }
    store.sync()?;
    views.into_iter().try_for_each(|(mut view, expected)| {
        let what = "after its large values were replaced and deleted, a view";
        Contents::read(&mut *view)?.must_be(&expected, what)
    })
}

pub(super) fn a_view_has_no_part_of_a_transaction<H: Harness>(
    mut fixture: Fixture<'_, H>,
) -> CaseResult {
    fixture
        .watch(|fixture, round| fixture.commit(0, &churn(0, 13, round * 10 + 1..=round * 10 + 10)))
}
