//! Runs the store's cases on the history layer over the map, with the map's tables as the host's rows.

use super::folder::{MapFolder, MapHost};
use crate::change::Edit;
use crate::partition::{Durability, Partition};
use crate::store_api::{BoxError, Store, Update};
use crate::stores::conformance::{Duty, Failure, Harness, HostRow, check_replica, check_store};
use crate::stores::map::{MapStore, Options};

struct LayerHarness<'h, 'a> {
    host: &'h mut MapHost<'a>,
    options: Options,
    folder: Option<MapFolder>,
}

pub(super) fn check(host: &mut MapHost<'_>, options: Options) -> Result<(), Failure> {
    let folder = None;
    let mut harness = LayerHarness {
        host,
        options,
        folder,
    };
    check_store(&mut harness)?;
    check_replica(&mut harness)
}

impl LayerHarness<'_, '_> {
    fn open(&mut self, folder: MapFolder) -> Result<MapStore, BoxError> {
        let map = self.folder.insert(folder).map.clone();
        Ok(MapStore::open_alone(map, &self.options)?)
    }

    fn restart(&mut self, store: MapStore, crashes: bool) -> Result<MapStore, BoxError> {
        drop(store);
        let folder = self.folder.take().ok_or("no map is open")?;
        let folder = self.host.restart(folder, crashes)?;
        self.open(folder)
    }
}

impl Harness for LayerHarness<'_, '_> {
    type Store = MapStore;

    fn create(&mut self) -> Result<MapStore, BoxError> {
        self.folder = None;
        let folder = self.host.create()?;
        self.open(folder)
    }

    /// A feed's transactions need its own engine. The writer records changes in the same way.
    fn commit(
        &mut self,
        store: &MapStore,
        partition: &Partition,
        edits: &[Edit<'_>],
    ) -> Result<(), BoxError> {
        let mut writer = store.writer()?;
        partition.transact(
            |txn| {
                edits
                    .iter()
                    .map(|&edit| Ok(edit.at(txn.stage(edit)?)))
                    .collect()
            },
            |changes: Vec<_>| {
                writer.commit(&[Update::new(partition.id(), &changes)])?;
                Ok(Durability::Buffered)
            },
        )
    }

    fn rows(&mut self, store: &MapStore) -> Result<Vec<HostRow>, BoxError> {
        let rows = self.folder.as_ref().ok_or("no map is open")?.rows()?;
        let host_row = |(table, key, value): (String, Vec<u8>, _)| {
            let collection = store.collection_of_row(&table, &key);
            let collection = collection.ok_or_else(|| format!("the dropped {table:?} has rows"))?;
            Ok((collection, key, value))
        };
        rows.into_iter().map(host_row).collect()
    }

    fn reopen(&mut self, store: MapStore) -> Result<MapStore, BoxError> {
        self.restart(store, false)
    }

    fn crash(&mut self, store: MapStore) -> Result<MapStore, BoxError> {
        self.restart(store, true)
    }

    /// The feed's cases inject failures, into its real commit path.
    fn waives(&self, duty: Duty) -> bool {
        duty == Duty::FailedCommit
    }
}
