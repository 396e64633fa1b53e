//! Tests of properties that callers rely on, and that no signature shows.

use std::error::Error;

use seqfeed::stores::memory::MemoryStore;
use seqfeed::*;

/// A private field could take any of these traits away unnoticed.
const _: () = {
    const fn is_send<T: Send>() {}
    const fn is_send_and_sync<T: Send + Sync + Unpin + 'static>() {}
    const fn is_boxable<T: Error + Send + Sync + 'static>() {}

    is_send::<(Subscription, Transaction<'_>, SyncWrite, Background)>();
    is_send_and_sync::<(
        Engine,
        Config,
        Partition,
        SyncPoint,
        PartitionInfo,
        Topology,
    )>();
    is_send_and_sync::<(Request, Event, Batch, Position, Positions)>();
    is_boxable::<AdminError>();
    is_boxable::<CollectionError>();
    is_boxable::<OpenError>();
    is_boxable::<PrepareError>();
    is_boxable::<RecvTimeoutError>();
    is_boxable::<ResumeError>();
    is_boxable::<SubscribeError>();
    is_boxable::<TryRecvError>();
};

#[test]
fn a_store_can_be_chosen_at_run_time() {
    let data = MemoryStore::new();
    let store: Box<dyn Store> = Box::new(data.clone());
    let engine = Engine::open(store, Config::new()).unwrap();
    engine.set_role(0, Role::Replica).unwrap();
    drop(engine);
    let engine = Engine::open(data, Config::new()).unwrap();
    assert_eq!(
        engine.partition(0).unwrap().info().role,
        Some(Role::Replica)
    );
}

#[test]
fn an_update_shows_no_value() {
    let mut update = Update::new(0, &[Edit::put(b"key", &[201; 4]).at(Seqno(1))]);
    update.records.push((1, Some(vec![201; 4])));
    let text = format!("{update:?}");
    assert!(text.contains("key") && !text.contains("201"), "{text}");
}
