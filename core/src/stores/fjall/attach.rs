//! Checking a database, and making it ready for an engine.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use fjall::{Database, Keyspace};

use super::batch::decode_head;
use super::draft::Draft;
use super::error::{AttachError, Damage, FileError, TableError};
use super::files::{Files, existing, unfed_rows};
use super::layout::{FORMAT, Kind, META, RECORDS, RESETTING_KEY, is_keyspace_name};
use super::options::Options;
use super::store::{FjallStore, load_states};
use super::tidy::tidy;
use super::view::PartitionView;
use crate::change::{Edit, Seqno};
use crate::stores::adapter::catalog::{CATALOG_KEY, Catalog, FORMAT_KEY, RESERVED_PREFIX};
use crate::stores::adapter::feed::start_afresh;
use crate::stores::adapter::roster::Roster;
use crate::sync::Arc;

/// Opens the feed's records, or starts them. The checks come before the first write.
///
/// New tables are added once the engine is open, and so on a new branch: the database may have
/// lost changes that a reader holds, and adoption reuses their seqnos.
pub(super) fn prepare(db: Database, options: &Options) -> Result<Arc<FjallStore>, AttachError> {
    options.config.check()?;
    let partitions = options.config.partitions;
    let stored = read_catalog(&db, partitions)?;
    let is_new = stored.is_none();
    let catalog = stored.unwrap_or_else(|| Catalog::new(partitions));
    for name in options.tables.iter().filter(|name| !catalog.has(name)) {
        check_rows(&db, name)?;
    }

    let files = Files::open(db, Roster::new(catalog, options.keep_tombstones));
    let store = FjallStore::new(files.map_err(FileError::from)?, options.group_window);
    let store = Arc::new(store);
    if is_new {
        // A changed copy is what gets saved.
        (store.lock()).write(|_, catalog| Ok::<_, FileError>(_ = Arc::make_mut(catalog)))?;
    }
    finish_reset(&store.files).map_err(FileError::from)?;
    tidy(&store.files)?;

    if options.verify && !tables_agree(&store.files)? {
        for fed in &store.files.listed().catalog.tables {
            check_rows(&store.files.db, &fed.name)?;
        }
        let reset = || Ok(reset(&store)?);
        start_afresh(&store, &options.config, AttachError::Diverged, reset)?;
    }
    Ok(store)
}

/// Fails if `name` cannot be fed, or has a row that is too large.
fn check_rows(db: &Database, name: &str) -> Result<(), TableError> {
    for row in unfed_rows(db, name)?.iter().flat_map(Keyspace::iter) {
        let (key, value) = row.into_inner().map_err(FileError::from)?;
        TableError::check_row(name, Edit::put(&key, &value))?;
    }
    Ok(())
}

/// `None` if the database has never had a feed. It also reads what the engine will need.
fn read_catalog(db: &Database, configured: u16) -> Result<Option<Catalog>, AttachError> {
    if !has_feed(db).map_err(FileError::from)? {
        return Ok(None);
    }
    let own =
        |name: &str| Ok::<_, FileError>(existing(db, name)?.ok_or(Damage::Table(name.into()))?);
    let meta = own(META)?;
    let row = |key| meta.get(key).map_err(FileError::from);
    // The format comes first: a newer one may have other keyspaces.
    AttachError::check_format(row(FORMAT_KEY)?.as_deref(), FORMAT)?;
    let catalog = Catalog::from_row(row(CATALOG_KEY)?.as_deref()).map_err(FileError::from)?;
    if !catalog.tables.iter().all(|fed| is_keyspace_name(&fed.name)) {
        return Err(FileError::from(Damage::Catalog).into());
    }
    AttachError::check_partitions(catalog.partitions, configured)?;

    let records = own(RECORDS)?;
    load_states(&records)?;
    for partition in 0..configured {
        let row = (records.get(Kind::Head.of(partition))).map_err(FileError::from)?;
        decode_head(row, partition).map_err(FileError::from)?;
    }
    Ok(Some(catalog))
}

