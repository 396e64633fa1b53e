//! Checking a map, and making its history ready for an engine.
//!
//! Every check comes before the first write. New tables are added only once the engine is open, and
//! so on a new branch: the map may have lost changes that a reader holds, and adoption reuses seqnos.

use std::collections::BTreeSet;

use super::batch::WriteBatch;
use super::catalog::{Catalog, DEFAULT_COLLECTION, FedTable, MAX_TABLES};
use super::commit::Committer;
use super::error::{AttachError, Damage, FileError, TableError};
use super::format_1::{self, Format1};
use super::history::History;
use super::interface::{HISTORY_TABLE, Map, declared_types, is_empty};
use super::journal::{self, JournalWriter};
use super::manifest::{HistoryManifest, PartitionSummary};
use super::options::FeedOptions;
use super::rows::{GO_ON, RowKind, RowReader};
use super::store::MapStore;
use super::tables::check_rows;
use super::typed::check_types;
use crate::encoding::Fields;
use crate::partition::{CollectionError, PartitionRule, Partitioner};
use crate::store_api::{BoxError, KeptHistory};
use crate::sync::Arc;

pub(crate) const FORMAT: u32 = 2;

/// Checks the format number. It is a bare `u32` in every format, so any release can read it.
pub(crate) fn check_format(row: Option<&[u8]>) -> Result<u32, AttachError> {
    match row
        .and_then(|row| row.try_into().ok())
        .map(u32::from_le_bytes)
    {
        Some(found @ 1..=FORMAT) => Ok(found),
        Some(found @ 1..) => Err(AttachError::NewerFormat {
            found,
            supported: FORMAT,
        }),
        _ => Err(FileError::Damaged(Damage::Catalog).into()),
    }
}

/// What an adapter keeps outside the history table.
pub(crate) trait AdapterFiles {
    /// Whether the map has been attached to before, in this format, and so must have a history.
    fn has_history(&self) -> bool;

    /// The records of format 1, if the map still has them.
    fn format_1(&self) -> Option<&dyn Format1>;

    /// Adds to the first batch of an attach the row that makes an earlier release refuse the map.
    fn mark_format(&self, batch: &mut WriteBatch);

    /// Whether the table has no rows, so that [`Map::delete_table`] frees its name for other types.
    fn can_retype(&self, _table: &str) -> Result<bool, BoxError> {
        Ok(false)
    }
}

/// How the feed spreads its keys, and what its last attach kept. `None` if there is no header yet.
///
/// The header is `format:u32 partitions:u16 [rule:u32 [old_values:u8]]`. It has the last field only
/// if history is kept, and otherwise no rule for the whole key.
fn read_header(reader: RowReader<'_>) -> Result<Option<(Partitioner, KeptHistory)>, AttachError> {
    let Some(header) = reader.decode(RowKind::Header.key(), |row| Some(row.to_vec()))? else {
        return Ok(None);
    };
    check_format(header.get(..4))?;
    let mut fields = Fields::new(&header[4..]);
    let mut decode = || {
        let count = fields.u16_le()?;
        let rule = match fields.rest {
            [] => PartitionRule::WholeKey,
            _ => PartitionRule::from_code(fields.u32_le()?)?,
        };
        let kept = match fields.rest {
            [] => KeptHistory::Newest,
            [0] => KeptHistory::Versions,
            [1] => KeptHistory::OldValues,
            _ => return None,
        };
        Some((Partitioner { rule, count }, kept))
    };
    Ok(Some(decode().ok_or(FileError::Damaged(Damage::Catalog))?))
}

pub(super) fn write_header(history: &History, batch: &mut WriteBatch) {
    let (Partitioner { rule, count }, kept) = (history.partitioner(), history.options.kept());
    let mut header = [&FORMAT.to_le_bytes()[..], &count.to_le_bytes()].concat();
    if rule != PartitionRule::WholeKey || kept != KeptHistory::Newest {
        header.extend(rule.to_code().to_le_bytes());
    }
    if kept != KeptHistory::Newest {
        header.push((kept == KeptHistory::OldValues).into());
    }
    batch.put(RowKind::Header.key(), header);
}

