//! The `saved_bytes` target, which decodes positions, partition states and engine records. Any
//! bytes must either be refused, or be safe to use: a subscriber catches up from them, and an
//! engine can be promoted, written to and reopened.

mod inject;
mod layouts;

use std::time::Instant;

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    Durability, Edit, Engine, Event, OpenError, Position, Positions, Seqno, Stepper, Store,
    Topology, TryRecvError,
};

use crate::node::{self, MAX_STEPS};
use crate::{Choices, Milestones};

pub fn run(input: &[u8]) -> Milestones {
    let (mut choices, mut reached) = (Choices::new(input), Milestones::new());
    // The values are too large for the log, so readers go to the store.
    let (store, value) = (MemoryStore::new(), [0; 900]);
    let (engine, mut background) = Engine::open_unthreaded(store.clone(), node::config(1)).unwrap();
    let partition = engine.partition(0).unwrap();
    let edits = node::KEYS.map(|key| Edit::put(key, &value));
    store.write(&partition, edits, Durability::Synced).unwrap();
    let uuid = partition.info().failover_log[0].uuid;

    if choices.one_in(2) {
        let bytes = layouts::positions(&mut choices, uuid);
        if let Some(positions) = read_positions(&bytes, &mut reached) {
            assert_catches_up(&engine, &mut background.stepper(), positions);
        }
        return reached;
    }
    let records = Vec::from_iter((0..choices.below(4)).map(|_| layouts::record(&mut choices)));
    drop(engine);
    inject::inject_records(&store, records);
    if !choices.one_in(4) {
        let state = layouts::state(&mut choices, uuid);
        store.save_state(&[(0, state)]).unwrap();
    }
    open_and_use(&store, &mut reached);
    reached
}

fn read_positions(bytes: &[u8], reached: &mut Milestones) -> Option<Positions> {
    if let Ok(position) = Position::from_bytes(bytes) {
        // A position of an earlier format is written with another version, and so another checksum.
        let fields = |saved: &[u8]| saved[2..saved.len() - 4].to_vec();
        assert_eq!(fields(&position.to_bytes()), fields(bytes));
        reached.insert(match position.is_consistent() {
            true => "position",
            false => "position in a snapshot",
        });
        return Some(position.into());
    }
    let positions = Positions::from_bytes(bytes).ok()?;
    let again = Positions::from_bytes(&positions.to_bytes());
    assert_eq!(again.as_ref(), Ok(&positions));
    reached.insert("positions");
    Some(positions)
}

fn open_and_use(store: &MemoryStore, reached: &mut Milestones) {
    let states = store.load_state().unwrap();
    let (engine, mut background) = match Engine::open_unthreaded(store.clone(), node::config(1000))
    {
        Ok(opened) => opened,
        Err(refusal) => {
            reached.insert(match refusal {
                // Only engine records are checked against the high seqno.
                OpenError::State { cause, .. } if cause.to_string().contains("high seqno") => {
                    "records refused"
                }
                OpenError::State { .. } => "state refused",
                other => panic!("{other}"),
            });
            return assert_eq!(store.load_state().unwrap(), states);
        }
    };
    let (mut stepper, partition) = (background.stepper(), engine.partition(0).unwrap());
    let info = partition.info();
    if info.role.is_some() {
        let milestones = [
            info.topology.is_some().then_some("topology"),
            (info.term > 0).then_some("term"),
            (info.open_prepares > 0).then_some("open prepare"),
            (!info.collections.is_empty()).then_some("collection"),
            (!info.consistent).then_some("partial snapshot"),
        ];
        reached.extend(milestones.into_iter().flatten());

        engine.promote_accepting_loss(0).unwrap();
        // Creating a collection rewrites the progress record. With a topology of one node, the
        // engine can then commit its open prepares by itself.
        engine.create_collection(1000, "late").unwrap();
        let alone = Topology::new(["a"]).unwrap();
        engine.set_topology(0, alone).unwrap();
        node::run_until_idle(&mut stepper, Instant::now());
        assert_eq!(partition.info().open_prepares, 0);
        let edits = [Edit::put(b"late", b"")];
        if store.write(&partition, edits, Durability::Synced).is_ok() {
            reached.insert("write");
        }
        assert_catches_up(&engine, &mut stepper, Positions::new());
    }
    engine.close();
    let reopened = Engine::open_unthreaded(store.clone(), node::config(2000));
    let _ = reopened.expect("it can read what it has stored");
}

/// Whatever its positions say, a subscriber that answers its rollbacks must end at the high seqno.
fn assert_catches_up(engine: &Engine, stepper: &mut Stepper<'_>, positions: Positions) {
    // This filter is as narrow as any in a generated position, so that each can be resumed.
    let request = seqfeed::Request::from_positions(positions)
        .collections([0])
        .key_prefix(layouts::KEY_PREFIX);
    let Ok(mut feed) = engine.subscribe(request.partitions([0])) else {
        return;
    };
    let is_idle = (0..MAX_STEPS).any(|_| match feed.try_recv() {
        Ok(Some(Event::Batch(_) | Event::End(_))) => false,
        Ok(Some(Event::Rollback(rollback))) => {
            feed.resume(rollback.start_over()).unwrap();
            false
        }
        Ok(None) => true,
        Err(TryRecvError::Empty) => !stepper.step(Instant::now()),
        other => panic!("{other:?}"),
    });
    let reached = feed.positions().get(0).map_or(Seqno::ZERO, Position::seqno);
    assert!(is_idle && reached == engine.partition(0).unwrap().high_seqno());
}
