//! The group commit: whatever has queued up is written, synced once, and only then answered.

use std::collections::HashMap;
use std::mem::discriminant;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use redb::{ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition};
use seqfeed::net::{Condition, Document, Key, Refusal, Write, Written};
use seqfeed::stores::redb::{RedbFeed, WriteError};
use seqfeed::{Durability, Partition, PartitionId, Requirement, Role, SyncWrite, partition_of};
use tokio::sync::{mpsc, oneshot};

use super::failure::Failure;

const MAX_GROUP_JOBS: usize = 16_384;

pub type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

pub enum Job {
    Get(Key, Reply<Document>),
    Write(Write, Reply<Written>),
    /// Answered with the prepare, and then its outcome.
    Prepare(Write, Requirement, Reply<(Written, SyncWrite)>),
    Sync(Reply<()>),
}

/// Sends a reply, or in its place the failure of the group.
type Delivery = Box<dyn FnOnce(Option<&str>)>;

fn delivery<T: 'static>(reply: Reply<T>, outcome: Result<T, Refusal>) -> Delivery {
    Box::new(|failure| {
        drop(reply.send(failure.map_or(outcome, |cause| Err(Refusal::Failed(cause.to_owned())))))
    })
}

/// An outer error is the store's, and an inner one is for one request.
type Outcome<T> = Result<Result<T, Refusal>>;

pub struct Committer {
    feed: Arc<RedbFeed>,
    /// After an I/O error, redb does nothing more until it is opened again.
    failure: Failure,
    last_cas: u64,
}

impl Committer {
    pub fn new(feed: Arc<RedbFeed>, failure: Failure) -> Self {
        Self {
            feed,
            failure,
            last_cas: 0,
        }
    }

    pub fn run(mut self, mut queue: mpsc::Receiver<Job>) {
        let mut jobs = Vec::new();
        while queue.blocking_recv_many(&mut jobs, MAX_GROUP_JOBS) > 0 {
            let needs_sync = jobs
                .iter()
                .any(|job| matches!(job, Job::Write(..) | Job::Sync(_)));
            let (mut jobs, mut deliveries) = (jobs.drain(..).peekable(), Vec::new());
            while let Some(first) = jobs.next() {
                let kind = discriminant(&first);
                let alike = std::iter::from_fn(|| jobs.next_if(|job| discriminant(job) == kind));
                self.do_alike([first].into_iter().chain(alike), &mut deliveries);
            }
            if needs_sync {
                self.unless_failed(|this| Ok(this.feed.sync()?));
            }
            let failure = self.failure.get();
            deliveries.into_iter().for_each(|deliver| deliver(failure));
        }
    }

