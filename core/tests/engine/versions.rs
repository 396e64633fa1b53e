//! `every_version`, `old_values` and the ends of transactions, on a store that is a plain list.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use seqfeed::{
    Background, Batch, BoxError, Chunk, Config, Durability, Edit, Engine, Event, KeptHistory,
    OldValue, PartitionId, Position, RecvError, Request, Scanned, ScannedVersions, Seqno, Stepper,
    Store, SubscribeError, Subscription, TryRecvError, VersionChunk, View,
};

use crate::support::{TestHost, next, next_batch, tiny, until};

/// The change at each seqno from 1 on: its transaction, its key and its value.
#[derive(Clone, Default)]
struct List {
    changes: Vec<(u64, Vec<u8>, Vec<u8>)>,
    /// The seqnos whose versions are not kept.
    missing: Vec<u64>,
    purged: u64,
    states: Vec<(PartitionId, Vec<u8>)>,
    /// The calls of `scan_versions`, in all views.
    version_scans: Arc<AtomicUsize>,
}

#[derive(Clone, Default)]
struct ListStore(Arc<Mutex<List>>);

impl Store for ListStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(self.0.lock().unwrap().states.clone())
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.0.lock().unwrap().states = states.to_vec();
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }

    fn view(&self, _: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(self.0.lock().unwrap().clone()))
    }

    fn purge(&self, _: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.0.lock().unwrap().purged = through.0;
        Ok(through)
    }

    fn clear(&self, _: PartitionId) -> Result<(), BoxError> {
        Ok(())
    }

    fn kept_history(&self) -> KeptHistory {
        KeptHistory::OldValues
    }
}

impl View for List {
    fn high_seqno(&self) -> Seqno {
        Seqno(self.changes.len() as u64)
    }

    fn purge_seqno(&self) -> Seqno {
        Seqno(self.purged)
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        for seqno in after.0 + 1..=chunk.through().0 {
            let (earlier, later) = self.changes.split_at(seqno as usize);
            let (_, key, value) = earlier.last().unwrap();
            if chunk.is_full() {
                return Ok(Scanned::Part);
            } else if later.iter().all(|change| change.1 != *key) {
                chunk.push(Edit::put(key, value).at(Seqno(seqno)));
            }
        }
        Ok(Scanned::All)
    }

    fn scan_versions(
        &mut self,
        after: Seqno,
        chunk: &mut VersionChunk<'_>,
    ) -> Result<ScannedVersions, BoxError> {
        self.version_scans.fetch_add(1, SeqCst);
        let (rest, mut through) = (after.0 + 1..=self.high_seqno().0, after);
        let is_missing = |seqno: &u64| self.missing.contains(seqno);
        if let Some(last) = rest.clone().take_while(is_missing).last() {
            return Ok(ScannedVersions::MissingThrough(Seqno(last)));
        }
        for seqno in rest.take_while(|seqno| !is_missing(seqno)).map(Seqno) {
            let ((transaction, key, value), earlier) =
                self.changes[..seqno.0 as usize].split_last().unwrap();
            let old = earlier.iter().rfind(|change| change.1 == *key);
            let old = old.map_or(OldValue::Absent, |change| OldValue::Value(&change.2));
            if !chunk.push(Edit::put(key, value).at(seqno), old, *transaction) {
                break;
            }
            through = seqno;
        }
        Ok(ScannedVersions::Through(through))
    }
}

struct Host {
    store: ListStore,
    engine: Engine,
}

impl Host {
    /// Each word is a transaction, and each letter a key. None of them is left in memory.
    fn with(words: &str) -> (Self, Background) {
        let open = |store: ListStore| {
            let (engine, background) = Engine::open_unthreaded(store.clone(), tiny(1)).unwrap();
            (Self { store, engine }, background)
        };
        let (first, _background) = open(ListStore::default());
        first.write(words, Durability::Synced);
        open(first.store.clone())
    }

    /// A value is 60 copies of its seqno, so a chunk is full with four changes.
    fn write(&self, words: &str, durability: Durability) {
        let partition = self.engine.partition(0).unwrap();
        for word in words.split_whitespace() {
            let (mut txn, list) = (
                partition.begin().unwrap(),
                &mut self.store.0.lock().unwrap(),
            );
            let number = txn.last_seqno().0;
            for key in word.as_bytes().chunks(1) {
                let value = vec![list.changes.len() as u8 + 1; 60];
                txn.put(key, &value).unwrap();
                list.changes.push((number, key.to_vec(), value));
            }
            txn.publish(durability);
        }
    }

