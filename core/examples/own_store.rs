//! A store written from scratch: in memory, with the commit path around it.
//!
//! Nothing here outlives the process, so `sync` has nothing to do. docs/store.md says what a store
//! on disk must add.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Mutex, MutexGuard};

use seqfeed::{
    BoxError, Chunk, Config, Durability, Edit, Engine, Event, Op, Partition, PartitionId, Request,
    Scanned, Seqno, Store, View,
};

/// One partition. A view is a copy of this. A real store would use its own snapshots.
#[derive(Clone, Default)]
struct Table {
    /// Each key's newest change, in seqno order, which is the order that a backfill needs.
    by_seqno: BTreeMap<Seqno, (Op, Vec<u8>, Vec<u8>)>,
    by_key: HashMap<Vec<u8>, Seqno>,
    /// The high seqno is stored separately, because a purge may remove the last change.
    high: Seqno,
    purged: Seqno,
}

impl Table {
    fn record(&mut self, seqno: Seqno, op: Op, key: &[u8], value: &[u8]) {
        if let Some(replaced) = self.by_key.insert(key.into(), seqno) {
            self.by_seqno.remove(&replaced);
        }
        self.by_seqno.insert(seqno, (op, key.into(), value.into()));
        self.high = seqno;
    }
}

impl View for Table {
    fn high_seqno(&self) -> Seqno {
        self.high
    }

    fn purge_seqno(&self) -> Seqno {
        self.purged
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        for (&seqno, (op, key, value)) in self.by_seqno.range((Excluded(after), Unbounded)) {
            if chunk.is_full() {
                return Ok(Scanned::Part);
            }
            chunk.push(Edit::new(*op, key, value).at(seqno));
        }
        Ok(Scanned::All)
    }
}

#[derive(Default)]
struct Database {
    tables: Mutex<HashMap<PartitionId, Table>>,
    states: Mutex<BTreeMap<PartitionId, Vec<u8>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>, BoxError> {
    mutex.lock().map_err(|_| "a writer panicked".into())
}

impl Database {
    fn write(&self, feed: &Partition, edits: &[Edit<'_>]) -> Result<(), BoxError> {
        // This lock is held from `begin` to `publish`, so it serialises the writers.
        let mut tables = lock(&self.tables)?;
        feed.transact(
            // If an edit is refused, the transaction is aborted.
            |txn| edits.iter().map(|&edit| Ok(txn.stage(edit)?)).collect(),
            |seqnos: Vec<Seqno>| {
                let table = tables.entry(feed.id()).or_default();
                for (seqno, edit) in seqnos.into_iter().zip(edits) {
                    table.record(seqno, edit.op(), edit.key(), edit.value());
                }
                Ok(Durability::Synced)
            },
        )
    }
}

impl Store for Database {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(lock(&self.states)?.clone().into_iter().collect())
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        lock(&self.states)?.extend(states.iter().cloned());
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }

    fn view(&self, id: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(lock(&self.tables)?.entry(id).or_default().clone()))
    }

    fn purge(&self, id: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        let mut tables = lock(&self.tables)?;
        let table = tables.entry(id).or_default();
        table.by_seqno.retain(|&seqno, (op, key, _)| {
            let is_removed = op.is_tombstone() && seqno <= through;
            if is_removed {
                table.by_key.remove(key);
                table.purged = table.purged.max(seqno);
            }
            !is_removed
        });
        Ok(table.purged)
    }

    fn clear(&self, id: PartitionId) -> Result<(), BoxError> {
        lock(&self.tables)?.remove(&id);
        Ok(())
    }
}

/// Prints and returns the changes that a new subscriber receives.
fn read_all(engine: &Engine) -> Result<Vec<String>, BoxError> {
    let (mut feed, mut lines) = (engine.subscribe(Request::from_start().until_now())?, vec![]);
    while let Some(Event::Batch(batch)) = feed.recv()? {
        lines.extend(batch.changes().map(|change| {
            let (key, value) = (change.key().escape_ascii(), change.value().escape_ascii());
            format!("{} {:?} {key}={value}", change.seqno(), change.op())
        }));
    }
    println!("{lines:?}");
    Ok(lines)
}

fn main() -> Result<(), BoxError> {
    let database = Arc::new(Database::default());
    let engine = Engine::open(Arc::clone(&database), Config::new())?;
    let partition = engine.partition(0)?;
    database.write(&partition, &[Edit::put(b"tea", b"2")])?;
    database.write(
        &partition,
        &[Edit::put(b"tea", b"3"), Edit::delete(b"milk")],
    )?;
    let from_memory = read_all(&engine)?;
    assert_eq!(
        from_memory,
        ["1 Put tea=2", "2 Put tea=3", "3 Delete milk="]
    );

    // A new engine has nothing in memory, so now the store answers.
    drop(engine);
    let engine = Engine::open(database, Config::new())?;
    assert_eq!(read_all(&engine)?, ["2 Put tea=3", "3 Delete milk="]);
    assert_eq!(engine.purge(0, Seqno::MAX)?, Seqno(3));
    assert_eq!(read_all(&engine)?, ["2 Put tea=3"]);
    engine.delete_partition(0)?;
    assert_eq!(engine.create_partition(0)?.high_seqno(), Seqno::ZERO);
    Ok(())
}

#[test]
fn runs() -> Result<(), BoxError> {
    main()
}

#[cfg(all(test, feature = "testing"))]
mod conformance {
    use seqfeed::stores::conformance::{Duty, Harness, HostRow, check_store};

    use super::*;

    struct Host;

    impl Harness for Host {
        type Store = Database;

        fn create(&mut self) -> Result<Database, BoxError> {
            Ok(Database::default())
        }

        fn commit(
            &mut self,
            store: &Database,
            partition: &Partition,
            edits: &[Edit<'_>],
        ) -> Result<(), BoxError> {
            store.write(partition, edits)
        }

        fn rows(&mut self, store: &Database) -> Result<Vec<HostRow>, BoxError> {
            let tables = lock(&store.tables)?;
            let newest = (tables.values())
                .flat_map(|table| table.by_key.values().map(|seqno| &table.by_seqno[seqno]));
            let puts = newest.filter(|(op, ..)| *op == Op::Put);
            Ok(puts
                .map(|(_, key, value)| (0, key.clone(), value.clone()))
                .collect())
        }

        fn reopen(&mut self, store: Database) -> Result<Database, BoxError> {
            Ok(store)
        }

        /// `Database::write` stores neither metadata nor collections, and its commit cannot fail.
        fn waives(&self, duty: Duty) -> bool {
            matches!(
                duty,
                Duty::Metadata | Duty::Collections | Duty::FailedCommit
            )
        }
    }

    #[test]
    fn the_store_conforms() {
        check_store(&mut Host).unwrap();
    }
}
