//! Checking a file, and making it ready for an engine.

use redb::{ReadableDatabase, TableHandle};

use super::catalog::Catalog;
use super::error::{AttachError, FileError};
use super::options::Options;
use super::records::{self, Folded, META, RESERVED_PREFIX, Retention, states};
use super::rows;
use super::store::RedbStore;
use super::verify::tables_agree;
use crate::engine::{Config, Engine};
use crate::partition::Role;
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
    let catalog = stored.unwrap_or_else(|| Catalog::new(partitions));
    for fed in &catalog.tables {
        rows::open(&txn, &fed.name)?;
    }
    if is_new {
        records::reset(&txn)?;
        catalog.write(&txn)?;
    } else {
        check_records(&db, &txn, partitions)?;
    }
    let is_bypassed = options.verify && !tables_agree(&txn, &catalog)?;
    let listed = catalog.tables.iter().map(|fed| &fed.name);
    let new = options.tables.iter().filter(|name| !catalog.has(name));
    for name in listed.filter(|_| is_bypassed).chain(new) {
        rows::for_each(&txn, name, |_| Ok(()))?;
    }
    txn.commit().map_err(FileError::from)?;

    let store = Arc::new(RedbStore::new(db, catalog, options.keep_tombstones));
    if is_bypassed {
        start_afresh(&store, &options.config)?;
    }
    Ok(store)
}

/// Discards the feed's records, so that every table is adopted again.
fn start_afresh(store: &Arc<RedbStore>, config: &Config) -> Result<(), AttachError> {
    // Only an engine can read the roles. A replica that lost its own would be a second active copy.
    let open = |config| Engine::open_unthreaded(Arc::clone(store), config);
    let (engine, _) = open(config.clone())?;
    let role = |id| engine.partition(id).ok()?.info().role;
    let is_passive = |&id: &_| role(id).is_some_and(|role| role != Role::Active);
    if let Some(partition) = (0..engine.partition_count()).find(is_passive) {
        return Err(AttachError::Diverged(partition));
    }
    drop(engine);

    tracing::warn!("the tables were written to around the feed, and are adopted afresh");
    store.lock().write(|txn, catalog| {
        let tables = &mut Arc::make_mut(catalog).tables;
        tables.retain(|fed| !fed.is_dropped);
        tables.iter_mut().for_each(|fed| fed.is_adopted = false);
        // The saved states go too, so no reader's position is on a known branch.
        records::reset(txn)
    })?;
    // The partitions were active, whatever role `config` gives to new ones.
    drop(open(
        config.clone().role(Role::Active).create_partitions(true),
    )?);
    Ok(())
}

/// `None` if the file has never had a feed.
fn read_catalog(
    txn: &redb::WriteTransaction,
    configured: u16,
) -> Result<Option<Catalog>, AttachError> {
    let tables = txn.list_tables().map_err(FileError::from)?;
    let ours: Vec<_> = tables
        .map(|table| table.name().to_owned())
        .filter(|name| name.starts_with(RESERVED_PREFIX))
        .collect();
    if ours.is_empty() {
        return Ok(None);
    }
    // The format comes first: a newer one may have other tables.
    let catalog = Catalog::read(&records::open_existing(txn, &ours, META)?)?;
    let stored = catalog.partitions;
    if stored != configured {
        return Err(AttachError::PartitionCount { stored, configured });
    }
    records::check_tables(txn, &ours)?;
    Ok(Some(catalog))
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
