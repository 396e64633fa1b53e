//! Checking a file, and making it ready for an engine.

use std::collections::BTreeSet;

use redb::{ReadableDatabase, TableHandle};

use super::catalog::{self, FORMAT};
use super::error::{AttachError, FileError, TableError};
use super::options::Options;
use super::records::{self, Folded, META, Retention, states};
use super::rows;
use super::store::RedbStore;
use super::verify::tables_agree;
use crate::partition::CollectionError;
use crate::stores::adapter::catalog::{Catalog, MAX_TABLES, RESERVED_PREFIX};
use crate::stores::adapter::feed::start_afresh;
use crate::sync::Arc;

/// Opens the feed's records, or starts them. Every check comes before the first commit.
///
/// New tables are added once the engine is open, and so on a new branch: the file may have lost
/// changes that a reader holds, and adoption reuses their seqnos.
pub(super) fn prepare(
    db: Arc<redb::Database>,
    options: &Options,
) -> Result<Arc<RedbStore>, AttachError> {
    options.config.check()?;
    let txn = db.begin_write().map_err(FileError::from)?;
    let partitions = options.config.partitions;
    let stored = read_catalog(&txn, partitions)?;
    let is_new = stored.is_none();
    let (format, catalog) = stored.unwrap_or_else(|| (FORMAT, Catalog::new(partitions)));
    let new = BTreeSet::from_iter(options.tables.iter().filter(|name| !catalog.has(name)));
    // Tables are added one commit at a time, so those that fit would stay.
    if catalog.tables.len() + new.len() > MAX_TABLES {
        return Err(TableError::from(CollectionError::TooMany).into());
    }
    for fed in &catalog.tables {
        rows::open(&txn, &fed.name)?;
    }
    if is_new {
        records::reset(&txn)?;
    } else {
        check_records(&db, &txn, partitions)?;
    }
    // The format rises before the engine saves anything, so an earlier release refuses the file
    // as a whole, and never meets a state that it cannot read.
    if is_new || format < FORMAT {
        catalog::write(&txn, &catalog)?;
    }
    let is_bypassed = options.verify && !tables_agree(&txn, &catalog)?;
    let listed = catalog.tables.iter().map(|fed| &fed.name);
    for name in listed.filter(|_| is_bypassed).chain(new) {
        rows::for_each(&txn, name, |_| Ok(()))?;
    }
    txn.commit().map_err(FileError::from)?;

    let store = Arc::new(RedbStore::new(db, catalog, options.keep_tombstones));
    if is_bypassed {
        start_afresh(&store, &options.config, AttachError::Diverged, || {
            Ok(store.lock().write(|txn, catalog| {
                Arc::make_mut(catalog).forget_rows();
                records::reset(txn)
            })?)
        })?;
    }
    Ok(store)
}

/// The format and the catalog, or `None` if the file has never had a feed.
fn read_catalog(
    txn: &redb::WriteTransaction,
    configured: u16,
) -> Result<Option<(u32, Catalog)>, AttachError> {
    let tables = txn.list_tables().map_err(FileError::from)?;
    let ours: Vec<_> = tables
        .map(|table| table.name().to_owned())
        .filter(|name| name.starts_with(RESERVED_PREFIX))
        .collect();
    if ours.is_empty() {
        return Ok(None);
    }
    // The format comes first: a newer one may have other tables.
    let meta = records::open_existing(txn, &ours, META)?;
    let format = catalog::check_format(&meta)?;
    let catalog = catalog::read(&meta)?;
    AttachError::check_partitions(catalog.partitions, configured)?;
    records::check_tables(txn, &ours)?;
    Ok(Some((format, catalog)))
}

/// Reads what the engine will need.
///
/// It folds, which checks the journal and makes the engine's first views cheap.
fn check_records(
    db: &redb::Database,
    txn: &redb::WriteTransaction,
    partitions: u16,
) -> Result<(), FileError> {
    states::load(&db.begin_read()?)?;
    let folded = Folded::fold(txn, Retention::KEEP_ALL)?;
    (0..partitions).try_for_each(|partition| folded.head(partition).map(drop))
}