fn check_partitioner(stored: Partitioner, configured: Partitioner) -> Result<(), AttachError> {
    if stored.count != configured.count {
        let (stored, configured) = (stored.count, configured.count);
        return Err(AttachError::PartitionCount { stored, configured });
    }
    if stored.rule != configured.rule {
        let (stored, configured) = (stored.rule, configured.rule);
        return Err(AttachError::PartitionRule { stored, configured });
    }
    Ok(())
}

/// Fails if the options keep less than the last attach did, unless they allow that. Otherwise a
/// forgotten option would delete the retained versions.
fn check_kept<A>(stored: KeptHistory, options: &FeedOptions<A>) -> Result<(), AttachError> {
    match options.history.kept() {
        kept if kept >= stored || options.may_drop_history => Ok(()),
        KeptHistory::Newest => Err(AttachError::KeepsHistory),
        _ => Err(AttachError::KeepsOldValues),
    }
}

/// Gives each table that has never been used the types that are declared now, or leaves it out if it
/// is omitted. So a replica that was declared wrongly can be put right. Returns those tables' names.
fn retype_unused(
    history: &History,
    files: &dyn AdapterFiles,
    (catalog, named): (&mut Catalog, &[String]),
    has_changes: bool,
) -> Result<Vec<Arc<str>>, FileError> {
    let (before, mut retyped) = (catalog.clone(), Vec::new());
    for (id, table) in before.iter().filter(|(_, table)| !table.is_dropped()) {
        let (name, is_named) = (&table.name, || {
            named.iter().any(|name| **name == *table.name)
        });
        if table.types.as_deref() == declared_types(&*history.map, name).as_deref() {
            continue;
        }
        // The default collection is never announced, and cannot be left out.
        let is_unused = match id {
            DEFAULT_COLLECTION => !has_changes && is_named(),
            _ => table.holders.is_empty(),
        };
        // An earlier collection of this name may still have keys to be removed.
        let is_alone = before
            .iter()
            .all(|(other, table)| other == id || table.name != *name);
        if is_unused && is_alone && files.can_retype(name).map_err(FileError::database)? {
            catalog.remove(id);
            if is_named() {
                catalog.insert(id, FedTable::declared(&*history.map, name, true));
            }
            retyped.push(Arc::clone(name));
        }
    }
    Ok(retyped)
}

/// Fails unless each table that may still have rows is declared with its types.
fn check_declared(map: &dyn Map, catalog: &Catalog) -> Result<(), TableError> {
    for (_, table) in catalog.iter().filter(|(_, table)| !table.name.is_empty()) {
        match (table.types.as_deref(), declared_types(map, &table.name)) {
            (Some(types), None) => {
                let (table, types) = (table.name.to_string(), types.to_owned());
                return Err(TableError::Undeclared { table, types });
            }
            (stored, declared) => check_types(&table.name, stored, declared.as_deref())?,
        }
    }
    Ok(())
}

/// Does an attach's work on the history, a migration included, and opens no engine.
#[cfg(all(feature = "internals", any(feature = "redb", feature = "fjall")))]
pub(crate) fn migrate<A>(
    map: Arc<dyn Map>,
    options: &FeedOptions<A>,
    files: &dyn AdapterFiles,
) -> Result<(), AttachError> {
    open_store(map, options, Some(files)).map(drop)
}

