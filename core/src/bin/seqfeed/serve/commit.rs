//! The group commit: the one thread that writes the node's documents, for `Host`. It also makes
//! the reads that must follow a write.
//!
//! It takes all queued requests as a group, runs them in order, syncs once, and only then replies.
//! If the store fails meanwhile, every request of the group is refused.

use std::collections::HashMap;
use std::mem::discriminant;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use redb::{ReadTransaction, ReadableTable, TableDefinition};
use seqfeed::net::{Condition, Document, Key, Refusal, Write, Written};
use seqfeed::stores::redb::{RedbFeed, WriteError};
use seqfeed::{Durability, PartitionId, Requirement, Role, SyncWrite};
use tokio::sync::{mpsc, oneshot};

use super::failure::NodeFailure;
use super::read::{self, RequestResult, live_table_name, open_table, partition_for};
use super::unsynced::{KeyHash, UnsyncedKeys};

const MAX_GROUP_REQUESTS: usize = 16_384;

pub type ReplySender<T> = oneshot::Sender<Result<T, Refusal>>;

pub enum DocumentRequest {
    Get(Key, ReplySender<Document>),
    Write(Write, KeyHash, ReplySender<Written>),
    /// A durable write. The reply has the prepare's seqno, and a future for its outcome.
    Prepare(Write, Requirement, ReplySender<(Written, SyncWrite)>),
}

/// Sends a reply after the group's sync, or in its place the failure that it is given.
type PendingReply = Box<dyn FnOnce(Option<&str>)>;

fn pending_reply<T: 'static>(reply: ReplySender<T>, outcome: Result<T, Refusal>) -> PendingReply {
    Box::new(|failure| {
        drop(reply.send(failure.map_or(outcome, |cause| Err(Refusal::Failed(cause.to_owned())))))
    })
}

/// Pairs replies with outcomes. A failed node has no outcomes, and its failure is sent instead.
fn pending_replies<T: 'static>(
    replies: Vec<ReplySender<T>>,
    outcomes: Option<Vec<Result<T, Refusal>>>,
) -> impl Iterator<Item = PendingReply> {
    let mut outcomes = outcomes.into_iter().flatten();
    let send = move |reply| pending_reply(reply, outcomes.next().unwrap_or(Err(Refusal::Busy)));
    replies.into_iter().map(send)
}

pub struct Committer {
    feed: Arc<RedbFeed>,
    /// After an I/O error, redb does nothing more until it is opened again.
    failure: NodeFailure,
    unsynced: Arc<UnsyncedKeys>,
    last_cas: u64,
}

impl Committer {
    pub fn new(feed: Arc<RedbFeed>, failure: NodeFailure, unsynced: Arc<UnsyncedKeys>) -> Self {
        Self {
            feed,
            failure,
            unsynced,
            last_cas: 0,
        }
    }

    pub fn run(mut self, mut queue: mpsc::Receiver<DocumentRequest>) {
        let mut requests = Vec::new();
        while queue.blocking_recv_many(&mut requests, MAX_GROUP_REQUESTS) > 0 {
            let written = Vec::from_iter(requests.iter().filter_map(|request| match request {
                DocumentRequest::Write(_, hash, _) => Some(*hash),
                _ => None,
            }));
            let (mut requests, mut pending) = (requests.drain(..).peekable(), Vec::new());
            while let Some(first) = requests.next() {
                let kind = discriminant(&first);
                let same_kind =
                    std::iter::from_fn(|| requests.next_if(|next| discriminant(next) == kind));
                self.run_same_kind([first].into_iter().chain(same_kind), &mut pending);
            }
            if !written.is_empty() {
                self.unless_failed(|this| Ok(this.feed.sync()?));
            }
            // This precedes the replies, so that a read which follows one is not queued.
            written
                .into_iter()
                .for_each(|hash| self.unsynced.remove(hash));
            let failure = self.failure.get();
            pending.into_iter().for_each(|send| send(failure));
        }
    }

