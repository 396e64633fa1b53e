//! Checking a file, and adopting the rows that the feed has not recorded.

use redb::{ReadableDatabase, ReadableTable, TableHandle};

use super::catalog::{Catalog, FedTable};
use super::error::{AttachError, Damage, FileError};
use super::options::Options;
use super::records::entry::only_collection;
use super::records::{self, Folded, META, RESERVED_PREFIX, Recorder, Retention, states};
use super::store::RedbStore;
use super::verify::tables_agree;
use crate::change::{Edit, partition_of};
use crate::engine::Engine;
use crate::sync::Arc;

/// Brings the feed's records up to date with `options`. Every check comes before the first commit.
pub(super) fn prepare(
    db: Arc<redb::Database>,
    options: &Options,
) -> Result<RedbStore, AttachError> {
    options.config.check()?;
    let mut names = options.tables.iter();
    if let Some(name) = names.find(|name| name.starts_with(RESERVED_PREFIX)) {
        return Err(AttachError::ReservedName(name.clone()));
    }

    let txn = db.begin_write().map_err(FileError::from)?;
    let partitions = options.config.partitions;
    let stored = read_catalog(&txn, partitions)?;
    let mut catalog = stored.clone().unwrap_or_else(|| Catalog::new(partitions));
    for name in &options.tables {
        catalog.add(name)?;
    }
    for fed in &catalog.tables {
        check_type(&txn, fed)?;
    }
    let trusted = match stored {
        Some(stored) => check_records(&db, &txn, &stored, options.verify)?.then_some(stored),
        None => None,
    };
    let recorded_tables = trusted.as_ref().map_or(0, |stored| stored.tables.len());
    let unrecorded = &catalog.tables[recorded_tables..];
    for fed in unrecorded {
        check_sizes(&txn, fed)?;
    }

    if trusted.is_none() {
        // The saved states go too, so no reader's position is on a known branch.
        records::reset(&txn)?;
        adopt(&txn, &catalog, unrecorded)?;
    }
    txn.commit().map_err(FileError::from)?;

    if let Some(stored) = trusted.filter(|_| !unrecorded.is_empty()) {
        // The file may have lost changes that a reader holds, and adoption would reuse their
        // seqnos. So it must happen on a new branch, and opening an engine starts one.
        let store = || RedbStore {
            db: Arc::clone(&db),
            catalog: stored.clone(),
        };
        drop(Engine::open_unthreaded(store(), options.config.clone())?);
        store().write(|txn| adopt(txn, &catalog, unrecorded))?;
    }
    Ok(RedbStore { db, catalog })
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

/// Also creates the table, so that readers can open it before the first write.
fn check_type(txn: &redb::WriteTransaction, fed: &FedTable) -> Result<(), AttachError> {
    match txn.open_table(fed.definition()) {
        Ok(_) => Ok(()),
        Err(redb::TableError::Storage(error)) => Err(FileError::from(error).into()),
        Err(cause) => {
            let table = fed.name.clone();
            Err(AttachError::TableType { table, cause })
        }
    }
}

/// Reads what the engine will need, and returns whether the records can be kept.
///
/// It folds, which checks the journal and makes the engine's first views cheap.
fn check_records(
    db: &redb::Database,
    txn: &redb::WriteTransaction,
    catalog: &Catalog,
    verify: bool,
) -> Result<bool, FileError> {
    states::load(&db.begin_read()?)?;
    let folded = Folded::fold(txn, Retention::KEEP_ALL)?;
    (0..catalog.partitions).try_for_each(|partition| folded.head(partition).map(drop))?;
    drop(folded);
    if verify && !tables_agree(txn, catalog)? {
        tracing::warn!("the tables were written to around the feed, and are adopted afresh");
        return Ok(false);
    }
    Ok(true)
}

fn check_sizes(txn: &redb::WriteTransaction, fed: &FedTable) -> Result<(), AttachError> {
    for_each_row(txn, fed, |edit| {
        edit.check_size().map_err(|cause| AttachError::RowTooLarge {
            table: fed.name.clone(),
            key: edit.key.to_vec(),
            cause,
        })
    })
}

/// Records each row of `tables` as a new change, and `catalog` as the file's.
fn adopt(
    txn: &redb::WriteTransaction,
    catalog: &Catalog,
    tables: &[FedTable],
) -> Result<(), FileError> {
    let folded = Folded::fold(txn, Retention::KEEP_ALL)?;
    let highs = (0..catalog.partitions).map(|partition| Ok(folded.head(partition)?.high));
    let mut highs = highs.collect::<Result<Vec<_>, FileError>>()?;
    drop(folded);

    let mut recorder = Recorder::new(Retention::KEEP_ALL);
    for fed in tables {
        for_each_row(txn, fed, |edit| {
            // The sizes may have been checked in an earlier transaction.
            let bypassed = |_| Damage::Bypassed(fed.name.clone());
            edit.check_size().map_err(bypassed)?;
            let partition = partition_of(edit.key, catalog.partitions);
            let high = &mut highs[usize::from(partition)];
            high.0 = high.0.checked_add(1).ok_or(Damage::Head(partition))?;
            recorder.record(txn, partition, &edit.at(*high))
        })?;
    }
    recorder.flush(txn)?;
    Folded::fold(txn, Retention::KEEP_ALL)?;
    catalog.write(txn)
}

fn for_each_row<E: From<FileError>>(
    txn: &redb::WriteTransaction,
    fed: &FedTable,
    mut visit: impl FnMut(Edit<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let metadata = only_collection(fed.collection);
    let table = txn.open_table(fed.definition()).map_err(FileError::from)?;
    for row in table.iter().map_err(FileError::from)? {
        let (key, value) = row.map_err(FileError::from)?;
        visit(Edit::put(key.value(), value.value()).with_metadata(metadata))?;
    }
    Ok(())
}
