//! A map in a temporary folder, and how it is opened, reopened and crashed.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};
use std::{fs, io};

use tempfile::TempDir;

use super::faulty::{AnyMap, FaultyMap};
use crate::store_api::BoxError;
use crate::stores::conformance::source::STUCK_TIMEOUT;
use crate::stores::map::{Map, MapSnapshot, WriteBatch};
use crate::sync::Arc;

/// A table's name, a key and its value.
pub(super) type NamedRow = (String, Vec<u8>, Vec<u8>);

type Open<'a> = dyn FnMut(&Path) -> Result<Box<dyn AnyMap>, BoxError> + 'a;
type Crash<'a> = dyn FnMut(Box<dyn Any>, &Path) -> Result<(), BoxError> + 'a;

/// The host's two closures.
pub(super) struct MapHost<'a> {
    open: Box<Open<'a>>,
    crash: Box<Crash<'a>>,
}

pub(super) struct MapFolder {
    /// This is first, so that it is closed before its files are removed.
    pub(super) map: FaultyMap,
    folder: TempDir,
}

impl<'a> MapHost<'a> {
    pub(super) fn new<M: Map>(
        mut open: impl FnMut(&Path) -> Result<M, BoxError> + 'a,
        mut crash: impl FnMut(M, &Path) -> Result<(), BoxError> + 'a,
    ) -> Self {
        Self {
            open: Box::new(move |folder| Ok(Box::new(open(folder)?))),
            crash: Box::new(move |map, folder| {
                crash(*map.downcast().expect("`open` has made it"), folder)
            }),
        }
    }

    pub(super) fn create(&mut self) -> Result<MapFolder, BoxError> {
        self.open(TempDir::new()?, BTreeSet::new())
    }

    fn open(&mut self, folder: TempDir, tables: BTreeSet<String>) -> Result<MapFolder, BoxError> {
        let map = FaultyMap::new((self.open)(folder.path())?, tables);
        Ok(MapFolder { map, folder })
    }

    /// Closes or crashes a map that nothing else holds, and opens it again.
    pub(super) fn restart(&mut self, old: MapFolder, crashes: bool) -> Result<MapFolder, BoxError> {
        let state = Arc::into_inner(old.map.0).ok_or("the map is still in use")?;
        match crashes {
            true => (self.crash)(state.map, old.folder.path())?,
            false => drop(state.map),
        }
        let tables = state.tables.lock().clone();
        self.open(old.folder, tables)
    }
}

impl MapFolder {
    /// Returns the rows of every table but the history's.
    pub(super) fn rows(&self) -> Result<Vec<NamedRow>, BoxError> {
        let tables = self.map.0.tables.lock().clone();
        rows_of(&*self.map.snapshot()?, tables.iter().map(String::as_str))
    }
}

pub(super) fn rows_of<'t>(
    snapshot: &dyn MapSnapshot,
    tables: impl IntoIterator<Item = &'t str>,
) -> Result<Vec<NamedRow>, BoxError> {
    let mut rows = Vec::new();
    for table in tables {
        let scanned = snapshot.scan(table, &[], None, &mut |key, value| {
            rows.push((table.to_owned(), key.to_vec(), value.to_vec()));
            ControlFlow::Continue(())
        });
        scanned.map_err(|cause| format!("`scan` of {table:?} from the empty key: {cause}"))?;
    }
    Ok(rows)
}

pub(super) fn apply(map: &dyn Map, batch: &WriteBatch) -> Result<(), BoxError> {
    map.apply(batch).map_err(|error| {
        let cause = error.into_cause();
        format!("`apply` of a batch with the writes {batch:?}: {cause}").into()
    })
}

/// Closes the map, and puts its files back as they were while it was open.
pub(super) fn crash_by_copy<M>(map: M, folder: &Path) -> Result<(), BoxError> {
    let deadline = Instant::now() + STUCK_TIMEOUT;
    // The map's own threads may be writing, and a copy is of one moment only if nothing has changed.
    let copy = loop {
        let copy = TempDir::new()?;
        match copy_unchanged(folder, copy.path()) {
            Ok(true) => break copy,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            _ if Instant::now() > deadline => return Err("the files never stop changing".into()),
            _ => {}
        }
    };
    drop(map);
    fs::remove_dir_all(folder)?;
    Ok(fs::rename(copy.path(), folder)?)
}

/// Each file's length and time, and `None` for a folder. A folder sorts before its files.
type Listing = BTreeMap<PathBuf, Option<(u64, SystemTime)>>;

fn list(root: &Path, folder: &Path) -> io::Result<Listing> {
    let mut listing = Listing::new();
    for entry in fs::read_dir(root.join(folder))? {
        let entry = entry?;
        let (path, metadata) = (folder.join(entry.file_name()), entry.metadata()?);
        if metadata.is_dir() {
            listing.extend(list(root, &path)?);
        }
        let file = (metadata.len(), metadata.modified()?);
        listing.insert(path, (!metadata.is_dir()).then_some(file));
    }
    Ok(listing)
}

/// Copies a folder, and returns whether it stayed the same meanwhile.
fn copy_unchanged(from: &Path, to: &Path) -> io::Result<bool> {
    let before = list(from, Path::new(""))?;
    for (path, file) in &before {
        match file {
            Some(_) => drop(fs::copy(from.join(path), to.join(path))?),
            None => fs::create_dir(to.join(path))?,
        }
    }
    Ok(before == list(from, Path::new(""))?)
}
