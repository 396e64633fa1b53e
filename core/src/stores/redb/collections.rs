//! The tables and memberships of collections, in a write transaction.

use redb::{MultimapTableHandle, ReadableTableMetadata, TableHandle};

use super::catalog::definition;
use super::records::{Folded, Members, Retention};
use crate::change::PartitionId;
use crate::store_api::BoxError;
use crate::stores::adapter::catalog::Catalog;
use crate::stores::adapter::collections::{Membership, Storage};

/// No fed table may be open meanwhile, and before a removal the recorder must be flushed.
impl Storage for &redb::WriteTransaction {
    fn holds(&mut self, partition: PartitionId, id: u32) -> Result<bool, BoxError> {
        Ok(Members::open(self)?.holds(partition, id)?)
    }

    fn any(&mut self, membership: Membership, id: u32) -> Result<bool, BoxError> {
        Ok(Members::open(self)?.any(membership, id)?)
    }

    fn set(&mut self, partition: PartitionId, to: Membership, id: u32) -> Result<(), BoxError> {
        Ok(Members::open(self)?.set(partition, to, id)?)
    }

    fn remove_keys(
        &mut self,
        partition: PartitionId,
        id: u32,
        table: &str,
    ) -> Result<(), BoxError> {
        let mut rows = self.open_table(definition(table))?;
        let mut folded = Folded::fold(self, Retention::KEEP_ALL)?;
        Ok(folded.remove_collection(partition, id, &mut rows)?)
    }

    fn clear(&mut self, partition: PartitionId, catalog: &Catalog) -> Result<(), BoxError> {
        let mut folded = Folded::fold(self, Retention::KEEP_ALL)?;
        for (id, fed) in catalog.numbered() {
            let mut rows = self.open_table(definition(&fed.name))?;
            folded.remove_rows(partition, id, &mut rows)?;
        }
        folded.clear(partition)?;
        Ok(Members::open(self)?.clear(partition)?)
    }

    fn is_free(&mut self, table: &str) -> Result<bool, BoxError> {
        Ok(self.list_tables()?.all(|other| other.name() != table)
            && (self.list_multimap_tables()?).all(|other| other.name() != table))
    }

    fn create_table(&mut self, table: &str) -> Result<(), BoxError> {
        self.open_table(definition(table))?;
        Ok(())
    }

    fn delete_if_empty(&mut self, table: &str) -> Result<(), BoxError> {
        if self.open_table(definition(table))?.is_empty()? {
            self.delete_table(definition(table))?;
        }
        Ok(())
    }

    fn replace_table(&mut self, table: &str, with: &str) -> Result<bool, BoxError> {
        if !self.open_table(definition(table))?.is_empty()? {
            return Ok(false);
        }
        self.delete_table(definition(table))?;
        self.rename_table(definition(with), definition(table))?;
        Ok(true)
    }
}