/// A crash in the first attach may leave keyspaces of ours that are empty.
fn has_feed(db: &Database) -> fjall::Result<bool> {
    for name in db.list_keyspace_names() {
        if name.starts_with(RESERVED_PREFIX)
            && let Some(keyspace) = existing(db, &name)?
            && !keyspace.is_empty()?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether the fed tables hold just what a backfill would give.
///
/// They do if every recorded value is in its table, and no table has more rows than that.
fn tables_agree(files: &Files) -> Result<bool, FileError> {
    let listed = files.listed();
    // By name, since a table that was dropped and created again may have two ids.
    let mut recorded = BTreeMap::<String, usize>::new();
    for partition in 0..listed.catalog.partitions {
        let view = PartitionView::open(files, partition)?;
        let walked = view.walk(Seqno::ZERO, |entry| {
            if !entry.op.is_tombstone() {
                let (rows, Some(_)) = view.row_of(entry)? else {
                    return Ok(ControlFlow::Break(()));
                };
                *recorded.entry(rows.name().to_owned()).or_default() += 1;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        if walked.is_break() {
            return Ok(false);
        }
    }
    for (name, keyspace) in &listed.keyspaces {
        let rows = files.rows(keyspace.clone());
        let held = (rows.after(None)).try_fold(0, |count, row| row.map(|_| count + 1))?;
        let is_adopted = listed.catalog.named(name).all(|fed| fed.is_adopted);
        if is_adopted && held != recorded.get(name).copied().unwrap_or(0) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Discards the records.
fn reset(store: &FjallStore) -> Result<(), FileError> {
    begin_reset(store)?;
    Ok(finish_reset(&store.files)?)
}

/// The mark lets the next attach finish the reset after a crash.
fn begin_reset(store: &FjallStore) -> Result<(), FileError> {
    store.lock().write(|batch, catalog| {
        Arc::make_mut(catalog).forget_rows();
        (batch.draft).set(&store.files.meta, RESETTING_KEY.as_bytes(), Some(&[]));
        Ok(())
    })
}

fn finish_reset(files: &Files) -> fjall::Result<()> {
    if !files.meta.contains_key(RESETTING_KEY)? {
        return Ok(());
    }
    // Part of a clear is durable at once, so the mark must be so already.
    files.sync()?;
    files.records.clear()?;
    let mut draft = Draft::new(files);
    draft.set(&files.meta, RESETTING_KEY.as_bytes(), None);
    files.commit(draft.into_batch(), None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stores::fjall::FjallFeed;
    use crate::{Config, Event, Request};

    /// The values that `request` gives, or `None` if it must roll back to zero.
    fn values(feed: &FjallFeed, request: Request) -> Option<Vec<Vec<u8>>> {
        let mut reader = feed.engine().subscribe(request.until_now()).unwrap();
        let mut values = Vec::new();
        while let Some(event) = reader.recv().unwrap() {
            match event {
                Event::Batch(batch) => values.extend(batch.changes().map(|c| c.value().to_vec())),
                Event::Rollback(rollback) if rollback.bound() == Seqno::ZERO => return None,
                _ => {}
            }
        }
        Some(values)
    }

    #[test]
    fn the_next_attach_finishes_a_reset_that_was_cut_short() {
        for is_cleared in [false, true] {
            let folder = tempfile::TempDir::new().unwrap();
            let open = || Database::builder(&folder).open().unwrap();
            let options = || Options::new(Config::new()).table("users");
            let feed = FjallFeed::attach(open(), options()).unwrap();
            let txn = feed.begin_write().unwrap();
            (txn.open_table("users").unwrap().insert(b"key", b"fed")).unwrap();
            txn.commit().unwrap();
            let positions = (feed.engine().subscribe(Request::from_now()).unwrap()).positions();
            feed.close().unwrap();

            let store = prepare(open(), &options()).unwrap();
            let users = existing(&store.files.db, "users").unwrap().unwrap();
            users.insert("key", "around the feed").unwrap();
            begin_reset(&store).unwrap();
            store.files.sync().unwrap();
            if is_cleared {
                store.files.records.clear().unwrap();
            }
            assert!(store.files.meta.contains_key(RESETTING_KEY).unwrap());
            drop((users, store));

            let feed = FjallFeed::attach(open(), options()).unwrap();
            let meta = existing(feed.database(), META).unwrap().unwrap();
            assert!(!meta.contains_key(RESETTING_KEY).unwrap());
            assert_eq!(values(&feed, positions.into()), None);
            let seen = values(&feed, Request::from_start()).unwrap();
            assert_eq!(seen, [b"around the feed"]);
        }
    }
}
