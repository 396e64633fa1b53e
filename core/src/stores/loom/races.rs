//! The races that `check` explores for a host, and what must hold in each of their schedules.
//!
//! No role parks, since this project's own models cover the wake-ups. So a deadlock is the host's.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::failure::{CommitRule, fail, or_fail};
use super::race::Race;
use super::{HostOpener, OpenHost, PARTITION, step};
use crate::change::{Change, PartitionId, Seqno};
use crate::engine::{Background, Config, Stepper};
use crate::event::{Event, RecvError};
use crate::log::record::RecordReader;
use crate::partition::Durability::{self, Buffered, Synced};
use crate::partition::Partition;
use crate::store_api::{BoxError, Chunk, Store, View, with_causes};
use crate::subscription::{Request, Subscription, TryRecvError};
use crate::sync::{Arc, note, schedule, switch_point};

pub(super) type RaceSetUp = fn(&mut Race, &HostOpener);

/// A mistake in an earlier race may show in a later one too, where it would look like another.
pub(super) const RACES: [(&str, RaceSetUp); 4] = [
    ("two commits", commit_vs_commit),
    ("a commit and the engine's own write", commit_vs_engine),
    ("a commit, a backfill and a reader", commit_vs_backfill),
    ("a commit, a sync and a reader", commit_vs_sync),
];

fn commit_vs_commit(race: &mut Race, open: &HostOpener) {
    let (run, background) = HostRun::start(open, &[]);
    run.role(race, "writer 1", |run| run.commit("a", Buffered));
    run.role(race, "writer 2", |run| run.commit("b", Synced));
    run.finish_afterwards(race, background);
}

fn commit_vs_engine(race: &mut Race, open: &HostOpener) {
    let (run, background) = HostRun::start(open, &[]);
    run.role(race, "writer", |run| run.commit("a", Synced));
    run.role(race, "engine", |run| {
        step("calls `Store::writer`");
        // A store for a plain change feed has no writer.
        if let Ok(_lock) = run.store.writer() {
            or_fail("the engine", run.partition.begin()).abort();
        }
    });
    run.finish_afterwards(race, background);
}

fn commit_vs_sync(race: &mut Race, open: &HostOpener) {
    let (run, background) = HostRun::start(open, &[]);
    // A host may skip a sync that has nothing to cover.
    run.commit("a", Buffered);
    run.role(race, "writer", |run| run.commit("b", Buffered));
    run.role(race, "syncer", HostRun::sync);
    run.role(race, "reader", |run| _ = run.read());
    run.finish_afterwards(race, background);
}

/// The commit overwrites a row that the backfill is to deliver.
fn commit_vs_backfill(race: &mut Race, open: &HostOpener) {
    let (run, mut background) = HostRun::start(open, &["a", "b"]);
    let (writer_done, others) = loom::sync::mpsc::channel();
    let reader_done = writer_done.clone();
    run.role(race, "writer", move |run| {
        run.commit("a", Synced);
        let _ = writer_done.send(());
    });
    run.role(race, "reader", move |run| {
        run.read();
        let _ = reader_done.send(());
    });
    // A scan lasts only as long as its stepper, so this role finishes the schedule.
    run.role(race, "backfill", move |run| {
        let mut stepper = background.stepper();
        while stepper.step(Instant::now()) {}
        let _ = (others.recv(), others.recv());
        schedule::name_thread("afterwards");
        run.finish(&mut stepper);
    });
}

/// Each key's seqno and value.
type NewestChanges = BTreeMap<String, (u64, String)>;

fn describe(change: &Change<'_>) -> (String, (u64, String)) {
    let text = |bytes: &[u8]| bytes.escape_ascii().to_string();
    (text(change.key()), (change.seqno().0, text(change.value())))
}

/// One schedule's host, what it has been asked to commit, and a subscriber to what is durable.
struct HostRun {
    subscription: RefCell<Subscription>,
    host: Box<dyn OpenHost>,
    store: Arc<dyn Store>,
    partition: Partition,
    /// Each key and value, in the order in which their commits began. No value comes twice.
    committed: RefCell<Vec<(String, String)>>,
    received: RefCell<NewestChanges>,
}

impl HostRun {
    /// Opens a host whose store has `stored` keys and whose log does not, and subscribes.
    fn start(open: &HostOpener, stored: &[&str]) -> (Rc<Self>, Background) {
        let mut committed = Vec::new();
        if !stored.is_empty() {
            let (earlier, _) = Self::open(open, committed);
            stored.iter().for_each(|key| earlier.commit(key, Synced));
            earlier.sync();
            committed = earlier.committed.take();
        }
        let (run, background) = Self::open(open, committed);
        // This starts the backfill, if there is to be one.
        run.read();
        (Rc::new(run), background)
    }

    fn open(open: &HostOpener, committed: Vec<(String, String)>) -> (Self, Background) {
        // Nothing may depend on the clock or on chance.
        let config = Config::new()
            .memory_budget_bytes(2048)
            .look_interval(Duration::ZERO)
            .view_timeout(Duration::MAX)
            .seed(committed.len() as u64 * 100);
        let (host, mut background) = or_fail("opening the feed", open(config));
        let engine = host.engine();
        let run = Self {
            subscription: or_fail("subscribing", engine.subscribe(Request::from_start())).into(),
            partition: or_fail("opening the feed", engine.partition(PARTITION)),
            host,
            store: Arc::clone(&background.store),
            committed: committed.into(),
            received: RefCell::default(),
        };
        (background.is_writer, background.maintains) = (false, false);
        background.store = Arc::new(BackfilledStore {
            store: Arc::clone(&run.store),
            partition: run.partition.clone(),
        });
        (run, background)
    }