    fn lose(&self, seqnos: impl IntoIterator<Item = u64>) {
        self.store.0.lock().unwrap().missing.extend(seqnos);
    }

    fn subscribe(&self, request: Request) -> Subscription {
        self.engine.subscribe(request).unwrap()
    }
}

/// `a3<1` is key `a` at seqno 3, which replaced seqno 1. `<-` replaced nothing, `;` ends a
/// transaction, and `~` marks a compacted batch.
fn describe(batch: &Batch) -> String {
    let versions = batch.versions().map(|version| {
        let old = match version.old_value() {
            OldValue::Value(value) => format!("<{}", value[0]),
            OldValue::Absent => "<-".to_owned(),
            OldValue::Unknown => String::new(),
        };
        let (key, seqno) = (version.change().key()[0], version.change().seqno());
        let mark = if batch.is_compacted() { "~" } else { "" };
        let end = if version.ends_transaction() { ";" } else { "" };
        format!("{mark}{}{seqno}{old}{end} ", char::from(key))
    });
    versions.collect()
}

/// Reads all that there is, and accepts missing versions.
fn read(feed: &mut Subscription, stepper: &mut Stepper<'_>) -> String {
    let mut text = String::new();
    while let Some(event) = next(feed, stepper) {
        text += &match event {
            Event::Batch(batch) => describe(&batch),
            Event::MissingVersions(missing) => {
                feed.accept_missing_versions();
                format!("missing({},{}] ", missing.after(), missing.through())
            }
            Event::Rollback(rollback) => {
                feed.resume(rollback.start_over()).unwrap();
                "rollback ".to_owned()
            }
            _ => "end".to_owned(),
        };
    }
    text.trim_end().to_owned()
}

fn all() -> Request {
    Request::from_start().every_version()
}

#[test]
fn every_version_comes_from_the_store_and_then_from_memory() {
    let (host, mut background) = Host::with("ab a aba");
    let (mut feed, stepper) = (host.subscribe(all()), &mut background.stepper());
    assert_eq!(read(&mut feed, stepper), "a1 b2; a3; a4 b5 a6;");
    let backfills = host.engine.stats().backfills;
    host.write("aa b", Durability::Synced);
    assert_eq!(read(&mut feed, stepper), "a7 a8; b9;");
    assert_eq!(host.engine.stats().backfills, backfills);
}

#[test]
fn old_values_come_as_far_as_is_durable() {
    let (host, mut background) = Host::with("ab");
    let stepper = &mut background.stepper();
    let mut feed = host.subscribe(Request::from_start().old_values());
    host.write("aa", Durability::Synced);
    host.write("b", Durability::Buffered);
    assert_eq!(read(&mut feed, stepper), "a1<- b2<-; a3<1 a4<3;");
    let mut to_now = host.subscribe(Request::from(feed.positions()).old_values().until_now());
    assert_eq!(read(&mut to_now, stepper), "b5<2; end");
    assert_eq!(read(&mut feed, stepper), "b5<2;");
}

#[test]
fn only_a_transaction_that_is_larger_than_a_batch_is_split() {
    let (host, mut background) = Host::with("ab cde fghijk l");
    let (mut feed, stepper) = (host.subscribe(all()), &mut background.stepper());
    let batches = [(); 4].map(|()| next_batch(&mut feed, stepper));
    let texts = ["a1 b2; ", "c3 d4 e5; ", "f6 g7 h8 i9 ", "j10 k11; l12; "];
    assert_eq!(batches.each_ref().map(describe), texts);
    let consistent = batches.each_ref().map(Batch::is_consistent);
    assert_eq!(consistent, [true, true, false, true]);

    let saved = Position::from_bytes(&batches[2].position().to_bytes()).unwrap();
    let mut resumed = host.subscribe(Request::from(saved).every_version());
    assert_eq!(read(&mut resumed, stepper), "j10 k11; l12;");
    for (end, last) in [(1, "b2; end"), (5, "e5; end"), (7, "k11; end")] {
        let text = read(&mut host.subscribe(until(all(), end)), stepper);
        assert!(text.ends_with(last), "{text}");
    }
}

