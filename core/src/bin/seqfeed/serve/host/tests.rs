//! The order of reads and writes, on a disk whose syncs the test holds or fails.

use std::io;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use redb::backends::InMemoryBackend;
use redb::{BackendError, Database, StorageBackend, TableDefinition};
use seqfeed::Config;
use seqfeed::net::Content;
use seqfeed::stores::redb::Options;

use super::*;

const DEADLINE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Syncs {
    #[default]
    Pass,
    Hold,
    /// A sync has met `Hold`, and waits for another state.
    Held,
    Fail,
}

#[derive(Clone, Debug, Default)]
struct Disk(Arc<(InMemoryBackend, Mutex<Syncs>, Condvar)>);

impl Disk {
    fn set(&self, syncs: Syncs) {
        *self.0.1.lock().unwrap() = syncs;
        self.0.2.notify_all();
    }

    fn wait_while(&self, syncs: Syncs) -> Syncs {
        let (_, state, changed) = &*self.0;
        let waited =
            changed.wait_timeout_while(state.lock().unwrap(), DEADLINE, |now| *now == syncs);
        let now = *waited.unwrap().0;
        assert_ne!(now, syncs);
        now
    }
}

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.0.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.0.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.0.set_len(len)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.0.0.write(offset, data)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        if *self.0.1.lock().unwrap() == Syncs::Hold {
            self.set(Syncs::Held);
        }
        match self.wait_while(Syncs::Held) {
            Syncs::Fail => Err(io::Error::other("the sync failed").into()),
            _ => Ok(()),
        }
    }
}

fn set(host: &Host, key: &str, value: &str) -> Answer<Written> {
    host.write(Write::set(key, Content::new(value)))
}

async fn answer<T>(answer: Answer<T>) -> Result<T, Refusal> {
    tokio::time::timeout(DEADLINE, answer).await.unwrap()
}

async fn value(read: Answer<Document>) -> String {
    String::from_utf8(answer(read).await.unwrap().content.value).unwrap()
}

/// Starts a host in which "x" and "y" are "old", and holds the sync that would make "x" "new".
async fn with_a_held_write() -> (Host, Disk, Answer<Written>) {
    let disk = Disk::default();
    let database = Database::builder().create_with_backend(disk.clone());
    let options = Options::new(Config::new()).table(TableDefinition::<&[u8], &[u8]>::new("rows"));
    let feed = RedbFeed::attach(database.unwrap(), options).unwrap();
    let (host, _) = Host::start(Arc::new(feed), NodeFailure::default()).unwrap();
    for key in ["x", "y"] {
        answer(set(&host, key, "old")).await.unwrap();
    }
    disk.set(Syncs::Hold);
    let write = set(&host, "x", "new");
    disk.wait_while(Syncs::Hold);
    (host, disk, write)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_is_answered_while_another_keys_sync_is_held() {
    let (host, disk, write) = with_a_held_write().await;
    assert_eq!(value(host.get("y".into())).await, "old");
    assert_eq!(answer(host.get("z".into())).await, Err(Refusal::NotFound));
    disk.set(Syncs::Pass);
    answer(write).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_sees_each_earlier_write_and_no_later_one() {
    let (host, disk, _) = with_a_held_write().await;
    let mut reads = Vec::new();
    for next in ["first", "second", "third"] {
        reads.push(host.get("y".into()));
        drop(set(&host, "y", next));
    }
    disk.set(Syncs::Pass);
    assert_eq!(value(host.get("y".into())).await, "third");
    for (read, expected) in reads.into_iter().zip(["old", "first", "second"]) {
        assert_eq!(value(read).await, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_read_gets_a_value_whose_sync_then_fails() {
    let (host, disk, write) = with_a_held_write().await;
    let during = host.get("x".into());
    disk.set(Syncs::Fail);
    assert!(matches!(answer(write).await, Err(Refusal::Failed(_))));
    for read in [during, host.get("x".into())] {
        assert!(matches!(answer(read).await, Err(Refusal::Failed(_))));
    }
}
