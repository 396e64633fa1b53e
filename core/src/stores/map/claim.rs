//! Keeping a second feed off a database that is shared within the process.

use std::collections::BTreeSet;

use super::error::AttachError;
use crate::sync::{Mutex, OnceLock};

/// The addresses of the databases that have a feed.
fn claimed() -> &'static Mutex<BTreeSet<usize>> {
    static CLAIMED: OnceLock<Mutex<BTreeSet<usize>>> = OnceLock::new();
    CLAIMED.get_or_init(Mutex::default)
}

/// This must be dropped before its database is, or another could take that address meanwhile.
pub(crate) struct DatabaseClaim(usize);

impl DatabaseClaim {
    pub(crate) fn new<D>(database: &D) -> Result<Self, AttachError> {
        let address = std::ptr::from_ref(database).addr();
        let is_free = claimed().lock().insert(address);
        is_free
            .then(|| Self(address))
            .ok_or(AttachError::AlreadyAttached)
    }
}

impl Drop for DatabaseClaim {
    fn drop(&mut self) {
        claimed().lock().remove(&self.0);
    }
}