pub(super) fn open_store<A>(
    map: Arc<dyn Map>,
    options: &FeedOptions<A>,
    files: Option<&dyn AdapterFiles>,
) -> Result<MapStore, AttachError> {
    options.config.check()?;
    let (configured, old) = (
        options.config.partitions,
        files.and_then(AdapterFiles::format_1),
    );
    let history = History::new(map, options.history, configured);
    let (stored, is_new) = history.read(|reader| {
        let is_new = is_empty(reader.0, HISTORY_TABLE).map_err(FileError::database)?;
        let stored = read_header(reader)?;
        // A migration writes the header last.
        if stored.is_none()
            && old.is_none()
            && (!is_new || files.is_some_and(AdapterFiles::has_history))
        {
            return Err(FileError::Damaged(if is_new {
                Damage::Table(HISTORY_TABLE.to_owned())
            } else {
                Damage::Catalog
            })
            .into());
        }
        Ok::<_, AttachError>((stored, is_new))
    })?;
    let (stored, kept) = stored.unzip();
    let unmigrated = old.filter(|_| stored.is_none());
    let (stored, mut catalog) = match unmigrated {
        Some(old) => {
            let ((count, catalog), rule) = (format_1::read_catalog(old)?, PartitionRule::WholeKey);
            (Some(Partitioner { rule, count }), catalog)
        }
        None => (stored, history.read(Catalog::read)?),
    };
    stored.map_or(Ok(()), |stored| {
        check_partitioner(stored, history.partitioner())
    })?;
    kept.map_or(Ok(()), |kept| check_kept(kept, options))?;
    // The partition count is checked before this. With too low a count, the changes of the other
    // partitions would look like damage.
    let (last_row, has_changes) = (!is_new)
        .then(|| history.read(|reader| check_history(&history, reader)))
        .transpose()?
        .unzip();
    let (mut batch, mut retyped) = (WriteBatch::default(), Vec::new());
    if let (Some(files), Some(has_changes), None) = (files, has_changes, unmigrated) {
        let (before, tables) = (catalog.clone(), (&mut catalog, &options.tables[..]));
        retyped = retype_unused(&history, files, tables, has_changes)?;
        catalog.write_changes(&before, &mut batch);
    }
    check_declared(&*history.map, &catalog)?;
    let new = BTreeSet::from_iter(options.tables.iter().filter(|name| !catalog.has(name)));
    if !new.is_empty() && catalog.len() + new.len() > MAX_TABLES {
        return Err(TableError::from(CollectionError::TooMany).into());
    }
    for (_, table) in catalog.iter().filter(|(_, table)| !table.is_retired) {
        if !retyped.contains(&table.name) {
            history.check_table(&table.name)?;
        }
        // This also lets a map open the table, so that a snapshot still has it after a drop.
        batch.create_table(&table.name);
    }
    new.into_iter()
        .try_for_each(|name| check_rows(&history, name, |_| Ok(())))?;

    // The batch creates these tables again with their new types. If a crash comes first, the next
    // attach does.
    (retyped.iter())
        .try_for_each(|name| history.map.delete_table(name))
        .map_err(FileError::database)?;
    files.inspect(|files| files.mark_format(&mut batch));
    if last_row.is_none() {
        HistoryManifest::default().write(&mut batch);
    }
    // `stored` is `None` only for a new history. A migration writes the header itself, at its end.
    if stored.is_none() || kept.is_some_and(|kept| kept != history.options.kept()) {
        write_header(&history, &mut batch);
    }
    // This journal row names a new owner. A feed that was attached earlier sees it, and stops writing.
    let row = last_row.map_or(0, |number| number + 1);
    batch.put(
        journal::key(row, history.owner),
        JournalWriter::new(false).finish().0,
    );
    history.map.apply(&batch).map_err(FileError::from)?;

    let committer = Committer::new(history, row + 1);
    let mut lock = committer.lock(None);
    lock.ensure_ready()?;
    if let Some(old) = unmigrated {
        format_1::migrate(&mut lock, old, catalog)?;
    }
    if let Some(old) = old {
        committer
            .history
            .map
            .sync()
            .and_then(|()| old.delete())
            .map_err(FileError::database)?;
    }
    lock.help_compactor();
    drop(lock);
    Ok(MapStore::new(committer))
}

/// Reads what the engine will need. Returns the number of the last journal row, and whether any
/// partition has had a change or a prepare.
fn check_history(history: &History, reader: RowReader<'_>) -> Result<(u64, bool), FileError> {
    let (manifest, last) = (HistoryManifest::read(reader)?, journal::last_key(reader)?);
    let end_row = last.number().checked_add(2).ok_or(Damage::Journal)? - 1;
    if manifest.first_unflushed > end_row {
        return Err(Damage::Journal.into());
    }
    let mut has_changes = false;
    journal::scan(reader, manifest.first_unflushed..end_row, |_, row| {
        row.for_each(history.partitions, |_, item| {
            has_changes |= item.seqno().0 > 0
        })
        .and(GO_ON)
    })?;
    for kind in [RowKind::State, RowKind::Summary, RowKind::Subscriber] {
        let _ = reader.scan(kind.all(), |_, _| GO_ON)?;
    }
    let summaries = PartitionSummary::read_all(reader, history.partitions)?;
    has_changes |=
        (summaries.iter()).any(|summary| summary.seqnos.high.0 > 0 || summary.is_removing());
    Ok((last.number(), has_changes))
}
