//! The rows are as `docs/fjall.md` gives them.

use seqfeed::Durability::Synced;

use crate::support::*;

#[test]
fn the_rows_are_as_documented() {
    let feed = fresh(options(1));
    put(&feed, &Rows::from([(b"k".to_vec(), b"v".to_vec())]), Synced);

    let [catalog, head, slot, entry] = rows_of_one_put();
    let meta = [
        (b"catalog".to_vec(), catalog),
        (b"format".to_vec(), vec![2, 0, 0, 0]),
    ];
    assert_eq!(plain_rows(feed.database(), "seqfeed.meta"), meta.into());
    let mut records = plain_rows(feed.database(), "seqfeed.records");
    assert!(records.remove(&b"s\0\0"[..]).is_some());
    let expected = [
        (b"c\0\0\0\0\0\0\0\0\0\x01".to_vec(), entry),
        (b"h\0\0".to_vec(), head),
        (b"i\0\0\0\0\0\0k".to_vec(), slot),
    ];
    assert_eq!(records, expected.into());
}
