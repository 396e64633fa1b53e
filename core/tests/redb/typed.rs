//! Tables of other types than bytes, on one node.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use redb::{Key, MultimapTableDefinition, ReadableTable, ReadableTableMetadata};
use redb::{TableDefinition, TypeName, Value};
use seqfeed::stores::redb::{
    AttachError, Decoder, Options, RedbFeed, Retention, TableError, WriteError,
};
use seqfeed::{Config, DurabilityLevel, Edit, Op, PrepareError, Request, Role, Seqno};

use crate::adapters::bad_input::refusal;
use crate::disk::Disk;
use crate::support::*;

pub const NAMES: TableDefinition<u64, &str> = TableDefinition::new("names");
pub const ITEMS: TableDefinition<(&str, i32), Vec<bool>> = TableDefinition::new("items");

pub type Names = BTreeMap<u64, String>;

pub fn named(partitions: u16) -> Options {
    Options::new(Config::new().partitions(partitions)).table(NAMES)
}

pub fn names(ids: impl IntoIterator<Item = u64>, name: &str) -> Names {
    ids.into_iter().map(|id| (id, name.to_owned())).collect()
}

pub fn names_in(table: &impl ReadableTable<u64, &'static str>) -> Names {
    let rows = table.iter().unwrap().map(Result::unwrap);
    rows.map(|(id, name)| (id.value(), name.value().to_owned()))
        .collect()
}

/// What a subscriber holds after reading everything.
pub fn names_fed(feed: &RedbFeed) -> Names {
    let (decoder, mut held) = (feed.decoder(NAMES).unwrap(), Names::new());
    let request = Request::from_start().until_now();
    for batch in feed.engine().subscribe(request).unwrap().batches() {
        for change in decoder.changes(&batch.unwrap()) {
            match change.unwrap() {
                (id, Some(name)) => held.insert(id, name.to_owned()),
                (id, None) => held.remove(&id),
            };
        }
    }
    held
}

pub fn put_names(feed: &RedbFeed, names: &Names) {
    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table(NAMES).unwrap();
    for (id, name) in names {
        table.insert(id, name.as_str()).unwrap();
    }
    drop(table);
    txn.commit().unwrap();
}

fn seqno_count(feed: &RedbFeed) -> u64 {
    let partitions = 0..feed.engine().partition_count();
    (partitions.map(|id| feed.engine().partition(id).unwrap().high_seqno().0)).sum()
}

#[test]
fn each_write_returns_what_redbs_own_does_and_reaches_subscribers() {
    // The same code runs on a plain table and on a fed one.
    macro_rules! write {
        ($table:expr, $rng:expr) => {{
            let (id, other, name) = (
                $rng.u64(..600),
                $rng.u64(..600),
                "n".repeat($rng.usize(..40)),
            );
            let row = |id: u64, name: &str| format!("{id} {name}");
            let picks = |key: u64, name: &str| (key + name.len() as u64) % 9 == id % 9;
            match $rng.u8(..40) {
                0 => Vec::from_iter(
                    $table
                        .pop_first()
                        .unwrap()
                        .map(|(k, v)| row(k.value(), v.value())),
                ),
                1 => Vec::from_iter(
                    $table
                        .pop_last()
                        .unwrap()
                        .map(|(k, v)| row(k.value(), v.value())),
                ),
                2 => $table
                    .retain(|k, v| !picks(k, v))
                    .map(|()| Vec::new())
                    .unwrap(),
                3 => $table
                    .retain_in(id..=other, |k, v| !picks(k, v))
                    .map(|()| Vec::new())
                    .unwrap(),
                4 | 5 => {
                    let mut rows = $table.extract_if(id.., picks).unwrap();
                    let taken = (0..other % 8).map_while(|n| match n % 2 {
                        0 => rows.next(),
                        _ => rows.next_back(),
                    });
                    Vec::from_iter(
                        taken
                            .map(Result::unwrap)
                            .map(|(k, v)| row(k.value(), v.value())),
                    )
                }
                6..12 => {
                    Vec::from_iter($table.remove(&id).unwrap().map(|old| row(id, old.value())))
                }
                _ => Vec::from_iter(
                    $table
                        .insert(id, &*name)
                        .unwrap()
                        .map(|old| row(id, old.value())),
                ),
            }
        }};
    }
    let options = named(3).keep_history(Retention::Bytes(1 << 20));
    let (feed, plain) = (fresh(options.keep_old_values(true)), Disk::default().open());
    for round in 0..10 {
        let (txn, plain_txn) = (feed.begin_write().unwrap(), plain.begin_write().unwrap());
        let mut table = txn.open_table(NAMES).unwrap();
        let mut plain_table = plain_txn.open_table(NAMES).unwrap();
        let [mut rng, mut plain_rng] = [round; 2].map(fastrand::Rng::with_seed);
        for _ in 0..150 {
            assert_eq!(write!(table, rng), write!(plain_table, plain_rng));
        }
        let expected = names_in(&plain_table);
        assert_eq!(names_in(&table), expected);
        assert_eq!(table.len().unwrap(), expected.len() as u64);
        drop((table, plain_table));
        txn.commit().unwrap();
        plain_txn.commit().unwrap();
        assert_eq!(names_fed(&feed), expected);
    }
}