    fn unless_failed<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let outcome = self.failure.get().is_none().then(|| work(self))?;
        outcome
            .inspect_err(|cause| {
                // An adapter's error may quote a key, so only the log has it.
                tracing::error!(cause = ?format!("{cause:#}"), "the store has failed");
                self.failure.set("the node's log says why");
            })
            .ok()
    }

    /// Plain writes share one transaction, and prepares another.
    fn do_alike(&mut self, jobs: impl Iterator<Item = Job>, deliveries: &mut Vec<Delivery>) {
        fn deliver_all<T: 'static>(
            replies: Vec<Reply<T>>,
            outcomes: Option<Vec<Result<T, Refusal>>>,
        ) -> impl Iterator<Item = Delivery> {
            let mut outcomes = outcomes.into_iter().flatten();
            replies
                .into_iter()
                .map(move |reply| delivery(reply, outcomes.next().unwrap_or(Err(Refusal::Busy))))
        }
        let (mut writes, mut prepares) = ((Vec::new(), Vec::new()), (Vec::new(), Vec::new()));
        for job in jobs {
            match job {
                Job::Get(key, reply) => {
                    let read = self.unless_failed(|this| this.read(&key));
                    deliveries.push(delivery(reply, read.unwrap_or(Err(Refusal::Busy))));
                }
                Job::Write(write, reply) => writes.extend([(write, reply)]),
                Job::Prepare(write, requirement, reply) => {
                    prepares.extend([((write, requirement), reply)])
                }
                Job::Sync(reply) => deliveries.push(delivery(reply, Ok(()))),
            }
        }
        if !writes.0.is_empty() {
            deliveries.extend(deliver_all(
                writes.1,
                self.unless_failed(|this| this.write(&writes.0)),
            ));
        }
        if !prepares.0.is_empty() {
            deliveries.extend(deliver_all(
                prepares.1,
                self.unless_failed(|this| this.prepare(&prepares.0)),
            ));
        }
    }

    /// The time in nanoseconds, so that it differs from those of earlier runs and other nodes.
    fn next_cas(&mut self) -> u64 {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |since| since.as_nanos() as u64);
        self.last_cas = now.max(self.last_cas + 1);
        self.last_cas
    }

    fn read(&self, key: &Key) -> Outcome<Document> {
        let partition = partition_for(&self.feed, key)?;
        let is_active = || partition.info().role == Some(Role::Active);
        let (was_active, has_inherited_prepare) = (
            is_active(),
            partition.has_inherited_prepare(key.collection, &key.bytes),
        );
        let txn = self.feed.database().begin_read()?;
        let name = match self.feed.table_name(key.collection) {
            _ if !(was_active && is_active()) => return Ok(Err(Refusal::NotActive)),
            _ if has_inherited_prepare => return Ok(Err(Refusal::Recommitting)),
            None => return Ok(Err(Refusal::UnknownCollection)),
            Some(name) => name,
        };
        let table = txn.open_table(TableDefinition::<&[u8], &[u8]>::new(&name))?;
        let Some(value) = table.get(key.bytes.as_slice())? else {
            return Ok(Err(Refusal::NotFound));
        };
        let (_, metadata) = self
            .feed
            .metadata(&txn, key.collection, &key.bytes)?
            .unwrap_or_default();
        Ok(Ok(Document::new(value.value().to_vec(), metadata)))
    }

    fn write(&mut self, writes: &[Write]) -> Result<Vec<Result<Written, Refusal>>> {
        let feed = Arc::clone(&self.feed);
        let mut txn = feed.begin_write()?;
        txn.set_durability(Durability::Buffered);
        let mut checks = Checks::new(&feed)?;
        let has_conditions = writes
            .iter()
            .any(|write| write.condition != Condition::Always);
        let mut outcomes = Vec::with_capacity(writes.len());
        for writes in writes.chunk_by(|a, b| a.key.collection == b.key.collection) {
            let name = feed.table_name(writes[0].key.collection);
            let Some(mut table) = name
                .map(|name| txn.open_table(TableDefinition::new(&name)))
                .transpose()?
            else {
                outcomes.extend(writes.iter().map(|_| Err(Refusal::UnknownCollection)));
                continue;
            };
            for write in writes {
                let cas = self.next_cas();
                let outcome = match checks
                    .admit(write)?
                    .map(|uuid| (uuid, table.apply(write.edit(cas))))
                {
                    Ok((uuid, Ok(Some(seqno)))) => Ok(Written::new(cas, seqno, uuid)),
                    Ok((_, Ok(None))) => Err(Refusal::NotFound),
                    Ok((_, Err(WriteError::TooLarge(_)))) => Err(Refusal::TooLarge),
                    Ok((_, Err(WriteError::Unavailable(cause)))) => Err(cause.into()),
                    Ok((_, Err(WriteError::Stage(cause)))) => Err(cause.into()),
                    Ok((_, Err(cause))) => return Err(cause.into()),
                    Err(refusal) => Err(refusal),
                };
                if has_conditions && outcome.is_ok() {
                    checks
                        .changed
                        .insert(&write.key, write.content.as_ref().map(|_| cas));
                }
                outcomes.push(outcome);
            }
        }
        drop(checks);
        txn.commit()?;
        Ok(outcomes)
    }

    fn prepare(
        &mut self,
        writes: &[(Write, Requirement)],
    ) -> Result<Vec<Result<(Written, SyncWrite), Refusal>>> {
        let feed = Arc::clone(&self.feed);
        let mut prepares = feed.engine().begin_prepares()?;
        let mut checks = Checks::new(&feed)?;
        let mut outcomes = Vec::with_capacity(writes.len());
        for (write, requirement) in writes {
            let (cas, partition) = (self.next_cas(), partition_for(&feed, &write.key)?.id());
            outcomes.push(checks.admit(write)?.and_then(|uuid| {
                feed.table_name(write.key.collection)
                    .ok_or(Refusal::UnknownCollection)?;
                let prepared = prepares.add(partition, write.edit(cas), *requirement)?;
                Ok((Written::new(cas, prepared.prepared_seqno(), uuid), prepared))
            }));
        }
        drop(checks);
        prepares.commit()?;
        Ok(outcomes)
    }
}

fn partition_for(feed: &RedbFeed, key: &Key) -> Result<Partition> {
    let engine = feed.engine();
    Ok(engine.partition(partition_of(&key.bytes, engine.partition_count()))?)
}

/// Judges writes. Make it under the write lock, so that no role or document changes meanwhile.
struct Checks<'a> {
    feed: &'a RedbFeed,
    before: ReadTransaction,
    /// The CAS that this transaction has given a key, or `None` if it has deleted it.
    changed: HashMap<&'a Key, Option<u64>>,
    /// The uuid of each partition that is active.
    branches: HashMap<PartitionId, Option<u64>>,
}

impl<'a> Checks<'a> {
    fn new(feed: &'a RedbFeed) -> Result<Self> {
        Ok(Self {
            feed,
            before: feed.database().begin_read()?,
            changed: HashMap::new(),
            branches: HashMap::new(),
        })
    }

    /// The uuid of the branch that the write will be on.
    fn admit(&mut self, Write { key, condition, .. }: &Write) -> Outcome<u64> {
        let partition = partition_for(self.feed, key)?;
        let branch = self.branches.entry(partition.id()).or_insert_with(|| {
            let info = partition.info();
            info.failover_log
                .first()
                .filter(|_| info.role == Some(Role::Active))
                .map(|branch| branch.uuid)
        });
        let Some(uuid) = *branch else {
            return Ok(Err(Refusal::NotActive));
        };
        let current = match self.changed.get(key) {
            _ if *condition == Condition::Always => return Ok(Ok(uuid)),
            _ if partition.has_inherited_prepare(key.collection, &key.bytes) => {
                return Ok(Err(Refusal::Recommitting));
            }
            Some(&cas) => cas,
            None => self
                .feed
                .metadata(&self.before, key.collection, &key.bytes)?
                .map(|(_, metadata)| metadata.cas),
        };
        Ok(condition.check(current).map(|()| uuid))
    }
}