    fn unless_failed<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        self.failure.clone().unless_set(|| work(self))
    }

    /// Runs consecutive requests of one kind. Plain writes share a transaction, and so do prepares.
    fn run_same_kind(
        &mut self,
        requests: impl Iterator<Item = DocumentRequest>,
        pending: &mut Vec<PendingReply>,
    ) {
        let (mut writes, mut write_replies) = (Vec::new(), Vec::new());
        let (mut prepares, mut prepare_replies) = (Vec::new(), Vec::new());
        for request in requests {
            match request {
                DocumentRequest::Get(key, reply) => {
                    let read = self.unless_failed(|this| {
                        read::finish(&this.feed, &key, read::begin(&this.feed, &key))
                    });
                    pending.push(pending_reply(reply, read.unwrap_or(Err(Refusal::Busy))));
                }
                DocumentRequest::Write(write, _, reply) => {
                    writes.push(write);
                    write_replies.push(reply);
                }
                DocumentRequest::Prepare(write, requirement, reply) => {
                    prepares.push((write, requirement));
                    prepare_replies.push(reply);
                }
            }
        }
        if !writes.is_empty() {
            let outcomes = self.unless_failed(|this| this.write(&writes));
            pending.extend(pending_replies(write_replies, outcomes));
        }
        if !prepares.is_empty() {
            let outcomes = self.unless_failed(|this| this.prepare(&prepares));
            pending.extend(pending_replies(prepare_replies, outcomes));
        }
    }

    /// Returns a rising CAS. It is the time in nanoseconds, so other runs and nodes do not repeat
    /// it.
    fn next_cas(&mut self) -> u64 {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |since| since.as_nanos() as u64);
        self.last_cas = now.max(self.last_cas + 1);
        self.last_cas
    }

    fn write(&mut self, writes: &[Write]) -> Result<Vec<Result<Written, Refusal>>> {
        let feed = Arc::clone(&self.feed);
        let mut txn = feed.begin_write()?;
        txn.set_durability(Durability::Buffered);
        let mut validator = WriteValidator::new(&feed)?;
        let has_conditions = writes
            .iter()
            .any(|write| write.condition != Condition::Always);
        let mut outcomes = Vec::with_capacity(writes.len());
        for writes in writes.chunk_by(|a, b| a.key.collection == b.key.collection) {
            let name = live_table_name(&feed, writes[0].key.collection);
            let Some(mut table) = name
                .map(|name| txn.open_table(TableDefinition::<&[u8], &[u8]>::new(&name)))
                .transpose()?
            else {
                outcomes.extend(writes.iter().map(|_| Err(Refusal::UnknownCollection)));
                continue;
            };
            for write in writes {
                let cas = self.next_cas();
                let admitted = validator.admit(write)?;
                let outcome = match admitted.map(|uuid| (uuid, table.apply(write.edit(cas)))) {
                    Ok((uuid, Ok(Some(seqno)))) => Ok(Written::new(cas, seqno, uuid)),
                    Ok((_, Ok(None))) => Err(Refusal::NotFound),
                    Ok((_, Err(WriteError::TooLarge(_)))) => Err(Refusal::TooLarge),
                    Ok((_, Err(WriteError::Unavailable(cause)))) => Err(cause.into()),
                    Ok((_, Err(WriteError::Stage(cause)))) => Err(cause.into()),
                    Ok((_, Err(cause))) => return Err(cause.into()),
                    Err(refusal) => Err(refusal),
                };
                if has_conditions && outcome.is_ok() {
                    let new_cas = write.content.as_ref().map(|_| cas);
                    validator.changed.insert(&write.key, new_cas);
                }
                outcomes.push(outcome);
            }
        }
        drop(validator);
        txn.commit()?;
        Ok(outcomes)
    }

    fn prepare(
        &mut self,
        writes: &[(Write, Requirement)],
    ) -> Result<Vec<Result<(Written, SyncWrite), Refusal>>> {
        let feed = Arc::clone(&self.feed);
        let mut prepares = feed.engine().begin_prepares()?;
        let mut validator = WriteValidator::new(&feed)?;
        let mut outcomes = Vec::with_capacity(writes.len());
        for (write, requirement) in writes {
            let (cas, partition) = (self.next_cas(), partition_for(&feed, &write.key)?.id());
            outcomes.push(validator.admit(write)?.and_then(|uuid| {
                live_table_name(&feed, write.key.collection).ok_or(Refusal::UnknownCollection)?;
                let prepared = prepares.add(partition, write.edit(cas), *requirement)?;
                Ok((Written::new(cas, prepared.prepared_seqno(), uuid), prepared))
            }));
        }
        drop(validator);
        prepares.commit()?;
        Ok(outcomes)
    }
}

/// Checks the role and the condition of each write in a transaction. Create it under the host's
/// write lock, so that no role or document changes meanwhile.
struct WriteValidator<'a> {
    feed: &'a RedbFeed,
    before: ReadTransaction,
    /// The CAS that this transaction has given a key, or `None` if it has deleted it.
    changed: HashMap<&'a Key, Option<u64>>,
    /// Each partition's current branch uuid, or `None` if the partition is not active.
    branches: HashMap<PartitionId, Option<u64>>,
}

impl<'a> WriteValidator<'a> {
    fn new(feed: &'a RedbFeed) -> Result<Self> {
        Ok(Self {
            feed,
            before: feed.database().begin_read()?,
            changed: HashMap::new(),
            branches: HashMap::new(),
        })
    }

    /// Returns the uuid of the branch that the write will be on, or why the write is refused.
    fn admit(&mut self, Write { key, condition, .. }: &Write) -> RequestResult<u64> {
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
            None if matches!(condition, Condition::Cas(_)) => self
                .feed
                .metadata(&self.before, key.collection, &key.bytes)?
                .map(|(_, metadata)| metadata.cas),
            // The other conditions ask only whether the document exists. Its row shows that,
            // and costs far less to find than its CAS in the compacted history.
            None => match open_table(self.feed, &self.before, key.collection)? {
                Some(table) => table.get(key.bytes.as_slice())?.map(|_| 0),
                None => return Ok(Err(Refusal::UnknownCollection)),
            },
        };
        Ok(condition.check(current).map(|()| uuid))
    }
}