#[test]
fn a_removal_that_is_refused_leaves_its_row_and_those_after_it() {
    let feed = fresh(named(2));
    put_names(&feed, &names(0..20, "name"));
    let partition_of = |id: u64| feed.engine().partition_of(&id.to_le_bytes());
    let refused = (0..)
        .find(|&id| partition_of(id) != partition_of(0))
        .unwrap();
    let engine = feed.engine();
    engine
        .set_role(partition_of(refused), Role::Replica)
        .unwrap();
    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table(NAMES).unwrap();
    let errors = [
        table.retain(|_, _| false).err(),
        table.pop_first().err(),
        (table.extract_if(.., |_, _| true).unwrap().last()).and_then(Result::err),
    ];
    assert!((errors.iter()).all(|error| matches!(error, Some(WriteError::Unavailable(_)))));
    assert_eq!(names_in(&table), names(refused..20, "name"));
    drop(table);
    txn.commit().unwrap();
    assert_eq!(seqno_count(&feed), 20 + refused);
}

/// Little-endian keys sort otherwise than their bytes, and there are several steps of them.
#[test]
fn adoption_and_the_comparison_feed_just_the_rows_that_differ() {
    let (disk, long) = (Disk::default(), "too long for the history to keep");
    let mut expected = names(0..9000, long);
    plain_write(&disk.open(), |txn| {
        let mut table = txn.open_table(NAMES).unwrap();
        (0..9000).for_each(|id| drop(table.insert(id, long).unwrap()));
    });
    let feed = RedbFeed::attach(disk.open(), named(2)).unwrap();
    assert_eq!(seqno_count(&feed), 9000);
    feed.close().unwrap();

    plain_write(&disk.open(), |txn| {
        let mut table = txn.open_table(NAMES).unwrap();
        for id in [0, 255, 4096, 8999] {
            table.remove(id).unwrap();
            expected.remove(&id);
        }
        for id in [1, 256, 4097, 8998, 9000, u64::MAX] {
            table.insert(id, "around").unwrap();
            expected.insert(id, "around".to_owned());
        }
    });
    let feed = RedbFeed::attach(disk.open(), named(2).verify(true)).unwrap();
    assert_eq!(seqno_count(&feed), 9010);
    assert!(names_fed(&feed) == expected);

    feed.engine().delete_partition(0).unwrap();
    expected.retain(|id, _| feed.engine().partition_of(&id.to_le_bytes()) == 1);
    assert!(names_in(&read_point(&feed).open_table(NAMES).unwrap()) == expected);
}

/// A key of the host's. It ignores case, and sorts backwards, so the empty key is the last.
#[derive(Debug)]
pub struct Word;

impl Value for Word {
    type SelfType<'a> = &'a str;
    type AsBytes<'a> = &'a str;

    fn fixed_width() -> Option<usize> {
        None
    }

    fn from_bytes<'a>(data: &'a [u8]) -> &'a str
    where
        Self: 'a,
    {
        str::from_utf8(data).unwrap()
    }

    fn as_bytes<'a, 'b: 'a>(value: &'a &'b str) -> &'a str {
        value
    }

    fn type_name() -> TypeName {
        TypeName::new("Word")
    }
}

impl Key for Word {
    fn compare(left: &[u8], right: &[u8]) -> Ordering {
        let [left, right] = [left, right].map(|key| Self::from_bytes(key).to_ascii_lowercase());
        right.cmp(&left)
    }
}

pub const WORDS: TableDefinition<Word, ()> = TableDefinition::new("words");

