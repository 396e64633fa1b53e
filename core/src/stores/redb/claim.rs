//! Keeps a second feed off a shared database, where both would hand out the same seqnos.

use std::collections::BTreeSet;

use super::error::AttachError;
use crate::sync::{Arc, Mutex, OnceLock};

/// The addresses of the databases that have a feed.
fn claimed() -> &'static Mutex<BTreeSet<usize>> {
    static CLAIMED: OnceLock<Mutex<BTreeSet<usize>>> = OnceLock::new();
    CLAIMED.get_or_init(Mutex::default)
}

/// Holds the database, so that no other can take its address meanwhile.
pub(super) struct Claim(Arc<redb::Database>);

impl Claim {
    pub(super) fn new(db: &Arc<redb::Database>) -> Result<Self, AttachError> {
        if !claimed().lock().insert(Arc::as_ptr(db).addr()) {
            return Err(AttachError::AlreadyAttached);
        }
        Ok(Self(Arc::clone(db)))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        claimed().lock().remove(&Arc::as_ptr(&self.0).addr());
    }
}
