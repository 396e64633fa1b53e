//! A disk in memory, which can fail and can lose what has not been synced.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use redb::{BackendError, Database, StorageBackend};

#[derive(Debug, Default)]
struct State {
    current: Vec<u8>,
    synced: Vec<u8>,
    /// The offset and length of each write since the last sync.
    dirty: Vec<(usize, usize)>,
    fail_reads: bool,
    fail_syncs: bool,
    /// How many more writes and syncs succeed, if there is a limit.
    writes_left: Option<usize>,
}

impl State {
    fn count_write(&mut self) -> io::Result<()> {
        if let Some(left) = &mut self.writes_left {
            *left = left
                .checked_sub(1)
                .ok_or_else(|| io::Error::other("the disk is gone"))?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Disk(Arc<Mutex<State>>);

impl Disk {
    pub fn open(&self) -> Database {
        let builder = Database::builder();
        builder.create_with_backend(self.clone()).unwrap()
    }

    pub fn open_uncached(&self) -> Database {
        let mut builder = Database::builder();
        builder.set_cache_size(0);
        builder.create_with_backend(self.clone()).unwrap()
    }

    /// A separate disk with only what this one has synced.
    pub fn after_crash(&self) -> Self {
        Self::with_bytes(self.state().synced.clone())
    }

    pub fn with_bytes(synced: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(State {
            current: synced.clone(),
            synced,
            ..State::default()
        })))
    }

    /// All that has been written, synced or not.
    pub fn bytes(&self) -> Vec<u8> {
        self.state().current.clone()
    }

    pub fn fail_after_writes(&self, count: usize) {
        self.state().writes_left = Some(count);
    }

    pub fn fail_reads(&self) {
        self.state().fail_reads = true;
    }

    pub fn fail_syncs(&self) {
        self.state().fail_syncs = true;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

/// `Vec::resize` is very slow in an unoptimised build.
fn resize(bytes: &mut Vec<u8>, len: usize) {
    bytes.truncate(len);
    bytes.extend_from_slice(&vec![0; len - bytes.len()]);
}

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.state().current.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let state = self.state();
        let bytes = state
            .current
            .get(offset as usize..offset as usize + out.len());
        let bytes = bytes.filter(|_| !state.fail_reads);
        out.copy_from_slice(bytes.ok_or_else(|| io::Error::other("the read failed"))?);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        resize(&mut self.state().current, len as usize);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let state = &mut *self.state();
        state.count_write()?;
        if state.fail_syncs {
            return Err(io::Error::other("the sync failed").into());
        }
        resize(&mut state.synced, state.current.len());
        for (offset, len) in state.dirty.drain(..) {
            if let Some(written) = state.current.get(offset..offset + len) {
                state.synced[offset..offset + len].copy_from_slice(written);
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let (mut state, offset) = (self.state(), offset as usize);
        state.count_write()?;
        state.current[offset..offset + data.len()].copy_from_slice(data);
        state.dirty.push((offset, data.len()));
        Ok(())
    }
}
