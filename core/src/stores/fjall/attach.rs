//! Checking a database, and making it ready for an engine.

use fjall::{Database, Keyspace};

use super::batch::decode_head;
use super::draft::Draft;
use super::error::{AttachError, Damage, FileError, TableError};
use super::files::{Files, existing, unfed_rows};
use super::layout::{FORMAT, Kind, META, RECORDS, is_keyspace_name};
use super::options::Options;
use super::reset;
use super::store::{FjallStore, load_states};
use super::tidy::tidy;
use super::verify::tables_agree;
use crate::change::Edit;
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
    let (format, catalog) = stored.unwrap_or_else(|| (FORMAT, Catalog::new(partitions)));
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
    if format < FORMAT {
        raise_format(&store.files).map_err(FileError::from)?;
    }
    reset::finish(&store.files).map_err(FileError::from)?;
    tidy(&store.files)?;

    if options.verify && !tables_agree(&store.files)? {
        for fed in &store.files.listed().catalog.tables {
            check_rows(&store.files.db, &fed.name)?;
        }
        start_afresh(&store, &options.config, AttachError::Diverged, || {
            reset::begin(&store)?;
            Ok(reset::finish(&store.files).map_err(FileError::from)?)
        })?;
    }
    Ok(store)
}

/// This comes before the engine saves anything, so an earlier release refuses the database as a
/// whole, and never meets a state that it cannot read.
fn raise_format(files: &Files) -> fjall::Result<()> {
    let mut draft = Draft::new(files);
    draft.set(
        &files.meta,
        FORMAT_KEY.as_bytes(),
        Some(&FORMAT.to_le_bytes()),
    );
    files.commit(draft.into_batch(), None)?;
    files.sync()
}

/// Fails if `name` cannot be fed, or has a row that is too large.
fn check_rows(db: &Database, name: &str) -> Result<(), TableError> {
    for row in unfed_rows(db, name)?.iter().flat_map(Keyspace::iter) {
        let (key, value) = row.into_inner().map_err(FileError::from)?;
        TableError::check_row(name, Edit::put(&key, &value))?;
    }
    Ok(())
}

/// The format and the catalog, or `None` if the database has never had a feed. It also reads what
/// the engine will need.
fn read_catalog(db: &Database, configured: u16) -> Result<Option<(u32, Catalog)>, AttachError> {
    if !has_feed(db).map_err(FileError::from)? {
        return Ok(None);
    }
    let own =
        |name: &str| Ok::<_, FileError>(existing(db, name)?.ok_or(Damage::Table(name.into()))?);
    let meta = own(META)?;
    let row = |key| meta.get(key).map_err(FileError::from);
    // The format comes first: a newer one may have other keyspaces.
    let format = AttachError::check_format(row(FORMAT_KEY)?.as_deref(), FORMAT)?;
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
    Ok(Some((format, catalog)))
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stores::fjall::FjallFeed;
    use crate::stores::fjall::layout::RESETTING_KEY;
    use crate::{Config, Event, Request, Seqno};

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
            reset::begin(&store).unwrap();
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
