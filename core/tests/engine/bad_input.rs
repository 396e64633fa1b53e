//! Each bad input gets an error that names the cause, and nothing is lost.

use std::time::Duration;

use seqfeed::{
    AdminError, Config, ConfigError, DecodeError, Durability::Synced, Edit, Engine, MAX_KEY_BYTES,
    MAX_VALUE_BYTES, OpenError, Position, Positions, Request, Seqno, StageError, Store,
    SubscribeError, TooLarge, Update,
};

use crate::support::*;

#[test]
fn the_limits_themselves_are_allowed_and_one_byte_more_is_not() {
    let (host, mut background) = TestHost::stepped(Config::new());
    let (partition, bytes) = (host.partition(0), vec![7; MAX_VALUE_BYTES + 1]);
    assert_eq!((MAX_KEY_BYTES, MAX_VALUE_BYTES), (16 << 10, 20 << 20));
    let mut transaction = partition.begin().unwrap();
    let long_key = transaction
        .put(&bytes[..MAX_KEY_BYTES + 1], b"v")
        .unwrap_err();
    assert_eq!(
        long_key.to_string(),
        "the key has 16385 bytes; the limit is 16384"
    );
    assert_eq!(
        transaction.put(b"k", &bytes),
        Err(StageError::TooLarge(TooLarge::Value(bytes.len())))
    );

    let largest = Edit::put(&bytes[..MAX_KEY_BYTES], &bytes[..MAX_VALUE_BYTES]);
    assert_eq!(transaction.stage(largest), Ok(Seqno(1)));
    host.store.data.commit(0, &[largest.at(Seqno(1))], Synced);
    transaction.publish(Synced);
    let batch = next_batch(
        &mut host.subscribe(Request::from_start()),
        &mut background.stepper(),
    );
    assert!(batch.changes().eq([largest.at(Seqno(1))]));
}

#[test]
fn an_unknown_partition_is_named_wherever_it_is_given() {
    let (host, _background) = TestHost::stepped(tiny(2));
    let engine = &host.engine;
    let unknown = engine.partition(2).unwrap_err();
    assert_eq!(
        unknown.to_string(),
        "there is no partition 2: the engine has 2, numbered from 0"
    );
    let requests = [
        Request::from_start().partitions([0, 2]),
        Request::from_start().until(2, Seqno(1)),
        Position::start(2).into(),
    ];
    for request in requests {
        assert!(
            matches!(engine.subscribe(request), Err(SubscribeError::Unknown(u)) if u == unknown)
        );
    }
    let outcomes = [
        engine.create_partition(2).map(drop),
        engine.delete_partition(2),
        engine.reopen_partition(2),
        engine.purge(2, Seqno(1)).map(drop),
    ];
    for outcome in outcomes {
        assert!(matches!(outcome, Err(AdminError::Unknown(u)) if u == unknown));
    }
    assert_eq!(engine.stats().subscriptions, 0);
}

#[test]
fn a_setting_out_of_range_is_refused_before_the_store_is_touched() {
    let second = Duration::from_secs(1);
    let cases = [
        (Config::new().partitions(0), ConfigError::Partitions(0)),
        (
            Config::new().partitions(1025),
            ConfigError::Partitions(1025),
        ),
        (
            tiny(8).partitions(9),
            ConfigError::MemoryBudget {
                given: 16_384,
                least: 18_432,
            },
        ),
        (
            tiny(1).memory_budget_bytes(usize::MAX),
            ConfigError::MemoryBudget {
                given: usize::MAX,
                least: 2048,
            },
        ),
        (
            Config::new().backfill_threads(0),
            ConfigError::BackfillThreads(0),
        ),
        (
            Config::new().view_timeout(Duration::ZERO),
            ConfigError::ViewTimeout(Duration::ZERO),
        ),
        (
            Config::new().look_interval(second),
            ConfigError::LookInterval(second),
        ),
    ];
    for (config, expected) in cases {
        let store = SpyStore::default();
        assert!(
            matches!(Engine::open(store.clone(), config), Err(OpenError::Config(e)) if e == expected)
        );
        assert!(store.seen().calls.is_empty());
    }
}

