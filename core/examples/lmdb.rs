//! A durable feed on LMDB, and a replica of it: `cargo run --example lmdb --features net,testing`.
//! Each table is a named database of LMDB's. The unnamed one must have no rows of its own.

use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::{Arc, Mutex};
use std::{collections::HashMap, ffi::CString, fs::File, path::Path};

use heed::types::{Bytes, DecodeIgnore, Str};
use heed::{CommitOrAbort, Database, Env, EnvFlags, EnvOpenOptions, RoTxn, WithoutTls};
use seqfeed::stores::map::{ApplyError, Feed, Map, MapSnapshot, Options, RowVisitor, WriteBatch};
use seqfeed::{BoxError, Config, Limits, Request, Role, net::Node};

type Result<T = (), E = BoxError> = std::result::Result<T, E>;
type Table = Database<'static, Bytes, Bytes>;
type Tables = Arc<HashMap<String, Table>>;
type Visitor<'a> = dyn FnMut(&[u8], &[u8]) + 'a;

#[derive(Debug)]
pub struct Lmdb {
    env: Env<WithoutTls>,
    /// A transaction can use only the databases that were open when it began.
    tables: Mutex<Tables>,
    /// LMDB lets in any number of processes, but a map can have only one feed.
    _lock: File,
}

impl Lmdb {
    pub fn open(folder: &Path, flags: EnvFlags) -> Result<Self> {
        let _lock = File::create(folder.join("feed.lock"))?;
        _lock.try_lock().map_err(|_| "the folder is in use")?;
        // One thread may hold several snapshots, so they cannot use LMDB's slot for the thread.
        let mut options = EnvOpenOptions::new().read_txn_without_tls();
        options.map_size(1 << 36).max_dbs(8192);
        #[allow(unsafe_code)]
        // SAFETY: nothing but LMDB changes the files that it maps.
        let env = unsafe { options.flags(flags).open(folder)? };
        let names = env.open_databases_and_commit(env.read_txn()?, |opener, txn| {
            let main = opener.open_database::<Str, DecodeIgnore>(txn, None)?;
            let rows = main.ok_or("LMDB has no main database")?.iter(txn)?;
            let names: Result<Vec<_>> = rows.map(|row| Ok(row?.0.to_owned())).collect();
            names.map(CommitOrAbort::<(), _>::Abort)
        });
        let tables = Mutex::default();
        let lmdb = Self { env, tables, _lock };
        for name in names?.unwrap_abort() {
            lmdb.table(&name)?;
        }
        Ok(lmdb)
    }

    /// Opens a table, or creates it. The thread must have no write transaction.
    fn table(&self, name: &str) -> Result<Table> {
        if let Some(&table) = self.tables.lock().unwrap().get(name) {
            return Ok(table);
        }
        let env = &self.env;
        let created = env.create_databases_and_commit(env.write_txn()?, |opener, txn| {
            let table = opener.create_database(txn, Some(name));
            table.map(CommitOrAbort::<_, ()>::Commit)
        });
        let table = created?.unwrap_commit();
        Arc::make_mut(&mut self.tables.lock().unwrap()).insert(name.to_owned(), table);
        Ok(table)
    }

    fn write(&self, batch: &WriteBatch) -> Result<heed::RwTxn<'_>> {
        let tables = batch.tables().map(|(name, _)| self.table(name));
        let tables = tables.collect::<Result<Vec<_>>>()?;
        let mut txn = self.env.write_txn()?;
        for (table, (_, writes)) in tables.iter().zip(batch.tables()) {
            for (key, value) in writes {
                match value {
                    Some(value) => table.put(&mut txn, key, value)?,
                    None => _ = table.delete(&mut txn, key)?,
                }
            }
        }
        Ok(txn)
    }
}

impl Map for Lmdb {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>> {
        let tables = self.tables.lock().unwrap();
        Ok(Box::new(Snapshot(self.env.read_txn()?, tables.clone())))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        let txn = self.write(batch).map_err(ApplyError::NotCommitted)?;
        Ok(txn.commit()?)
    }

    fn sync(&self) -> Result {
        Ok(self.env.force_sync()?)
    }

    fn check_table(&self, name: &str) -> Result {
        Ok(CString::new(name).map(drop)?)
    }

    fn limits(&self) -> Limits {
        let limits = Limits::default().no_empty_key();
        limits.key_bytes(self.env.max_key_size())
    }
}

struct Snapshot<'a>(RoTxn<'a, WithoutTls>, Tables);

impl MapSnapshot for Snapshot<'_> {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result {
        if let Some(table) = self.1.get(table) {
            table.get(&self.0, key)?.map(visit);
        }
        Ok(())
    }

    fn scan(&self, table: &str, from: &[u8], to: Option<&[u8]>, visit: &mut RowVisitor) -> Result {
        let Some(table) = self.1.get(table) else {
            return Ok(());
        };
        // LMDB refuses the empty key even as a bound.
        let from = (!from.is_empty()).then_some(Included(from));
        let range = (from.unwrap_or(Unbounded), to.map_or(Unbounded, Excluded));
        for row in table.range(&self.0, &range)? {
            let (key, value) = row?;
            if visit(key, value).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn last(&self, table: &str, from: &[u8], to: &[u8], visit: &mut Visitor) -> Result {
        if let Some(table) = self.1.get(table)
            && let Some((key, value)) = table.get_lower_than(&self.0, to)?
            && key >= from
        {
            visit(key, value);
        }
        Ok(())
    }
}

/// With this a power cut takes at most the last batch. `NO_SYNC` is faster, but may damage the file.
const SAFE: EnvFlags = EnvFlags::NO_META_SYNC;

fn attach(folder: &Path, role: Role) -> Result<Feed> {
    let options = Options::new(Config::new().role(role)).table("users");
    Ok(Feed::attach(Lmdb::open(folder, SAFE)?, options)?)
}

#[tokio::main]
async fn main() -> Result {
    let folders = [tempfile::tempdir()?, tempfile::tempdir()?];
    let source = attach(folders[0].path(), Role::Active)?;
    let replica = attach(folders[1].path(), Role::Replica)?;
    let a = Node::builder(&source, "a", "127.0.0.1:0").start().await?;
    let b = Node::builder(&replica, "b", "127.0.0.1:0");
    let _b = b.replica_of(a.local_addr().to_string()).start().await?;

    let txn = source.begin_write()?;
    txn.open_table("users")?.insert(b"ada", b"1815")?;
    let seqno = txn.open_table("users")?.insert(b"alan", b"1912")?;
    txn.commit()?;

    let request = Request::from_start().until(0, seqno);
    for batch in replica.engine().subscribe(request)?.batches() {
        batch?
            .changes()
            .for_each(|change| println!("the replica has {change:?}"));
    }
    Ok(())
}

#[test]
fn the_demonstration_runs_and_a_second_feed_is_refused() -> Result {
    let folder = tempfile::tempdir()?;
    let _feed = attach(folder.path(), Role::Active)?;
    let second = attach(folder.path(), Role::Active);
    assert_eq!(second.unwrap_err().to_string(), "the folder is in use");
    main()
}

#[test]
fn lmdb_conforms() -> Result {
    let open = |folder: &Path| Lmdb::open(folder, EnvFlags::NO_SYNC);
    Ok(seqfeed::stores::conformance::check_map(open)?)
}
