//! A task on tokio keeps a cache in step with a writer's thread, and stops when the engine closes.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    BoxError, Config, Durability, Edit, EndReason, Engine, Event, Partition, Request, Seqno,
    Subscription,
};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

const DEADLINE: Duration = Duration::from_secs(60);

type Cache = BTreeMap<Vec<u8>, Vec<u8>>;

/// Follows one partition, and sends `progress` the seqno of each consistent state that it reaches.
async fn follow(mut feed: Subscription, progress: watch::Sender<Seqno>) -> Result<Cache, BoxError> {
    let mut cache = Cache::new();
    // `next` loses no event if it is cancelled, so it can be an arm of a `select!`.
    while let Some(event) = feed.next().await {
        match event? {
            Event::Batch(batch) => {
                for change in &batch {
                    match change.op().is_tombstone() {
                        true => cache.remove(change.key()),
                        false => cache.insert(change.key().into(), change.value().into()),
                    };
                }
                if batch.is_consistent() {
                    progress.send_replace(batch.position().seqno());
                }
            }
            Event::Rollback(rollback) => {
                cache.clear();
                progress.send_replace(Seqno::ZERO);
                feed.resume(rollback.start_over())?;
            }
            Event::End(end) if end.reason() == EndReason::Deleted => cache.clear(),
            _ => {}
        }
        // A feed that is always ready would otherwise keep other tasks off this thread.
        tokio::task::coop::consume_budget().await;
    }
    Ok(cache)
}

/// Writes sensor readings, and returns the last seqno.
fn write(store: &MemoryStore, partition: &Partition) -> Result<Seqno, BoxError> {
    for reading in 0..10_000 {
        let (key, value) = (format!("sensor:{}", reading % 100), reading.to_string());
        let edit = match reading % 7 {
            0 => Edit::delete(key.as_bytes()),
            _ => Edit::put(key.as_bytes(), value.as_bytes()),
        };
        store.write(partition, [edit], Durability::Synced)?;
    }
    Ok(partition.high_seqno())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    // Opening, committing and closing block on the store. Subscribing and reading never do.
    let store = MemoryStore::new();
    let (for_engine, for_writer) = (store.clone(), store.clone());
    let engine = spawn_blocking(|| Engine::open(for_engine, Config::new())).await??;

    let (progress, mut applied) = watch::channel(Seqno::ZERO);
    let follower = tokio::spawn(follow(engine.subscribe(Request::from_start())?, progress));
    let partition = engine.partition(0)?;
    let last = spawn_blocking(move || write(&for_writer, &partition)).await??;
    timeout(DEADLINE, applied.wait_for(|&seqno| seqno >= last)).await??;

    spawn_blocking(move || engine.close()).await?;
    let cache = timeout(DEADLINE, follower).await???;
    let mut stored = Cache::new();
    store.for_each(0, |row| {
        _ = stored.insert(row.key().into(), row.value().into())
    });
    println!("the cache has {} keys at seqno {last}", cache.len());
    assert_eq!((last, cache), (Seqno(10_000), stored));
    Ok(())
}

#[test]
fn runs() -> Result<(), BoxError> {
    main()
}