#[test]
fn empty_keys_and_values_are_rows_like_any_other() {
    const ONLY: TableDefinition<(), u8> = TableDefinition::new("only");
    let disk = Disk::default();
    plain_write(&disk.open(), |txn| {
        txn.open_table(ONLY).unwrap().insert((), 1).unwrap();
        // The empty key is where the comparison's first step would end.
        let mut words = txn.open_table(WORDS).unwrap();
        (0..4096).for_each(|n| drop(words.insert(&*n.to_string(), ()).unwrap()));
        words.insert("", ()).unwrap();
    });
    let options = Options::new(Config::new().partitions(1));
    let options = options.table(WORDS).table(ONLY).verify(true);
    let feed = RedbFeed::attach(disk.open(), options.clone()).unwrap();
    let (seen, positions) = read(&feed, Request::from_start());
    let only = feed.collection("only").unwrap();
    assert_eq!(applied(&seen, only), [(vec![], vec![1])].into());
    assert_eq!(seen.len(), 4098);
    assert_eq!(applied(&seen, 0)[&Vec::new()], b"");

    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table(ONLY).unwrap();
    assert_eq!(table.remove(()).unwrap().unwrap().value(), 1);
    drop(table);
    txn.commit().unwrap();
    feed.close().unwrap();
    plain_write(&disk.open(), |txn| {
        txn.open_table(WORDS).unwrap().remove("").unwrap();
    });
    let feed = RedbFeed::attach(disk.open(), options).unwrap();
    let seen = read(&feed, positions.into()).0;
    let seen = seen
        .iter()
        .map(|seen| (seen.metadata.collection, seen.op, seen.key.len()));
    assert_eq!(
        Vec::from_iter(seen),
        [(only, Op::Delete, 0), (0, Op::Delete, 0)]
    );
}

#[test]
fn keys_that_compare_equal_are_one_key_to_subscribers() {
    let disk = Disk::default();
    let options = Options::new(Config::new()).table(WORDS).verify(true);
    let feed = RedbFeed::attach(disk.open(), options.clone()).unwrap();
    let txn = feed.begin_write().unwrap();
    let mut words = txn.open_table(WORDS).unwrap();
    for word in ["Ada", "ADA", "Alan", "Grace"] {
        words.insert(word, ()).unwrap();
    }
    assert!(words.remove("alan").unwrap().is_some());
    drop(words);
    txn.commit().unwrap();
    let keys = |feed: &RedbFeed| Vec::from_iter(applied(&read_all(feed), 0).into_keys());
    assert_eq!(keys(&feed), [&b"Ada"[..], b"Grace"]);

    feed.close().unwrap();
    plain_write(&disk.open(), |txn| {
        let mut words = txn.open_table(WORDS).unwrap();
        words.remove("Grace").unwrap();
        words.insert("grace", ()).unwrap();
    });
    let feed = RedbFeed::attach(disk.open(), options).unwrap();
    assert_eq!(keys(&feed), [&b"Ada"[..], b"grace"]);
}

#[test]
fn other_types_are_an_error_that_names_the_table() {
    let other = TableDefinition::<u64, u64>::new("names");
    let is_type =
        |error: &TableError| matches!(error, TableError::Type { table, .. } if table == "names");
    let db = share(Disk::default().open());
    let feed = RedbFeed::attach(db.clone(), options(1).table(NAMES)).unwrap();
    put_names(&feed, &names(0..3, "name"));
    assert!(is_type(&feed.create_table(other).unwrap_err()));
    assert!(is_type(&feed.create_table(table("names")).unwrap_err()));
    assert!(is_type(&feed.decoder(other).unwrap_err()));
    let opened = feed.begin_write().unwrap().open_table(other).map(drop);
    let inner = seqfeed::stores::map::Feed::begin_write(&feed).unwrap();
    for refused in [opened, inner.open_table("names").map(drop)] {
        assert!(
            matches!(refused, Err(WriteError::Table(cause)) if cause.downcast_ref().is_some_and(is_type))
        );
    }
    drop(inner);
    assert_eq!(names_fed(&feed), names(0..3, "name"));
    feed.close().unwrap();

    for options in [
        options(1).table(other),
        options(1).table(other).table(NAMES),
    ] {
        assert!(matches!(refusal(&db, options), AttachError::Table(error) if is_type(&error)));
    }
    let error = refusal(&db, options(1));
    assert!(
        matches!(&error, AttachError::Table(TableError::Undeclared { table, types, .. }) if table == "names" && types == "<u64, &str>"),
        "{error}"
    );
}

#[test]
fn a_dropped_table_needs_no_declaration_and_can_come_back_with_other_types() {
    let (disk, other) = (Disk::default(), TableDefinition::<&str, u8>::new("names"));
    let feed = RedbFeed::attach(disk.open(), options(2)).unwrap();
    feed.create_table(NAMES).unwrap();
    put_names(&feed, &names(0..300, "name"));
    feed.drop_table(NAMES).unwrap();
    assert!(!has_table(feed.database(), table("names")));

    let id = feed.create_table(other).unwrap();
    let txn = feed.begin_write().unwrap();
    txn.open_table(other).unwrap().insert("ada", 36).unwrap();
    let tags = MultimapTableDefinition::<&str, &str>::new("tags");
    (txn.open_multimap_table(tags).unwrap().insert("ada", "poet")).unwrap();
    txn.commit().unwrap();
    assert_eq!(
        applied(&read_all(&feed), id),
        [(b"ada".to_vec(), vec![36])].into()
    );
    feed.drop_table(other).unwrap();
    feed.close().unwrap();
    RedbFeed::attach(disk.open(), options(2)).unwrap();
}

