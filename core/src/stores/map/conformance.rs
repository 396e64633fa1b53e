//! The conformance suite, on the store that a feed keeps to itself. Each adapter runs it on its map.

use std::path::Path;
use std::{fs, io};

use tempfile::TempDir;

use super::attach::open_store;
use super::store::MapStore;
use super::{Map, Options};
use crate::change::{Change, PartitionId};
use crate::engine::Config;
use crate::store_api::{BoxError, Store, Update};
use crate::stores::conformance::{Harness, PARTITIONS, check_replica, check_store};
use crate::sync::Arc;

/// A store whose files have only what was synced, for as long as it is open.
struct InFolder<M> {
    folder: TempDir,
    open_map: fn(&Path) -> Result<M, BoxError>,
    options: Options,
}

impl<M: Map> InFolder<M> {
    fn open(&self) -> Result<MapStore, BoxError> {
        Ok(open_store(
            Arc::new((self.open_map)(self.folder.path())?),
            &self.options,
            None,
        )?)
    }
}

/// Runs the suite with the usual sizes, and with sizes so small that its commits flush and merge.
pub(crate) fn check<M: Map>(open_map: fn(&Path) -> Result<M, BoxError>) {
    let usual = Options::new(Config::new().partitions(PARTITIONS));
    for options in [
        usual.clone(),
        usual.divide_sizes(4096).inline_value_bytes(4),
    ] {
        let folder = TempDir::new().unwrap();
        let mut harness = InFolder {
            folder,
            open_map,
            options,
        };
        check_store(&mut harness).unwrap();
        check_replica(&mut harness).unwrap();
    }
}

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let entry = entry?;
        let target = to.join(entry.file_name());
        match entry.file_type()?.is_dir() {
            true => copy_folder(&entry.path(), &target),
            false => fs::copy(entry.path(), target).map(drop),
        }
    })
}

impl<M: Map> Harness for InFolder<M> {
    type Store = MapStore;

    fn create(&mut self) -> Result<MapStore, BoxError> {
        self.folder = TempDir::new()?;
        self.open()
    }

    /// A transaction takes its seqnos from an engine. The writer records in the same way.
    fn commit(
        &mut self,
        store: &MapStore,
        partition: PartitionId,
        changes: &[Change<'_>],
    ) -> Result<(), BoxError> {
        store.writer()?.commit(&[Update::new(partition, changes)])
    }

    fn reopen(&mut self, store: MapStore) -> Result<MapStore, BoxError> {
        drop(store);
        self.open()
    }

    fn crash(&mut self, store: MapStore) -> Result<MapStore, BoxError> {
        let copy = TempDir::new()?;
        copy_folder(self.folder.path(), copy.path())?;
        drop(store);
        self.folder = copy;
        self.open()
    }
}
