//! Positions and stored state: any bytes are refused, or understood exactly and safe to use.

#![no_main]

use std::time::Instant;

use libfuzzer_sys::fuzz_target;
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    Config, Durability, Edit, Engine, Event, OpenError, Position, Positions, Store, TryRecvError,
};

fuzz_target!(|body: &[u8]| {
    // A fuzzer would never get past the checksum by itself.
    let sealed = [body, &crc32fast::hash(body).to_be_bytes()].concat();
    for bytes in [body, &sealed] {
        if let Ok(position) = Position::from_bytes(bytes) {
            assert_eq!(position.to_bytes(), bytes);
            resume_from(position.into());
        }
        if let Ok(positions) = Positions::from_bytes(bytes) {
            assert_eq!(
                Positions::from_bytes(&positions.to_bytes()).as_ref(),
                Ok(&positions)
            );
            resume_from(positions);
        }
        open_with_state(bytes);
    }
});

fn config() -> Config {
    Config::new().memory_budget_bytes(2048).seed(1)
}

/// Whatever it claims, a subscriber that obeys its rollbacks ends at the partition's high seqno.
fn resume_from(positions: Positions) {
    let store = MemoryStore::new();
    let (engine, mut background) = Engine::open_unthreaded(store.clone(), config()).unwrap();
    let edits = [b"a", b"b", b"c"].map(|key| Edit::put(key, &[0; 900]));
    let high = store
        .write(&engine.partition(0).unwrap(), edits, Durability::Synced)
        .unwrap();
    let Ok(mut feed) = engine.subscribe(positions) else {
        return;
    };
    let mut stepper = background.stepper();
    loop {
        match feed.try_recv() {
            Ok(Some(Event::Batch(_))) => {}
            Ok(Some(Event::Rollback(rollback))) => feed.resume(rollback.start_over()).unwrap(),
            Err(TryRecvError::Empty) if stepper.step(Instant::now()) => {}
            Err(TryRecvError::Empty) => break,
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(feed.positions().get(0).map(Position::seqno), Some(high));
}

fn open_with_state(bytes: &[u8]) {
    let (store, states) = (MemoryStore::new(), [(0, bytes.to_vec())]);
    store.save_state(&states).unwrap();
    match Engine::open_unthreaded(store.clone(), config()) {
        Ok(_) => assert!(Engine::open_unthreaded(store, config()).is_ok()),
        Err(OpenError::State { .. }) => assert_eq!(store.load_state().unwrap(), states),
        Err(other) => panic!("{other}"),
    }
}
