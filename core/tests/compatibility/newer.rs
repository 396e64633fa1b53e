//! The next format is refused, with what to do about it, and is left as it was.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;
use std::sync::Arc;

use seqfeed::stores::{fjall as on_fjall, redb as on_redb};
use seqfeed::{DecodeError, Engine, OpenError, Position, Positions};

use crate::format_1::{FIXTURES, check_whole, elsewhere, own_store};
use crate::hosts::{OnFjall, OnRedb, config, saved_by};
use crate::support::causes::with_causes;
use crate::support::{Call, SpyStore};
use crate::today::FORMAT;

const NEXT: u8 = FORMAT + 1;

/// Returns the envelope of `saved`, which every format keeps, around fields that this release
/// cannot read.
fn in_the_next_format(saved: &[u8]) -> Vec<u8> {
    let body = [saved[0], NEXT, 0xff, 0xff, 0xff];
    [&body[..], &crc32fast::hash(&body).to_be_bytes()].concat()
}

fn assert_says_what_to_do(error: impl Error) {
    let message = with_causes(&error);
    let names_it = message.contains(&format!("format {NEXT}"));
    assert!(names_it && message.contains("upgrade seqfeed"), "{message}");
}

#[test]
fn a_newer_position_is_refused() {
    let saved = elsewhere().positions;
    let errors = [
        Position::from_bytes(&in_the_next_format(&saved["consistent"])).unwrap_err(),
        Positions::from_bytes(&in_the_next_format(&saved["set"])).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error, DecodeError::NewerFormat(NEXT));
        assert_says_what_to_do(error);
    }
}

/// Checks that an engine refuses a store in which partition `id` has a newer `value`, and returns
/// it.
fn refused_for(id: u16, value: &str) -> SpyStore {
    let mut saved = FIXTURES.read("engine.txt");
    let bytes = saved.get_mut(&format!("{id} {value}")).unwrap();
    *bytes = in_the_next_format(bytes);
    let store = own_store(&saved);

    let error = Engine::open(store.clone(), config()).unwrap_err();
    let OpenError::State {
        partition, cause, ..
    } = &error
    else {
        panic!("unexpected {error:?}");
    };
    assert_eq!((*partition, cause), (id, &DecodeError::NewerFormat(NEXT)));
    assert_says_what_to_do(error);
    assert_eq!(saved_by(&store.data), saved);
    store
}

/// Any one state stops the whole open, even the deletion that partition 7 has left to finish.
#[test]
fn a_newer_state_is_refused_before_any_other_call() {
    for id in 0..8 {
        let store = refused_for(id, "state");
        assert_eq!(Vec::from_iter(store.seen().calls.keys()), [&Call::Load]);
    }
}

#[test]
fn a_newer_record_is_refused() {
    refused_for(1, "record 0");
    refused_for(1, "record 8");
}

/// redb itself writes to a file as it opens and closes it. In between, no byte changes.
#[test]
fn a_newer_redb_file_is_refused_untouched() {
    let folder = FIXTURES.unpack("redb.sz");
    let set_format = |format: u8| {
        let db = OnRedb::database(&folder);
        let txn = db.begin_write().unwrap();
        let meta = redb::TableDefinition::<&str, &[u8]>::new("seqfeed.meta");
        let row = u32::from(format).to_le_bytes();
        (txn.open_table(meta).unwrap().insert("format", &row[..])).unwrap();
        txn.commit().unwrap();
    };
    set_format(NEXT);

    let db = Arc::new(OnRedb::database(&folder));
    let bytes = || fs::read(folder.path().join(OnRedb::FILE)).unwrap();
    let before = bytes();
    let error = on_redb::RedbFeed::attach(Arc::clone(&db), OnRedb::options(config())).unwrap_err();
    assert!(bytes() == before);
    let on_redb::AttachError::NewerFormat {
        found, supported, ..
    } = error
    else {
        panic!("unexpected {error:?}");
    };
    assert_eq!([found, supported], [NEXT, FORMAT].map(u32::from));
    assert_says_what_to_do(error);

    drop(db);
    set_format(FIXTURES.0);
    check_whole(OnRedb::open(folder, config()), &elsewhere());
}

/// fjall itself recovers and compacts its files. No keyspace and no row changes.
#[test]
fn a_newer_fjall_directory_is_refused_untouched() {
    let folder = FIXTURES.unpack("fjall.sz");
    let db = OnFjall::database(&folder);
    let set_format = |format: u8| {
        let meta = OnFjall::keyspace(&db, "seqfeed.meta");
        (meta.insert("format", u32::from(format).to_le_bytes())).unwrap();
    };
    set_format(NEXT);

    let everything = || {
        let names = db.list_keyspace_names().into_iter();
        let rows = names.map(|name| (name.to_string(), OnFjall::plain_rows(&db, &name)));
        BTreeMap::from_iter(rows)
    };
    let before = everything();
    let error = on_fjall::FjallFeed::attach(db.clone(), OnFjall::options(config())).unwrap_err();
    assert_eq!(everything(), before);
    let on_fjall::AttachError::NewerFormat {
        found, supported, ..
    } = error
    else {
        panic!("unexpected {error:?}");
    };
    assert_eq!([found, supported], [NEXT, FORMAT].map(u32::from));
    assert_says_what_to_do(error);

    set_format(FIXTURES.0);
    drop(db);
    check_whole(OnFjall::open(folder, config()), &elsewhere());
}
