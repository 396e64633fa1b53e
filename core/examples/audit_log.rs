//! An audit log, in a file of its own, with every version of every account and the value before it.
//!
//! The feed keeps history, so the log loses nothing while it is stopped or stalled. Each batch and
//! its position go in one transaction of the log, so it also repeats nothing.

use std::path::Path;

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use seqfeed::stores::redb::{Options, RedbFeed, Retention};
use seqfeed::{Batch, Config, OldValue, PartitionId, Position, Positions, Request, Subscription};

type Result<T = ()> = std::result::Result<T, seqfeed::BoxError>;

/// A key, its old value, its new one, and whether the change ends its transaction.
type Line<'a> = (&'a [u8], Option<&'a [u8]>, Option<&'a [u8]>, bool);

const LINES: TableDefinition<(PartitionId, u64), Line> = TableDefinition::new("lines");
const POSITIONS: TableDefinition<PartitionId, &[u8]> = TableDefinition::new("positions");

struct AuditLog(Database);

impl AuditLog {
    fn open(path: &Path) -> Result<Self> {
        let database = Database::create(path)?;
        let txn = database.begin_write()?;
        drop((txn.open_table(LINES)?, txn.open_table(POSITIONS)?));
        txn.commit()?;
        Ok(Self(database))
    }

    fn subscribe(&self, feed: &RedbFeed) -> Result<Subscription> {
        let mut saved = Positions::new();
        for row in self.0.begin_read()?.open_table(POSITIONS)?.iter()? {
            saved.set(Position::from_bytes(row?.1.value())?);
        }
        let request = Request::from(saved).every_version().old_values();
        Ok(feed.engine().subscribe(request)?)
    }

    /// Records at least `count` changes. It fails if retention has passed the log, or the source has
    /// lost what the log holds, since an auditor must hear of either.
    fn follow(&self, subscription: &mut Subscription, count: usize) -> Result {
        let (mut batches, mut recorded) = (subscription.batches(), 0);
        let txn = self.0.begin_write()?;
        while recorded < count {
            recorded += record(&txn, &batches.next().ok_or("the feed has closed")??)?;
        }
        Ok(txn.commit()?)
    }
}

fn record(txn: &redb::WriteTransaction, batch: &Batch) -> Result<usize> {
    let mut lines = txn.open_table(LINES)?;
    for version in batch.versions() {
        let change = version.change();
        let old = match version.old_value() {
            OldValue::Value(value) => Some(value),
            OldValue::Absent => None,
            OldValue::Unknown => return Err("an account was changed around the feed".into()),
        };
        let new = (!change.op().is_tombstone()).then(|| change.value());
        let line = (change.key(), old, new, version.ends_transaction());
        lines.insert((batch.partition(), change.seqno().0), line)?;
    }
    let position = batch.position().to_bytes();
    (txn.open_table(POSITIONS)?).insert(batch.partition(), position.as_slice())?;
    Ok(batch.changes().count())
}

const ACCOUNTS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("accounts");
const NAMES: [&[u8]; 2] = [b"ada", b"grace"];
const BUDGET_BYTES: usize = 128 << 10;
const VALUE_BYTES: usize = 8 << 10;

fn attach(path: &Path) -> Result<RedbFeed> {
    let options = Options::new(Config::new().memory_budget_bytes(BUDGET_BYTES))
        .table(ACCOUNTS)
        .keep_history(Retention::Bytes(64 << 20))
        .keep_old_values(true);
    Ok(RedbFeed::attach(Database::create(path)?, options)?)
}

/// What each account holds after a round. Every tenth round closes them.
fn statement(round: usize) -> Option<Vec<u8>> {
    (!round.is_multiple_of(10)).then(|| format!("{round:<VALUE_BYTES$}").into_bytes())
}

/// Changes both accounts in one transaction for each round, and returns how many changes that is.
fn write(feed: &RedbFeed, rounds: std::ops::Range<usize>) -> Result<usize> {
    for round in rounds.clone() {
        let txn = feed.begin_write()?;
        let mut accounts = txn.open_table(ACCOUNTS)?;
        for name in NAMES {
            match statement(round) {
                Some(statement) => _ = accounts.insert(name, statement.as_slice())?,
                None => _ = accounts.remove(name)?,
            }
        }
        drop(accounts);
        txn.commit()?;
    }
    Ok(rounds.len() * NAMES.len())
}

fn main() -> Result {
    let folder = tempfile::tempdir()?;
    let [bank, audit] = ["bank", "audit"].map(|name| folder.path().join(name));
    let (feed, log) = (attach(&bank)?, AuditLog::open(&audit)?);
    let mut subscription = log.subscribe(&feed)?;
    log.follow(&mut subscription, write(&feed, 1..6)?)?;

    println!("the log stalls while ten times the memory budget is written");
    let count = write(&feed, 6..106)?;
    let written_bytes = (6..106).filter_map(statement).flatten().count() * NAMES.len();
    assert!(written_bytes >= 10 * BUDGET_BYTES);
    log.follow(&mut subscription, count)?;

    println!("both restart, with changes that the log has not seen");
    let count = write(&feed, 106..120)?;
    feed.compact()?;
    drop((subscription, feed, log));
    let (feed, log) = (attach(&bank)?, AuditLog::open(&audit)?);
    let count = count + write(&feed, 120..125)?;
    log.follow(&mut log.subscribe(&feed)?, count)?;

    let lines = log.0.begin_read()?.open_table(LINES)?;
    let mut lines = lines.iter()?;
    for (round, name) in (1..125).flat_map(|round| NAMES.map(|name| (round, name))) {
        let (old, new) = (statement(round - 1), statement(round));
        let expected = (name, old.as_deref(), new.as_deref(), name == NAMES[1]);
        let (_, line) = lines.next().ok_or("the log is short")??;
        assert!(line.value() == expected, "round {round}");
    }
    assert!(lines.next().is_none());
    println!("the log has every version of both accounts, each with the one before it");
    Ok(())
}

#[test]
fn runs() -> Result {
    main()
}