#[test]
fn an_edit_of_other_bytes_is_refused_wherever_it_comes_in() {
    let feed = fresh(named(1));
    set_all_nodes(&feed, &["a"]);
    let (id, decoder) = (&7u64.to_le_bytes(), Decoder::new(NAMES, 0));
    for edit in [
        Edit::put(b"short", b""),
        Edit::put(id, b"\xff"),
        Edit::delete(b""),
    ] {
        let txn = feed.begin_write().unwrap();
        let applied = txn.open_table(NAMES).unwrap().apply(edit);
        txn.commit().unwrap();
        let prepared = feed.engine().prepare(0, edit, DurabilityLevel::Majority);
        for error in [
            with_causes(&applied.unwrap_err()),
            with_causes(&prepared.unwrap_err()),
            with_causes(&decoder.decode(&edit.at(Seqno(1))).unwrap_err()),
        ] {
            assert!(error.contains("which table \"names\" has"), "{error}");
        }
    }
    assert_eq!(seqno_count(&feed), 0);
    let (edit, level) = (Edit::put(id, b"prepared"), DurabilityLevel::Majority);
    let mut prepares = feed.engine().begin_prepares().unwrap();
    let write = prepares.add(0, edit, level).unwrap();
    let refused = prepares.add(0, Edit::put(b"short", b""), level);
    assert!(matches!(refused, Err(PrepareError::Refused(_))));
    prepares.commit().unwrap();
    committed(write);
    feed.sync().unwrap();
    assert_eq!(names_fed(&feed), names([7], "prepared"));
    let elsewhere = Decoder::new(ITEMS, 8).decode(&edit.at(Seqno(1)));
    assert_eq!(elsewhere, Ok(None));
}

#[test]
fn a_create_that_is_refused_leaves_no_types_behind() {
    let (feed, long) = (fresh(named(1)), "n".repeat(252));
    put_names(&feed, &names(0..3, "name"));
    plain_unfed(&feed, "plain");
    for name in ["seqfeed.history", "plain", &long] {
        (feed.create_table(TableDefinition::<u64, u64>::new(name))).unwrap_err();
    }
    feed.compact().unwrap();
    assert_eq!(names_fed(&feed), names(0..3, "name"));
    plain_unfed(&feed, &long);
    seqfeed::stores::map::Feed::create_table(&feed, "plain").unwrap();

    let reserved = named(1).table(TableDefinition::<u64, u64>::new("seqfeed.history"));
    let error = refusal(&share(Disk::default().open()), reserved);
    assert!(
        matches!(error, AttachError::Table(TableError::ReservedName(_))),
        "{error}"
    );

    fn plain_unfed(feed: &seqfeed::stores::map::Feed, name: &str) {
        let txn = feed.begin_write().unwrap();
        (txn.open_unfed_table(name).unwrap().insert(b"k", b"v")).unwrap();
        txn.commit().unwrap();
    }
}

#[test]
fn a_vector_with_a_type_of_the_hosts_cannot_claim_more_elements_than_it_has_bytes() {
    /// `before` is what precedes the vector's count.
    fn check<V: Value + 'static>(valid: V::SelfType<'_>, before: &[u8]) {
        let decoder = Decoder::new(TableDefinition::<(), V>::new("vectors"), 0);
        let decodes = |value: &[u8]| decoder.decode(&Edit::put(b"", value).at(Seqno(1))).is_ok();
        assert!(decodes(V::as_bytes(&valid).as_ref()));
        assert!(!decodes(&[before, &[0xff; 5]].concat()));
    }
    check::<Vec<Word>>(vec!["a", ""], b"");
    check::<Vec<(Word, u8)>>(vec![("a", 1)], b"");
    check::<Vec<Vec<Word>>>(vec![vec![], vec!["a"]], &[1, 5]);
    check::<Option<Vec<Word>>>(Some(vec!["a"]), &[1]);
    check::<[Vec<Word>; 1]>([vec!["a"]], &[9, 0, 0, 0]);
    check::<(u8, Vec<Word>)>((1, vec!["a"]), &[1]);
    check::<(Vec<String>, Word)>((vec!["a".into()], "b"), &[5]);
}