#[test]
fn the_last_change_that_passes_a_filter_ends_its_transaction() {
    let words = "aaaabbbbbb bbbbb bab";
    let (host, mut background) = Host::with(words);
    let stepper = &mut background.stepper();
    let mut feed = host.subscribe(all().key_prefix("a"));
    assert_eq!(read(&mut feed, stepper), "a1 a2 a3 a4; a17;");
    let mut plain = host.subscribe(Request::from_now().key_prefix("a"));
    host.write("aab b ba", Durability::Synced);
    assert_eq!(read(&mut plain, stepper), "a19 a20; a24;");
}

#[test]
fn missing_versions_stop_every_read_until_they_are_accepted() {
    let (host, mut background) = Host::with("ab a c b d");
    host.lose(1..=3);
    let (mut feed, stepper) = (host.subscribe(all()), &mut background.stepper());
    let Some(Event::MissingVersions(missing)) = next(&mut feed, stepper) else {
        panic!("the reader was not told");
    };
    for _ in 0..2 {
        let error = feed.try_recv().unwrap_err();
        assert!(matches!(error, TryRecvError::Recv(RecvError::MissingVersions(m)) if m == missing));
    }
    assert!(matches!(feed.batches().next(), Some(Err(_))));
    feed.accept_missing_versions();
    // The reader lacks `b` until seqno 5, so it is not consistent before the view's end.
    let compacted = next_batch(&mut feed, stepper);
    assert_eq!(describe(&compacted), "~a3 ");
    assert!(!compacted.is_consistent());
    assert_eq!(read(&mut feed, stepper), "c4; b5; d6;");
    assert!(feed.position(0).unwrap().is_consistent());

    // `b5` has replaced a value that this reader never gets.
    let mut totals = host.subscribe(Request::from_start().old_values());
    assert_eq!(
        read(&mut totals, stepper),
        "missing(0,3] ~a3 c4<-; b5<2; d6<-;"
    );
}

#[test]
fn a_purge_rolls_back_only_a_reader_that_meets_missing_versions() {
    let (host, mut background) = Host::with("a b c d e f");
    let stepper = &mut background.stepper();
    let mut first = host.subscribe(until(all(), 1));
    assert_eq!(read(&mut first, stepper), "a1; end");
    let from_first = || host.subscribe(Request::from(first.positions()).every_version());
    host.engine.purge(0, Seqno(4)).unwrap();
    assert_eq!(read(&mut from_first(), stepper), "b2; c3; d4; e5; f6;");

    host.lose([3, 6]);
    assert_eq!(
        read(&mut from_first(), stepper),
        "b2; rollback missing(0,3] ~a1 ~b2 ~c3 d4; e5; missing(5,6] ~f6"
    );
}

#[test]
fn the_search_below_a_purge_reads_one_chunk_in_a_turn_and_outlives_its_views() {
    let (host, mut background) = Host::with(&"a ".repeat(100));
    let (stepper, mut now) = (&mut background.stepper(), Instant::now());
    host.engine.purge(0, Seqno(98)).unwrap();
    host.lose([97]);
    let scans = Arc::clone(&host.store.0.lock().unwrap().version_scans);
    let mut feed = host.subscribe(all());
    let event = (0..100).find_map(|_| {
        now += Duration::from_secs(1);
        stepper.step(now);
        assert!(scans.swap(0, SeqCst) <= 1);
        feed.try_recv().ok()?
    });
    assert!(matches!(event, Some(Event::MissingVersions(lost)) if lost.through() == Seqno(97)));
}

#[test]
fn a_request_that_cannot_be_served_is_refused() {
    let plain = TestHost::threaded(Config::new());
    let refusal = |engine: &Engine, request| engine.subscribe(request).unwrap_err();
    assert!(matches!(
        refusal(&plain.engine, all()),
        SubscribeError::NoHistory
    ));
    let old_values = Request::from_now().old_values();
    assert!(matches!(
        refusal(&plain.engine, old_values),
        SubscribeError::NoOldValues
    ));
    let (host, _background) = Host::with("");
    assert!(matches!(
        refusal(&host.engine, all().latest_only()),
        SubscribeError::LatestOnly
    ));
}
