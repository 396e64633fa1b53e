//! A damaged history is named, costs no row, and can be replaced.

use seqfeed::{Request, Seqno};

use super::bad_input::{refusal, used_file};
use super::history::*;
use crate::support::adapter::{AttachError, Damage, FileError};
use crate::support::*;

fn damage_found(db: &Shared) -> Damage {
    match refusal(db, options(1)) {
        AttachError::File(FileError::Damaged(damage)) => damage,
        other => panic!("unexpected {other:?}"),
    }
}

/// Has `check` look at each change of one byte, and each cut, of the last row of a kind.
fn with_each_damage(db: &Shared, kind: u8, check: impl Fn()) {
    let history = plain_rows(db, HISTORY);
    let (key, sound) = rows_of_kind(&history, kind).next_back().unwrap();
    for at in 0..sound.len() {
        let mut flipped = sound.clone();
        flipped[at] ^= 0x81;
        for row in [&flipped, &sound[..at]] {
            set_history_row(db, key, row);
            check();
        }
    }
    set_history_row(db, key, sound);
}

#[test]
fn an_attach_finds_every_changed_byte_and_every_cut_of_the_rows_that_it_needs() {
    let place = Place::default();
    let db = used_file(&place);
    let kinds = [
        (HEADER, Damage::Catalog),
        (TABLE, Damage::Catalog),
        (STATE, Damage::State(0)),
        (SUMMARY, Damage::Seqnos(0)),
        (MANIFEST, Damage::Index),
        (JOURNAL, Damage::Journal),
    ];
    for (kind, expected) in kinds {
        with_each_damage(&db, kind, || assert_eq!(damage_found(&db), expected));
    }
    // The format has no checksum, and any number but zero names one.
    for row in [&[0; 4][..], &[2, 0, 0], &[]] {
        set_format(&db, row);
        assert_eq!(damage_found(&db), Damage::Catalog);
    }
    set_format(&db, &2_u32.to_le_bytes());
    assert_eq!(
        read_all(&Attached::attach(db, options(1)).unwrap()).len(),
        12
    );
}

#[test]
fn a_lookup_finds_every_changed_byte_and_every_cut_of_the_rows_that_it_needs() {
    let place = Place::default();
    let db = used_file(&place);
    let feed = Attached::attach(db.clone(), options(1).verify(true)).unwrap();
    let look_up = || feed.metadata(&read_point(&feed), 0, &key(21));
    for (kind, expected) in [(INDEX_BLOCK, Damage::Index), (SEGMENT, Damage::Segment(0))] {
        with_each_damage(&db, kind, || {
            let found = look_up();
            assert!(
                matches!(&found, Err(FileError::Damaged(damage)) if *damage == expected),
                "{found:?}"
            );
        });
    }
    assert!(look_up().unwrap().is_some());
}

#[test]
fn an_attach_that_verifies_finds_a_damaged_index() {
    for kind in [DIRECTORY, INDEX_BLOCK] {
        let place = Place::default();
        let db = used_file(&place);
        let (history, rows) = (plain_rows(&db, HISTORY), plain_rows(&db, USERS));
        set_history_row(
            &db,
            rows_of_kind(&history, kind).next().unwrap().0,
            b"damaged",
        );
        let error =
            with_causes(&Attached::attach(db.clone(), options(1).verify(true)).unwrap_err());
        assert!(error.contains(&Damage::Index.to_string()), "{error}");
        assert_eq!(plain_rows(&db, USERS), rows);
    }
}

#[test]
fn a_lost_table_or_journal_row_is_found() {
    let place = Place::default();
    let db = used_file(&place);
    let history = plain_rows(&db, HISTORY);
    plain_remove(
        &db,
        HISTORY,
        rows_of_kind(&history, JOURNAL).nth_back(1).unwrap().0,
    );
    assert_eq!(damage_found(&db), Damage::Journal);
    plain_delete(&db, HISTORY);
    assert_eq!(
        damage_found(&db),
        Damage::Table("seqfeed.history".to_owned())
    );
}

#[test]
fn a_damaged_segment_fails_the_stream_and_a_new_history_repairs_it() {
    for kind in [SEGMENT, DEAD_LIST] {
        let place = Place::default();
        let db = used_file(&place);
        let feed = Attached::attach(db.clone(), options(1).verify(true)).unwrap();
        let (_, positions) = read(&feed, Request::from_start());
        let history = plain_rows(&db, HISTORY);
        set_history_row(
            &db,
            rows_of_kind(&history, kind).next().unwrap().0,
            b"damaged",
        );
        let mut subscription = feed.engine().subscribe(Request::from_start()).unwrap();
        let error = with_causes(&subscription.recv_timeout(DEADLINE).unwrap_err());
        assert!(error.contains("a segment of partition 0"), "{error}");
        drop(feed);

        plain_delete(&db, HISTORY);
        plain_delete(&db, table("seqfeed.meta"));
        let feed = Attached::attach(db.clone(), options(1)).unwrap();
        assert_eq!(rollback_bound(&feed, positions), Seqno::ZERO);
        assert_eq!(applied(&read_all(&feed), 0), plain_rows(&db, USERS));
    }
}
