//! Attaches a feed to tables that may be damaged, and does at random what a host can do with one.
//! The `history` and `migration` targets share it.

use std::collections::BTreeMap;
use std::time::Instant;

use seqfeed::stores::map::{Feed, MemoryTables, WriteError};
use seqfeed::{
    BoxError, Edit, Metadata, Op, PartitionId, Request, Role, Seqno, Stepper, SubscribeError,
    TryRecvError, partition_of,
};

use super::memory_map::MemoryMap;
use crate::node::{self, MAX_STEPS};
use crate::{Choices, Milestones};

/// The tables of the workload, and of format 1's fixtures.
pub const TABLES: [&str; 3] = ["users", "orders", "notes"];
const KEYS: usize = 64;
const MAX_ACTIONS: usize = 12;

/// If the tables are sound, every call must succeed.
pub fn use_feed(
    choices: &mut Choices<'_>,
    tables: MemoryTables,
    partitions: u16,
    is_sound: bool,
) -> Milestones {
    let (map, mut reached) = (MemoryMap::new(tables), Milestones::new());
    let mut note = |name, outcome: Result<(), BoxError>| {
        assert!(outcome.is_ok() || !is_sound, "{name}: {outcome:?}");
        reached.insert(match outcome {
            Ok(()) if is_sound => "sound history",
            Ok(()) => name,
            Err(_) => match name {
                "attach" => "damage at attach",
                "read" => "damage in a read",
                "compaction" => "damage in compaction",
                _ => "other failure",
            },
        });
    };
    // The second attach reads what the first one has made of the damage.
    for actions in [MAX_ACTIONS, 0] {
        let options = super::options(partitions, choices.one_in(4)).verify(choices.one_in(4));
        let (feed, mut background) = match Feed::attach_unthreaded(map.clone(), options) {
            Ok(attached) => attached,
            Err(refusal) => {
                note("attach", Err(refusal.into()));
                break;
            }
        };
        note("attach", Ok(()));
        let mut host = FeedHost {
            map: &map,
            feed: &feed,
            stepper: background.stepper(),
            is_sound,
        };
        for _ in 0..choices.below(actions + 1) {
            let (name, outcome) = host.act(choices);
            note(name, outcome);
        }
        note("read", (0..partitions).try_for_each(|id| host.read(id)));
        note("compaction", feed.compact().map_err(Into::into));
    }
    reached
}

fn key(choices: &mut Choices<'_>) -> Vec<u8> {
    format!("k{}", choices.below(KEYS)).into_bytes()
}

/// Commits a few changes to the partitions that are active.
pub(super) fn write(choices: &mut Choices<'_>, feed: &Feed) -> Result<(), WriteError> {
    let engine = feed.engine();
    let is_active = |key: &[u8]| {
        let partition = engine.partition(partition_of(key, engine.partition_count()));
        partition.unwrap().info().role == Some(Role::Active)
    };
    let keys = Vec::from_iter((0..=choices.below(16)).map(|_| key(choices)));
    let keys = Vec::from_iter(keys.into_iter().filter(|key| is_active(key)));
    let transaction = feed.begin_write()?;
    for key in keys {
        let name = Some(choices.pick(&[TABLES[0], TABLES[0], TABLES[1]]));
        let name = name.filter(|name| feed.collection(name).is_some());
        // The history keeps a copy of a short value, and only the checksum of a long one.
        let value = vec![choices.any(); choices.pick(&[1, 8, 20])];
        let mut metadata = Metadata::default();
        metadata.cas = choices.one_in(8).into();
        let op = choices.pick(&[Op::Put, Op::Put, Op::Delete]);
        let mut table = transaction.open_table(name.unwrap_or(TABLES[0]))?;
        table.apply(Edit::new(op, &key, &value).with_metadata(metadata))?;
    }
    transaction.commit()
}

struct FeedHost<'a> {
    map: &'a MemoryMap,
    feed: &'a Feed,
    stepper: Stepper<'a>,
    is_sound: bool,
}

