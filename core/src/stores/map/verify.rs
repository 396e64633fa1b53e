//! The search for writes that went around the feed, which every attach starts.
//!
//! No map can prove that nobody else has written to it. So once the journal that an attach finds has
//! been flushed, each table is compared with the history. An active partition feeds what differs,
//! but only after the map has passed its own integrity check. A replica fetches those keys again.

use std::collections::BTreeMap;
use std::time::Duration;

use super::commit::Committer;
use super::compare::{Difference, TableComparison};
use super::error::{FileError, TableError, WriteError};
use super::manifest::HistoryManifest;
use crate::change::PartitionId;
use crate::partition::{StageError, Unavailable};
use crate::store_api::{BoxError, MAX_REPAIRED_KEYS, Maintenance};

/// How long to wait for a synchronous write to end, or for the map to be free for its check.
/// Neither tells us when it is.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Verifier {
    /// The comparison waits until the journal rows below this have been flushed.
    flushed_below: u64,
    /// The tables that are still to be compared. The last is under way.
    tables: Vec<TableComparison>,
    /// What the last step found, if it has not been fed yet.
    found: Vec<Difference>,
    is_intact: bool,
    /// Whether a partition could not take a difference, so that the comparison must start again
    /// when a role changes.
    pub(super) awaits_role: bool,
    /// For each replica, the keys to fetch again.
    stale_keys: BTreeMap<PartitionId, Vec<(u32, Vec<u8>)>>,
}

impl Verifier {
    /// Starts again with every table. The rows below `end_row` must be about to be flushed.
    pub(super) fn restart(&mut self, committer: &Committer, end_row: u64) {
        let catalog = committer.history.catalog.load();
        // A table with two ids has rows of both, and one that is not adopted is still the user's own.
        let is_comparable = |name: &str| {
            catalog
                .named(name)
                .all(|(_, table)| table.is_adopted && !table.is_dropped())
        };
        let tables = catalog
            .iter()
            .filter(|(_, table)| !table.is_retired && is_comparable(&table.name));
        let tables = tables
            .map(|(id, table)| TableComparison::new(id, table, false))
            .collect();
        *self = Self {
            flushed_below: end_row,
            tables,
            ..Self::default()
        };
    }

    pub(super) fn is_running(&self) -> bool {
        !self.tables.is_empty()
    }

    /// Whether it has also handed on all the keys that are to be fetched again.
    pub(super) fn is_finished(&self) -> bool {
        !self.is_running() && self.stale_keys.is_empty()
    }

    /// Takes one step. It is idle with a time if it has had to put something off.
    pub(super) fn step(&mut self, committer: &Committer) -> Result<Maintenance, TableError> {
        let history = &committer.history;
        let Some(table) = self.tables.last_mut() else {
            return Ok(match self.stale_keys.pop_first() {
                Some((partition, keys)) => Maintenance::Refetch(partition, keys),
                None => Maintenance::Idle(None),
            });
        };
        if self.found.is_empty() {
            if history.read(HistoryManifest::read)?.first_unflushed < self.flushed_below {
                return Ok(Maintenance::Idle(None));
            }
            let is_dropped = history
                .catalog
                .load()
                .get(table.collection)
                .is_none_or(|table| table.is_dropped());
            if is_dropped || table.is_finished() {
                self.tables.pop();
            } else {
                self.found = table.step(history)?;
            }
            return Ok(Maintenance::Worked);
        }
        let failed = |cause: BoxError| FileError::IntegrityCheck {
            table: table.name.to_string(),
            reason: cause.to_string(),
        };
        self.is_intact = self.is_intact || history.map.check_integrity().map_err(failed)?;
        if self.is_intact {
            tracing::warn!(table = ?table.name, keys = self.found.len(), "a table was written to around the feed");
            table.feed(
                committer,
                std::mem::take(&mut self.found),
                |difference, error| {
                    match error {
                        WriteError::Stage(StageError::SyncWriteInProgress) => {
                            self.found.push(difference)
                        }
                        WriteError::Unavailable(Unavailable::NotActive { role, .. })
                            if role.follows() =>
                        {
                            // If the replica is promoted or emptied first, some rows will still
                            // differ.
                            self.awaits_role = true;
                            // With more keys than a repair takes, the engine empties the partition.
                            let keys = self.stale_keys.entry(difference.partition).or_default();
                            keys.extend(
                                (keys.len() <= MAX_REPAIRED_KEYS)
                                    .then_some((table.collection, difference.key)),
                            );
                        }
                        WriteError::Unavailable(_)
                        | WriteError::Stage(StageError::UnknownCollection(_)) => {
                            self.awaits_role = true
                        }
                        error => return Err(error.into()),
                    }
                    Ok(())
                },
            )?;
            committer.syncs.sync(history).map_err(FileError::database)?;
        }
        Ok(if self.found.is_empty() {
            Maintenance::Worked
        } else {
            Maintenance::Idle(Some(RETRY_INTERVAL))
        })
    }
}