#[test]
fn stored_state_that_cannot_be_read_is_left_untouched() {
    let mut newer = vec![b'E', 3];
    newer.extend(crc32fast::hash(&newer).to_be_bytes());
    let cases = [
        (newer, DecodeError::NewerFormat(3)),
        (
            b"rubbish".to_vec(),
            DecodeError::Damaged("the checksum does not match"),
        ),
        (
            Position::start(1).to_bytes(),
            DecodeError::Damaged("they hold another kind of value"),
        ),
    ];
    for (bytes, expected) in cases {
        let store = TestHost::stepped(tiny(2)).0.store.clone();
        store.save_state(&[(1, bytes)]).unwrap();
        let before = store.load_state().unwrap();
        let opened = Engine::open(store.clone(), tiny(2));
        assert!(
            matches!(opened, Err(OpenError::State { partition: 1, cause, .. }) if cause == expected)
        );
        assert_eq!(store.load_state().unwrap(), before);
    }
}

#[test]
fn a_newer_record_is_refused_before_a_deletion_is_finished() {
    let (host, _background) = TestHost::stepped(tiny(2));
    host.fill(0, 3, 1);
    host.store.inject(Call::Clear, Fault::Error);
    host.engine.delete_partition(0).unwrap_err();
    let mut newer = vec![b'G', 3];
    newer.extend(crc32fast::hash(&newer).to_be_bytes());
    let mut update = Update::new(1, &[]);
    update.records.push((0, Some(newer)));
    host.store.writer().unwrap().commit(&[update]).unwrap();
    host.store.sync().unwrap();

    let store = host.store.after_crash();
    let opened = Engine::open(store.clone(), tiny(2));
    let newer = DecodeError::NewerFormat(3);
    assert!(matches!(opened, Err(OpenError::State { partition: 1, cause, .. }) if cause == newer));
    assert_eq!((store.calls(Call::Clear), store.calls(Call::Save)), (0, 0));
}

#[test]
fn an_engine_may_not_leave_stored_partitions_out() {
    let store = TestHost::stepped(tiny(4)).0.store.clone();
    let error = Engine::open(store, tiny(3)).unwrap_err();
    assert!(matches!(
        error,
        OpenError::TooFewPartitions {
            stored: 4,
            configured: 3,
            ..
        }
    ));
}

#[test]
fn damaged_positions_are_refused() {
    let (host, _background) = TestHost::stepped(tiny(2));
    let mut bytes = host.subscribe(Request::from_now()).positions().to_bytes();
    assert!(matches!(
        Position::from_bytes(&bytes),
        Err(DecodeError::Damaged(_))
    ));
    bytes[20] ^= 1;
    for damaged in [&bytes[..], &[], b"0"] {
        assert!(matches!(
            Positions::from_bytes(damaged),
            Err(DecodeError::Damaged(_))
        ));
    }
}

#[test]
fn a_reserved_collection_is_refused() {
    let (host, _background) = TestHost::stepped(tiny(1));
    let partition = host.partition(0);
    let mut transaction = partition.begin().unwrap();
    let staged = [0, 1, 7, 8].map(|id| transaction.stage(in_collection(id, Edit::delete(b"k"))));
    let refused = |id| Err(StageError::ReservedCollection(id));
    assert_eq!(staged, [Ok(Seqno(1)), refused(1), refused(7), Ok(Seqno(2))]);
    transaction.abort();
}

#[test]
fn subscriptions_have_a_limit() {
    let (host, _background) = TestHost::stepped(tiny(1).max_subscriptions(1));
    let first = host.subscribe(Request::from_now());
    assert!(matches!(
        host.engine.subscribe(Request::from_now()),
        Err(SubscribeError::TooMany(1))
    ));
    drop(first);
    assert!(host.engine.subscribe(Request::from_now()).is_ok());
}