    fn role(
        self: &Rc<Self>,
        race: &mut Race,
        name: &'static str,
        mut role: impl FnMut(&Self) + 'static,
    ) {
        let run = Rc::clone(self);
        race.named_role(name, move || role(&run));
    }

    fn finish_afterwards(self: Rc<Self>, race: &mut Race, mut background: Background) {
        race.afterwards(move || self.finish(&mut background.stepper()));
    }

    fn commit(&self, key: &str, durability: Durability) {
        // The value is too long for a map's history to keep a copy, so a backfill looks it up.
        let value = format!("the value of put {}", self.committed.borrow().len() + 1);
        (self.committed.borrow_mut()).push((key.to_owned(), value.clone()));
        step(&format!("starts a {durability:?} commit of key `{key}`"));
        let committed = (self.host).commit(key.as_bytes(), value.as_bytes(), durability);
        or_fail(&format!("the commit of `{key}`"), committed);
        note(|| "returns from its commit");
    }

    fn sync(&self) {
        step("starts the host's sync");
        or_fail("the sync", self.host.sync());
        note(|| "returns from its sync");
    }

    /// Checks every change that is ready. Returns whether there was any.
    fn read(&self) -> bool {
        let mut has_read = false;
        loop {
            match self.subscription.borrow_mut().try_recv() {
                Ok(Some(Event::Batch(batch))) => batch.changes().for_each(|one| self.accept(&one)),
                Err(TryRecvError::Empty) => return has_read,
                Err(TryRecvError::Recv(RecvError::Store { cause, .. })) => {
                    let finding = format!("the backfill ended because {}", with_causes(&cause));
                    fail(CommitRule::FixedView, finding);
                }
                other => {
                    let finding = format!("the reader's stream was cut off by {other:?}");
                    fail(CommitRule::ReportEverything, finding);
                }
            }
            has_read = true;
        }
    }

    fn accept(&self, change: &Change<'_>) {
        let (key, (seqno, value)) = describe(change);
        note(|| format!("gets seqno {seqno}, key `{key}`, as durable"));
        let is_committed = (self.committed.borrow()).contains(&(key.clone(), value.clone()));
        let earlier = self.received.borrow().get(&key).cloned();
        if let Some((first, _)) = earlier.filter(|(_, earlier)| *earlier == value) {
            let finding = format!("the reader got `{value}` at seqno {first} and at {seqno}");
            fail(CommitRule::FixedView, finding);
        } else if !is_committed {
            let finding = format!("the reader got `{key}` = `{value}`, which was never committed");
            fail(CommitRule::FixedView, finding);
        } else if !self.host.is_durable(change) {
            // The change may not even have been committed.
            open_view(&*self.store, change.seqno());
            let finding = format!("a reader got seqno {seqno} as durable, which no sync covers");
            fail(CommitRule::SyncBeforeDurable, finding);
        }
        self.received.borrow_mut().insert(key, (seqno, value));
    }

    /// Checks that the reader and the store end with each key's last commit.
    fn finish(&self, stepper: &mut Stepper<'_>) {
        // The reader goes first, since the next sync would hide a watermark that is too high.
        let mut catch_up = || while self.read() || stepper.step(Instant::now()) {};
        catch_up();
        self.sync();
        catch_up();
        let (received, committed) = (self.received.take(), self.committed.take());
        for (key, value) in BTreeMap::from_iter(committed) {
            if received.get(&key).is_none_or(|(_, got)| *got != value) {
                let finding = format!("the reader never got the last commit of `{key}`");
                fail(CommitRule::ReportEverything, finding);
            }
        }
        let stored = or_fail("a scan", self.scan());
        if stored != received {
            let finding = format!("the reader got {received:?}, but the store has {stored:?}");
            fail(CommitRule::FixedView, finding);
        }
        or_fail("deleting the schedule's rows", self.host.clean_up());
    }

    fn scan(&self) -> Result<NewestChanges, BoxError> {
        let mut view = self.store.view(PARTITION)?;
        let (mut stored, mut after) = (NewestChanges::new(), Seqno::ZERO);
        while after < view.high_seqno() {
            let mut chunk = Chunk::new(after, view.high_seqno(), usize::MAX, &[]);
            let (scanned, records) = (view.scan(after, &mut chunk)?, &mut Vec::new());
            (*records, after) = chunk.finish(scanned)?;
            stored.extend(RecordReader(records).map(|entry| describe(&entry.change)));
        }
        Ok(stored)
    }
}

/// Opens a view, which must have all that has been `published`.
fn open_view(store: &dyn Store, published: Seqno) -> Box<dyn View + '_> {
    switch_point();
    let view = or_fail("`Store::view`", store.view(PARTITION));
    let high = view.high_seqno();
    note(|| format!("opens a view, which ends at seqno {high}"));
    if high < published {
        let finding = format!("a view lacks seqno {published}, which had been published");
        fail(CommitRule::CommitBeforePublish, finding);
    }
    view
}

/// The host's store as the backfill calls it. It checks each view, and records it in the schedule.
struct BackfilledStore {
    store: Arc<dyn Store>,
    partition: Partition,
}

impl Store for BackfilledStore {
    fn view(&self, _: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        let view = open_view(&*self.store, self.partition.high_seqno());
        // A commit may come between the opening of the view and its scan.
        switch_point();
        Ok(view)
    }

    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.store.load_state()
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.store.save_state(states)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.store.sync()
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.store.purge(partition, through)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.store.clear(partition)
    }
}