impl FeedHost<'_> {
    fn act(&mut self, choices: &mut Choices<'_>) -> (&'static str, Result<(), BoxError>) {
        let (feed, engine) = (self.feed, self.feed.engine());
        let id = choices.below(engine.partition_count().into()) as PartitionId;
        let exists = engine.partition(id).unwrap().info().role.is_some();
        let is_fed = feed.collection(TABLES[1]).is_some();
        let is_active = engine.partition(0).unwrap().info().role == Some(Role::Active);
        let failed = BoxError::from;
        match choices.below(16) {
            ..5 => ("write", write(choices, feed).map_err(failed)),
            5 | 6 => ("read", self.read(id)),
            7 | 8 => ("lookup", self.look_up(id)),
            9 | 10 => ("compaction", feed.compact().map_err(failed)),
            11 if exists => {
                let purged = engine.purge(id, Seqno::MAX);
                ("purge", purged.map(drop).map_err(Into::into))
            }
            12 if is_active => match is_fed {
                true => ("drop", feed.drop_table(TABLES[1]).map_err(Into::into)),
                false => {
                    let created = feed.create_table(TABLES[1]);
                    ("creation", created.map(drop).map_err(Into::into))
                }
            },
            13 if exists => ("deletion", engine.delete_partition(id).map_err(Into::into)),
            14 if exists || !self.is_sound => {
                ("reopening", engine.reopen_partition(id).map_err(Into::into))
            }
            _ => {
                node::run_until_idle(&mut self.stepper, Instant::now());
                ("maintenance", Ok(()))
            }
        }
    }

    fn look_up(&self, id: PartitionId) -> Result<(), BoxError> {
        let tables = self.map.tables();
        self.feed.is_consistent(&tables, id)?;
        for name in TABLES {
            if let Some(collection) = self.feed.collection(name) {
                for key in tables.rows(name).keys() {
                    self.feed.metadata(&tables, collection, key)?;
                }
            }
        }
        Ok(())
    }

    /// Reads a partition from the start, and then its retained versions if the feed keeps any.
    fn read(&mut self, id: PartitionId) -> Result<(), BoxError> {
        self.read_with(id, Request::from_start())?;
        match self.read_with(id, Request::from_start().old_values()) {
            Err(error) if matches!(error.downcast_ref(), Some(SubscribeError::NoOldValues)) => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// In a sound history, each live key must be in its table.
    fn read_with(&mut self, id: PartitionId, request: Request) -> Result<(), BoxError> {
        let engine = self.feed.engine();
        let info = engine.partition(id)?.info();
        if info.role.is_none() {
            return Ok(());
        }
        let request = request.partitions([id]).include_buffered();
        let mut subscription = engine.subscribe(request.until(id, info.high_seqno))?;
        let (mut live, mut last) = (BTreeMap::new(), Seqno::ZERO);
        for step in 0.. {
            assert!(step < MAX_STEPS, "a read never ends");
            let batch = match subscription.try_recv() {
                Ok(Some(seqfeed::Event::Batch(batch))) => batch,
                Ok(Some(seqfeed::Event::MissingVersions(_))) => {
                    subscription.accept_missing_versions();
                    continue;
                }
                Ok(_) => break,
                Err(TryRecvError::Empty) if self.stepper.step(Instant::now()) => continue,
                Err(error) => return Err(error.into()),
            };
            batch.collection_changes().for_each(drop);
            for change in &batch {
                assert!(std::mem::replace(&mut last, change.seqno()) < change.seqno());
                let name = (change.metadata().collection, change.key().to_vec());
                live.insert(
                    name,
                    (change.op() == Op::Put).then(|| change.value().to_vec()),
                );
            }
        }
        if self.is_sound {
            assert!(
                subscription
                    .position(id)
                    .map_or(Seqno::ZERO, |at| at.seqno())
                    >= info.high_seqno
            );
            let tables = self.map.tables();
            let rows = tables.rows(TABLES[0]);
            for ((_, key), value) in live.range(..(1, Vec::new())) {
                assert_eq!(rows.get(key), value.as_ref());
            }
        }
        Ok(())
    }
}
